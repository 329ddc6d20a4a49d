"""Our Optuna samplers, and the schedulers that say which task's study is asked next."""
