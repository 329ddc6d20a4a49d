"""Data and rules that every other package shares."""
