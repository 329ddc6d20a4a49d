"""Choosing among exported entries. Every process makes the same choice, and nothing is measured."""

import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.core.source_hash import same_source
from tuner.core.space import facts_of
from tuner.core.task import Shape, Value, key_of, text_of
from tuner.core.template import RESERVED, Template
from tuner.formats.config_file import ConfigFile, Entry, applicable_files, config_folders


class ExportedConfigs:
    """A template's exported entries for one card. Warns, once, of each file or entry that it cannot use.

    A bad file costs speed. It should not take a service down, so nothing here raises.
    """

    def __init__(self, template: Template, gpu: Gpu) -> None:
        self._template, self._gpu, self._space = template, gpu, template.space.for_arch(gpu.arch)
        self._by_types: dict[tuple[tuple[str, type], ...], list[Entry]] = {}
        self._warned: set[str] = set()
        name, folders = template.name, config_folders(template.file)
        self._files = applicable_files(folders, name, template.identity, template.source, gpu, self._skip_file)
        if not self._files and gpu.capability:
            self._warn(f"{name} has no configs for {gpu.name}, so it uses its default")
        for path, file in self._files.items():
            if gpu.name not in (file.gpu, path.stem.replace("_", " ")):
                self._warn(f"{name} has no configs for {gpu.name}, so it uses those of {file.gpu}")
            if not same_source(file.source, template.source):
                self._warn(f"{path} was tuned for other source code of {name}")

    def entries_like(self, shape: Shape) -> list[Entry]:
        """The usable entries, with their dimensions spelled and typed as this shape's are."""
        types = tuple((name, type(value)) for name, value in shape.items())
        if types not in self._by_types:
            self._by_types[types] = [e for path, file in self._files.items() for e in self._usable(path, file, shape)]
        return self._by_types[types]

    def _usable(self, path: Path, file: ConfigFile, shape: Shape) -> Iterable[Entry]:
        examples = {name: (value,) for name, value in shape.items()}
        entries = [
            replace(entry, shape=_conformed(entry.shape, examples), config=_conformed(entry.config, self._space.values))
            for entry in file.entries
        ]
        is_current = same_source(file.source, self._template.source)
        has_match = any(entry.shape.keys() == shape.keys() for entry in entries)
        first: dict[object, Entry] = {}
        for entry in entries:
            if not is_current and not self._space.contains(entry.config):
                continue
            which = f"{path} has entries that {self._template.name} cannot use"
            if entry.shape.keys() != shape.keys():
                if not (has_match and self._are_optional(entry.shape.keys() ^ shape.keys())):
                    self._warn(f"{which}: their dimensions are {', '.join(entry.shape)}, not {', '.join(shape)}")
            elif not isinstance(getattr(torch, entry.dtype, None), torch.dtype):
                self._warn(f"{which}: {entry.dtype!r:.40} is not a dtype")
            elif name := _mistyped(entry, shape):
                self._warn(f"{which}: {name} is {entry.shape[name]!r:.40}, and calls have values such as {shape[name]}")
            elif self._can_be_judged(entry, path, file.gpu == self._gpu.name and is_current):
                if first.setdefault((entry.dtype, key_of(entry.shape)), entry).config != entry.config:
                    self._warn(f"{path} has two entries for {text_of(entry.shape)} {entry.dtype}; the first is used")
                yield entry

    def _are_optional(self, names: Iterable[str]) -> bool:
        """Whether some calls may have these dimensions while others do not."""
        parameters = inspect.signature(self._template.inputs).parameters
        optional = {name for name, p in parameters.items() if p.default is not p.empty and name not in RESERVED}
        return self._template.settable is None or optional.issuperset(names)

    def _can_be_judged(self, entry: Entry, path: Path, should_hold: bool) -> bool:
        """An entry that breaks a rule at its own shape is kept, since it may serve another."""
        values = {**facts_of(entry.shape, entry.dtype, self._gpu), **entry.config}
        try:
            if not entry.config:
                raise TunerError("the config is empty")
            broken = [rule.text for rule in self._space.rules if not rule.holds(values)]
        except TunerError as error:
            self._warn(f"{path} has entries that the rules of {self._template.name} cannot judge: {error}")
            return False
        if broken and should_hold:
            self._warn(f"{path} has entries that break {broken[0]!r} at their own shapes")
        return True

    def _skip_file(self, problem: str) -> None:
        warnings.warn(f"{problem}. {self._template.name} runs without that file.", stacklevel=2)

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{problem}. To tune it: tuner search {self._template.identity}", stacklevel=3)


def _mistyped(entry: Entry, shape: Shape) -> str | None:
    """A dimension that is text in an entry but not in a call. A word that a search found may belong to other calls."""
    texts = {name: text for name, text in entry.shape.items() if isinstance(text, str) and type(shape[name]) is not str}
    return next((name for name, text in texts.items() if not (text.isidentifier() and "run_id" in entry.notes)), None)


def _conformed(written: Mapping[str, Value], known: Mapping[str, tuple[Value, ...]]) -> dict[str, Any]:
    """What was typed into a file, with the names and types that the template uses: `"n": "4"` becomes `N: 4`."""
    spellings = {name.lower(): name for name in known if name not in written}
    conformed = {}
    for name, value in written.items():
        name = name if name in known else spellings.pop(name.strip().lower(), name)
        kinds = set(map(type, known.get(name, (value,))))
        conformed[name] = value if type(value) in kinds else _converted(value, kinds)
    return conformed


def _converted(value: Value, kinds: set[type]) -> Value:
    """The value as one of these types, if it spells one."""
    text = str(value).strip().lower()
    if bool in kinds and text in ("true", "false", "1", "0"):
        return text in ("true", "1")
    try:
        number = float(text)
    except ValueError:
        return value
    if int in kinds and number.is_integer():
        return int(text) if text.isdecimal() else int(number)
    if isinstance(value, str):
        return number if float in kinds else value
    return str(value) if kinds == {str} else value


def may_serve(tuned: Shape, shape: Shape, exact: Collection[str]) -> bool:
    """Whether the shapes differ only in integers that may be approximated."""
    return tuned.keys() == shape.keys() and all(
        tuned[name] == value or (type(value) is type(tuned[name]) is int and name not in exact)
        for name, value in shape.items()
    )


def nearest_first(entries: Iterable[Entry], shape: Shape, dtype: str, exact: Collection[str]) -> list[Entry]:
    """The entries that may serve a shape: its own, then by distance, with ties to the smaller shape."""
    sizes = [name for name, value in shape.items() if type(value) is int]
    ranked = []
    for entry in entries:
        tuned = entry.shape
        if entry.dtype != dtype or not may_serve(tuned, shape, exact):
            continue
        # The product of the ratios orders as the sum of their logs does, and has no rounding to break a tie.
        distance, volume = Fraction(1), 1
        for name in sizes:
            theirs, ours = max(abs(int(tuned[name])), 1), max(abs(int(shape[name])), 1)
            distance *= Fraction(max(theirs, ours), min(theirs, ours))
            volume *= theirs
        ranked.append(((tuned != shape, distance, volume, entry.order), entry))
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]
