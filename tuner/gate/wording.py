"""Naming an element in a reason."""

import torch
from torch import Tensor

Index = tuple[int, ...]


def unravel(position: int, shape: torch.Size) -> Index:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))


def first_index(mask: Tensor) -> Index:
    return unravel(int(mask.reshape(-1).view(torch.uint8).argmax()), mask.shape)


def element(label: str, index: Index) -> str:
    return f"{label}{list(index)}" if index else label


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
