"""Moved to compile_queue.py."""

from tuner.bench.compile_queue import CompileQueue as Builds

__all__ = ["Builds"]
