"""Is this output right? Start at case.py, the quick gate, and full.py, the full gate.

reference.py and wide.py run the reference, in its own precision and in a higher one. rounding.py and ties.py find how
far a correct kernel may differ from it, and allowance.py turns that into the tests of expected.py. guards.py catches
stray writes. variation.py, unused.py and neighbours.py make the full gate's other inputs, and derived.py keeps those
consistent. gradients.py makes a call of a template's backward pass, which takes the same steps.
bitwise.py also holds each run to the bits of the default config. case_cache.py keeps the cases of a slow reference.
"""
