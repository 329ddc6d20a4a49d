"""Moved to backends/meta_device.py."""

from tuner.backends.meta_device import bytes_in, shaped_inputs

__all__ = ["bytes_in", "shaped_inputs"]
