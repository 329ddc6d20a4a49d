"""The order and the budgets of a capture's kernels: by their share of the program's time, and what is left to win."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.bench.device_group import Limits
from tuner.bench.problems import Workload
from tuner.core.dtypes import ITEMSIZE
from tuner.core.result import Result
from tuner.core.task import Config, Key, key_of
from tuner.formats.capture import INDUCTOR, Launch, View, read_capture
from tuner.search.loop import Budget

_AT_COPY_SPEED = 0.05  # headroom, at which a kernel gets only a few trials
_FEW_TRIALS = 8
_LEAST_TRIALS = 12  # of a kernel that has been started; its inputs and its full gate cost more than these
_TIMER_US = 3.0  # what a capture's timer adds to a launch: on an H100 it reads 3.3 us for a kernel of one element
_LEAST_HEADROOM, _MOST_HEADROOM = 0.01, 0.5
_BEYOND_CEILING = 1.25  # a launch that seems faster than a copy by more reads only part of its tensors, or from L2
_SHORTEST_S = 2.0  # of a kernel's search
_COPIES = 8  # of its tensors on the card: the gate's, and its float32 results and allowances
_MEMORY_SHARE = 0.6
_SHARED_WINNERS = 2  # from each of a kernel's kinds
_READ_AND_WRITTEN = "in_out_ptr"  # how Inductor's names of such arguments begin


def headroom(launch: Launch, gbps: float | None) -> float:
    """The share of its time that a launch would save if it moved its tensors at the speed of a copy."""
    if not (gbps and launch.time_us and launch.recording):
        return _MOST_HEADROOM
    views = launch.recording.views
    once = sum({(view.storage, view.offset): _bytes(view) for view in views.values()}.values())
    if once / (1e3 * gbps * launch.time_us) > _BEYOND_CEILING:
        return _MOST_HEADROOM
    again = sum(_bytes(view) for label, view in views.items() if label.startswith(_READ_AND_WRITTEN))
    share = (once + again) / (1e3 * gbps * _own_us(launch))
    return min(max(1 - share, _LEAST_HEADROOM), _MOST_HEADROOM)


def _bytes(view: View) -> int:
    elements = math.prod(size for size, step in zip(view.shape, view.stride, strict=True) if step)
    return elements * ITEMSIZE.get(view.dtype, 1)


def _own_us(launch: Launch) -> float:
    measured = launch.time_us or 0.0
    return max(measured - _TIMER_US, measured / 10)


@dataclass(frozen=True)
class _Item:
    index: int  # among the workloads
    workload: Workload
    winnable_us: float
    at_copy_speed: bool
    bytes: int  # on the card while it is searched
    autotunes: bool
    untuned: bool  # its autotuner did not run in the capture
    default_is_arbitrary: bool  # and the capture took a config that was quick to compile
    kinds: list[Hashable]  # kernels that have one in common are likely to share winners; the narrowest is first

    @classmethod
    def of(cls, index: int, workload: Workload, gbps: float | None) -> "_Item":
        description, ids = workload.description, {task.shape["id"] for task in workload.tasks}
        unit = (capture := read_capture(Path(description.origin.file))).kernel(description.name)
        launches = [launch for launch in unit.recorded if launch.shape["id"] in ids]
        shares = [headroom(launch, gbps) for launch in launches]
        winnable = sum(launch.count * _own_us(launch) * share for launch, share in zip(launches, shares, strict=True))
        settled = not unit.autotunes and all(share <= _AT_COPY_SPEED for share in shares)
        size = sum(size for launch in launches if launch.recording for _, size in launch.recording.storages)
        # Inductor's heuristics give kernels of like layouts the same config.
        kind = (*unit.name.split("_")[:2], *description.space.values)
        defaults = tuple(key_of(launch.recording.default) for launch in launches[:1] if launch.recording)
        kinds: list[Hashable] = [(kind, defaults), kind] if unit.module == INDUCTOR else []
        untuned = not capture.autotuned and unit.autotunes and unit not in capture.functions
        autotuner = unit.autotunes, untuned, untuned and not capture.of_misses
        return cls(index, workload, winnable, settled, _COPIES * size, *autotuner, kinds)

    @property
    def weight(self) -> float:
        """A search's gain grows more slowly than its time."""
        return math.sqrt(self.winnable_us + 1.0)


