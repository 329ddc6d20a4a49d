"""Connects a program's launches to the recorder or the pinner.

This is imported while Triton is, perhaps from inside `import torch`, so all other imports wait for the first launch.
"""

import functools
import os
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tuner.backends import launch_hooks
from tuner.backends.launch_hooks import Route, RouteMaker, Run
from tuner.capture.host import entry

_handlers: list[Any] = []  # this process's recorder or pinner, once it has launched a kernel


def install(module: ModuleType, folder: str, settings: dict[str, Any]) -> None:
    """Hooks `triton`, or the module of Inductor's that holds its autotuner."""

    def through(site_module: str, site_class: str) -> RouteMaker:
        return functools.partial(_route, site_module, site_class, Path(folder), settings)

    if module.__name__ == "triton":
        launch_hooks.intercept_triton(through("triton_sites", "PlainSite"), through("triton_sites", "AutotunedSite"))
        # A child writes an event log of its own.
        os.register_at_fork(after_in_child=_forget)
        watch_functions(folder, settings)
    else:
        launch_hooks.intercept(module.CachingAutotuner, through("inductor_site", "site_of"))
        import_module("tuner.backends.inductor_shortcuts").install(module.CachingAutotuner)


def watch_functions(folder: str, settings: dict[str, Any]) -> None:
    """Intercepts the calls of host functions: where launches are recorded all, and else those that may have pins."""
    _forget()
    if "capture" in settings:
        names, wanted = None, not settings.get("launches_only")
    else:
        places = (place for each in settings["pins"]["folders"] for place in Path(each).glob("*/"))
        names = None if settings["pins"].get("misses") else {place.name.partition("-")[0] for place in places}
        wanted = names != set()
    if wanted:
        entry.watch(lambda *function: _handler(Path(folder), settings).route_calls(*function), names)


def _forget() -> None:
    _handlers.clear()
    launch_hooks.forget_routes()
    entry.forget_routes()


def _route(site_module: str, site_class: str, folder: Path, settings: dict[str, Any], kernel: Any, run: Run) -> Route:
    site = getattr(import_module(f"tuner.capture.{site_module}"), site_class)(kernel, run)
    route: Route = _handler(folder, settings).route(site)
    return route


def _handler(folder: Path, settings: dict[str, Any]) -> Any:
    if not _handlers and "capture" in settings:
        _handlers.append(import_module("tuner.capture.record.recorder").Recorder(folder, **settings["capture"]))
    elif not _handlers and "proof" in settings:
        _handlers.append(import_module("tuner.capture.proof.prover").Prover(folder, **settings["pins"]))
    elif not _handlers:
        _handlers.append(import_module("tuner.capture.pin.pinner").Pinner(folder, **settings["pins"]))
    return _handlers[0]
