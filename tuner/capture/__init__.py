"""Turns a running program's launches into templates, and pins their winners."""
