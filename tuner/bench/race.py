"""Timing a config against others, and telling a loss from noise."""

from collections.abc import Sequence
from concurrent.futures import Future

from tuner.bench.interface import Bench, Race
from tuner.core.stats import average, beyond_noise, interval
from tuner.core.task import Config, Key, Task, key_of

_LEAST_ROUNDS = 8  # the ranges of two equal configs' eight timings are apart once in 6,400 races
_ROUNDS_FACTOR = 4  # times the rounds of the first race of a search's finals


class PendingRace:
    """Starts an interleaved race, in which equal configs run as one. Reading a result waits for it."""

    def __init__(self, bench: Bench, task: Task, configs: Sequence[Config], baseline: bool = False) -> None:
        distinct = {key_of(config): config for config in configs}
        self._keys: list[Key] = list(distinct)
        self._timing = bench.goal.timing
        rounds = max(_LEAST_ROUNDS, _ROUNDS_FACTOR * bench.rounds)
        self._future: Future[Race] = bench.race(task, list(distinct.values()), rounds, baseline)

    @property
    def race(self) -> Race:
        return self._future.result()

    def position(self, config: Config) -> int:
        return self._keys.index(key_of(config))

    def samples(self, config: Config | None) -> list[float]:
        """Empty for a config that failed in the race."""
        return [] if config is None else self.race.samples[self.position(config)]

    def joules(self, config: Config | None) -> list[float]:
        return [] if config is None else self.race.joules.get(key_of(config), [])

    def latency_us(self, config: Config | None) -> float | None:
        return round(average(samples, self._timing), 3) if (samples := self.samples(config)) else None


def loses(ours: Sequence[float], theirs: Sequence[float], timing: str) -> bool:
    """Whether the first series is slower beyond noise."""
    return bool(ours and theirs) and beyond_noise(
        average(ours, timing), interval(ours, timing), average(theirs, timing), interval(theirs, timing)
    )
