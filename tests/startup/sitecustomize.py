"""Runs in each Python that a test starts. Looking for garbage takes about a third of the time of importing torch."""

import gc

gc.set_threshold(1_000_000)
