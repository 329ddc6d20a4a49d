"""Choosing among exported entries. Every process makes the same choice, and nothing is measured."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from tuner.core.choice import Chooser
from tuner.core.errors import TunerError
from tuner.core.expression import Bound, as_floats
from tuner.core.gpu import Gpu
from tuner.core.ranges import ranges_in
from tuner.core.shape_rules import Checks, ShapeRules
from tuner.core.source_hash import same_source
from tuner.core.space import facts_of
from tuner.core.task import Config, Shape, Value, key_of, text_of
from tuner.core.template import RESERVED, Template
from tuner.formats.config_file import ConfigFile, Entry, applicable_files, config_folders
from tuner.runtime.nearest import NearestShapes


class ConfigIndex:
    """Chooses among entries and ranges with a call's dimensions. Of two that serve a shape, the first counts."""

    def __init__(
        self,
        entries: Iterable[Entry],
        rules: ShapeRules,
        example: Shape,
        exact: Collection[str],
        ranges: Iterable[Chooser] = (),
    ) -> None:
        self.rules = rules
        # By the names of their fixed dimensions, and then by the values of those.
        self._ranges: dict[tuple[str, ...], dict[tuple[Value, ...], list[tuple[int, Chooser]]]] = {}
        for rank, chooser in enumerate(ranges):
            by_values = self._ranges.setdefault(tuple(chooser.fixed), {})
            by_values.setdefault(tuple(chooser.fixed.values()), []).append((rank, chooser))
        self._sizes = sorted(name for name, value in example.items() if type(value) is int and name not in exact)
        self._others = [name for name in example if name not in self._sizes]
        self._own: dict[object, list[Config]] = {}
        groups: dict[tuple[Value, ...], list[Entry]] = {}
        for entry in entries:
            others, sizes = self._split(entry.shape)
            self._own.setdefault((others, sizes), []).append(entry.config)
            if all(type(size) is int for size in sizes):
                groups.setdefault(others, []).append(entry)
        self._ruled_out: dict[Bound, int] = {}  # the bits of the entries that have each check
        self._bits: dict[tuple[Bound, ...], int] = {}
        self._groups = {key: self._index(sorted(own, key=lambda e: e.order)) for key, own in groups.items()}

    def _index(self, entries: list[Entry]) -> tuple[NearestShapes, list[Config], list[Checks]]:
        checks = [self.rules.checks(entry.config) for entry in entries]
        bits = [self._bits.setdefault(tuple(own), 1 << len(self._bits)) for own in checks]
        for own, bit in zip(checks, bits, strict=True):
            for check in own:
                self._ruled_out[check] = self._ruled_out.get(check, 0) | bit
        sizes = [self._split(entry.shape)[1] for entry in entries]
        return NearestShapes(sizes, bits), [entry.config for entry in entries], checks

    def choose(self, shape: Shape) -> Config | None:
        """The shape's own config, else its range's choice, else the nearest shape's. Each must obey the rules."""
        others, sizes = self._split(shape)
        for config in self._own.get((others, sizes), ()):
            if self.rules.broken(config, shape) is None:
                return config
        if self._ranges:
            matches = (own.get(tuple([shape[name] for name in names]), ()) for names, own in self._ranges.items())
            for _, chooser in sorted(chain.from_iterable(matches)):
                if chosen := chooser.choose(shape):
                    return chosen
        if (group := self._groups.get(others)) is None:
            return None
        (nearest, configs, checks), values = group, as_floats(shape)

        def refuse(position: int) -> int:
            for check in checks[position]:
                if not check(values):
                    return self._ruled_out[check]
            return 0

        found = nearest.find(sizes, refuse)
        return None if found is None else configs[found]

    def _split(self, shape: Shape) -> tuple[tuple[Value, ...], tuple[Any, ...]]:
        """What a tuned shape must share with this one to serve it, and the sizes in which it may differ."""
        return tuple(map(shape.__getitem__, self._others)), tuple(map(shape.__getitem__, self._sizes))


