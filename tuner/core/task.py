"""Shapes, configs, and the task that one winner belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

Value = bool | int | float | str | None
Config = dict[str, Value]
Shape = dict[str, bool | int | str]
Key = tuple[tuple[str, Value], ...]


def key_of(values: Mapping[str, Value]) -> Key:
    """A config or shape as something hashable, whatever its order."""
    return tuple(sorted(values.items()))


def text_of(values: Mapping[str, Value], separator: str = ",") -> str:
    """A config or shape as `--shape` spells it."""
    return separator.join(f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in values.items())


@dataclass(frozen=True)
class Task:
    """One kernel on one GPU, at one dtype and shape."""

    kernel: str
    gpu: str
    dtype: str
    shape: Shape

    @cached_property
    def key(self) -> tuple[str, str, str, Key]:
        return self.kernel, self.gpu, self.dtype, key_of(self.shape)

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return f"{self.kernel} {text_of(self.shape)} {self.dtype}"
