"""Watching and replacing torch's operators: the private torch names that the gate needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Operator:
    call: Callable[..., Any]
    name: str  # the same for every overload, and for the in-place form
    parameters: tuple[str, ...]
    written: frozenset[str]  # the parameters that it changes
    allocates: bool  # its results are neither views nor arguments
    pointwise: bool
    random: bool


class Interceptor(TorchDispatchMode):
    """A context in which every torch operator goes through `run`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operator imports torch._dynamo, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # code that uses torch.compile still runs compiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(_describe(func), args, kwargs or {})


@cache
def _describe(func: Any) -> Operator:
    schema = func._schema
    name = schema.name.partition("::")[2].removesuffix("_")
    return Operator(
        call=func,
        name=name,
        parameters=tuple(argument.name for argument in schema.arguments),
        written=frozenset(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        # _unsafe_view returns a view, although its schema does not say so.
        allocates=name != "_unsafe_view" and not any(result.alias_info for result in schema.returns),
        pointwise=torch.Tag.pointwise in func.tags,
        random=torch.Tag.nondeterministic_seeded in func.tags,
    )
