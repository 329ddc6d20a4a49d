"""What the commands and `tuner.tune` do. These functions return data and print nothing."""
