"""Our strategy, with its way for compiles that take many seconds: few binaries, each tried wherever it can run."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from tuner.bench.interface import Capacity, Problem
from tuner.core.domain import Rows
from tuner.core.measurement import Trial
from tuner.core.task import Config, Task
from tuner.search.sampler.lane import Lane
from tuner.search.sampler.stock import Build, Stock
from tuner.search.sampler.surrogate import Surrogate

_SLOW_S = 15.0  # of the median compile; up to this, trying few configs and stopping early ends sooner
# With no budget, no compile starts that would end later than this, once there are enough binaries to choose from.
_HORIZON_S, _MIN_BINARIES = 280.0, 14
_OVERDUE = 1.25  # times the median compile; the finals do not wait for a slower one
_OPTIONS = 64  # of one binary on one task; more are sampled
_SAMPLE = 500  # of a task's untried configs, among which the next binaries are chosen
_STILL_WORTH = 0.3  # of a task's hope in a binary, at least, once a rival has been chosen

_Choice = tuple[Task, Config]


class Rationed(Surrogate):
    """The same as `Surrogate` while compiles are quick, and under a quota of trials."""

    def __init__(self, problems: Sequence[Problem], seed: int, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(problems, seed)
        self._clock, self._stock = clock, Stock()
        self._began = self._last_compile = clock()
        self._probed: set[str] = set()
        self._free: dict[Task, list[Config]] = {}  # untried, and needing no compile; a missing task is out of date
        self._listed: dict[tuple[Task, str, int], Rows] = {}  # by binary, and by how much was known of the options
        self._all_started = self._closing = False

    @property
    def _slow(self) -> bool:
        return self._stock.usual_s >= _SLOW_S

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        if trial.task in self._lanes and self._stock.add(trial):
            self._free.clear()
            self._all_started = False

    def ask(self, quota: Mapping[Task, int | None], room: Capacity) -> list[_Choice]:
        if not self._slow or any(left is not None for left in quota.values()):
            return super().ask(quota, room)
        self._follow(quota)
        lanes, batch = [self._lanes[task] for task in quota], []
        if room.new_configs and not (self._closing or self._all_started):
            wanted = min(room.new_configs, room.trials)
            for task, config in islice(self._new_binaries(lanes), wanted):
                self.expect(task, config)
                batch.append((task, config))
                self._last_compile = self._clock()
            self._all_started = len(batch) < wanted
            self._free.clear()  # a probe may have been among them
        for lane in lanes:
            free = self._free_for(lane)
            while free and len(batch) < room.trials:
                batch.append((lane.task, free.pop()))
                self.expect(*batch[-1])
        return batch

    def settled(self, task: Task) -> bool:
        if not self._slow:
            return super().settled(task)
        now, usual_s = self._clock(), self._stock.usual_s
        self._closing = now + usual_s > self._began + _HORIZON_S and len(self._stock) >= _MIN_BINARIES
        if not (self._closing or self._all_started) or self._free_for(self._lanes[task]):
            return False
        # Another task's binary may yet serve this one.
        waiting = [(each, config) for each in self._open for config in self._lanes[each].in_flight.values()]
        if waiting and self._closing and now > self._last_compile + _OVERDUE * usual_s:
            built = self._stock.builds()
            return not any(self._stock.build_of(*choice) in built for choice in waiting)
        return not waiting

    def _free_for(self, lane: Lane) -> list[Config]:
        """Every working binary, with every run-time option."""
        if lane.task not in self._free:
            rows = [np.empty((0, len(lane.domain.values)), np.int32)]
            for binary, trial in self._stock.working.items():
                if (key := (lane.task, binary, len(self._stock.run_time))) not in self._listed:
                    self._listed[key] = self._options(lane, trial)
                rows.append(self._listed[key])
            self._free[lane.task] = list(map(lane.domain.decode, lane.pool.untried(np.concatenate(rows))))
        return self._free[lane.task]

    def _options(self, lane: Lane, trial: Trial) -> Rows:
        """The task's configs that run that trial's binary."""
        same = self._stock.build_of(lane.task, trial.config) == self._stock.build_of(trial.task, trial.config)
        if not same or (row := lane.domain.encode(trial.config)) is None:
            return np.empty((0, len(lane.domain.values)), np.int32)
        rows = row[None]
        for place, (name, listed) in enumerate(lane.domain.values.items()):
            if name in self._stock.run_time:
                rows = np.repeat(rows, len(listed), axis=0)
                rows[:, place] = np.arange(len(rows)) % len(listed)
                rows = rows[self._rng.permutation(len(rows))[: _OPTIONS**2]]
        return rows[lane.domain.allows(rows)][:_OPTIONS]

    def _new_binaries(self, lanes: Sequence[Lane]) -> Iterator[_Choice]:
        """A trial for each binary that is neither built nor under way, most wanted first."""
        flying = (self._stock.build_of(lane.task, config) for lane in lanes for config in lane.in_flight.values())
        taken = {*self._stock.builds(), *flying}
        for choice in self._probes(taken):
            taken.add(self._stock.build_of(*choice))
            yield choice
        hopes = {lane.task: self._hopes(lane, taken) for lane in lanes}
        served: defaultdict[Task, float] = defaultdict(float)  # what the binaries chosen so far promise each task
        while True:
            totals: Counter[Build] = Counter()
            for task, own in hopes.items():
                totals.update({b: max(gain - served[task], _STILL_WORTH * gain) for b, (gain, _) in own.items()})
            if not totals:
                return
            ((build, _),) = totals.most_common(1)
            wanting = {task: own.pop(build) for task, own in hopes.items() if build in own}
            for task, (gain, _) in wanting.items():
                served[task] = max(served[task], gain)
            task = max(wanting, key=lambda task: wanting[task][0])
            yield task, wanting[task][1]

    def _probes(self, taken: set[Build]) -> Iterator[_Choice]:
        """A working config with one parameter changed shows whether that needs a compile. Each is asked once."""
        for trial in self._stock.working.values():
            lane = self._lanes[trial.task]
            if trial.task not in self._open or (row := lane.domain.encode(trial.config)) is None:
                continue
            for config in map(lane.domain.decode, lane.pool.untried(lane.pool.around(row[None]))):
                changed = {name for name in config if config[name] != trial.config[name]} - self._probed
                if changed and self._stock.build_of(trial.task, config) not in taken:
                    self._probed |= changed
                    yield trial.task, config

    def _hopes(self, lane: Lane, taken: set[Build]) -> dict[Build, tuple[float, Config]]:
        """What each new binary is expected to save this task, and with which config."""
        rows = {self._stock.build_of(lane.task, lane.domain.decode(row)): row for row in lane.pool.sample(_SAMPLE)}
        if not (new := [row for build, row in rows.items() if build not in taken]):
            return {}
        forecast = self._model.forecast(lane.task, lane.pool, list(lane.in_flight.values()), np.array(new))
        gains = forecast.gains(1.0) / self._cost.relative(forecast.x)
        ranked = ((float(gains[place]), lane.domain.decode(forecast.rows[place])) for place in np.argsort(gains))
        best = {self._stock.build_of(lane.task, config): (gain, config) for gain, config in ranked}
        return {build: hope for build, hope in best.items() if build not in taken}
