"""Moved to meta_device.py."""

from tuner.backends.meta_device import set_aside

__all__ = ["set_aside"]
