"""Leading dimensions on the first operand of `matmul`, as `F.linear` takes them. They count as rows."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor


def as_matrix(x: Tensor) -> Tensor:
    """A matrix stays as it is. Any other tensor is copied unless it is contiguous."""
    return x if x.dim() == 2 else x.contiguous().view(math.prod(x.shape[:-1]), x.shape[-1])


def with_leading_dimensions(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extends a product of matrices. Its launches and its source hash stay the same, and so its configs hold."""

    @wraps(product)
    def extended(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if a.dim() == 2:
            return product(a, *args, **kwargs)
        out = product(as_matrix(a), *args, **kwargs)
        return out.view(*a.shape[:-1], out.shape[1])

    return extended
