"""Stores the winners of a captured kernel as pins, each with what it takes to serve other shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.bench.description import Description
from tuner.bench.interface import Bench, Unmeasurable
from tuner.capture.pin.files import save_pin, set_aside_other_goals, set_evidence, stored_pins
from tuner.capture.pin.nearby import MIN_SHAPES, Evidence, Nearby
from tuner.core.goal import Goal
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Origin, Result
from tuner.core.task import Config, Key, Task, key_of
from tuner.formats.capture import INDUCTOR, Launch, constants_of, read_capture
from tuner.search.task_state import TaskState

_MAX_AUTHORS = 4  # kept with a pin, for shapes at which the pruner drops the fastest
_NOISE = 0.97  # the default was timed more carefully than one trial is, so it wins ties

_Kind = tuple[str | None, ...]
_Stored = Callable[[Callable[[Task], bool]], list[Trial]]  # reads the journal's trials of the wanted tasks


def make_way_for_pins(origins: Iterable[Origin], gpu: str, warn: Callable[[str], None]) -> None:
    """Sets aside the pins of another goal that could serve these captured kernels' calls, even if they get no winner.

    Those are their own, and those of the host functions that launch them or of the kernels that they launch.
    """
    searched: dict[tuple[str, Goal], set[str]] = defaultdict(set)
    for origin in origins:
        searched[origin.file, origin.goal].add(origin.source)
    for (folder, goal), own in searched.items():
        capture = read_capture(Path(folder))
        launched = {
            (function.source, id.partition("-")[0])
            for function in capture.functions
            for each in function.recorded
            for id in (each.call.launches if each.call else ())
        }
        sources = own.union(*(pair for pair in launched if own.intersection(pair)))
        for unit in (unit for unit in capture.units if unit.source in sources):
            set_aside_other_goals(unit.name, unit.source, gpu, goal, warn)


class PinWriter:
    def __init__(self, description: Description, states: Sequence[TaskState], warn: Callable[[str], None]) -> None:
        self._origin, self._warn = description.origin, warn
        self._states = {state.problem.task: state for state in states}
        kernel = read_capture(Path(description.origin.file)).kernel(description.name)
        self._is_inductors = kernel.module == INDUCTOR
        self._launches = {launch.shape["id"]: launch for launch in kernel.recorded}

    def save(self, result: Result, evidence: Evidence | None = None) -> None:
        """A pin's gain is over the fastest of the author's configs, which the program's default need not be."""
        nearby, state = replace(self._nearby(result.task), evidence=evidence), self._states[result.task]
        for fastest in (config for config in nearby.authors[:1] if config != state.default or not result.default_us):
            timed = result if fastest == result.config else state.trials[key_of(fastest)].measurement
            result = replace(result, default_us=timed.latency_us)
        save_pin(self._origin, result, self._warn, nearby, self._launch(result.task).seeded_ids)

    def add_evidence(self, bench: Bench, results: Sequence[Result], stored: _Stored) -> list[Trial]:
        """Puts each winner that is not the author's through the quick gate at the other shapes of its family.

        The winners of earlier searches meet the new shapes too. Returns the new trials that a later search needs:
        those whose constants were wrong at their shape, in that trial or another.
        """
        families: dict[_Kind, list[Result]] = defaultdict(list)
        for result in results:
            if result.config and (nearby := self._nearby(result.task)).family:
                families[_kind(nearby)].append(result)
        if not families:
            return []
        pins = stored_pins(results[0].kernel, self._origin.source, results[0].gpu).by_id
        known = {id: pin.nearby for id, pin in pins.items()}
        known |= {str(task.shape["id"]): self._nearby(task) for task in self._states}  # these have no evidence yet
        return [trial for kind, own in families.items() for trial in self._weigh(bench, kind, own, known, stored)]

    def _weigh(
        self, bench: Bench, kind: _Kind, family: Sequence[Result], known: Mapping[str, Nearby], stored: _Stored
    ) -> list[Trial]:
        """`known` has the kernel's pinned and searched shapes, by their ids."""
        tasks = [result.task for result in family]
        earlier = {id: nearby.evidence for id, nearby in known.items() if nearby.evidence and _kind(nearby) == kind}
        of_others = {id for id, nearby in known.items() if nearby.family is not None and _kind(nearby) != kind}
        novel = [(r, r.config) for r in family if r.config and r.config not in self._authors(r.task)]
        novel = novel if len(family) >= MIN_SHAPES else []
        verdicts = self._verdicts(bench, tasks, [*(c for _, c in novel), *(each.config for each in earlier.values())])
        found = [Trial(task, dict(key), verdict) for key, own in verdicts.items() for task, verdict in own.items()]

        def may_be_of_family(task: Task) -> bool:
            """The journal does not name families, so a shape that has lost its pin counts."""
            return (task.gpu, task.dtype) == (tasks[0].gpu, tasks[0].dtype) and task.shape.get("id") not in of_others

        trials = [*found, *filter(bench.trusts, stored(may_be_of_family))] if verdicts else []

        def evidence(config: Config, before: Iterable[list[int]] = ()) -> Evidence | None:
            passed = (self._launch(task).sizes for task, verdict in verdicts[key_of(config)].items() if verdict.ok)
            sizes = sorted({*map(tuple, passed), *map(tuple, before)})
            return None if _was_wrong(config, trials) else Evidence(config, [*map(list, sizes)])

        for result, config in novel:
            self.save(result, evidence(config))
        for id, each in earlier.items():
            set_evidence(tasks[0].kernel, self._origin.source, tasks[0].gpu, id, evidence(each.config, each.passed))
        doubted = {(t.task, key_of(constants_of(t.config))) for t in trials if t.measurement.is_wrong}
        new = (t for t in found if key_of(t.config) not in self._states[t.task].trials)
        return [t for t in new if (t.task, key_of(constants_of(t.config))) in doubted]

    def _verdicts(
        self, bench: Bench, tasks: Sequence[Task], configs: Sequence[Config]
    ) -> dict[Key, dict[Task, Measurement]]:
        verdicts: dict[Key, dict[Task, Measurement]] = defaultdict(dict)
        waiting = {}
        for task in tasks:
            state = self._states[task]
            for key, config in {key_of(each): each for each in configs}.items():
                if key in state.trials:
                    verdicts[key][task] = state.trials[key].measurement
                elif state.may_try(config):
                    waiting[key, task] = bench.trial(task, config)
        try:
            for (key, task), future in waiting.items():
                if not isinstance(future.exception(), Unmeasurable):
                    verdicts[key][task] = future.result()
        finally:
            for future in waiting.values():
                future.cancel()
        return verdicts

    def _launch(self, task: Task) -> Launch:
        return self._launches[task.shape["id"]]

    def _nearby(self, task: Task) -> Nearby:
        launch, state = self._launch(task), self._states[task]
        inside = launch.call.families if launch.call else []

        def speed(config: Config) -> tuple[bool, float]:
            latency = state.trials[key_of(config)].measurement.latency_us or 0.0
            return config != state.winner, latency * (_NOISE if config == state.default else 1)

        return Nearby(launch.family, launch.sizes, sorted(self._authors(task), key=speed)[:_MAX_AUTHORS], inside)

    def _authors(self, task: Task) -> list[Config]:
        """The author's own configs that have passed. Of Inductor's only its choice counts."""
        problem = (state := self._states[task]).problem
        offered = [problem.default, *(() if self._is_inductors or self._launch(task).call else problem.first)]
        return [trial.config for trial in state.ranked() if trial.config in offered]


def _was_wrong(config: Config, trials: Iterable[Trial]) -> bool:
    """Whether it was wrong at some shape, or its constants were, with all the launch options that ran there."""
    constants = constants_of(config)
    alike = [trial for trial in trials if constants_of(trial.config) == constants]
    passed_at = {trial.task for trial in alike if trial.measurement.ok}
    return any(t.measurement.is_wrong and (t.config == config or t.task not in passed_at) for t in alike)


def _kind(nearby: Nearby) -> _Kind:
    """Equal for launches of one family, and for calls of one family that make the same launches."""
    return nearby.family, *nearby.launches
