"""Keeps arithmetic on `meta` tensors cheap in a new process.

torch overrides its C++ kernels for that device with Python ones, whose first call imports SymPy and Dynamo. That
would hold up each worker for seconds, so they are set aside until an operator has no other.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _decomp, _meta_registrations

T = TypeVar("T")

_LIBRARY = "_meta_lib_dont_use_me_use_register_meta"
_set_aside: set[str] = set()


def set_aside() -> None:
    library = getattr(_meta_registrations, _LIBRARY)
    _set_aside.update(library._op_impls)
    library._destroy()


def bring_back() -> None:
    if not _set_aside:
        return
    library = torch.library.Library("aten", "IMPL", "Meta")  # type: ignore[no-untyped-call]
    setattr(_meta_registrations, _LIBRARY, library)
    operators: set[Any] = {operator for table in _decomp.global_decomposition_table.values() for operator in table}
    for operator in operators:
        kernel = operator.py_kernels.get(torch._C.DispatchKey.Meta)
        if kernel and f"aten/{operator.name().rpartition('::')[2]}/Meta" in _set_aside:
            library.impl(operator, kernel)  # type: ignore[no-untyped-call]
    _set_aside.clear()


def with_all(call: Callable[[], T]) -> T:
    """Calls it again with the Python kernels if it fails without them."""
    try:
        return call()
    except Exception:
        if not _set_aside:
            raise
    bring_back()
    return call()
