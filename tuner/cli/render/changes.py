"""A comparison on stdout, as plain tables or as Markdown."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import geometric_mean

from tuner.analysis.compare import Change, Side
from tuner.cli.render.columns import Column, Line, lines_of
from tuner.cli.render.table import plain, print_lines
from tuner.core.gpu import INTERPRETER
from tuner.core.result import Result
from tuner.core.task import text_of
from tuner.core.text import common_values, energy_text, ratio_text, time_text, value_text

_STYLES = {"faster": "green", "fixed": "green", "slower": "red", "broken": "red", "failed": "red", "same": "dim"}
_WORDS = {"same": "within noise", "added": "only in B", "removed": "only in A", "failed": "failed in both"}


def print_changes(a: Side, b: Side, changes: Sequence[Change], markdown: bool) -> None:
    def paragraph(text: str, style: str = "") -> Line:
        return [(_escaped(plain(text)) + "\n" if markdown else plain(text), style)]

    lines = [paragraph(f"A: {_label(a)}"), paragraph(f"B: {_label(b)}")]
    for heading, members in groupby(changes, lambda c: (c.kernel, c.gpu, c.either.task.dtype, *c.either.goal.words)):
        group = list(members)
        common = common_values([change.either.task.shape for change in group]) if group[1:] else {}
        title, columns = ", ".join(filter(None, [*heading, text_of(common, " ")])), _columns(group, set(common))
        if markdown:
            lines += [[(text, "")] for text in [f"**{_escaped(plain(title))}**", "", *_markdown(columns), ""]]
        else:
            lines += [[], paragraph(title, "bold cyan"), *lines_of(columns, rule=None)]
    print_lines([*lines, *([] if markdown else [[]]), *map(paragraph, _summary(a, b, changes))])


def _label(side: Side) -> str:
    where = [] if side.kind == "gpu" else side.gpus
    versions = [f"Triton {' and '.join(side.triton)}"] if side.triton and side.kind != "triton" else []
    return ", ".join([f"search {side.name}" if side.kind == "search" else side.name, *where, *versions])


def _columns(changes: Sequence[Change], common: set[str]) -> list[Column]:
    shapes = [{k: v for k, v in change.either.task.shape.items() if k not in common} for change in changes]
    edits = [
        ", ".join(f"{k} {value_text(x)} -> {value_text(y)}" for k, (x, y) in c.parameters.items()) for c in changes
    ]
    verdicts = [(_WORDS.get(change.verdict, change.verdict), _STYLES.get(change.verdict, "")) for change in changes]
    return [
        Column(["shape"], [(plain(text_of(shape, " ")), "") for shape in shapes], left=True),
        Column(["A"], [(_cost_text(change.a), "") for change in changes]),
        Column(["B"], [(_cost_text(change.b), "") for change in changes]),
        Column(["speed-up"], [(ratio_text(change.speedup) if change.speedup else "", "") for change in changes]),
        Column(["verdict"], verdicts, left=True),
        Column(["config"], [(plain(edit), "cyan") for edit in edits], left=True),
    ]


def _cost_text(result: Result | None) -> str:
    return "" if result is None else (energy_text if result.objective == "energy" else time_text)(result.cost)


def _markdown(columns: Sequence[Column]) -> Iterator[str]:
    rows = [[c.heading[0] for c in columns], ["---" if c.left else "---:" for c in columns]]
    rows += [[_escaped(text) for text, _ in cells] for cells in zip(*(c.cells for c in columns), strict=True)]
    return (f"| {' | '.join(row)} |" for row in rows)


def _escaped(text: str) -> str:
    """An underscore inside a word, a `>` inside a line and a colon before a space mean nothing, so they stay bare."""
    return re.sub(r"[\\`*\[\]<|~&$#@!]|:(?=\S)|(?<![^\W_])_|_(?![^\W_])|^>", r"\\\g<0>", text)


def _means(changes: Sequence[Change]) -> Iterator[str]:
    """One for each goal, which it names if there are several."""
    goals = sorted({change.either.goal for change in changes})
    for goal in goals:
        if ratios := [change.speedup for change in changes if change.speedup and change.either.goal == goal]:
            named = f" with {goal}" if goals[1:] else ""
            yield f"B has {geometric_mean(ratios):.2f}x the speed of A{named} (geometric mean)."


def _summary(a: Side, b: Side, changes: Sequence[Change]) -> Iterator[str]:
    counts = Counter(change.verdict for change in changes)
    totals = ", ".join(f"{count} {_WORDS.get(verdict, verdict)}" for verdict, count in counts.most_common())
    yield " ".join([f"{totals}.", *_means(changes)])
    if assumed := sum(change.noise_is_assumed for change in changes):
        yield f"For {assumed} of the shapes a time has no interval, and is taken as good to 3.5%."
    if unwell := sum(any(result and result.warning for result in (change.a, change.b)) for change in changes):
        yield f"For {unwell} of the shapes a card was unwell, so the times are in doubt."
    if INTERPRETER.name in (*a.gpus, *b.gpus):
        yield "Times from cpu-interpreter are not GPU timings."
