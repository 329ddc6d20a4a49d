"""The mutant suite: faulty Triton kernels that the gate must reject, and awkward ones that it must pass."""

from . import attention, custom_ops, elementwise, indices, integers, matmul, norm, softmax, sums, ties, updates

ENTRIES = [
    entry
    for family in (elementwise, updates, softmax, norm, sums, integers, matmul, attention, ties, indices, custom_ops)
    for entry in family.ENTRIES
]
