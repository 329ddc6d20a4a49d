"""A capture's folder: `capture.json` lists the launches, and `data/` holds their bytes."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from tuner.core.dtypes import ITEMSIZE
from tuner.core.errors import TunerError, choices
from tuner.core.files import check_format, read_text, write_atomically
from tuner.core.task import Config, Shape, Value

FORMAT = 1
SUFFIX = ".capture"
INDEX = "capture.json"
DATA = "data"
# Starts the identity of a captured template. No module can have such a name.
CAPTURED = "captured-from."
INDUCTOR = "inductor"  # the module of a kernel that it generated
_MAX_BYTES = 256 * 2**20
_COUNTS = ("storage", "storages", "stride", "offset", "count", "time_us")


@dataclass(frozen=True)
class View:
    """A tensor argument. Arguments that alias each other name the same storage."""

    storage: int
    dtype: str
    shape: list[int]
    stride: list[int]
    offset: int


@dataclass(frozen=True)
class Recording:
    """What it takes to launch again."""

    recipe: str  # the file with the kernel's code, its grid and its other arguments
    storages: list[tuple[str, int]]  # each one's file and size
    views: dict[str, View]
    default: Config  # what the program ran
    authors: list[Config]
    constants: Config  # the `constexpr` arguments that the host code gave


@dataclass(frozen=True)
class Launch:
    shape: Shape
    dtype: str
    count: int
    time_us: float | None = None  # of one
    recording: Recording | None = None
    reason: str | None = None  # why there is no recording

    @property
    def total_us(self) -> float:
        return self.count * (self.time_us or 0.0)


@dataclass(frozen=True)
class CapturedKernel:
    name: str  # the function's, with a piece of `source` if the capture has a namesake
    module: str
    source: str
    launches: list[Launch]  # hottest first
    values: dict[str, list[Value]] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)

    @property
    def identity(self) -> str:
        return f"{CAPTURED}{self.module}:{self.name}"

    @property
    def recorded(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.recording]


@dataclass(frozen=True)
class Capture:
    python: str  # its version: a recipe holds bytecode
    path: list[str]  # the program's `sys.path`, for what a recipe holds by name
    kernels: list[CapturedKernel]  # hottest first

    def kernel(self, name: str) -> CapturedKernel:
        for kernel in self.kernels:
            if kernel.name == name:
                return kernel
        raise TunerError(
            f"the capture has no kernel {name!r:.80}; {choices(name[:80], (k.name for k in self.kernels))}"
        )


def split_target(target: str) -> tuple[str, str | None] | None:
    """The folder and the kernel of `NAME.capture[:kernel]`, or None for any other target."""
    if target.rstrip("/").endswith(SUFFIX):
        return target, None
    place, _, name = target.rpartition(":")
    # `package.capture:name` may be a module's template.
    return (place, name) if place.rstrip("/").endswith(SUFFIX) and Path(place).expanduser().is_dir() else None


def read_capture(folder: Path) -> Capture:
    path = folder / INDEX
    if not path.is_file():
        problem = (
            f"{folder} is not a capture: it has no {INDEX}" if folder.exists() else f"there is no capture {folder}"
        )
        raise TunerError(f"{problem}. To make one: tuner capture -o NAME{SUFFIX} -- COMMAND")
    return _parse(path, read_text(path, _MAX_BYTES))


@lru_cache(maxsize=1)  # a worker reads it once for each kernel
def _parse(path: Path, text: str) -> Capture:
    try:
        data = json.loads(text)
        check_format(path, data.get("format"), FORMAT)
        kernels = [
            CapturedKernel(k["name"], k["module"], k["source"], [*map(_launch, k["launches"])], k["values"], k["rules"])
            for k in data["kernels"]
        ]
        capture = Capture(data["python"], data["path"], kernels)
        _check(capture, Capture, INDEX)
        return capture
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise TunerError(f"{path} is damaged ({type(error).__name__}: {error}); capture the program again") from None


def write_capture(folder: Path, capture: Capture) -> None:
    write_atomically(folder / INDEX, json.dumps({"format": FORMAT, **asdict(capture)}).encode())


def recording_from(data: dict[str, Any]) -> Recording:
    views = {
        label: View(view["storage"], view["dtype"], view["shape"], view["stride"], view["offset"])
        for label, view in data["views"].items()
    }
    storages = [(file, size) for file, size in data["storages"]]
    return Recording(data["recipe"], storages, views, data["default"], data["authors"], data["constants"])


def _check(value: Any, kind: Any, name: str) -> None:
    """Holds what was read to the annotations, so that a wrong value is named here and fails nothing later."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if not isinstance(value, kind if origin is UnionType else origin):
        raise TypeError(f"{name} is {value!r:.60}")
    if is_dataclass(value):
        for member in fields(value):
            _check(getattr(value, member.name), member.type, member.name)
    elif origin is tuple:
        for item, part in zip(value, parts, strict=True):
            _check(item, part, name)
    elif origin in (list, dict):
        for item in value.values() if origin is dict else value:
            _check(item, parts[-1], name)
    for fault in _faults(value, name):
        raise ValueError(fault)


def _faults(value: Any, name: str) -> Iterator[str]:
    """What is wrong with a value of the right type."""
    if name in _COUNTS and isinstance(value, int | float) and (type(value) is bool or not 0 <= value < 2**63):
        yield f"{name} is {value!r:.60}"
    elif isinstance(value, Capture) and len({kernel.name for kernel in value.kernels}) < len(value.kernels):
        yield "two kernels have one name"
    elif isinstance(value, CapturedKernel):
        if not value.name or not value.name.isprintable():
            yield f"name is {value.name!r:.60}"
        if not value.launches:
            yield f"{value.name} has no launch"
        if len({launch.shape["id"] for launch in value.recorded}) < len(value.recorded):
            yield f"two shapes of {value.name} have one id"
    elif isinstance(value, Launch) and value.recording:
        if "id" not in value.shape:
            yield "a shape has no id"
        if not isinstance(value.shape["id"], str):
            yield f"id is {value.shape['id']!r:.60}"
        if value.dtype not in ITEMSIZE.keys() & {view.dtype for view in value.recording.views.values()}:
            yield f"dtype is {value.dtype!r:.60}, which none of its tensors has"
    elif isinstance(value, Recording):
        for file in (value.recipe, *(file for file, _ in value.storages)):
            if not re.fullmatch(r"[0-9a-f]+", file):
                yield f"a data file is named {file!r:.60}"
        for view in value.views.values():
            if view.storage >= len(value.storages):
                yield "a tensor has no storage"
            if len(view.shape) != len(view.stride) or any(type(size) is bool or size < 0 for size in view.shape):
                yield f"a tensor has the shape {view.shape!r:.60} and the strides {view.stride!r:.60}"


def _launch(data: dict[str, Any]) -> Launch:
    recording = data["recording"] and recording_from(data["recording"])
    time_us = None if data["time_us"] is None else float(data["time_us"])
    return Launch(data["shape"], data["dtype"], data["count"], time_us, recording, data["reason"])
