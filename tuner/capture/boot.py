"""Hooks a Python process as it starts. A session copies this file to a `sitecustomize.py` on `PYTHONPATH`.

Every Python that the program starts runs it, of whatever version and whether or not it has this package, so it
needs only the standard library, and does nothing more until Triton is imported.
"""

import json
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

SETTINGS = "session.json"
TRITON, INDUCTOR = "triton", "torch._inductor.runtime.triton_heuristics"
_WORKER = "tuner.bench.workers.forkserver"  # a search that the program starts must measure the configs that it is given


class Watcher:
    """Hooks each of the two modules right after it is imported."""

    def __init__(self, folder: str, settings: "dict[str, dict[str, str]]") -> None:
        self.tuner_session = folder
        self._settings = settings
        self._finding = False

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name not in (TRITON, INDUCTOR) or self._finding:
            return None
        self._finding = True  # imports hold a lock around this
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module):  # type: ignore[no-untyped-def]
            execute(module)
            if module.__name__ == name:
                self.hook(name)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def hook(self, name: str) -> None:
        try:
            for package, folder in self._settings["packages"].items():
                if package not in sys.modules and find_spec(package) is None:  # the program has its own environment
                    _run(PathFinder.find_spec(package, [folder]))
            import_module("tuner.capture.hooks").install(sys.modules[name], self.tuner_session, self._settings)
        except Exception as error:
            print(f"tuner: cannot hook {name} in {sys.executable}: {error!r}", file=sys.stderr)


def active_session() -> "str | None":
    """The folder of the session that this process is part of. Sessions may nest, and the innermost counts."""
    return next((finder.tuner_session for finder in sys.meta_path if hasattr(finder, "tuner_session")), None)


def join(folder: str) -> None:
    with open(os.path.join(folder, SETTINGS)) as file:  # noqa: PTH118, PTH123 (pathlib would slow every start)
        watcher = Watcher(folder, json.load(file))
    sys.meta_path.insert(0, watcher)
    for name in (TRITON, INDUCTOR):
        if name in sys.modules:
            watcher.hook(name)


def _run(spec) -> None:  # type: ignore[no-untyped-def]
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120
    if active_session() is None and _WORKER not in getattr(sys, "orig_argv", ()):
        join(folder)
    theirs = PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(folder) + 1 :])
    if theirs is not None and theirs.loader is not None:
        _run(theirs)


if __name__ == "sitecustomize":
    _start()
