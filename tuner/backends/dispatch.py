"""Watching and replacing torch's operators: the private torch names that the gate needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@dataclass(frozen=True)
class Operator:
    call: Callable[..., Any]
    name: str  # the same for every overload, and for the in-place form
    parameters: tuple[str, ...]
    written: frozenset[str]  # the parameters that it changes
    allocates: bool  # its results are neither views nor arguments
    pointwise: bool
    random: bool
    custom: bool  # from `custom_op`, `triton_op`, `Library.impl` or an extension


class Interceptor(TorchDispatchMode):
    """A context in which every torch operator goes through `run`, including those that a custom op calls."""

    enters_custom_ops = True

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
        if _is_composite(func):  # autograd decomposes these, but it is off in a custom op and in inference mode
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        operator = _describe(func)
        if operator.custom and self.enters_custom_ops and not types:  # a tensor subclass must get the op whole
            operator = replace(operator, call=partial(self._enter, func))
        return self.run(operator, args, kwargs or {})

    def _enter(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a custom op's implementation with this context active, which it is not during `run`."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        keys = DispatchKeySet(DispatchKey.Undefined)
        for tensor in tensors:
            keys |= torch._C._dispatch_keys(tensor) & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
        if _has_kernel(func, "BackendSelect"):  # it takes a device in place of tensors
            keys |= DispatchKeySet(DispatchKey.BackendSelect)
        with enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd(), self:
            return func.redispatch(keys, *args, **kwargs)


def _has_kernel(func: Any, key: str) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@cache
def _is_composite(func: Any) -> bool:
    return _has_kernel(func, "CompositeImplicitAutograd") and not any(_has_kernel(func, key) for key in _OWN_KERNELS)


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
        custom=func.namespace not in ("aten", "prim"),
    )
