"""Loading the template that a target names."""

import importlib.util
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tuner.capture.replay.template import Captured
from tuner.core.errors import TunerError, choices, summary
from tuner.core.template import module_name
from tuner.formats.capture import CAPTURED, SUFFIX, split_target
from tuner.runtime.kernel import Kernel


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turns an exception into one line that says what was being done, and where it was raised."""
    try:
        yield
    except TunerError as error:
        raise TunerError(f"{doing}: {error}") from None
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise TunerError(f"{doing}: {summary(error)}{place}") from None


def _is_users(file: str) -> bool:
    return not file.startswith(("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])))


@cache
def load(target: str) -> Kernel | Captured:
    """`target` is `module:name`, or an absolute `file.py:name`, `NAME.capture:name` or `NAME.pickle:name`."""
    place, _, name = target.rpartition(":")
    if place.startswith(CAPTURED):
        raise TunerError(f"{name} was captured from a program, and only its capture can run it: name NAME{SUFFIX}")
    if split_target(target):
        return Captured(Path(place), name)
    if place.endswith(".pickle") and Path(place).is_absolute():
        with users_code(f"cannot load {name} in a worker process"):
            sys.path.append(str(Path.cwd()))  # where a cluster's node has unpacked the user's modules
            kernel: Kernel = pickle.loads(Path(place).read_bytes())
        return kernel
    with users_code(f"cannot import {place}"):
        if place.endswith(".py"):
            module = _import_file(Path(place))
        else:
            sys.path.append(str(Path.cwd()))
            module = import_module(place)
        getattr(module, name, None)  # a package may load its kernels on first use
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    kernels = {kernel.template.name: kernel for kernel in kernels.values()} | kernels
    if found := kernels.get(name):
        if any(k is not found and k.template.identity == found.template.identity for k in kernels.values()):
            raise TunerError(f"two templates in {place} are named {found.template.name}; give one another `name=`")
        return found
    if name in vars(module):
        raise TunerError(f"{name} in {place} is not a template; decorate its host function with @tuner.template")
    raise TunerError(f"{place} has no template {name}; {choices(name, kernels)}")


def _import_file(path: Path) -> ModuleType:
    root, name = module_name(path)
    sys.path.insert(0, str(root))  # as running it would: it may import its neighbours
    if (root / path.name) != path:
        return import_module(name)  # part of a package, so its relative imports need the parents
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)  # a file called select.py must not displace the real one
    spec.loader.exec_module(module)
    return module
