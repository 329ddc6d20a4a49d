"""`tuner.template`, and the callable that it returns."""

import functools
import inspect
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import torch
from torch import is_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tuner.core.dtypes import dtype_name
from tuner.core.errors import NoValidConfig, TunerError
from tuner.core.gpu import Gpu
from tuner.core.settings import config_dir, config_dir_mark
from tuner.core.space import Space, facts_of
from tuner.core.task import Config, Shape, text_of
from tuner.core.template import CELL, Function, HostCall, Template, check_shape, file_of, host_call
from tuner.formats.space import read_space
from tuner.runtime.autograd import Autocast, backward_of, call_with_backward, loses_gradient
from tuner.runtime.calls import KERNELS, Reads, ReadTracker, is_traced, leading_tensor
from tuner.runtime.device import gpu_at
from tuner.runtime.forms import leaves_of
from tuner.runtime.lookup import ExportedConfigs
from tuner.runtime.precompile import precompile

__all__ = ["Kernel", "forget_configs", "leading_tensor", "template"]

# A service that sees a new length with each request must not grow for ever.
_MAX_REMEMBERED = 16384
# Tracking what `shape` reads costs as much as the lookup. Past so many calls, it waits until a new one recurs.
_TRACKED_AT_ONCE = 64
# A value of these types equals no value of another. 1, 1.0 and True are equal, and so are 0.0 and -0.0.
_DISTINCT = frozenset({int, str, type(None), torch.dtype, torch.Size})
_PLAIN = _DISTINCT | {bool, float}
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_UNTRACKED = nullcontext()

_T = TypeVar("_T")
_Key = tuple[Any, ...]
_Given = Mapping[str, Any] | None


