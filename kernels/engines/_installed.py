"""An installed engine's modules, checked against the calls that the templates make."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import tuner


@dataclass(frozen=True)
class Engine:
    package: str
    title: str
    release: str  # whose calls the templates make

    def dimensions(self) -> dict[str, str]:
        """Part of every shape, so that no trial or winner of one version counts for another."""
        return {"engine": self.package, "version": _version(self)}

    def module(self, name: str, **calls: str | None) -> Any:
        """The module. Each of `calls` names a function, and the parameters that it will be given, or None."""
        return _module(self, name, tuple(calls.items()))


@cache
def _version(engine: Engine) -> str:
    if find_spec(engine.package) is None:
        raise tuner.TunerError(
            f"{engine.title} is not installed. Run tuner in the environment that serves the model, "
            f"or: pip install {engine.package}=={engine.release}"
        )
    try:
        return metadata.version(engine.package)
    except metadata.PackageNotFoundError:  # a checkout on the path
        return "unknown"


@cache
def _module(engine: Engine, name: str, calls: tuple[tuple[str, str | None], ...]) -> ModuleType:
    installed, path = f"{engine.title} {_version(engine)}", f"{engine.package}.{name}"
    advice = f"tuner makes the calls of {engine.title} {engine.release}"
    try:
        module = import_module(path)
    except Exception as error:
        raise tuner.TunerError(f"cannot import {path} of {installed}: {error}; {advice}") from None
    for function, parameters in calls:
        if not callable(found := getattr(module, function, None)):
            raise tuner.TunerError(f"{installed} has no {path}.{function}; {advice}")
        try:
            if parameters is not None:
                inspect.signature(found).bind(**dict.fromkeys(parameters.split()))
        except TypeError as error:
            raise tuner.TunerError(f"{function} of {installed} has other parameters ({error}); {advice}") from None
    return module


@contextmanager
def replaced(module: ModuleType, **functions: object) -> Iterator[None]:
    """For functions that an engine calls with no way to pass their results in."""
    originals = {name: getattr(module, name) for name in functions}
    vars(module).update(functions)
    try:
        yield
    finally:
        vars(module).update(originals)


def six_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Of an engine's config, with Triton's own launch options where it has none."""
    tiles = {name: config[name] for name in ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")}
    return tiles | {"num_warps": config.get("num_warps", 4), "num_stages": config.get("num_stages", 3)}


def nearest(configs: dict[int, dict[str, Any]], tokens: int) -> dict[str, Any]:
    """The entry of a config file that both engines choose."""
    return configs[min(configs, key=lambda key: abs(key - tokens))]
