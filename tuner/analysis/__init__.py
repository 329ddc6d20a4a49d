"""Comparisons, verdicts and the report's data, made from recorded results."""
