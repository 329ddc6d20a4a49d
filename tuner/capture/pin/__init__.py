"""Applies the winners of a capture to a program."""