class CaptureQueue:
    """Several threads take kernels from it, the most promising first, while their tensors fit on the card together."""

    def __init__(self, workloads: Sequence[Workload], budget: Budget, limits: Limits, may_skip: bool) -> None:
        """With `may_skip` the budget is only a limit: a kernel whose turn comes too late is not searched.

        The caller then pins no kernel whose author's config wins, unless it has an autotuner.
        """
        items = (_Item.of(index, workload, limits.gbps) for index, workload in enumerate(workloads))
        self._waiting = sorted(items, key=lambda item: -item.winnable_us)
        self._budget, self._limits, self._may_skip = budget, limits, may_skip
        self.lanes = min(limits.kernels, len(workloads))
        self._running: dict[int, tuple[_Item, Budget]] = {}
        self._winners: dict[Hashable, Counter[Key]] = defaultdict(Counter)  # each with the sum of its gains
        self._started, self._changed = 0, threading.Condition()

    def lane(self) -> Generator[tuple[int, list[Config], Budget], None, None]:
        """Each workload's index, the winners of its kind to try first, and its budget."""
        while taken := self._take():
            try:
                yield taken
            finally:
                with self._changed:
                    del self._running[taken[0]]
                    self._changed.notify_all()

    def learn(self, index: int, results: Iterable[Result]) -> None:
        """The results of a workload that is still taken."""
        gains = {
            key_of(result.config): result.default_us / result.latency_us - 1
            for result in results
            if result.config and result.default_us and result.latency_us and result.latency_us < result.default_us
        }
        with self._changed:
            for kind in self._running[index][0].kinds:
                self._winners[kind].update(gains)

    def _take(self) -> tuple[int, list[Config], Budget] | None:
        with self._changed:
            while self._drop_late() and not (item := next(filter(self._fits, self._waiting), None)):
                self._changed.wait()
            if not self._waiting or not item:
                return None
            budget = self._budget_of(item)
            self._waiting.remove(item)
            self._running[item.index], self._started = (item, budget), self._started + 1
            shared = [key for kind in item.kinds for key, _ in self._winners[kind].most_common(_SHARED_WINNERS)]
        return item.index, [*map(dict, dict.fromkeys(shared))], budget

    def _drop_late(self) -> bool:
        """Whether any kernel still waits. Each lane gets one, however long the workers took to start."""
        is_late = time.monotonic() + _SHORTEST_S > (self._budget.deadline or math.inf)
        if self._may_skip and self._started >= self.lanes and is_late:
            self._waiting = [item for item in self._waiting if item.autotunes]  # or its autotuner would run
        return bool(self._waiting)

    def _fits(self, item: _Item) -> bool:
        running = [each for each, _ in self._running.values()]
        if any(each.workload.description.target == item.workload.description.target for each in running):
            return False
        return not running or sum(each.bytes for each in (item, *running)) <= _MEMORY_SHARE * self._limits.memory_bytes

    def _budget_of(self, item: _Item) -> Budget:
        """Its part of the time that the lanes have left, beyond what the running kernels were given."""
        budget, now = self._budget, time.monotonic()
        if item.at_copy_speed and (self._may_skip or not (budget.trials or budget.exhaustive)):
            budget = replace(budget, trials=min(budget.trials or _FEW_TRIALS, _FEW_TRIALS))
        budget = replace(budget, gates_default=item.autotunes or not self._may_skip)
        budget = replace(budget, tries_all_first=item.untuned, needs_agreement=item.default_is_arbitrary)
        if budget.deadline is None:
            return budget
        left = budget.deadline - now
        free = self.lanes * left - sum(max(0.0, (own.deadline or now) - now) for _, own in self._running.values())
        share = free * item.weight / sum(each.weight for each in self._waiting)
        least_trials = _LEAST_TRIALS if self._may_skip else 0
        return replace(budget, deadline=now + min(left, max(share, _SHORTEST_S)), least_trials=least_trials)
