"""Which card gets a piece of work. Compiling is the cost, so a config goes where its binary is."""

from collections.abc import Sequence
from typing import NamedTuple

from tuner.cluster.link import Link
from tuner.core.task import Config, Key, Task, key_of


class Seat(NamedTuple):
    link: Link
    card: int

    @property
    def free(self) -> int:
        return self.link.free_trials[self.card]

    def __str__(self) -> str:
        return f"{self.link.host}, card {self.card}"


class Placement:
    def __init__(self) -> None:
        self._sent: list[tuple[Config, Link]] = []
        self._holders: dict[Key, set[Link]] = {}  # by the parameters that shape the binary
        self._first_with: dict[str, Config] = {}  # by binary
        self._run_time: set[str] = set()
        self._inputs: dict[Task, set[Seat]] = {}
        self._homes: dict[Task, Seat] = {}
        self._fastest: dict[Task, tuple[float, Seat]] = {}

    def for_trial(self, task: Task, config: Config, links: Sequence[Link]) -> tuple[Seat, bool]:
        """The card, and whether its node will have to compile."""
        holders = self._holders.setdefault(self._shaping(config), set())
        warm = max((link for link in links if link in holders), key=lambda link: link.capacity().trials, default=None)
        link = warm
        if link is None or not link.capacity().trials:
            link = max(links, key=lambda link: (link.capacity().new_configs, link.free_builds, link.capacity().trials))
            if warm and not link.capacity().new_configs:  # a second compile pays only on a core that would idle
                link = warm
        if compiles := link not in holders:
            holders.add(link)
            self._sent.append((config, link))
        return self._card(task, link), compiles

    def for_finals(self, task: Task, links: Sequence[Link]) -> Seat:
        """The same card for as long as it lives. At first, where the leader ran, unless others have fewer finals."""
        if task not in self._homes or self._homes[task].link.lost.done():
            homes, leader = list(self._homes.values()), self._fastest.get(task, (0.0, None))[1]
            seats = [Seat(link, card) for link in links for card in range(len(link.cards))]
            self._homes[task] = min(seats, key=lambda seat: (homes.count(seat), seat != leader))
        return self._homes[task]

    def settle(self, task: Task, seat: Seat) -> None:
        """A heat has run on this card, so the next ones must."""
        self._homes[task] = seat

    def learn(self, task: Task, config: Config, seat: Seat, binary: str | None, latency_us: float | None) -> None:
        if latency_us is not None and (task not in self._fastest or latency_us < self._fastest[task][0]):
            self._fastest[task] = latency_us, seat
        if binary is None:
            return
        # Two configs with one binary differ only in what is read at run time.
        first = self._first_with.setdefault(binary, config)
        if found := {name for name, value in config.items() if first.get(name) != value} - self._run_time:
            self._run_time |= found
            self._holders = {}
            for earlier, link in self._sent:
                self._holders.setdefault(self._shaping(earlier), set()).add(link)

    def _shaping(self, config: Config) -> Key:
        return key_of({name: value for name, value in config.items() if name not in self._run_time})

    def _card(self, task: Task, link: Link) -> Seat:
        """One with room that has the task's inputs, or else the emptiest."""
        built = self._inputs.setdefault(task, set())
        seats = [Seat(link, card) for card in range(len(link.cards))]
        most = max(seat.free for seat in seats)
        seat = max(seats, key=lambda seat: (seat in built and 2 * seat.free >= most, seat.free))
        built.add(seat)
        return seat
