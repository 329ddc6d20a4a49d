"""A fix for Triton's interpreter."""

from functools import cache
from typing import Any

import triton


def mend_interpreter() -> bool:
    """Applies the fix if Triton is set to interpret kernels, and returns whether it is."""
    if triton.knobs.runtime.interpret:
        keep_masks_boolean()
    return bool(triton.knobs.runtime.interpret)


@cache
def keep_masks_boolean() -> None:
    """The interpreter broadcasts a comparison of scalars in their dtype, and Triton 3.9 refuses the resulting mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, kind: Any, scalar: Any) -> Any:
        boolean = scalar.data.dtype == bool
        return splat(builder, kind, TensorHandle(scalar.data, triton.language.int1) if boolean else scalar)

    InterpreterBuilder.create_splat = create_splat
