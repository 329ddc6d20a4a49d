"""Which pins a program used, and which of its launches had none."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tuner.capture.event_log import read_events
from tuner.capture.pin.files import pin_files
from tuner.capture.session import HOOK_ADVICE
from tuner.core.errors import ignoring_broken_stderr
from tuner.core.goal import Goal

_MAX_LISTED, _MAX_SHAPES = 8, 3
WINNER, AUTHORS = "the winner", "the author's config"  # what a missed shape may take from the nearest tuned one
NO_GAIN = "the search found nothing better than the author's config"


class Miss(NamedTuple):
    kernel: str
    reason: str
    shape: str | None = None  # None if the kernel has no pin at all, or has missed too many shapes to name
    served: str | None = None  # `WINNER` or `AUTHORS`; None if it ran as it would with no pins
    nearest: str | None = None  # the tuned shape that served it


@dataclass(frozen=True)
class PinReport:
    pins_hit: int
    launches_pinned: int
    misses: Counter[Miss]  # launches
    unused: list[str]  # the kernel of each pin for this card that was never hit
    folders: Sequence[Path]  # where pins were looked for
    goals: Sequence[Goal] = ()  # of the pins that were hit
    recorded: str | None = None  # what became of the capture of the misses

    @classmethod
    def of(cls, session: Path, folders: Sequence[Path]) -> "PinReport":
        events = [(event, count) for event, count in read_events(session) if count]
        hit = {(event["source"], event["gpu"], event["hit"]) for event, _ in events if "hit" in event}
        misses: Counter[Miss] = Counter()
        for event, count in events:
            if "miss" in event:
                misses[Miss(event["kernel"], event["miss"], *map(event.get, Miss._fields[2:]))] += count
        with warnings.catch_warnings(action="ignore"):  # the program has warned of any damaged file that it needed
            stored = {
                (file.source, gpu, str(entry.shape.get("id"))): file
                for gpu in {event["gpu"] for event, _ in events}
                for file in reversed(pin_files(folders, gpu))
                for entry in file.entries
            }
        unused = [file.kernel for key, file in reversed(stored.items()) if key not in hit]
        goals = sorted({file.goal for key, file in stored.items() if key in hit})
        return cls(len(hit), sum(count for _, count in events) - misses.total(), misses, unused, folders, goals)

    @property
    def launches_missed(self) -> int:
        """Those with no pin of their own, whatever served them."""
        return self.misses.total()

    def print(self) -> None:
        """To stderr, as plain text: a pinned program need not have Rich."""
        if sys.stderr is not None:  # if it is closed, `print` would take the program's stdout
            with ignoring_broken_stderr():
                print("\n  ".join(filter(None, [*self._lines(), self.recorded])), file=sys.stderr, flush=True)

    def _lines(self) -> Iterator[str]:
        if not self.pins_hit and not self.misses:
            yield "tuner: 0 pins hit: the program launched no Triton kernel."
            yield HOOK_ADVICE
            return
        pinned, missed = _counted(self.launches_pinned, "launch"), _counted(self.launches_missed, "launch")
        yield f"tuner: {_counted(self.pins_hit, 'pin')} hit, by {pinned}; {missed} missed."
        if self.goals[1:]:
            yield f"These pins were tuned for different goals: {'; '.join(map(str, self.goals))}"
        yield from self._missed()
        if names := list(dict.fromkeys(self.unused)):
            more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
            yield f"never used: {_counted(len(self.unused), 'pin')} of {', '.join(names[:_MAX_LISTED])}{more}"
        elif not self.pins_hit and all(miss.reason != NO_GAIN for miss in self.misses):
            places = " or ".join(map(str, self.folders))
            yield f"There are no pins for this card in {places}. To make some: tuner capture, then tuner search"

    def _missed(self) -> Iterator[str]:
        kernels: dict[tuple[str, str], Counter[Miss]] = defaultdict(Counter)
        searched = {miss.kernel for miss in self.misses if miss.reason == NO_GAIN}
        for miss, count in self.misses.items():
            together = miss.reason == NO_GAIN and len(searched) > 1
            kernels[_counted(len(searched), "kernel") if together else miss.kernel, miss.reason][miss] = count
        for (kernel, why), own in sorted(kernels.items(), key=lambda item: -item[1].total())[:_MAX_LISTED]:
            yield f"missed: {kernel}, {_counted(own.total(), 'launch')}: {why}"
            named = [(miss, count) for miss, count in own.most_common() if miss.shape][:_MAX_SHAPES]
            for miss, count in named:
                how = f", with {miss.served} of {miss.nearest}" if miss.served else ""
                yield f"  {miss.shape}: {_counted(count, 'launch')}{how}"
            if named and (rest := own.total() - sum(count for _, count in named)):
                yield f"  and {_counted(rest, 'launch')} more"
        if len(kernels) > _MAX_LISTED:
            yield f"missed: {len(kernels) - _MAX_LISTED} more kernels"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"
