"""The exported JSON that kernels read, one file per kernel and GPU, and which of those files apply."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner.core import settings
from tuner.core.choice import Choice, Node
from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, located
from tuner.core.expression import Expression
from tuner.core.files import check_format, read_text, write_atomically
from tuner.core.goal import Goal
from tuner.core.gpu import Gpu
from tuner.core.ranges import ranges_in
from tuner.core.source_hash import same_source
from tuner.core.space import check_value
from tuner.core.task import Config, Shape

FORMAT = 1
MAX_BYTES = 64 * 2**20


class _Tuned:
    dtype: str
    shape: Shape
    notes: dict[str, Any]  # every other key: latency_us, run_id, ...

    @property
    def weight(self) -> float | None:
        weight = self.notes.get("weight")
        return float(weight) if isinstance(weight, int | float) and 0 <= weight < 2**63 else None

    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts by dtype, then by shape with numbers in their own order. Equal for entries of one task."""
        return self.dtype, [(name, isinstance(value, str), value) for name, value in sorted(self.shape.items())]


@dataclass(frozen=True)
class Entry(_Tuned):
    dtype: str
    shape: Shape
    config: Config
    notes: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": self.shape, "config": self.config, **self.notes}


@dataclass(frozen=True)
class RangeEntry(_Tuned):
    dtype: str
    shape: Shape  # with ranges
    choice: Choice
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def precedence(self) -> tuple[Any, ...]:
        """Of two ranges that hold a shape, the one with fewer shapes serves it."""
        return math.prod(map(len, ranges_in(self.shape).values())), self.order

    def to_json(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": self.shape, **self.notes, **vars(self.choice)}


@dataclass(frozen=True)
class ConfigFile:
    kernel: str
    gpu: str
    entries: list[Entry]
    source: str | None = None
    triton: str | None = None
    arch: str | None = None
    template: str | None = None  # `module:name`
    notes: dict[str, Any] = field(default_factory=dict)  # keys that this version does not know
    ranges: list[RangeEntry] = field(default_factory=list)

    @property
    def tuned(self) -> list[Entry | RangeEntry]:
        return [*self.entries, *self.ranges]

    @property
    def goal(self) -> Goal:
        return Goal.named_in(self.notes)

    def is_foreign(self, template: str, source: str) -> bool:
        """Whether the file belongs to another template of the same name. A moved or an edited one is no other."""
        return not same_source(self.source, source) and self.template not in (None, template)


def config_path(directory: Path, kernel: str, gpu: str) -> Path:
    kernel, gpu = (re.sub(r"^\.|[\s/\\\0]", "_", name) for name in (kernel, gpu))
    return directory / kernel / f"{gpu}.json"


def config_folders(template_file: Path | None = None) -> list[Path]:
    """Where configs are looked for, best first: TUNER_CONFIG_DIR, then `configs` beside the template's file."""
    folders = [Path(os.path.expanduser(chosen)).resolve()] if (chosen := settings.config_dir()) else []  # noqa: PTH111
    return list(dict.fromkeys([*folders, template_file.parent / "configs"] if template_file else folders))


def applicable_files(
    folders: Sequence[Path], kernel: str, template: str, source: str, gpu: Gpu, report: Callable[[str], object]
) -> dict[Path, ConfigFile]:
    """The files that serve a template on a card, best first.

    Those are the card's own file in each folder, or else one file for another card of its architecture. The ranges
    of such cards follow them, since a range serves an untuned shape better than the nearest entry does.
    `report` is told of each file that is meant for the template and cannot be used.
    """

    def read(paths: Iterable[Path], report: Callable[[str], object]) -> dict[Path, ConfigFile]:
        files = {}
        for path, file in read_config_files(paths, report).items():
            if file.kernel.strip().lower() != kernel.lower():
                report(f"{path} is in the folder of {kernel}, but its kernel is {file.kernel!r:.60}")
            elif not file.is_foreign(template, source):
                files[path] = file
        return files

    own: dict[Path, ConfigFile] = {}
    others: list[Path] = []
    for folder in folders:
        path = config_path(folder, kernel, gpu.name)
        if path.is_file():
            own |= read([path], report)
            continue
        places = [place for place in sorted(folder.glob("*")) if place.name.lower() == path.parent.name.lower()]
        beside = [other for place in places for other in sorted(place.glob("*.[jJ][sS][oO][nN]"))]
        others += beside
        # The card's file may have been renamed, or saved one level too high.
        for stray, file in read([*beside, folder / path.name], lambda problem: None).items():
            if file.gpu.lower() == gpu.name.lower():
                report(f"{stray} is not where configs for {gpu.name} are looked for; move it to {path}")
    if not gpu.capability:
        return own
    files = own or dict([(path, file) for path, file in read(others, report).items() if file.arch == gpu.arch][:1])
    if not files or (goal := next(iter(files.values())).goal).bitwise:
        return files
    paths = [path for folder in folders for path in sorted(config_path(folder, kernel, gpu.name).parent.glob("*.json"))]
    for path, file in read([path for path in paths if path not in files], lambda problem: None).items():
        if file.ranges and (file.arch, file.goal) == (gpu.arch, goal) and same_source(file.source, source):
            files[path] = replace(file, entries=[])
    return files


def read_config_files(paths: Iterable[Path], report: Callable[[str], object]) -> dict[Path, ConfigFile]:
    """Those of the files that can be read. `report` is told why each other one cannot."""
    files = {}
    for path in paths:
        try:
            files[path] = read_config_file(path)
        except TunerError as error:
            report(str(error))
    return files


def read_config_file(path: Path) -> ConfigFile:
    try:
        data = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise TunerError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise TunerError(f"{path} is not a config file: it must hold one JSON object")
    check_format(path, data.pop("format", None), FORMAT)
    with located(f"{path} is not a valid config file"):
        kernel, gpu = _take(data, "kernel", str), _take(data, "gpu", str)
        entries = [_entry(number, item) for number, item in enumerate(_take(data, "entries", list), 1)]
        labels = {key: _take(data, key, str | None) for key in ("source", "triton", "arch", "template")}
        Goal.named_in(data)  # raises for one that this version does not know
        ranges = [read_range(number, item) for number, item in enumerate(_take(data, "ranges", list | None) or (), 1)]
    return ConfigFile(kernel, gpu, entries, **labels, notes=data, ranges=ranges)


def write_config_file(path: Path, file: ConfigFile) -> None:
    """Sorted, and one entry to a line, so that it diffs well."""
    labels = {key: value for key, value in vars(file).items() if isinstance(value, str)}
    head = {"format": FORMAT, **labels, **file.notes}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    lists = [_listed("entries", file.entries), *([_listed("ranges", file.ranges)] if file.ranges else [])]
    write_atomically(path, "\n".join(["{", *lines, ",\n".join(lists), "}\n"]).encode())


def _listed(key: str, entries: Sequence[Entry | RangeEntry]) -> str:
    rows = [f"    {json.dumps(entry.to_json())}" for entry in sorted(entries, key=lambda entry: entry.order)]
    return "\n".join([f'  "{key}": [', ",\n".join(rows), "  ]"])


def _take(data: dict[str, Any], key: str, kind: Any) -> Any:
    value = data.pop(key, None)
    if not isinstance(value, kind):
        raise TunerError(f"{key!r} is missing" if value is None else f"{key!r} cannot be {value!r:.60}")
    return value


def _entry(number: int, item: Any) -> Entry:
    with located(f"entry {number}"):
        dtype, shape = _task(item)
        return Entry(dtype, shape, _config(_take(item, "config", dict)), item)


def _task(item: Any) -> tuple[str, Shape]:
    if not isinstance(item, dict):
        raise TunerError("it is not an object")
    dtype, shape = _take(item, "dtype", str), _take(item, "shape", dict)
    with suppress(TunerError):  # torch may know a dtype that this version does not
        dtype = dtype_name(dtype)
    for name, value in shape.items():
        if isinstance(value, float) and value.is_integer():
            shape[name] = int(value)
        elif not isinstance(value, int | str):
            raise TunerError(f"dimension {name} cannot be {value!r:.60}")
    return dtype, shape


def _config(config: Any) -> Config:
    if not isinstance(config, dict):
        raise TunerError(f"a config cannot be {config!r:.60}")
    return {name: check_value(name, value) for name, value in config.items()}


def read_range(number: int, item: Any) -> RangeEntry:
    with located(f"range {number}"):
        dtype, shape = _task(item)
        if not ranges_in(shape):
            raise TunerError("its shape has no range such as 1..8192")
        configs, inputs = list(map(_config, _take(item, "configs", list))), _take(item, "inputs", list)
        tree, derived = _take(item, "tree", list | dict), _take(item, "derived", dict | None) or {}
        if not (configs and all(configs)) or not all(isinstance(values, list) for values in derived.values()):
            raise TunerError("it needs configs that are not empty, and a list for each derived dimension")
        _check_tree(tree, len(configs), len(inputs))
        choice = Choice(configs, [Expression(text).text for text in inputs], tree, derived)
        return RangeEntry(dtype, shape, choice, item)


def _check_tree(tree: Node, configs: int, inputs: int) -> None:
    nodes: list[Any] = [tree]
    for node in nodes:
        match node:
            case {"input": int(at), "limit": int() | float(), "low": low, "high": high} if 0 <= at < inputs:
                nodes += low, high
            case [*positions] if all(type(at) is int and 0 <= at < configs for at in positions):
                pass
            case _:
                raise TunerError(f"its tree cannot hold {node!r:.60}")
