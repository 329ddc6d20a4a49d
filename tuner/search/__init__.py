"""Optuna studies, samplers, budgets and finals."""
