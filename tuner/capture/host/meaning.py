"""Whether one tile of a traced call has a meaning, which the recorded data may hide from the gate."""

import ast
from collections.abc import Collection, Mapping

from tuner.capture.host.data_flow import Flow, Frame, Trace
from tuner.capture.host.definition import label_of
from tuner.capture.host.kernel_uses import KernelUses, Storage
from tuner.capture.host.partition import Partition, Roles, partition
from tuner.capture.host.state import names_reached
from tuner.capture.host.tile_dependence import Mark
from tuner.core.errors import summary


class Meaning:
    """Is given the call's launches in order."""

    def __init__(self, trace: Trace, variables: Collection[Flow], lasting: Collection[Storage]) -> None:
        """The `variables` hold the tile. The `lasting` storages exist before the call or after it."""
        self._trace, self._variables, self._lasting = trace, variables, lasting
        self._derived = [each for each in trace.variables if type(each.value) is int and self._signs(each)]
        self._partial: dict[Storage | None, frozenset[str]] = {}  # the kinds of partial results in each
        self._groups: set[tuple[int, int]] = set()  # the size of each that a tile must lie within, with the tile's
        self._objection: str | None = None

    def _signs(self, flow: Flow) -> set[int]:
        return {sign for variable, sign in flow.reaching() if variable in self._variables}

    def add(self, name: str, uses: KernelUses, flows: Mapping[str, Flow], grid: Flow, steps: Collection[str]) -> None:
        """The `steps` are the arguments by which the tile was found."""
        if self._objection:
            return
        roles = self._roles(uses, flows, grid, steps)
        if roles.marks or roles.partial:
            try:
                found = partition(uses, roles)
            except Exception as error:  # the source may hold anything that Triton accepts
                found = Partition(f"its source cannot be followed: {summary(error)}")
            self._objection = found.objection and f"{name}: {found.objection}"
            self._partial |= {uses.arguments[each].storage: kinds for each, kinds in found.partial.items()}
            sizes = {uses.arguments[each].number or 1 for each, mark in roles.marks.items() if mark is Mark.SIZE}
            self._groups |= {(group, size) for group in found.within for size in sizes}

    def _roles(self, uses: KernelUses, flows: Mapping[str, Flow], grid: Flow, steps: Collection[str]) -> Roles:
        given = uses.arguments
        signs = {name: own for name, flow in flows.items() if (own := self._signs(flow))}
        # Where the tile is a count of programs, the size of each one's part falls as it grows.
        growing = {sign for name in steps for sign in signs[name]} or {1}

        def mark(name: str) -> Mark:
            holds = any(variable in self._variables for variable in flows[name].chain())
            if name in steps or (signs[name] == growing and (holds or name in uses.extents)):
                return Mark.SIZE
            return Mark.COUNT if signs[name].isdisjoint(growing) else Mark.MULTIPLE

        buffers = {name: each.storage for name, each in given.items() if each.storage}
        sized = buffers.keys() & signs.keys()
        # The host may have computed these from partial results.
        computed = {name: frozenset[str]() for name in sized if self._partial and buffers[name] not in self._lasting}
        return Roles(
            marks={name: mark(name) for name in signs if not given[name].is_pointer},
            varying={name for name, flow in flows.items() if flow.varies and not given[name].is_pointer},
            sized=sized,
            scratch={name for name, storage in buffers.items() if storage not in self._lasting},
            partial=computed | {name: self._partial[own] for name, own in buffers.items() if own in self._partial},
            grid_varies=any(
                axis.varies and (self._signs(axis) or not self._signs(grid)) for axis in grid.items.values() or [grid]
            ),
        )

    def allows(self, value: int, written: int) -> bool:
        return all(group * written % (size * value) == 0 for group, size in self._groups)

    def reason(self) -> str | None:
        """Why another value may be wrong on other data or in a later call, although the gate would pass it."""
        for variable in self._derived:
            assert variable.frame
            frame, label = variable.frame, str(variable.label)
            own = frame.data.skipped() | frame.definition.escaping(returns=frame is self._trace.root)
            if reason := own.get(label) or own.get(_container(variable)):
                return reason if variable in self._variables else f"{label} follows from it, and {reason}"
        return next(filter(None, map(self._on_host, self._trace.frames)), self._objection)

    def _on_host(self, frame: Frame) -> str | None:
        """A module constant or an attribute changes wherever it is read, also in helpers that did not run."""
        outer = {str(v.label) for v in self._variables if v.frame and v.node in v.frame.definition.reads}
        skipped, scope = frame.data.skipped(), frame.function.__globals__
        named = {*skipped, *names_reached({label: scope[label] for label in skipped.keys() & scope.keys()})}
        if skipped and not named.isdisjoint(label.partition(".")[0] for label in outer):
            return next(iter(skipped.values()))
        labels = outer | {each.label for each in self._derived if each.frame is frame}

        def follows(node: ast.AST) -> bool:
            """A variable counts if it has held such a value at any time."""
            return bool(self._signs(frame.flow(node))) or any(label_of(each) in labels for each in ast.walk(node))

        return frame.data.objection(follows, self._partial)


def _container(variable: Flow) -> str:
    """The label of the dict or the tuple that a variable is an item of, if it is one."""
    assert variable.frame
    return "" if variable.label in variable.frame.definition.labels else str(variable.label).rpartition(".")[0]
