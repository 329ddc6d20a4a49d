"""Which GPU a tensor lives on."""

from functools import cache
from typing import Any

import torch

from tuner.core.gpu import INTERPRETER, Gpu

_meta_gpu = INTERPRETER


def gpu_of(tensor: torch.Tensor) -> Gpu:
    """The tensor's card: its `name`, `capability`, `sms` and `shared_bytes`.

    Use this in a host function in place of `torch.cuda.get_device_properties`. It also answers on the interpreter
    and for the `meta` tensors on which configs are compiled in parallel.

    Example:
        programs = min(tiles, tuner.gpu_of(x).sms)
    """
    return gpu_at(tensor.device)


def gpu_at(device: torch.device) -> Gpu:
    if device.type == "cuda":
        return _card(torch.cuda.current_device() if device.index is None else device.index)
    return _meta_gpu if device.type == "meta" else INTERPRETER


def set_meta_gpu(gpu: Gpu) -> None:
    """Make `meta` tensors stand for this card, in a process that compiles for it."""
    global _meta_gpu
    _meta_gpu = gpu


@cache
def _card(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    return Gpu(card.name, card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)
