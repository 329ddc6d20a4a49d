from tuner.workload.plan import parse_duration

__all__ = ["parse_duration"]
