"""What a host function's arguments hold, where torch keeps that under private names."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch._library.custom_ops import CustomOpDef, _maybe_get_opdef
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.function import FunctionCtx

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class UnpackedContext:
    """Autograd's `ctx`, with `saved_tensors` read once. Under activation checkpointing a second read raises."""

    def __init__(self, context: Any) -> None:
        vars(self).update(_context=context, saved_tensors=context.saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._context, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._context, name)

    def __reduce__(self) -> NoReturn:
        """Refuses, like the real `ctx`. A grid that holds it is then recorded with the attributes that it names."""
        raise TypeError("cannot pickle autograd's ctx")


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object stores: with a module's parameters, buffers and children, and what autograd keeps in a `ctx`."""
    own: dict[str, Any] = getattr(value, "__dict__", {})
    if isinstance(value, UnpackedContext):
        return attributes_of(value._context) | {"saved_tensors": value.saved_tensors}
    if isinstance(value, FunctionCtx):
        return own | {"needs_input_grad": getattr(value, "needs_input_grad", ())}
    if isinstance(value, torch.nn.Module):
        return own | {name: item for registry in _REGISTRIES for name, item in own[registry].items()}
    return own


def with_attributes(value: Any, names: Collection[str]) -> Any:
    """A copy of an object that keeps only these attributes. A `ctx` becomes a plain object with the same methods."""
    kept = {name: item for name, item in attributes_of(value).items() if name in names}
    if isinstance(value, FunctionCtx | UnpackedContext):
        result: Any = FunctionCtx()
    elif isinstance(value, torch.nn.Module):
        result = object.__new__(type(value))
        torch.nn.Module.__init__(result)
        kept |= {each: {k: kept.pop(k) for k in vars(value)[each] if k in kept} for each in _REGISTRIES}
    else:
        result = copy.copy(value)
        vars(result).clear()
    vars(result).update(kept)
    return result


def implementation_of(value: Any) -> Any:
    """The Python function of a `torch.library.custom_op` or `triton_op`. Any other value is returned as it is."""
    if not isinstance(value, CustomOpDef):
        return value
    function: Any = value._init_fn
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["fn"].cell_contents if function.__module__ == "torch._library.triton" else function


def definition_of_op(value: Any) -> Any:
    """What `torch.library.custom_op` returned for this `torch.ops` operator. Any other value is returned as it is."""
    overload = getattr(value, "default", value) if isinstance(value, OpOverloadPacket) else value
    return (isinstance(overload, OpOverload) and _maybe_get_opdef(overload)) or value


def is_torch_layer_method(function: FunctionType) -> bool:
    """Whether one of torch's own layers defines it, as `Linear` does `forward`. Those of `Module` do not count."""
    return function.__module__.startswith("torch.nn.modules.") and function.__module__ != torch.nn.Module.__module__


def forward_of(callee: Any) -> Any:
    """The `forward` behind an `autograd.Function`'s `apply`, or None if the callee is something else."""
    owner = callee.__self__ if type(callee) in (MethodType, BuiltinMethodType) and callee.__name__ == "apply" else None
    return owner.forward if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def takes_context(apply: Any) -> bool:
    return apply.__self__.setup_context is torch.autograd.Function.setup_context


def with_forward(apply: Any, forward: Callable[..., Any], saved: list[dict[str, Any]] | None) -> Any:
    """An `apply` that runs another `forward`. What that leaves in its `ctx` is added to `saved`."""

    @wraps(forward_of(apply))
    def run(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if saved is not None and takes_context(apply):
            saved.append({**vars(args[0]), "saved_tensors": args[0].to_save})
        return result

    kind: Any = type(apply.__self__.__name__, (apply.__self__,), {"forward": staticmethod(run)})
    return kind.apply


def new_context(arguments: Collection[Any]) -> FunctionCtx:
    """A `ctx` like the one that `apply` would give `forward`."""
    context = FunctionCtx()
    vars(context)["needs_input_grad"] = tuple(getattr(each, "requires_grad", False) for each in arguments)
    return context


def versions(tensors: Collection[torch.Tensor]) -> list[int]:
    """Numbers that change when a torch operator writes to a tensor."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


@contextmanager
def plain_triton_ops() -> Iterator[None]:
    """Makes `wrap_triton` give the kernel itself, as it does while a `triton_op` runs eagerly."""
    with import_module("torch._library.triton").set_wrap_triton_enabled(False):
        yield
