"""Moved to problems.py."""

from tuner.bench.problems import Description, Resolved

__all__ = ["Description", "Resolved"]
