"""A host function, with everything that is needed to tune it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, choices
from tuner.core.gpu import Gpu
from tuner.core.source_hash import Reach, is_interactive, reach_of, source_hash
from tuner.core.space import Space, check_value
from tuner.core.task import Config, Shape

Function = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
HostCall = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # the host function with its config, given `Arguments`
RESERVED = ("config", "dtype", "device")
CELL = "<cell>"  # stands for the file of a template that was defined in a notebook or at a prompt


@dataclass(frozen=True)
class Backward:
    """What `register_autograd` was given."""

    function: Function
    setup_context: Function | None
    setup_parameters: dict[str, str]  # its name for each of `ctx`, `inputs`, `keyword_only_inputs` and `output`
    in_search: bool = True  # whether a search of the template checks it, and tunes the templates that it calls


@dataclass(frozen=True)
class Template:
    """See `tuner.template` for the fields."""

    name: str
    function: Function
    space: Space
    default: Config | Function
    shape: Function
    inputs: Function
    reference: Function
    shapes: tuple[Shape, ...] | Path = ()
    dtypes: tuple[str, ...] = ()
    exact: tuple[str, ...] = ()
    baseline: Function | None = None
    compare: Function | None = None
    vary: tuple[str | int, ...] | None = None
    flops: Function | None = None
    outputs: Function | None = None
    backward: Backward | None = None  # in neither hash, so that registering one leaves configs and trials valid
    baseline_name: str | None = None
    cache_launches: bool = False
    # Only a captured kernel has these. Each takes the dimensions that it names.
    first: Function | None = None  # the configs to try before any proposal
    first_are_authors: bool = False  # and not guesses
    prune: Function | None = None  # those of `configs` that may run, or None for all

    def __post_init__(self) -> None:
        if is_interactive(self.function):
            vars(self)["file"] = file_of(self.function)  # now, since the working folder may change

    @cached_property
    def file(self) -> Path:
        return file_of(self.function)

    @cached_property
    def identity(self) -> str:
        """`module:name`, the same whether the file is imported or run as a script."""
        module = self.function.__module__
        if module == "__main__" and self.file.name != CELL:
            module = module_name(self.file)[1]
        return f"{module}:{self.name}"

    @cached_property
    def reach(self) -> Reach:
        return reach_of(self.function)

    @cached_property
    def source(self) -> str:
        return self.reach.hash

    @cached_property
    def harness(self) -> str:
        """Changes when a config's verdict might, although the kernel is the same."""
        return source_hash(self.inputs, self.reference, self.compare, self.vary, self.exact)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The host function's, without `config`."""
        whole = inspect.signature(self.function)
        return whole.replace(parameters=[p for p in whole.parameters.values() if p.name != "config"])

    @cached_property
    def settable(self) -> frozenset[str] | None:
        """The dimensions that `inputs` takes, or None if it takes any. The others follow from these."""
        parameters = inspect.signature(self.inputs).parameters
        return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """A call's arguments with defaults applied, as `shape` and `reference` get them."""
        if not kwargs and (defaults := self._defaults.get(len(args))):
            return (*args, *defaults[0]), dict(defaults[1])
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if not kwargs:
            self._defaults[len(args)] = bound.args[len(args) :], bound.kwargs
        return bound.args, bound.kwargs

    @cached_property
    def _defaults(self) -> dict[int, Arguments]:
        """What completes a call with so many positional arguments. `Signature.bind` takes 15 us."""
        return {}

    def make_inputs(self, shape: Shape, dtype: Any, device: Any) -> Arguments:
        """Bound arguments for one call at this shape. The caller seeds torch."""
        made = call_with(self.inputs, {**shape, "dtype": dtype, "device": device}, "inputs")
        if isinstance(made, Mapping):
            return self.bind((), dict(made))
        if not isinstance(made, tuple | list):
            raise TunerError(f"inputs must return a tuple of arguments or a dict, not a {type(made).__name__}")
        return self.bind(tuple(made), {})

    def shape_of(self, arguments: Arguments) -> Shape:
        return check_shape(self.shape(*arguments[0], **arguments[1]))

    @cached_property
    def _default_signature(self) -> inspect.Signature | None:
        """Kept, since a call at a new shape with no exported config waits for the default."""
        return inspect.signature(self.default) if callable(self.default) else None

    def default_for(self, shape: Shape, dtype: Any, gpu: Gpu) -> Config:
        config = self.default
        if callable(config):
            config = call_with(config, {"gpu": gpu, **shape, "dtype": dtype}, "default", self._default_signature)
        if not isinstance(config, Mapping):
            raise TunerError(f"the default of {self.name} must be a dict, not {config!r}")
        for name in self.space.values.keys() - config.keys():
            raise TunerError(f"the default of {self.name} has no value for {name}")
        return {name: check_value(name, value) for name, value in config.items()}


def file_of(function: Function) -> Path:
    """The file that defines a function, beside which its space and its configs are found."""
    return Path.cwd() / CELL if is_interactive(function) else Path(inspect.getfile(inspect.unwrap(function))).resolve()


def host_call(function: Function, config: Config) -> HostCall:
    return lambda args, kwargs: function(*args, **kwargs, config=config.copy())  # host functions often pop from it


def call_with(
    function: Function, offered: Mapping[str, Any], role: str, signature: inspect.Signature | None = None
) -> Any:
    """Call a user's function with those of the offered keywords that it takes."""
    parameters = (signature or inspect.signature(function)).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    missing = [name for name, p in named.items() if p.default is p.empty and name not in offered]
    if missing:
        given = [name for name in offered if name not in RESERVED]
        for name in given:
            if name not in named and role == "inputs":
                raise TunerError(f"unknown dimension {name}; {choices(name, [n for n in named if n not in RESERVED])}")
        raise TunerError(f"the shape lacks {', '.join(missing)}, which `{role}` needs")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return function(**{k: v for k, v in offered.items() if k in named or (takes_all and not isinstance(v, Gpu))})


def check_shape(shape: Any) -> Shape:
    if not isinstance(shape, Mapping):
        raise TunerError(f"a shape must be a dict of dimensions, not {shape!r}")
    checked: Shape = {}
    for name, value in shape.items():
        if not isinstance(name, str) or name in RESERVED:
            raise TunerError(f"{name!r} cannot name a dimension; {', '.join(RESERVED)} are reserved")
        if not isinstance(value, (int, str, Integral)):
            raise TunerError(f"dimension {name} is {value!r}; a shape holds integers, booleans and strings")
        checked[name] = value if isinstance(value, (bool, str)) else int(value)
    return checked


def module_name(file: Path) -> tuple[Path, str]:
    """The folder from which a file is imported, and its dotted name from there."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts)
