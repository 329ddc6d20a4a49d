"""Cheap calls: what a host function did in one call, recorded as a short Python function that does it again.

That function, the *plan*, allocates, runs torch's operators and launches the compiled kernels, with the sizes, grids
and scalars that were recorded and with new pointers. For a softmax it reads:

    def plan(args, kwargs):
        if c0() or c1() or c2() != 0 or c6:
            return ordinary(args, kwargs)
        a0, = args
        stream = c3(0)
        t1 = c5((16, 1003), (1003, 1), c4)
        c7(16, 1, 1, stream, 94301, c8, None, None, None, a0.data_ptr(), t1.data_ptr(), 1003, 1024)
        return t1

Only integers, booleans and None are written into its text. Each other value is a global of its own.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode

from tuner.backends import direct_launch
from tuner.backends.direct_launch import Descriptor, Launch, is_observed
from tuner.backends.dispatch import Interceptor, Operator
from tuner.core.task import Config
from tuner.core.template import Function, HostCall, host_call
from tuner.runtime.forms import leaves_of

# Recording takes about 1 ms, and a repeated call saves 10 to 120 us, so rare calls are not worth it.
_CALLS_BEFORE_RECORDING = 8
_MAX_STEPS = 64
_ALLOCATIONS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_UNREPEATABLE = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.inplace_view}
# These read or change a tensor, and no operator shows it. `__set__` is any assignment, as to `data`.
_WITHOUT_OPERATOR = {
    "tolist",
    "numpy",
    "__array__",
    "__dlpack__",
    "apply_",
    "map_",
    "map2_",
    "requires_grad_",
    "__set__",
}
_LOWEST_ADDRESS = 2**20
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.Size)
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_recording = threading.Lock()


def cached(ordinary: HostCall, keep: Callable[[HostCall], None], in_gate: bool = False) -> HostCall:
    """For calls that agree in all but their tensors' addresses and values. `ordinary` runs the host function.

    Once there is a plan, `keep` gets it, for the later calls. With `in_gate`, the second call is recorded, and the plan
    allocates where the gate's dispatch modes can see it.
    """
    return _CachedCall(ordinary, keep, in_gate).run if direct_launch.is_supported() else ordinary


class _CachedCall:
    def __init__(self, ordinary: HostCall, keep: Callable[[HostCall], None], in_gate: bool) -> None:
        self._ordinary, self._keep, self._in_gate = ordinary, keep, in_gate
        self._calls_left = 1 if in_gate else _CALLS_BEFORE_RECORDING
        self._may_record = True

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_observed() or (_count_dispatch_modes() and not self._in_gate):
            return self._ordinary(args, kwargs)
        if self._calls_left > 0:
            self._calls_left -= 1
        elif self._may_record and _are_distinct((*args, *kwargs.values())) and _recording.acquire(blocking=False):
            try:
                return self._record(args, kwargs)
            finally:
                _recording.release()
        return self._ordinary(args, kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._may_record = False
        recorder = _Recorder((*args, *kwargs.values()), self._in_gate)
        with recorder, _MethodWatcher(recorder.refuse), direct_launch.watching(recorder.launch):
            returned = self._ordinary(args, kwargs)
        if plan := recorder.plan(returned, self._ordinary, bool(kwargs)):
            self._keep(plan)
        return returned


def cached_in_gate(function: Function) -> Function:
    """A host function that takes the path of its cached calls from the third of each kind."""
    calls: dict[str, HostCall] = {}

    def describe(leaf: Any) -> Any:
        # The CPU's allocator aligns to 64 bytes, and fresh inputs of one shape are to share a plan.
        return (leaf.shape, leaf.stride(), leaf.dtype, leaf.data_ptr() % 64) if isinstance(leaf, Tensor) else leaf

    def call(*args: Any, config: Config, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if not all(isinstance(value, Tensor) or _is_plain(value) for value in values):
            return function(*args, **kwargs, config=config)
        key = repr([config, *kwargs, *map(describe, values)])
        if key not in calls:
            calls[key] = cached(host_call(function, config), partial(calls.__setitem__, key), in_gate=True)
        return calls[key](args, kwargs)

    return call


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def _are_distinct(values: Sequence[Any]) -> bool:
    """If a tensor is passed twice, a recording cannot tell which of the two arguments a step uses."""
    tensors = [id(value) for value in values if isinstance(value, Tensor)]
    return bool(tensors) and len(set(tensors)) == len(tensors)


class _Unrepeatable(Exception):
    """The host function did something that a plan cannot do again."""


@dataclass(frozen=True)
class _Known:
    """A tensor that a plan can make."""

    tensor: Tensor  # held, so that its id stays its own
    text: str  # an expression for it; a view is made only where a pointer does not do
    owner: "_Known | None" = None  # the argument or result that it is a view of


class _MethodWatcher(TorchFunctionMode):
    """Calls `refuse` when a tensor is used in a way that its operators do not show."""

    def __init__(self, refuse: Callable[[], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _WITHOUT_OPERATOR or (name == "tensor_split" and len(leaves_of((args, kwargs))) > 1):
            self._refuse()
        return func(*args, **kwargs)


class _Recorder(Interceptor):
    """Writes a plan while the host function runs as usual."""

    enters_custom_ops = False

    def __init__(self, values: Sequence[Any], in_gate: bool) -> None:
        super().__init__()
        self._parameters, self._in_gate = [f"a{number}" for number in range(len(values))], in_gate
        named = zip(self._parameters, values, strict=True)
        self._known = {id(value): _Known(value, name) for name, value in named if isinstance(value, Tensor)}
        self._device = next(iter(self._known.values())).tensor.device
        self._globals: dict[str, Any] = {}
        self._get_device, self._get_stream = direct_launch.device_and_stream_getters()
        self._place = self._current_place()
        watchers = [is_observed] if in_gate else [is_observed, _count_dispatch_modes]
        self._obstacles = [f"{self._constant(watcher)}()" for watcher in watchers]
        self._obstacles.append(f"{self._constant(self._get_device)}() != {self._place[0]:d}")
        self._lines = [f"stream = {self._constant(self._get_stream)}({self._place[0]:d})"]
        self._launches, self._is_launching = 0, False
        self._made: Tensor | None = None  # by the last operator, if that was a factory such as `empty`
        # A host function can read a tensor on the CPU without any operator.
        is_on_one_device = all(known.tensor.device == self._device for known in self._known.values())
        self._is_repeatable = is_on_one_device and self._device.index in (None, self._place[0])

    def _current_place(self) -> tuple[int, int | None]:
        return (device := self._get_device()), self._get_stream(device)

    @contextmanager
    def _step(self) -> Iterator[None]:
        try:
            yield
            self._is_repeatable &= len(self._lines) <= _MAX_STEPS and self._current_place() == self._place
        except _Unrepeatable:
            self._is_repeatable = False
        if not self._is_repeatable:
            self._known.clear()

    def refuse(self) -> None:
        """There will be no plan, unless a launch is under way: the interpreter reads its arguments."""
        self._is_repeatable &= self._is_launching

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watched = leaves_of((args, kwargs)) if operator.written else []
        before = _placements(watched)
        result = operator.call(*args, **kwargs)
        if _placements(watched) != before:  # as when `out=` resizes a buffer
            self.refuse()
        if self._is_repeatable and not self._is_launching:
            with self._step():
                self._add_operator(operator, args, kwargs, result)
        return result

    def launch(self, launch: Launch, make: Callable[[], Any]) -> Any:
        if self._is_repeatable:
            with self._step():
                self._add_launch(launch)
        self._is_launching = True  # the interpreter runs operators of its own
        try:
            return make()
        finally:
            self._is_launching = False

    def plan(self, returned: Any, ordinary: HostCall, has_keywords: bool) -> HostCall | None:
        with self._step():
            self._lines.append(f"return {self._expression(returned, self._result)}")
        if not (self._is_repeatable and self._launches):
            return None
        check = [f"if {' or '.join(dict.fromkeys(self._obstacles))}:", "    return ordinary(args, kwargs)"]
        unpack = f"{', '.join(self._parameters)}, = {'*args, *kwargs.values()' if has_keywords else 'args'}"
        self._globals["ordinary"] = ordinary
        exec("\n    ".join(["def plan(args, kwargs):", *check, unpack, *self._lines]), self._globals)
        plan: HostCall = self._globals.pop("plan")
        return plan

    def _add_operator(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        is_single = not isinstance(result, tuple | list)
        results = {"": result} if is_single else {f"[{number}]": each for number, each in enumerate(result)}
        # `as_strided` counts from the start of the storage, and arguments of later calls start elsewhere in theirs.
        if operator.custom or operator.name == "as_strided" or _UNREPEATABLE.intersection(operator.call.tags):  # type: ignore[attr-defined]
            raise _Unrepeatable
        if not all(isinstance(each, Tensor) and each.device == self._device for each in results.values()):
            raise _Unrepeatable
        name, owner = f"t{len(self._lines)}", None
        made, self._made = self._made, result if operator.allocates and "device" in operator.parameters else None
        if operator.name == "detach" and args[0] is made:
            # Under a dispatch mode, `torch.empty` and its like return a detached alias. Repeating that costs 2 us.
            name = self._known.pop(id(made)).text
        elif operator.name in _ALLOCATIONS and operator.allocates:
            self._lines.append(f"{name} = {self._allocation(result)}")
        elif operator.allocates or operator.written:
            self._lines.append(f"{name} = {self._call(operator.call, args, kwargs)}")
            # Autocast has already rewritten a recorded operator, and would rewrite a repeated one.
            self._obstacles.append(f"{self._constant(torch.is_autocast_enabled)}({self._device.type!r})")
            self._is_repeatable &= not torch.is_autocast_enabled(self._device.type)
        else:
            source = self._find(args[0])
            name, owner = self._call(operator.call, args, kwargs), source.owner or source
        for index, each in results.items():
            self._known.setdefault(id(each), _Known(each, name + index, owner))

    def _allocation(self, like: Tensor) -> str:
        layout = tuple(like.shape), like.stride(), like.dtype
        if self._in_gate or not like.is_cuda:
            return self._call(torch.empty_strided, layout[:2], {"dtype": like.dtype, "device": like.device})
        return self._call(torch._C._dynamo.guards._empty_strided_cuda, layout, {})  # type: ignore[attr-defined]

    def _add_launch(self, launch: Launch) -> None:
        if launch.needs_scratch or launch.stream != self._place[1]:
            raise _Unrepeatable
        self._launches += 1
        self._obstacles.append(self._constant(launch.hooks))
        argument = partial(self._kernel_argument, by_address=launch.kernel is not None)
        if launch.kernel is None:
            self._lines.append(self._call(launch.run, launch.args, launch.kwargs, argument))
            return
        self._constant(launch.kernel)  # the plan keeps it loaded
        leading = [*map(self._constant, launch.grid), "stream", *map(self._constant, launch.handles)]
        texts = [*leading, *(self._expression(value, argument) for value in launch.args)]
        self._lines.append(f"{self._constant(launch.run)}({', '.join(texts)})")

    def _kernel_argument(self, value: Any, by_address: bool) -> str:
        if isinstance(value, Descriptor):
            return f"*{self._constant(value.arguments_at)}({self._address(self._find(value.base))})"
        if direct_launch.is_descriptor(value):
            return f"{self._constant(direct_launch.descriptor_maker(value))}({self._find(value.base).text})"
        if hasattr(value, "data_ptr"):
            return self._address(self._find(value)) if by_address else self._find(value).text
        return self._scalar(value)

    def _scalar(self, value: Any) -> str:
        """An address that is used as a number would be another one at the next call."""
        may_be_address = isinstance(value, int | float) and value >= _LOWEST_ADDRESS
        if may_be_address and any(_holds(known.tensor, value) for known in self._known.values()):
            raise _Unrepeatable
        return self._constant(value)

    def _address(self, known: _Known) -> str:
        if known.owner is None or not known.tensor.numel():
            return f"{known.text}.data_ptr()"
        return f"{known.owner.text}.data_ptr() + {known.tensor.data_ptr() - known.owner.tensor.data_ptr():d}"

    def _operand(self, value: Any) -> str:
        return self._find(value).text if isinstance(value, Tensor) else self._scalar(value)

    def _result(self, value: Any) -> str:
        return self._scalar(value) if _is_plain(value) else self._find(value).text

    def _call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], leaf: Callable[[Any], str] | None = None
    ) -> str:
        texts = [self._expression(value, leaf or self._operand) for value in args]
        texts += [f"**{self._expression(kwargs, leaf or self._operand)}"] if kwargs else []
        return f"{self._constant(function)}({', '.join(texts)})"

    def _expression(self, value: Any, leaf: Callable[[Any], str]) -> str:
        """Text that builds the same tuples, lists and dicts, with the text from `leaf` for each thing in them."""
        kind = type(value)
        if kind is dict:
            return f"{{{', '.join(f'{self._constant(k)}: {self._expression(v, leaf)}' for k, v in value.items())}}}"
        if not isinstance(value, tuple | list) or kind is torch.Size:
            return leaf(value)
        items = "".join(f"{self._expression(item, leaf)}, " for item in value)
        if kind in (tuple, list):
            return f"({items})" if kind is tuple else f"[{items}]"
        if not hasattr(kind, "_fields"):
            raise _Unrepeatable
        return f"{self._constant(kind)}({items})"

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def _find(self, value: Any) -> _Known:
        """A tensor from anywhere else, such as a global, may be another one at the next call."""
        if id(value) not in self._known:
            raise _Unrepeatable
        return self._known[id(value)]


def _holds(tensor: Tensor, address: float) -> bool:
    if tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    return 0 <= address - storage.data_ptr() <= storage.nbytes()


def _placements(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(each.shape, each.stride(), each.data_ptr()) for each in tensors if each.layout is torch.strided]