class ExportedConfigs:
    """A template's exported entries for one card. Warns, once, of each file or entry that it cannot use.

    A bad file costs speed. It should not take a service down, so nothing here raises.
    """

    def __init__(self, template: Template, gpu: Gpu) -> None:
        self._template, self._gpu, self._space = template, gpu, template.space.for_arch(gpu.arch)
        self._indexes: dict[tuple[object, ...], ConfigIndex] = {}
        self._warned: set[str] = set()
        name, folders = template.name, config_folders(template.file)
        self._files = applicable_files(folders, name, template.identity, template.source, gpu, self._skip_file)
        # Equal bits were checked only at the tuned shapes, so under a bitwise file every other shape gets the default.
        self.is_bitwise = any(file.goal.bitwise for file in list(self._files.values())[:1])
        if self.is_bitwise:
            self._files = {path: file for path, file in self._files.items() if self._has_equal_bits(path, file)}
        elif not self._files and gpu.capability:
            self._warn(f"{name} has no configs for {gpu.name}, so it uses its default")
        # A range comes before the nearest entry, so one of another goal would displace the best file's entries.
        goal = next((file.goal for file in self._files.values()), None)
        self._files = {p: file if file.goal == goal else replace(file, ranges=[]) for p, file in self._files.items()}
        for rank, (path, file) in enumerate(self._files.items()):
            if not rank and gpu.name not in (file.gpu, path.stem.replace("_", " ")):
                self._warn(f"{name} has no configs for {gpu.name}, so it uses those of {file.gpu}")
            if not same_source(file.source, template.source):
                self._warn(f"{path} was tuned for other source code of {name}")

    def _has_equal_bits(self, path: Path, file: ConfigFile) -> bool:
        """Whether the file's configs were held to the default's bits on this card, and with this source."""
        if not file.goal.bitwise:
            return False
        if file.gpu == self._gpu.name and same_source(file.source, self._template.source):
            return True
        where = "for other source code" if file.gpu == self._gpu.name else f"on {file.gpu}"
        self._warn(f"{path}: --bitwise was checked only {where}, so {self._template.name} does not use it", path)
        return False

    def shapes(self) -> list[tuple[Shape, str]]:
        """Each exported shape and range with its dtype, but for those that lack a dimension which `inputs` needs."""
        parameters = inspect.signature(self._template.inputs).parameters.values()
        needed = {p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD} - {*RESERVED}
        entries = [entry for file in self._files.values() for entry in file.tuned]
        return [(e.shape, e.dtype) for e in entries if e.shape.keys() >= needed and hasattr(torch, e.dtype)]

    def index(self, shape: Shape, dtype: str) -> ConfigIndex:
        """Of the usable entries, with their dimensions spelled and typed as this shape's are."""
        if (index := self._indexes.get(key := (dtype, *shape, *map(type, shape.values())))) is None:
            rules = cache(lambda name: ShapeRules(self._space, facts_of({}, name, self._gpu), shape))
            usable = [entry for path, file in self._files.items() for entry in self._usable(path, file, shape, rules)]
            own = (entry for entry in usable if entry.dtype == dtype)
            ranges = [each for path in self._files for each in self._choosers(path, shape, dtype, rules(dtype))]
            exact = shape if self.is_bitwise else self._template.exact
            index = self._indexes[key] = ConfigIndex(own, rules(dtype), shape, exact, ranges)
        return index

    def _choosers(self, path: Path, shape: Shape, dtype: str, rules: ShapeRules) -> Iterable[Chooser]:
        """Of a file's ranges that may serve calls like this one."""
        file = self._files[path]
        is_current = same_source(file.source, self._template.source)
        for entry in sorted(file.ranges, key=lambda entry: entry.precedence):
            fits = entry.dtype == dtype and entry.shape.keys() | entry.choice.derived == shape.keys()
            fits = fits and all(type(shape[n]) is int and n not in self._template.exact for n in ranges_in(entry.shape))
            if fits and (is_current or all(map(self._space.contains, entry.choice.configs))):
                try:
                    yield Chooser(entry.shape, entry.choice, rules)
                except TunerError as error:
                    self._warn(f"{path} has a range that {self._template.name} cannot use: {error}")

    def _usable(
        self, path: Path, file: ConfigFile, shape: Shape, rules: Callable[[str], ShapeRules]
    ) -> Iterable[Entry]:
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
            elif self._can_be_judged(entry, rules(entry.dtype), path, file.gpu == self._gpu.name and is_current):
                if first.setdefault((entry.dtype, key_of(entry.shape)), entry).config != entry.config:
                    self._warn(f"{path} has two entries for {text_of(entry.shape)} {entry.dtype}; the first is used")
                yield entry

    def _are_optional(self, names: Iterable[str]) -> bool:
        """Whether some calls may have these dimensions while others do not."""
        parameters = inspect.signature(self._template.inputs).parameters
        optional = {name for name, p in parameters.items() if p.default is not p.empty and name not in RESERVED}
        return self._template.settable is None or optional.issuperset(names)

    def _can_be_judged(self, entry: Entry, rules: ShapeRules, path: Path, should_hold: bool) -> bool:
        """An entry that breaks a rule at its own shape is kept, since it may serve another."""
        try:
            if not entry.config:
                raise TunerError("the config is empty")
            broken = rules.broken(entry.config, entry.shape)
        except TunerError as error:
            self._warn(f"{path} has entries that the rules of {self._template.name} cannot judge: {error}")
            return False
        if broken and should_hold:
            self._warn(f"{path} has entries that break {broken!r} at their own shapes")
        return True

    def _skip_file(self, problem: str) -> None:
        warnings.warn(f"{problem}. {self._template.name} runs without that file.", stacklevel=2)

    def _warn(self, problem: str, file: Path | None = None) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{problem}. To tune it: tuner search {file or self._template.identity}", stacklevel=3)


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
