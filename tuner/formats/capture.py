"""A capture's folder: `capture.json` lists the launches, and `data/` holds their bytes."""

import json
import re
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from tuner.core.dtypes import ITEMSIZE
from tuner.core.errors import TunerError, choices
from tuner.core.files import check_format, read_text, write_atomically
from tuner.core.task import Config, Key, Shape, Value, key_of, text_of

FORMAT = 2  # a capture with no sampled storage is written as format 1
SUFFIX = ".capture"
INDEX = "capture.json"
DATA = "data"
CHANGES = "changes.md"  # what the last search changed in host functions
# Starts the identity of a captured template. No module can have such a name.
CAPTURED = "captured-from."
INDUCTOR = "inductor"  # the module of a kernel that it generated
# With the values that Triton takes when it is given none.
LAUNCH_OPTIONS: Config = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}
_MAX_BYTES = 256 * 2**20


class _NotNegative:
    """Tells pydantic to take only a number from 0 to 2^63. It needs no import, which a pinned program would pay for."""

    @staticmethod
    def __get_pydantic_core_schema__(source: type, handler: Any) -> Any:
        return handler(source) | {"strict": True, "ge": 0, "le": 2**63 - 1}


_Count = Annotated[int, _NotNegative]


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


@dataclass(frozen=True)
class View:
    """A tensor argument. Arguments that alias each other name the same storage."""

    storage: _Count
    dtype: str
    shape: list[_Count]
    stride: list[_Count]
    offset: _Count

    def __post_init__(self) -> None:
        fault = f"a tensor has the shape {self.shape!r:.60} and the strides {self.stride!r:.60}"
        _require(len(self.shape) == len(self.stride), fault)


@dataclass(frozen=True)
class Call:
    """What may vary in one call of a host function. docs/host-functions.md says what the names mean."""

    launches: dict[str, _Count]  # how often it makes each, by the kernel's `source`, a hyphen and the launch's `id`
    values: dict[str, list[Value]]
    rules: list[str]
    places: dict[str, str]  # `file:line` of every name that a space may hold
    tiles: list[str]  # the names that a search of the launches alone could not vary
    kept: dict[str, str]  # why each of the other tiles stays
    required: list[str]  # without a value for these, an autotuner would run
    ambiguous: dict[str, list[str]]  # keywords of several kernels, with the names to use for them
    families: list[str] = field(default_factory=list)  # of its launches, each after its kernel's `source` and a hyphen


@dataclass(frozen=True)
class Recording:
    """What it takes to launch again, or to call a host function again."""

    recipe: str  # the file with the kernel's code, its grid and its other arguments
    storages: list[tuple[str, _Count]]  # each one's file and size
    views: dict[str, View]
    default: Config  # what the program ran
    authors: list[Config]  # of a call, the changes to try first
    constants: Config  # the `constexpr` arguments that the host code gave; of a call, the value of every name
    call: Call | None = None
    sampled: list[_Count] = field(default_factory=list)  # the storages whose files hold only a sample of their values

    @property
    def files(self) -> list[str]:
        return [self.recipe, *(file for file, _ in self.storages)]

    def __post_init__(self) -> None:
        for file in self.files:
            _require(re.fullmatch(r"[0-9a-f]+", file), f"a data file is named {file!r:.60}")
        _require(all(view.storage < len(self.storages) for view in self.views.values()), "a tensor has no storage")
        _require({view.storage for view in self.views.values()} >= {*self.sampled}, "a sample has no tensor")


@dataclass(frozen=True)
class Launch:
    shape: Shape
    dtype: str
    count: _Count
    time_us: Annotated[float, _NotNegative] | None = None  # of one launch
    recording: Recording | None = None
    reason: str | None = None  # why there is no recording
    family: str | None = None  # equal for launches that differ only in their sizes
    sizes: list[int] = field(default_factory=list)
    seeded_id: str | None = None  # if the shape stands for any seed, its first launch's id with the seeds' values in it

    @property
    def seeded_ids(self) -> set[str]:
        """Those that an older pin of this launch may have. Version 0.1.0's has no hash of the globals."""
        return {self.seeded_id, self.seeded_id.partition("-")[0]} if self.seeded_id else set()

    def __post_init__(self) -> None:
        if self.recording:
            _require("id" in self.shape, "a shape has no id")
            _require(isinstance(self.shape["id"], str), f"id is {self.shape['id']!r:.60}")
            known = ITEMSIZE.keys() & {view.dtype for view in self.recording.views.values()}
            _require(self.dtype in known, f"dtype is {self.dtype!r:.60}, which none of its tensors has")

    @property
    def call(self) -> Call | None:
        return self.recording.call if self.recording else None

    @property
    def total_us(self) -> float:
        return self.count * (self.time_us or 0.0)


