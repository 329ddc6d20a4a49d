"""Covering ranges of shapes with a few configs, and learning which of them to choose at each shape."""
