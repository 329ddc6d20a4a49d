"""Shapes as CSV or TSV: a header of dimension names, then one shape to a row."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from tuner.core.errors import TunerError
from tuner.workload.dimension import NO_NUMBER, clean, is_number
from tuner.workload.plan import Request
from tuner.workload.shapes import dimension_names, expand, located

MAX_TITLE_ROWS = 30
# The comma is last, so that `4096,0` in a table of one column stays one cell.
_DELIMITERS = "\t;|,"
_DECORATION = re.compile(r"#|```|:?---")  # a comment, or Markdown's fence or rule


class _Row(NamedTuple):
    line: int
    cells: list[str]


def table_requests(text: str) -> Iterator[Request]:
    if not text.strip():
        return
    delimiter, header = _find_header(text)
    with located(f"line {header.line}"):
        names = dimension_names([cell for cell in header.cells if cell])
    rows = [row for row in _rows(text, delimiter) if row.cells != header.cells]
    for row in rows:
        if row.line < header.line and len(row.cells) == len(header.cells) > 1 and all(map(is_number, row.cells)):
            raise TunerError(f"line {row.line}: these numbers come before the header on line {header.line}")
    rows = [row for row in rows if row.line > header.line]
    numbered = not header.cells[0] and _counts_rows(rows)
    requests = {}
    for row in rows:
        with located(f"line {row.line}"):
            cells = _named_cells(header.cells, ["", *row.cells[1:]] if numbered else row.cells)
            [requests[row.line]] = expand([(name, cell) for name, cell in zip(names, cells, strict=True) if cell])
        yield requests[row.line]
    for name in names:
        _check_column(name, requests)


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that hold anything."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for written in reader:
            cells = list(map(clean, written))
            first = next(filter(None, cells), "")
            if first and (NO_NUMBER.fullmatch(first) or not _DECORATION.match(first)):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise TunerError(f"line {line}: {error}") from None


def _find_header(text: str) -> tuple[str, _Row]:
    """The delimiter and row that give the most names above a number. A title has fewer, or stands above the names."""
    found = []
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(text, delimiter), MAX_TITLE_ROWS + 2))
        for row, below in zip(rows, [*rows[1:], _Row(0, [])], strict=False):
            names = sum(cell.isidentifier() for cell in row.cells)
            if names and not any(map(_is_data, row.cells)):
                found.append(((any(map(_is_data, below.cells)), names), delimiter, row))
    if not found:
        raise TunerError(
            f"no header of dimension names, such as M,N,K, within the first {MAX_TITLE_ROWS} rows; "
            "separate columns with commas, semicolons or tabs"
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _is_data(cell: str) -> bool:
    return is_number(cell) or NO_NUMBER.fullmatch(cell) is not None


def _check_column(name: str, requests: dict[int, Request]) -> None:
    """A gap or a word among sizes is a mistake. A gap among flags or words stands for the default."""
    values = {line: request.shape.get(name) for line, request in requests.items()}
    for kind, wanted in ((int, "a number"), (bool, "true or false")):
        example = next((line for line, value in values.items() if type(value) is kind), None)
        for line, value in values.items():
            if example and type(value) is not kind and (value is not None or kind is int):
                found = "empty" if value is None else repr(value)
                raise TunerError(f"line {line}: {name} is {found}, but on line {example} it is {wanted}")


def _counts_rows(rows: list[_Row]) -> bool:
    """Whether the first column is the index that pandas or R writes."""
    column = [row.cells[0] for row in rows]
    return any(column == [str(start + i) for i in range(len(rows))] for start in (0, 1))


def _named_cells(header: list[str], cells: list[str]) -> list[str]:
    for name in header[len(cells) :]:
        if name and name.lower() != "dtype":
            raise TunerError(f"the row ends before column {name}")
    pairs = list(zip_longest(header, cells, fillvalue=""))
    for number, (name, cell) in enumerate(pairs, 1):
        if cell and not name:
            raise TunerError(f"column {number} holds {cell!r:.40} but has no name in the header")
    return [cell for name, cell in pairs if name]
