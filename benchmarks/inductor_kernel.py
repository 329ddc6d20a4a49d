"""A pointwise kernel of Inductor's with one config, made without `torch.compile`, which would need a card."""

import inspect

import torch
from torch._inductor.runtime import hints, triton_heuristics


def as_inductors(kernel, tensors: int):
    """The kernel's parameters are that many float32 tensors, `xnumel` and `XBLOCK`."""
    signature = dict.fromkeys(kernel.arg_names[:tensors], "*fp32") | {"xnumel": "i32", "XBLOCK": "constexpr"}
    card = hints.DeviceProperties.create(torch.device("cuda", 0))
    given = {"signature": signature, "device": card, "constants": {}, "configs": [{}]}
    about = {"grid_type": "Grid1D", "autotune_local_cache": False, "autotune_pointwise": False}
    return triton_heuristics.pointwise({"x": 512}, given, None, inspect.getfile(kernel.fn), 0, about)(kernel)