class Kernel:
    """A host function that picks its own config."""

    _made: ClassVar[Counter[str]] = Counter()

    def __init__(self, template: Template) -> None:
        functools.update_wrapper(self, template.function)
        self.template, self._function = template, template.function
        parameters = template.signature.parameters.values()
        self._arity = len(parameters) if all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) else -1
        self._exported: dict[tuple[Gpu, str | None], ExportedConfigs] = {}
        self._by_shape: dict[_Key, Config] = {}
        self._by_call: dict[_Key, HostCall | None] = {}
        # The most that `shape` has ever read. Cached launches depend on layouts, whatever it reads.
        self._reads = Reads.LAYOUTS if template.cache_launches else Reads.SIZES
        self._warned_of_gradient = False
        self.autocast: dict[str, Autocast] = {}  # by the kind of device
        # Its name in a compiled graph. It is the same in each run of a program, so that the graph stays cached.
        self._made[template.name] += 1
        self.handle = f"{template.name}#{self._made[template.name]}"
        KERNELS[self.handle] = self

    def __call__(self, *args: Any, config: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from tuner.runtime.compiled import call

            return call(self.handle, args, kwargs, config)
        for place in self.autocast:
            if is_autocast_enabled(place) and (cast := self.autocast[place].cast(self.template, (args, kwargs))):
                with torch.autocast(place, enabled=False):
                    return self(*cast[0], **cast[1], config=config)
        # This is the hot path. A call whose key matches an earlier call's does not even run `shape`.
        facts: list[Any] = [beyond_sizes := self._reads, config_dir_mark() if config is None else repr(config)]
        if kwargs:
            facts += dict, tuple(kwargs)
        value: Any
        requires_grad = False
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) in _TENSORS:
                try:
                    layout = beyond_sizes and (value.stride(), value.data_ptr() % 256)
                    facts += value.shape, value.dtype, value.get_device(), layout
                except RuntimeError:  # it is sparse or nested
                    break
                if value.requires_grad:
                    requires_grad = True
            elif kind in _DISTINCT:
                facts.append(value)
            elif kind in _PLAIN:
                facts += kind, value or repr(value)
            elif kind is tuple and _DISTINCT.issuperset(map(type, value)):
                facts += kind, value
            elif kind is tuple and _PLAIN.issuperset(map(type, value)):
                facts += kind, repr(value)
            else:
                break
        else:
            facts.append(requires_grad := requires_grad and is_grad_enabled())
            host = self._by_call.get(key := tuple(facts)) or self._learn(key, args, kwargs, config)
            return self._call_in_autograd(host, args, kwargs) if requires_grad else host(args, kwargs)
        if is_traced(leading_tensor((*args, *kwargs.values()))):  # by torch.export, or in a compiled backward pass
            from tuner.runtime.compiled import call

            return call(self.handle, args, kwargs, config)
        host = host_call(self._function, self._config(args, kwargs, config))
        if is_grad_enabled() and any(tensor.requires_grad for tensor in leaves_of((args, kwargs))):
            return self._call_in_autograd(host, args, kwargs)
        return host(args, kwargs)

    def _call_in_autograd(self, host: HostCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call in which an argument requires a gradient."""
        template = self.template
        if template.backward is not None:
            arguments = (args, kwargs) if not kwargs and len(args) == self._arity else template.bind(args, kwargs)
            return call_with_backward(template, lambda *args, **kwargs: host(args, kwargs), arguments)
        returned = host(args, kwargs)
        if not self._warned_of_gradient and loses_gradient((args, kwargs), returned):
            self._warned_of_gradient = True
            warnings.warn(
                f"{template.name} has no backward pass, so no gradient reaches its arguments through its result. "
                "Give it one with register_autograd, or call it under torch.no_grad()",
                stacklevel=3,
            )
        return returned

    def register_autograd(
        self, backward: Function, /, *, setup_context: Function | None = None, in_search: bool = True
    ) -> None:
        """Gives the kernel a backward pass, as the method of this name does for a `torch.library` custom op.

        The full gate then also checks the gradients, and a search also tunes the templates that `backward` calls.

        Args:
            backward: takes `ctx` and a gradient for each result, and returns one for each positional argument.
            setup_context: takes `ctx, inputs, output`, and saves on `ctx` what `backward` needs. It also takes
                `keyword_only_inputs` if the host function has such parameters besides `config`.
            in_search: if False, a search keeps to the forward pass, and only `tuner check` checks the gradients.

        Example:
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(output)

            def backward(ctx, dy):
                return softmax_backward(dy, *ctx.saved_tensors)

            softmax.register_autograd(backward, setup_context=setup_context)
        """
        vars(self.template)["backward"] = backward_of(self.template, backward, setup_context, in_search)

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype | Function | None = None) -> None:
        """Under `torch.autocast` for this kind of device, casts the floating arguments before each call.

        They become `cast_inputs` or, if that is None, autocast's own dtype, as for `torch.matmul`. It may also be a
        function of the call's arguments, as `shape` is, which returns the dtype, or None to cast nothing.

        Example:
            linear.register_autocast("cuda")
        """
        self.autocast[device_type] = Autocast(device_type, cast_inputs)

    def __reduce__(self) -> str:
        return self.template.function.__qualname__  # by reference, as a function is pickled

    def config_for(self, *args: Any, **kwargs: Any) -> Config:
        """The config that this call would use: `softmax.config_for(x)` may give `{"BLOCK": 1024, "num_warps": 4}`."""
        return self._config(args, kwargs, None).copy()

    def precompile(
        self,
        shapes: Iterable[Mapping[str, Any]] | None = None,
        dtypes: Sequence[str | torch.dtype] = (),
        device: torch.device | str | int | None = None,
    ) -> list[Config]:
        """Compiles and loads what calls will need, by running the kernel on inputs of its own. Returns the configs.

        Args:
            shapes: those that calls will have, in which a size may be a range. By default, all that were exported.
            dtypes: by default those that were exported, or else the template's.
            device: by default the current card, or the CPU if there is none.

        Example:
            matmul.precompile([{"M": "1..8192", "N": 4096, "K": 4096}], dtypes=["bfloat16"])
        """
        place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
        gpu, names = gpu_at(place), list(map(dtype_name, _listed(dtypes)))
        wanted = [(shape, name) for shape, name in self._exported_for(gpu).shapes() if name in names or not names]
        if shapes is not None:
            if not (names := names or list(dict.fromkeys(name for _, name in wanted)) or list(self.template.dtypes)):
                raise TunerError(f"{self.template.name} has no configs for {gpu.name}, so precompile needs dtypes=")
            listed = [shapes] if isinstance(shapes, Mapping) else shapes
            wanted = [(check_shape(shape), name) for shape in listed for name in names]
        return precompile(self.template, functools.partial(self.choose, gpu=gpu), wanted, place)

    def _learn(self, key: _Key, args: tuple[Any, ...], kwargs: dict[str, Any], given: _Given) -> HostCall:
        """A new call's host function with its config, which is remembered if the key holds all that `shape` read.

        A key starts with the `Reads` that it was made for, and ends with whether the call needs a gradient.
        """
        if key[0] is Reads.MORE or not torch._C._is_torch_function_enabled():  # without it, no read is tracked
            return host_call(self._function, self._config(args, kwargs, given))
        if len(self._by_call) >= _TRACKED_AT_ONCE and key not in self._by_call:
            _remember(self._by_call, key, None)
            return host_call(self._function, self._config(args, kwargs, given))
        host = host_call(self._function, self._config(args, kwargs, given, tracker := ReadTracker()))
        if tracker.reads > key[0]:
            self._reads = tracker.reads
            return host
        # Without a backward pass, autograd follows the host function's own operators, so it has to run.
        if self.template.cache_launches and (self.template.backward is not None or not key[-1]):
            from tuner.backends.launch_cache import cached

            host = cached(host, functools.partial(self._by_call.__setitem__, key))
        _remember(self._by_call, key, host)
        return host

    def _config(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: _Given,
        tracker: AbstractContextManager[Any] = _UNTRACKED,
    ) -> Config:
        if kwargs or len(args) != self._arity:
            args, kwargs = self.template.bind(args, kwargs)
        with tracker:
            shape = self.template.shape(*args, **kwargs)
        tensor = leading_tensor((*args, *kwargs.values()))
        key = (tensor.dtype, tensor.device, config_dir_mark(), repr(given), *shape.items(), *map(type, shape.values()))
        if (config := self._by_shape.get(key)) is None:
            config = self.choose(check_shape(shape), tensor.dtype, gpu_at(tensor.device), given)
            _remember(self._by_shape, key, config)
        return config

    def choose(self, shape: Shape, dtype: torch.dtype, gpu: Gpu, given: Mapping[str, Any] | None = None) -> Config:
        """The given config, else an exported one, else the default; whichever it is obeys the rules."""
        template, name = self.template, str(dtype).removeprefix("torch.")
        if given is None:
            index = self._exported_for(gpu).index(shape, name)
            if config := index.choose(shape):
                return config
            config = template.default_for(shape, dtype, gpu)
            rule = index.rules.broken(config, shape)
        else:
            config = dict(given)
            rule = template.space.for_arch(gpu.arch).broken_rule(config, facts_of(shape, name, gpu))
        if rule:
            which = "no exported config fits, and the default" if given is None else "the config"
            raise NoValidConfig(f"{template.name} at {text_of(shape)}: {which} {text_of(config)} breaks {rule!r}")
        return config

    def _exported_for(self, gpu: Gpu) -> ExportedConfigs:
        if (exported := self._exported.get(key := (gpu, config_dir()))) is None:
            exported = self._exported[key] = ExportedConfigs(self.template, gpu)
        return exported


def forget_configs() -> None:
    """Makes every kernel of this process read its config files again at its next call.

    A template from a notebook is also hashed again, since a later cell may have changed what it uses.
    """
    for kernel in list(KERNELS.values()):
        kernel._exported, kernel._by_shape, kernel._by_call = {}, {}, {}
        if kernel.template.file.name == CELL:
            for name in ("reach", "source", "harness"):
                vars(kernel.template).pop(name, None)


def _remember(known: dict[_Key, _T], key: _Key, value: _T) -> None:
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    known[key] = value


def template(
    *,
    space: Mapping[str, Iterable[Any]] | str | os.PathLike[str],
    default: Mapping[str, Any] | Function,
    shape: Function,
    inputs: Function,
    reference: Function,
    rules: Sequence[str] = (),
    name: str | None = None,
    shapes: Sequence[Mapping[str, Any]] | str | os.PathLike[str] = (),
    dtypes: Sequence[str | torch.dtype] = (),
    exact: Sequence[str] = (),
    baseline: Function | None = None,
    baseline_name: str | None = None,
    compare: Function | None = None,
    vary: Sequence[str | int] | None = None,
    flops: Function | None = None,
    features: Mapping[str, str] | None = None,
    outputs: Function | None = None,
    cache_launches: bool = False,
) -> Callable[[Function], Kernel]:
    """Make a host function tunable. It takes its config as the keyword argument `config`.

    Args:
        space: each parameter's values, or the path of a TOML file. Paths are relative to the function's file.
        default: the config to use when none is exported, or a function of the dimensions (and `dtype`, `gpu`).
        shape: maps a call's arguments to its dimensions: integers, booleans and strings.
        inputs: maps the dimensions, `dtype` and `device` to a tuple of arguments or a dict of keywords.
        reference: computes the right result from a call's arguments.
        rules: conditions that a config must meet, such as `"BLOCK >= N"`.
        name: the kernel's name, if not the function's.
        shapes: what to tune when no shape is given, or the path of a study.
        dtypes: what to tune when no dtype is given.
        exact: dimensions for which a config never serves another value.
        baseline: what to beat, if not the reference.
        baseline_name: what tables and charts call that, such as `"cuBLAS"`.
        compare: judges `(got, expected)` in place of the built-in tolerance.
        vary: the arguments that the gate may rescale, if not all the floating ones.
        flops: maps the dimensions to the floating-point operations of one call.
        features: derived numbers that help the sampler, written as rules are.
        outputs: stands in for the reference while `torch.compile` traces a call, if that reads tensor values.
        cache_launches: lets a call like earlier ones skip the host function, and repeat its allocations, torch
            operators and Triton launches. The function must do nothing else, and depend only on its arguments.

    Example:
        @tuner.template(
            space={"BLOCK": [256, 1024], "num_warps": [2, 4]},
            default={"BLOCK": 256, "num_warps": 4},
            shape=lambda x: {"n": len(x)},
            inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),
            reference=lambda x: 2 * x,
        )
        def double(x, *, config):
            y = torch.empty_like(x)
            _double[(triton.cdiv(len(x), config["BLOCK"]),)](x, y, len(x), **config)
            return y
    """

    def decorate(function: Function) -> Kernel:
        title = name or function.__name__
        if "config" not in inspect.signature(function).parameters:
            raise TunerError(
                f"{title} must take its config as a keyword argument: def {function.__name__}(..., *, config)"
            )
        for role, given in {"shape": shape, "inputs": inputs, "reference": reference}.items():
            if not callable(given):
                raise TunerError(f"the {role} of {title} must be a function, not {given!r}")
        if not isinstance(baseline_name, str | None):
            raise TunerError(f"the baseline_name of {title} must be text, not {baseline_name!r}")
        folder = file_of(function).parent
        declared = read_space(folder / space) if isinstance(space, str | os.PathLike) else Space.parse(space)
        if not declared.values:
            raise TunerError(f"the space of {title} is empty: it has no parameters")
        made = Template(
            name=title,
            function=function,
            space=declared.merged(Space.parse({}, rules, features)),
            default=dict(default) if isinstance(default, Mapping) else default,
            shape=shape,
            inputs=inputs,
            reference=reference,
            shapes=folder / shapes if isinstance(shapes, str | os.PathLike) else tuple(map(check_shape, shapes)),
            dtypes=tuple(map(dtype_name, _listed(dtypes))),
            exact=_listed(exact),
            baseline=baseline,
            baseline_name=baseline_name,
            compare=compare,
            vary=None if vary is None else _listed(vary),
            flops=flops,
            outputs=outputs,
            cache_launches=bool(cache_launches),
        )
        return Kernel(made)

    return decorate


def _listed(items: Any) -> tuple[Any, ...]:
    return (items,) if isinstance(items, str | torch.dtype) else tuple(items)
