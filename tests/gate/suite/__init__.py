"""The mutant suite: faulty Triton kernels that the gate must reject, and awkward ones that it must pass."""

from . import (
    attention,
    custom_ops,
    elementwise,
    gradients,
    indices,
    integers,
    matmul,
    norm,
    softmax,
    sums,
    ties,
    updates,
)

_FAMILIES = elementwise, updates, softmax, norm, sums, integers, matmul, attention, ties, indices, custom_ops, gradients
ENTRIES = [entry for family in _FAMILIES for entry in family.ENTRIES]
