"""The values of a host function that a search may vary. They follow from its data flow, never from their names."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.capture.host.data_flow import VARYING, Flow, Trace
from tuner.capture.host.kernel_uses import KernelUses, Storage
from tuner.capture.host.meaning import Meaning
from tuner.capture.host.overrides import is_common
from tuner.capture.spaces import Proposal, Traits, first_tiles, in_order, single_steps, tile_rules, tile_values
from tuner.core.task import Config, Value
from tuner.formats.capture import LAUNCH_OPTIONS


@dataclass
class SeenLaunch:
    """One launch inside a traced call."""

    kernel: str
    place: str  # `file:line`
    arguments: dict[str, Flow]  # where each comes from; one that no variable holds is a variable with no frame
    constants: set[str]  # the `constexpr` ones
    grid: Flow
    uses: KernelUses
    traits: Traits
    default: Config  # its launch options, and what its autotuner chose
    proposal: Proposal  # for those
    autotuned: bool  # among several configs
    keywords: set[str]


@dataclass
class Candidates:
    values: dict[str, list[Value]] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    written: Config = field(default_factory=dict)  # the value of every name that a space may hold, or None for several
    places: dict[str, str] = field(default_factory=dict)
    tiles: list[str] = field(default_factory=list)  # the names that a search of the launches alone could not vary
    kept: dict[str, str] = field(default_factory=dict)  # why each of the other tiles stays
    required: list[str] = field(default_factory=list)  # without a value for these, an autotuner would run
    ambiguous: dict[str, list[str]] = field(default_factory=dict)  # keywords, with the names to use for them
    first: list[Config] = field(default_factory=list)  # changes that are worth trying before any others


def candidates(trace: Trace, launches: Sequence[SeenLaunch], lasting: Collection[Storage]) -> Candidates:
    """The `lasting` storages exist before the call or after it."""
    return _Finder(trace, launches, lasting).found


class _Finder:
    def __init__(self, trace: Trace, launches: Sequence[SeenLaunch], lasting: Collection[Storage]) -> None:
        self._lasting = lasting
        self._trace, self._launches, self.found = trace, launches, Candidates()
        self._reaching = {
            v for each in launches for f in (each.grid, *each.arguments.values()) for v, _ in f.reaching()
        }
        self._held = {v for each in launches for flow in each.arguments.values() for v in flow.chain()}
        self._names: dict[Flow, str] = {VARYING: ""}
        self._name_variables()
        self._name_keywords()
        self._sides = {v for each in launches for p in each.uses.extents for v in each.arguments[p].chain()}
        self._logarithms = {v for each in launches for p in each.uses.logarithms for v in each.arguments[p].chain()}
        self._choose_tiles()
        for launch in launches:
            self._add_options(launch)
        self.found.first += single_steps(
            {name: self.found.written[name] for name in self.found.values}, self.found.values
        )

    def _name_variables(self) -> None:
        root, by_name = self._trace.root, defaultdict(list)
        for variable in self._trace.variables:
            assert variable.frame and variable.label
            frame, label = variable.frame, variable.label
            common = frame.module == root.module and is_common(label, frame.definition, root.definition)
            prefix = "" if common or frame.definition is root.definition else f"{frame.definition.code.co_name}."
            by_name[prefix, label].append(variable)
        for (prefix, label), variables in by_name.items():
            used = [each for each in variables if each in self._reaching]
            last = [each for each in used if not any(each is v for other in used for v, _ in other.sources)]
            base, dot, path = label.partition(".")
            numbered = {each: each.frame.definition.numbered.get((each.node, base)) for each in variables if each.frame}
            roles = {each.chain()[0]: numbered[each] for each in (*self._held.intersection(variables), *last)}
            several = len({*roles.values()}) > 1
            for each in variables:
                own = (several and numbered[each]) or base
                self._names[each] = f"{prefix}{own}{dot}{path}"
            for each in (*variables, *last):
                steady = all(other.value == each.value for other in variables if other.node == each.node)
                self._write(self._names[each], each.value if steady else None, self._place(each))
                if numbered[each] and len({*numbered.values()}) > 1:  # a space may name it in either way
                    for alias in (numbered[each], base):
                        self._write(f"{prefix}{alias}{dot}{path}", each.value if steady else None, self._place(each))

    def _place(self, variable: Flow) -> str:
        assert variable.frame and variable.label
        return variable.frame.definition.place(variable.node, variable.label)

    def _write(self, name: str, value: Value, place: str) -> None:
        if not isinstance(value, float) or math.isfinite(value):
            self.found.written[name], self.found.places[name] = value, place

    def _name_keywords(self) -> None:
        """Each goes by `kernel.NAME`, and by `NAME` unless a variable does."""
        taken = {*self.found.written, *self._trace.root.definition.labels}
        givers: dict[str, list[tuple[SeenLaunch, Value]]] = defaultdict(list)
        for launch in self._launches:
            given = {name: flow.value for name, flow in launch.arguments.items() if flow.label}
            for name, value in (given | launch.default).items():
                for each in (f"{launch.kernel}.{name}", *([] if name in taken else [name])):
                    givers[each].append((launch, value))
        for name, pairs in givers.items():
            (launch, value), keyword = pairs[0], name.rpartition(".")[2]
            chain = launch.arguments[keyword].chain() if keyword in launch.arguments else []
            place = self._place(chain[0]) if chain and chain[0].frame else launch.place
            self._write(name, value if all(other == value for _, other in pairs) else None, place)
            kernels = dict.fromkeys(each.kernel for each, _ in pairs if keyword in each.keywords)
            sources = {tuple(each.arguments[keyword].chain()[:1]) for each, _ in pairs if keyword in each.keywords}
            if len(kernels) > 1 and len(sources) > 1:
                self.found.ambiguous[name] = [f"{kernel}.{name}" for kernel in kernels]
        written = sum(len(definition.launches) for definition in self._trace.definitions.values())
        self._bare = set() if written > 1 or len({each.kernel for each in self._launches}) > 1 else givers.keys()
        for launch in self._launches:
            inline = {name: flow for name, flow in launch.arguments.items() if flow.label and not flow.frame}
            self._names |= {flow: self._keyword(launch, name) for name, flow in inline.items()}

    def _keyword(self, launch: SeenLaunch, name: str) -> str:
        return name if name in self._bare else f"{launch.kernel}.{name}"

    def _choose_tiles(self) -> None:
        chosen: dict[str, list[tuple[SeenLaunch, str, Flow]]] = defaultdict(list)
        for launch in self._launches:
            for parameter, sign in sorted(launch.uses.steps):
                if variable := self._variable_behind(launch, parameter, sign):
                    chosen[self._names[variable]].append((launch, parameter, variable))
        for name, uses in chosen.items():
            variable = uses[0][2]
            if any(self._names[source] in chosen.keys() - {name} for source, _ in variable.sources):
                continue  # it follows from another
            variables = {each for each, own in self._names.items() if own == name}
            meaning = Meaning(self._trace, variables, self._lasting)
            for launch in self._launches:
                steps = {parameter for each, parameter, _ in uses if each is launch}
                meaning.add(launch.kernel, launch.uses, launch.arguments, launch.grid, steps)
            if reason := meaning.reason():
                self.found.kept[name] = reason
                continue
            values = self._values(variable, any(launch.traits.dots for launch, _, _ in uses))
            self.found.values[name] = [value for value in values if meaning.allows(value, variable.value)]
            self.found.tiles.append(name)

    def _values(self, variable: Flow, dots: bool) -> list[Any]:
        if variable not in self._logarithms:
            return tile_values(variable.value, variable in self._sides, dots)
        sizes: list[Any] = tile_values(2**variable.value, variable in self._sides, dots)
        return [size.bit_length() - 1 for size in sizes]

    def _variable_behind(self, launch: SeenLaunch, parameter: str, sign: int) -> Flow | None:
        """The variable to vary for an argument that scales an index: one with which the count of tiles falls."""
        counted = {(self._names[variable], way) for variable, way in launch.grid.reaching()}
        for other, direction in launch.uses.counts:
            counted |= {(self._names[v], way * direction) for v, way in launch.arguments[other].reaching()}
        flow = launch.arguments[parameter]
        matched = {
            variable: way
            for variable, way in flow.reaching()
            if variable is not VARYING
            and (self._names[variable], -sign * way) in counted
            and self._is_free(variable, parameter in launch.constants)
        }
        own = [variable for variable in flow.chain() if variable in matched]
        # It may follow from a side of a block, or from a count of programs.
        if parameter not in launch.uses.extents - launch.uses.logarithms:
            order = [variable for variable in self._trace.variables if variable in matched]
            sides = [variable for variable in order if variable in self._sides and matched[variable] > 0]
            own = [v for v in sides[-1].chain() if v in matched] if sides else own or order[-1:]
        if own and self._is_argument(own[0]):  # it may mean something to the caller, and a copy of it does not
            return own[-1]
        # Of those that hold the value for the same readers, the function's own plain variable is the easiest to read.
        alike = [variable for variable in own if self._readers(variable) == self._readers(own[0])]
        return min(alike, key=lambda v: (v.frame is not self._trace.root, ".item" in str(v.label)), default=None)

    def _is_argument(self, variable: Flow) -> bool:
        first = variable.chain()[0]
        return first.frame is self._trace.root and first.node == 0

    def _is_free(self, variable: Flow, compiled_in: bool) -> bool:
        """Whether the author chose it, and it has one value."""
        first = variable.chain()[0]
        if variable.measured or variable.value < 1 or self.found.written[self._names[variable]] is None:
            return False
        is_argument = self._is_argument(variable) and "." not in str(first.label)  # a config dict is for tuning
        return variable in self._sides or (
            not is_argument and (compiled_in or all(v is VARYING for v, _ in first.sources))
        )

    def _readers(self, variable: Flow) -> list[Flow]:
        """The grids and the arguments, besides launch options, that depend on a variable."""
        pairs = (pair for each in self._launches for pair in {**each.arguments, "": each.grid}.items())
        return [f for name, f in pairs if name not in LAUNCH_OPTIONS and any(variable is v for v, _ in f.reaching())]

    def _add_options(self, launch: SeenLaunch) -> None:
        found, names = self.found, {name: self._keyword(launch, name) for name in launch.default}
        for name, full in names.items():
            if launch.autotuned:
                found.required.append(full)
            elif name == "maxnreg" and found.tiles:  # it gains little beside them, and multiplies the compiles
                continue
            values = [*found.values.get(full, []), *launch.proposal.values[name], found.written[full]]
            if launch.autotuned or len(set(values)) > 1:
                found.values[full] = in_order(values)
        sides = {
            name: variable.value
            for parameter in sorted(launch.uses.extents)
            for variable in launch.arguments[parameter].chain()
            if (name := self._names[variable]) in found.tiles and variable not in self._logarithms
        }
        rules = [re.sub(r"[A-Za-z_]\w*", lambda word: names.get(word[0], word[0]), r) for r in launch.proposal.rules]
        warps = names.get("num_warps", "")
        if sides and found.written.get(warps) and warps in found.values:
            rules += tile_rules(sides, warps, int(launch.default["num_warps"] or 1), launch.traits.dots)
            found.first += first_tiles(sides, warps, launch.traits.dots)
        found.rules += [rule for rule in rules if rule not in found.rules]
