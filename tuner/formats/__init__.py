"""The files that tuner reads and writes. Each format has a version."""
