"""Running host code on `meta` tensors, which have shapes and strides but no data.

torch overrides its C++ kernels for that device with Python ones, whose first call imports SymPy and Dynamo. That
would hold up each worker for seconds, so they are set aside until an operator has no other.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _decomp, _meta_registrations

from tuner.core.errors import TunerError
from tuner.core.task import Shape
from tuner.core.template import Arguments, Template

T = TypeVar("T")

_LIBRARY = "_meta_lib_dont_use_me_use_register_meta"
_set_aside: set[str] = set()


def set_aside() -> None:
    """Unregisters the Python kernels."""
    library = getattr(_meta_registrations, _LIBRARY)
    _set_aside.update(library._op_impls)
    library._destroy()


def bring_back() -> None:
    """Registers the Python kernels again."""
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


def shaped_inputs(template: Template, shape: Shape, dtype: torch.dtype) -> Arguments:
    """Inputs without data where `inputs` allows it, and else real ones on the CPU."""
    try:
        return with_all(lambda: template.make_inputs(shape, dtype, torch.device("meta")))
    except TunerError:
        raise
    except Exception:
        torch.manual_seed(0)
        return template.make_inputs(shape, dtype, torch.device("cpu"))


def to_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        elements = value.untyped_storage().nbytes() // value.element_size()
        base = torch.empty(elements, dtype=value.dtype, device="meta")
        return base.as_strided(value.shape, value.stride(), value.storage_offset())
    if type(value) in (tuple, list):
        return type(value)(map(to_meta, value))
    return {key: to_meta(item) for key, item in value.items()} if type(value) is dict else value


def bytes_in(value: Any) -> int:
    if isinstance(value, tuple | list | dict):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    return value.untyped_storage().nbytes() if isinstance(value, torch.Tensor) else 0
