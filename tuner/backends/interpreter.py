"""A mend for Triton's interpreter."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@cache
def keep_masks_boolean() -> None:
    """It broadcasts a comparison of scalars in their dtype, and Triton 3.9 refuses the mask that comes of that."""
    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, kind: Any, scalar: Any) -> Any:
        return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)

    InterpreterBuilder.create_splat = create_splat
