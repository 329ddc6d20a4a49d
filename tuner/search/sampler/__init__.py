"""Strategies that propose configs: our surrogate, Optuna's own samplers, and the exhaustive one."""
