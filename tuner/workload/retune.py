from tuner.workload.targets import retune_job

__all__ = ["retune_job"]
