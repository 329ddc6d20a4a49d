"""The mutant suite: faulty Triton kernels that the gate must reject, and awkward ones that it must pass."""

from . import attention, elementwise, integers, matmul, norm, softmax, sums, updates

ENTRIES = [
    entry
    for family in (elementwise, updates, softmax, norm, sums, integers, matmul, attention)
    for entry in family.ENTRIES
]
