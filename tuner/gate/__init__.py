"""Is this output right? References, tolerances and guarded allocations."""
