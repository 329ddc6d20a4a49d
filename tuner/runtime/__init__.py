"""The callable that `@template` returns, and its config lookup."""
