"""Loading the template that a target names."""

import importlib.util
import inspect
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
from tuner.runtime.calls import KERNELS
from tuner.runtime.kernel import Kernel
from tuner.workload.kernel_target import builtin_kernels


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
    if _is_pickle(place):
        with users_code(f"cannot load {name} in a worker process"):
            pickled, others = _unpickled(place)
        return others.get(name, pickled)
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


def target_beside(target: str, kernel: Kernel) -> str | None:
    """A target for another kernel that the code of this target has loaded, if a worker can find it by name."""
    place, template = target.rpartition(":")[0], kernel.template
    if kernel is load(target):
        return target
    if builtin_kernels().get(template.name) == template.identity:
        return template.identity
    if _is_pickle(place) and _unpickled(place)[1].get(template.name) is kernel:
        return f"{place}:{template.name}"
    variables = inspect.unwrap(template.function).__globals__
    if not any(value is kernel for value in variables.values()):
        return None
    return template.identity if template.function.__module__ == place else f"{template.file}:{template.name}"


def _is_pickle(place: str) -> bool:
    return place.endswith(".pickle") and Path(place).is_absolute()


@cache
def _unpickled(path: str) -> tuple[Kernel, dict[str, Kernel]]:
    """The pickled kernel, and by name the others that came with it."""
    sys.path.append(str(Path.cwd()))  # where a cluster's node has unpacked the user's modules
    before = set(KERNELS)
    pickled: Kernel = pickle.loads(Path(path).read_bytes())
    others = [kernel for handle, kernel in KERNELS.items() if handle not in before and kernel is not pickled]
    return pickled, {kernel.template.name: kernel for kernel in others}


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
