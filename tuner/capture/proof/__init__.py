"""Times pins against their authors' configs inside the running program."""
