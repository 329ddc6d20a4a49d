"""Why each winner wins, with a column for each contender so that the table fits a phone."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tuner.analysis.report import spread
from tuner.core.result import Result
from tuner.core.why import HEADINGS, Entrant, entrants, findings, matters

from .labels import Labels

_MAX_EXPLAINED = 96  # of a section's shapes; each adds about 2 KB to the page


class Explanation(NamedTuple):
    label: str
    result: Result
    edges: list[str]  # the parameters that need more values
    entrants: list[Entrant]
    rows: list[tuple[str, Sequence[str]]]  # a heading, and a cell for each entrant
    findings: list[str]


def explanations(results: Sequence[Result], labels: Labels) -> list[Explanation]:
    found = []
    for result in spread([result for result in results if result.contenders], _MAX_EXPLAINED):
        edges = [] if result.at_limit else [edge.parameter for edge in result.edges if matters(edge)]
        own = entrants(result)
        found.append(Explanation(labels.of(result.task), result, edges, own, list(_rows(own)), findings(result)))
    return found


def _rows(found: Sequence[Entrant]) -> Iterator[tuple[str, Sequence[str]]]:
    """Where a call has several launches, each begins with its kernel's name."""
    launches = list(zip_longest(*(entrant.rows for entrant in found), fillvalue=("", [""] * len(HEADINGS))))
    for number, launch in enumerate(launches, 1):
        kernels, cells = zip(*launch, strict=True)
        rows = list(zip(HEADINGS, zip(*cells, strict=True), strict=True))
        if launches[1:]:
            rows.insert(HEADINGS.index("registers"), (f"launch {number}", kernels))
        yield from (row for row in rows if any(row[1]))
