"""Lays out columns of text. Rich's own table cuts values that do not fit, and takes seconds for thousands of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rich.cells import cell_len

Cell = tuple[str, str]  # text and style
Line = list[Cell]


@dataclass(frozen=True)
class Column:
    heading: Sequence[str]  # one text to a line
    cells: list[Cell]
    footer: Cell = ("", "")
    left: bool = False
    gap: int = 2  # spaces before it

    @cached_property
    def width(self) -> int:
        return max(map(cell_len, [*self.heading, self.footer[0], *(text for text, _ in self.cells)]))


def width_of(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns) + sum(column.gap for column in columns[1:])


def panels(keys: list[Column], columns: list[Column], width: int) -> list[list[Column]]:
    """The columns in as few tables as fit the width, each led by the key columns."""
    tables: list[list[Column]] = []
    for column in columns:
        if not tables or width_of([*tables[-1], column]) > width:
            tables.append([*keys])
        tables[-1].append(column)
    return tables


def lines_of(columns: Sequence[Column], rule: str | None) -> Iterator[Line]:
    ruled = [[(rule * width_of(columns), "dim")]] if rule else []
    for level in range(-max(len(column.heading) for column in columns), 0):
        yield _line(columns, [(c.heading[level] if -level <= len(c.heading) else "", "bold") for c in columns])
    yield from ruled
    for cells in zip(*(column.cells for column in columns), strict=True):
        yield _line(columns, cells)
    if any(column.footer[0] for column in columns):
        yield from ruled
        yield _footer(columns)


def _footer(columns: Sequence[Column]) -> Line:
    """The means, with their label in the empty columns to their left, or else after them."""
    line = _line(columns, [column.footer for column in columns])
    first = next(i for i, column in enumerate(columns) if column.footer[0])
    room = width_of(columns[:first])
    for label in ("geometric mean", "geomean"):
        if len(label) <= room:
            return [(label.rjust(room), "dim"), *line[first:]]
    return [*line, ("  geometric mean", "dim")]


def _line(columns: Sequence[Column], cells: Sequence[Cell]) -> Line:
    line: Line = []
    for column, (text, style) in zip(columns, cells, strict=True):
        gap, padding = " " * column.gap if line else "", " " * (column.width - cell_len(text))
        line.append((gap + (text + padding if column.left else padding + text), style))
    while line and not line[-1][0].strip():
        line.pop()
    return [*line[:-1], (line[-1][0].rstrip(), line[-1][1])] if line else []
