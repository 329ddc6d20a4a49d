"""`tuner show --why`: for each shape, its contenders' figures and what they show."""

import sys
from collections.abc import Iterator, Sequence
from textwrap import wrap

from tuner.cli.render.columns import Column, Line, lines_of, panels
from tuner.cli.render.console import console
from tuner.cli.render.table import Row, groups, interpreter_note, notes, plain, print_lines, title
from tuner.core.result import Result
from tuner.core.task import text_of
from tuner.core.text import common_values, ratio_text
from tuner.core.why import HEADINGS, Entrant, entrants, findings, unknowns

_NO_WRAP = 10_000


def print_why(rows: Sequence[Row]) -> None:
    width, lines = console().width if sys.stdout.isatty() else _NO_WRAP, list[Line]()
    for name, group in groups(rows):
        results = [row.result for row in group]
        common = common_values([result.shape for result in results])
        lines += [[], *_wrapped(name + title(results[0], common), "bold cyan", width)]
        for result in results:
            if result.status == "ok":
                own = text_of({key: value for key, value in result.shape.items() if key not in common}, " ")
                lines += [[], *_explained(result, own, width)]
        remarks = [(text, "dim") for text in dict.fromkeys(map(unknowns, results)) if text]
        remarks += [cell for (cell,) in notes(results, common)]
        lines += [[]] * bool(remarks) + [line for text, style in remarks for line in _wrapped(text, style, width)]
    print_lines(lines[1:] + interpreter_note(rows))


def _explained(result: Result, shape: str, width: int) -> Iterator[Line]:
    rivals = {"the default": result.default_us, result.baseline_label: result.baseline_us}
    ratios = [f"{ratio_text(us / result.latency_us)} {name}" for name, us in rivals.items() if us and result.latency_us]
    yield from _wrapped(": ".join(filter(None, [shape, ", ".join(ratios)])), "bold", width)
    found = entrants(result)
    names, *figures = _columns(found)
    for columns in panels([names], figures, width):
        yield from lines_of(columns, rule=None)
    for entrant in found:
        yield from _wrapped(f"{entrant.name}: {entrant.config}", "cyan", width)
    for sentence in findings(result):
        yield from _wrapped(sentence, "", width)


def _columns(found: Sequence[Entrant]) -> list[Column]:
    """A call's further launches have rows of their own, by their number."""
    names = [(f"  launch {i + 1}" if i else entrant.name, "") for entrant in found for i in range(len(entrant.rows))]
    cells = zip(*(row for entrant in found for _, row in entrant.rows), strict=True)
    columns = [
        Column([heading], [(text.removesuffix(" memory"), "") for text in texts], gap=1 + (heading == "time"))
        for heading, texts in zip(HEADINGS, cells, strict=True)
        if any(texts)
    ]
    return [Column([""], names, left=True), *columns]


def _wrapped(text: str, style: str, width: int) -> list[Line]:
    lines = wrap(plain(text), width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return [[(line, style)] for line in lines]
