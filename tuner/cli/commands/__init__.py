"""One file for each command. Each parses its options, calls `tuner.api` and prints the result."""