@dataclass(frozen=True)
class CapturedKernel:
    """A kernel with its launches, or a host function with its calls."""

    name: str  # the function's, with a piece of `source` if another kernel has the same
    module: str
    source: str
    launches: list[Launch]  # hottest first
    values: dict[str, list[Value]] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        _require(self.name and self.name.isprintable(), f"name is {self.name!r:.60}")
        _require(self.launches, f"{self.name} has no launch")
        ids = {launch.shape["id"] for launch in self.recorded}
        _require(len(ids) == len(self.recorded), f"two shapes of {self.name} have one id")

    @property
    def identity(self) -> str:
        return f"{CAPTURED}{self.module}:{self.name}"

    @property
    def autotunes(self) -> bool:
        """Whether an autotuner of its author's would time several configs, if it had no pin."""
        recordings = (launch.recording for launch in self.launches if launch.recording and self.module != INDUCTOR)
        return any(each.call.required if each.call else each.authors[1:] for each in recordings)

    @property
    def recorded(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.recording]


@dataclass(frozen=True)
class Capture:
    python: str  # its version: a recipe holds bytecode
    path: list[str]  # the program's `sys.path`, for what a recipe holds by name
    kernels: list[CapturedKernel]  # hottest first
    functions: list[CapturedKernel] = field(default_factory=list)  # the host functions that launch them
    autotuned: bool = True  # whether the authors' autotuners timed their configs, so that each default is their choice
    of_misses: bool = False  # if so, a default that no autotuner chose is the one chosen at the nearest tuned shape

    def __post_init__(self) -> None:
        _require(len({each.name for each in self.units}) == len(self.units), "two kernels have one name")
        calls = [launch.recording for function in self.functions for launch in function.recorded]
        _require(all(each and each.call for each in calls), "a function's recording has no call")

    @property
    def units(self) -> list[CapturedKernel]:
        return [*self.kernels, *self.functions]

    def kernel(self, name: str) -> CapturedKernel:
        for kernel in self.units:
            if kernel.name == name:
                return kernel
        known = choices(name[:80], (kernel.name for kernel in self.units))
        raise TunerError(f"the capture has no kernel {name!r:.80}; {known}")


def constants_of(config: Config) -> Config:
    """Without the launch options. A host function's config may have a kernel's name before each."""
    return {name: value for name, value in config.items() if name.rpartition(".")[2] not in LAUNCH_OPTIONS}


def older_key(template: str | None, shape: Shape) -> Key | None:
    """If this is a captured shape whose id has a hash of globals, its key in version 0.1.0, which has none."""
    bare, hyphen, _ = str(shape.get("id")).partition("-")
    return key_of(shape | {"id": bare}) if hyphen and (template or "").startswith(CAPTURED) else None


def shape_text(shape: Shape, separator: str = ",") -> str:
    """A captured shape for a person, who needs its `id` only if it has nothing else."""
    return text_of({name: value for name, value in shape.items() if name != "id"} or shape, separator)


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
        why = f"{folder} is not a capture: it has no {INDEX}" if folder.exists() else f"there is no capture {folder}"
        raise TunerError(f"{why}. To make one: tuner capture -o NAME{SUFFIX} -- COMMAND")
    return _parse(path, read_text(path, _MAX_BYTES))


@lru_cache(maxsize=1)  # a worker reads it once for each kernel
def _parse(path: Path, text: str) -> Capture:
    from pydantic import TypeAdapter, ValidationError

    try:
        data = json.loads(text)
        check_format(path, data.get("format"), FORMAT)
        return TypeAdapter(Capture).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(part for part in first["loc"] if isinstance(part, str))
        found = "missing" if first["type"] == "missing" else f"{first['input']!r:.60}"
        cause = str(first["ctx"]["error"]) if first["type"] == "value_error" else f"{where:.120} is {found}"
    except (ValueError, RecursionError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
    raise TunerError(f"{path} is damaged ({cause}); capture the program again")


def write_capture(folder: Path, capture: Capture) -> None:
    sampled = any(each.recording and each.recording.sampled for kernel in capture.kernels for each in kernel.launches)
    write_atomically(folder / INDEX, json.dumps({"format": FORMAT if sampled else 1, **asdict(capture)}).encode())
