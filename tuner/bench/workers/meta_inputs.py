"""A call's arguments as `meta` tensors, which have shapes and strides but no data."""

from typing import Any

import torch

from tuner.backends import meta_kernels
from tuner.core.errors import TunerError
from tuner.core.task import Shape
from tuner.core.template import Arguments, Template


def shaped_inputs(template: Template, shape: Shape, dtype: torch.dtype) -> Arguments:
    """Inputs without data where `inputs` allows it, and else real ones on the CPU."""
    try:
        return meta_kernels.with_all(lambda: template.make_inputs(shape, dtype, torch.device("meta")))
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
