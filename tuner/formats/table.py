"""Tables as people and spreadsheets save them: the rows, the header, and the numbers in the cells."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice, pairwise
from typing import NamedTuple

from tuner.core.errors import TunerError

MAX_COLUMNS = 1000
MAX_TITLE_ROWS = 30
_SHEET_COLUMNS = 16384  # the most that a spreadsheet pads a row to with empty cells
# The comma is last, so that `4096,0` in a table of one column stays one cell.
_DELIMITERS = "\t;|,"
_DECORATION = re.compile(r"#|```|:?---")  # a comment, or Markdown's fence or rule

_NUMERIC = re.compile(r"[-+]?[.,]?[0-9][0-9.,_' ]*(?:e[-+]?[0-9]+)?", re.IGNORECASE)
_PLAIN = re.compile(r"(?P<whole>[0-9]*)(?:[.,](?P<fraction>[0-9]*))?(?:e(?P<power>[-+]?[0-9]{1,3}))?", re.IGNORECASE)
_GROUPED = re.compile(r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[.,_' ])[0-9]{3}(?:(?P=mark)[0-9]{3})*)(?P<rest>[.,][0-9]*)?")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
# What a spreadsheet or a data frame leaves where it has no number.
NO_NUMBER = re.compile(r"[-+]?(?:nan|inf|infinity)|n/a|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)
_LOOKALIKES = str.maketrans("\u2212\u2013\u2019", "--'", "\u200b\ufeff")


class Row(NamedTuple):
    line: int
    cells: list[str]


def clean(text: str) -> str:
    """Without the padding, odd spaces and lookalike signs that pasting brings."""
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES).strip()


def read_rows(text: str, delimiter: str, tidy: Callable[[str], str] = clean) -> Iterator[Row]:
    """The rows that are neither empty nor comments, with `tidy` applied to each cell."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for written in reader:
            if any(map(str.strip, written[MAX_COLUMNS:])):
                raise csv.Error(f"more than the limit of {MAX_COLUMNS:,} columns")
            cells = list(map(tidy, written[:MAX_COLUMNS]))
            first = next(filter(None, cells), "")
            if first and (not _DECORATION.match(first) or NO_NUMBER.fullmatch(first)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise TunerError(f"line {line}: {error}") from None


def _lines(text: str) -> Iterator[str]:
    """Refuses a very wide row before the parser makes a list of its cells."""
    for line in io.StringIO(text):
        if len(line) > _SHEET_COLUMNS and max(map(line.count, _DELIMITERS)) > _SHEET_COLUMNS:
            raise csv.Error(f"more than the limit of {MAX_COLUMNS:,} columns")
        yield line


def find_header(text: str, score: Callable[[Row, Row], tuple[int, ...] | None]) -> tuple[str, Row] | None:
    """The delimiter and the row near the top that score highest. `score` gets a row and the one below it."""
    found = []
    for delimiter in _DELIMITERS:
        rows = [*islice(read_rows(text[: 2**21], delimiter), MAX_TITLE_ROWS + 2), Row(0, [])]
        found += [(points, delimiter, row) for row, below in pairwise(rows) if (points := score(row, below))]
    return max(found, key=lambda candidate: candidate[0])[1:] if found else None


def is_number(text: str) -> bool:
    """Whether cleaned text is meant as a number, good or bad."""
    return _NUMERIC.fullmatch(text) is not None


def parse_number(name: str, text: str) -> Decimal | None:
    """The value of text for which `is_number` holds, or None if it is not one number. Refuses to guess."""
    sign, digits = (text[0], text[1:]) if text[0] in "+-" else ("", text)
    if _AMBIGUOUS.fullmatch(digits):
        meant = re.sub("[.,]", "", text)
        raise TunerError(f"{name} is {text}, which may be a fraction or {meant}; write it without a separator")
    grouped = _GROUPED.fullmatch(digits)
    if grouped and not (grouped["rest"] or "").startswith(grouped["mark"]):
        digits = grouped["whole"].replace(grouped["mark"], "") + (grouped["rest"] or "")
    plain = _PLAIN.fullmatch(digits)
    if not plain:
        return None
    fraction, power = plain["fraction"] or "", int(plain["power"] or 0)
    if fraction and power > len(fraction):  # how a spreadsheet shows 1048576 in a narrow column: 1.05E+06
        raise TunerError(f"{name} is {text}, which may have lost digits; write the number out")
    return Decimal(f"{sign}0{plain['whole']}.{fraction}0e{power}")
