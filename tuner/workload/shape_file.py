"""A file of shapes. Its contents, not its name, say whether it is JSON or a table.

JSON is a list of objects, `{"shapes": [...]}`, or one object after another. A table is a header of dimension names,
then one shape to a row.
"""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, located
from tuner.core.files import check_format, check_keys, read_text
from tuner.core.ranges import is_range
from tuner.formats.table import MAX_TITLE_ROWS, NO_NUMBER, Row, find_header, is_number, read_rows
from tuner.workload.plan import WEIGHT, Request
from tuner.workload.shapes import dimension_names, distinct, expand, looks_like_range

FORMAT = 1
MAX_BYTES = 2**20
_SPACE = re.compile(r"\s*")


def read_shape_file(path: Path) -> list[Request]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise TunerError(f"{path} is a workbook; save the sheet as CSV")
    text = read_text(path, MAX_BYTES)
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "[{", "[\n"))
    with located(path):
        requests = distinct(_json_requests(text) if is_json else _table_requests(text))
    if not requests:
        raise TunerError(f"{path} holds no shapes")
    return requests


class _Object(list[tuple[str, Any]]):
    """An object's pairs, so that a key given twice is seen."""

    def __repr__(self) -> str:
        return "an object"


def _json_requests(text: str) -> Iterator[Request]:
    documents, lines = list(_documents(text)), _object_lines(text)
    for document in documents:
        if isinstance(document, _Object) and "shapes" in dict(document):
            next(lines)
            document = _unwrap(document)
        for item in document if type(document) is list else [document]:
            if not isinstance(item, _Object):
                raise TunerError(f'a shape must be an object, such as {{"M": 16, "N": 4096}}, not {item!r:.60}')
            with located(f"line {next(lines)}"):
                for name, value in item:
                    if isinstance(value, _Object):
                        raise TunerError(f"{name} is an object; a shape holds whole numbers, true, false and words")
                requests = expand([(name, value) for name, value in item if (name, value) != ("dtype", None)])
            yield from requests


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_pairs_hook=_Object), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            document, position = decoder.raw_decode(text, space.end())
        except ValueError as error:
            raise TunerError(f"not valid JSON: {error}") from None
        except RecursionError:
            raise TunerError("it nests too deeply") from None
        yield document


def _unwrap(document: _Object) -> Any:
    data = dict(document)
    if len(data) < len(document):
        raise TunerError("a key of the outer object is given twice")
    check_format("the file", data.pop("format", 1), FORMAT)
    check_keys(data, ["shapes"], "the outer object")
    return data["shapes"]


def _object_lines(text: str) -> Iterator[int]:
    """The line on which each object of valid JSON opens."""
    line = 1
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"|[{\n]', text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            yield line


def _table_requests(text: str) -> Iterator[Request]:
    if not text.strip():
        return
    if not (found := find_header(text, _header_score)):
        raise TunerError(
            f"no header of dimension names, such as M,N,K, within the first {MAX_TITLE_ROWS} rows; "
            "separate columns with commas, semicolons or tabs"
        )
    delimiter, header = found
    with located(f"line {header.line}"):
        names = dimension_names([cell for cell in header.cells if cell])
    rows = [row for row in read_rows(text, delimiter) if row.cells != header.cells]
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


def _header_score(row: Row, below: Row) -> tuple[int, ...] | None:
    """The header has the most names above a number. A title has fewer, or stands above the names."""
    names = sum(cell.isidentifier() for cell in row.cells)
    return (any(map(_is_data, below.cells)), names) if names and not any(map(_is_data, row.cells)) else None


def _is_data(cell: str) -> bool:
    return is_number(cell) or looks_like_range(cell) or NO_NUMBER.fullmatch(cell) is not None


def _check_column(name: str, requests: dict[int, Request]) -> None:
    """A gap or a word among sizes is a mistake. A gap among flags or words stands for the default."""
    values = {line: request.shape.get(name) for line, request in requests.items()}
    values |= {
        line: 1
        for line, value in values.items()
        if is_range(value) or (name.lower() == WEIGHT and requests[line].weight is not None)
    }
    for kind, wanted in ((int, "a number"), (bool, "true or false")):
        example = next((line for line, value in values.items() if type(value) is kind), None)
        for line, value in values.items():
            if example and type(value) is not kind and (value is not None or kind is int):
                found = "empty" if value is None else repr(value)
                raise TunerError(f"line {line}: {name} is {found}, but on line {example} it is {wanted}")


def _counts_rows(rows: list[Row]) -> bool:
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
