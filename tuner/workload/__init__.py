"""What to tune, read from flags and files."""
