"""Divides a trace of the card's work among the launches that were marked in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tuner.backends.tracers import Activity

_LONGEST_NAME = 200


class Mark(NamedTuple):
    """What ran between two markers."""

    pin: str = ""  # its kernel's source, a hyphen and its id; empty if the launch is no part of a comparison
    pinned: bool = False  # or else it ran the author's config
    in_graph: bool = False


@dataclass
class Window:
    """A stretch of one process's run. One that is not traced shows how fast the program launches when left alone."""

    traced: bool
    launches: int = 0  # of Triton kernels; a pinned host function's count as one
    seconds: float = 0.0
    warm_up: bool = False  # a kernel, a pin or a graph was new in it
    samples: list[tuple[str, bool, bool, list[float]]] = field(default_factory=list)  # a `Mark`, and its microseconds
    triton_us: float = 0.0  # of the launches that are no samples
    others_us: dict[str, float] = field(default_factory=dict)  # by name, all that lay outside the markers


def attribute(activities: Sequence["Activity"], marks: Sequence[Mark]) -> Window | None:
    """None if the markers do not match the marks. A trace ends with two more markers, to show that its end is whole.

    The profiler may lose the first kernels of a session, so markers and marks are matched from the end.
    """
    markers = [index for index, (name, _, _) in enumerate(activities) if name is None]
    if not 4 <= len(markers) <= 2 * len(marks) + 2 or not _ends_whole(activities, markers):
        return None
    markers, end = markers[len(markers) % 2 : -2], markers[-1]
    window, samples, inside = Window(True, len(markers) // 2), dict[Mark, list[float]](), set[int]()
    for mark, first, last in zip(marks[-window.launches :], markers[::2], markers[1::2], strict=True):
        own = [index for index in range(first + 1, last) if activities[index][2] == activities[first][2]]
        inside.update(own)
        us = sum(activities[index][1] for index in own)
        if mark.pin and own:
            samples.setdefault(mark, []).append(round(us, 3))
        else:
            window.triton_us += us
    others: Counter[str] = Counter()
    for index in range(markers[0] if window.launches < len(marks) else 0, end):
        name, us, _ = activities[index]
        if name is not None and index not in inside:
            others[name[:_LONGEST_NAME]] += us  # type: ignore[assignment]
    window.samples, window.others_us = [(*mark, own) for mark, own in samples.items()], dict(others)
    return window


def _ends_whole(activities: Sequence["Activity"], markers: Sequence[int]) -> bool:
    """Whether the last two markers hold nothing, and the two before them a launch. Any other end lacks a marker."""

    def holds(first: int, last: int) -> bool:
        return any(stream == activities[first][2] for _, _, stream in activities[first + 1 : last])

    return holds(*markers[-4:-2]) and not holds(*markers[-2:])
