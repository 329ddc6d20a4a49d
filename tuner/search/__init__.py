"""The search: its loop, its Optuna studies and their samplers, the finals and the journal."""
