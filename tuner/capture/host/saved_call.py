"""A host function's call as a capture holds it: the function, what it reaches, and its arguments less their data."""

import io
import marshal
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from importlib import import_module
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from triton.runtime.autotuner import Autotuner

from tuner.backends.launch_hooks import Args, Kwargs
from tuner.backends.torch_objects import UnpackedContext, implementation_of, with_attributes
from tuner.capture.host.call_site import CallSite
from tuner.capture.host.data_flow import uses_missing
from tuner.capture.host.definition import Place
from tuner.capture.host.entry import as_written
from tuner.capture.host.overrides import Outcomes
from tuner.capture.host.state import reachable
from tuner.capture.kernel_text import is_shared
from tuner.capture.launch_key import stable_text
from tuner.capture.pickling import CodePickler
from tuner.capture.site import Untunable
from tuner.capture.triton_sites import PlainSite

_DEVICE = "device"


@dataclass(frozen=True)
class CallRecipe:
    """All that it takes to repeat a call, except its tensors' data. Stored captures hold the fields by name."""

    call: bytes  # a pickle of its own, since loading it may import the program's libraries
    texts: list[str]  # of its Triton functions
    definitions: dict[Place, str]  # the text of the function, and of the helpers that it called
    outcomes: Outcomes
    launches: list[str]  # as `launch_signature` gives them
    device: str
    grad_enabled: bool
    autocast: torch.dtype | None
    draws: bool  # random numbers
    stored: list[str]  # the tensors that its kernels store to
    loaded: list[str]
    applies: bool = False  # an `autograd.Function`
    waiting: Sequence[int] = ()  # the statements that wait for a tensor's value

    def dumps(self) -> bytes:
        return pickle.dumps(vars(self))

    @classmethod
    def loads(cls, data: bytes) -> "CallRecipe":
        return cls(**pickle.loads(data))


@dataclass(frozen=True)
class LoadedCall:
    """A copy of the function and of its arguments. Its tensors are empty until they are given `data`."""

    function: FunctionType
    args: Args
    kwargs: Kwargs
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, code: bytes, device: torch.device) -> "LoadedCall":
        unpickler = _Unpickler(io.BytesIO(code), device)
        function, args, kwargs = unpickler.load()
        return cls(function, args, kwargs, unpickler.tensors)

    def give(self, tensors: Mapping[str, Tensor]) -> None:
        for label, own in self.tensors.items():
            own.data = tensors[label]


def launch_signature(site: PlainSite, args: Args, kwargs: Kwargs) -> str:
    """The kernel and its numeric constants, by which a replay is known to do what the program did."""
    constants = {n: v for n, v in site.named(args, kwargs).items() if n in site.constants and isinstance(v, int)}
    return f"{site.name}({', '.join(f'{name}={stable_text(value)}' for name, value in constants.items())})"


def pickle_call(site: CallSite, args: Args, kwargs: Kwargs) -> tuple[bytes, dict[str, Tensor], list[Any]]:
    """The bytes, the tensors that they leave out, and the objects that cannot be pickled.

    An object among the arguments keeps only the attributes that the code names.
    """
    copies = {id(value): value for value in (*args, *kwargs.values())}
    copies |= {key: with_attributes(v, site.attributes_named(type(v))) for key, v in copies.items() if _is_object(v)}
    args, kwargs = tuple(copies[id(value)] for value in args), {k: copies[id(value)] for k, value in kwargs.items()}
    objects = reachable({**site.named(args, kwargs), "": site.function})
    labels = {id(value): label for label, value in objects if isinstance(value, Tensor)}
    pickler = _CallPickler(file := io.BytesIO(), labels)
    pickler.dump((site.function, args, kwargs))
    order = {label: position for position, label in enumerate(labels.values())}
    tensors = dict(sorted(pickler.tensors.items(), key=lambda pair: order.get(pair[0], len(order))))
    return file.getvalue(), tensors, pickler.missing


def _is_object(value: Any) -> bool:
    if isinstance(value, torch.nn.Module | FunctionCtx | UnpackedContext | SimpleNamespace):
        return True
    others = type, Enum, Tensor, tuple, dict, list
    is_users = not is_shared(type(value).__module__) and not isinstance(value, others) and not callable(value)
    return is_users and hasattr(value, "__dict__")


class _CallPickler(CodePickler):
    def __init__(self, file: io.BytesIO, labels: dict[int, str]) -> None:
        super().__init__(file)
        self._labels = labels
        self._written: dict[FunctionType, FunctionType] = {}
        self.missing: list[Any] = []
        self.tensors: dict[str, Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is torch.device and value.type == "cuda":
            return _DEVICE
        if not issubclass(type(value), Tensor):
            return None
        label = self._labels.setdefault(id(value), f"tensor {len(self._labels)}")
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout is not torch.strided or value.is_meta:
            raise Untunable(f"{label} is no plain tensor, but a {type(value).__name__}")
        self.tensors[label] = value
        return label, value.dtype, value.requires_grad, type(value) is not Tensor

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and (written := as_written(value)) is not value:
            vars(written).update(vars(value))
            return _same, (self._written.setdefault(value, written),)  # the same copy, since it may name itself
        if (implementation := implementation_of(value)) is not value:
            return partial, (implementation,)  # not the function itself, whose variables a pin could not reach
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # such as `torch.ops`
            return import_module, (value.__name__,)
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Autotuner):  # a subclass would need its library, and a replay never benchmarks
            return _autotuner, (value.fn, value.arg_names, value.configs, value.keys, value.early_config_prune)
        if isinstance(value, torch.Generator):  # the gate could not see what is drawn from it
            return self._left_out(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and not isinstance(value, type | FunctionType | ModuleType | MethodType):
            try:
                self.dispatch_table.get(type(value), lambda v: v.__reduce_ex__(pickle.HIGHEST_PROTOCOL))(value)
            except Exception:  # it matters only if the function uses it
                return self._left_out(value)
        return reduced

    def _left_out(self, value: Any) -> Any:
        self.missing.append(value)
        return _Missing, (type(value).__name__,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self._device = device
        self.tensors: dict[str, Tensor] = {}

    def persistent_load(self, id: Any) -> Any:
        if id == _DEVICE:
            return self._device
        label, dtype, requires_grad, is_parameter = id
        if label not in self.tensors:
            tensor = torch.empty(0, dtype=dtype, device=self._device, requires_grad=requires_grad)
            self.tensors[label] = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
        return self.tensors[label]


class _Missing:
    """Stands for an object that cannot be pickled, such as a lock or a file. Stored captures hold it by this name."""

    def __init__(self, kind: str) -> None:
        vars(self)["_kind"] = kind

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untunable(uses_missing(self._kind))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("arg_names", "fn"):
            raise AttributeError(name)
        return self._refuse()

    __call__ = __enter__ = __exit__ = __next__ = __iter__ = __getitem__ = __setitem__ = __setattr__ = _refuse


def _same(value: Any) -> Any:
    """Stored captures call this by name."""
    return value


def _autotuner(kernel: Any, names: list[str], configs: list[Any], keys: list[str], pruner: Any) -> Any:
    """Stored captures call this by name."""
    return Autotuner(kernel, names, configs, keys, None, None, prune_configs_by={"early_config_prune": pruner})
