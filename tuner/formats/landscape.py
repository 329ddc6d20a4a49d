"""Landscapes: CSV files that hold a whole search space, with every config's measured latency."""

import csv
import gzip
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, choices, located
from tuner.core.files import read_text, write_atomically
from tuner.core.measurement import Measurement, Status, Trial
from tuner.core.task import Task, Value, key_of
from tuner.formats.table import NO_NUMBER, Row, clean, find_header, is_number, parse_number, read_rows

# A row of 25 cells takes about 700 bytes once read, so these keep a replay under 2 GB.
MAX_BYTES = 128 * 2**20  # also after unzipping
MAX_ROWS = 1_000_000
MAX_CELLS = 40_000_000

_REQUIRED = ("kernel", "gpu", "dtype", "status", "latency_us")
_OPTIONAL = {"samples": int, "compile_s": float, "shared_bytes": int, "registers": int, "spills": int, "binary": str}
_STATUSES = get_args(Status)
_Column = tuple[str, int, dict[str, Any]]  # a name, a place in the row, and the value of each cell


def read_landscape(path: Path) -> list[Trial]:
    """The trials of a plain or gzipped CSV file, in its order."""
    text = read_text(path, MAX_BYTES, unzip=True)
    try:
        header, rows, decimal = _table(text)
        by_kernel: dict[str, list[Row]] = {}
        kernel = header.index("kernel")
        for row in rows:
            by_kernel.setdefault(row.cells[kernel], []).append(row)
        # Kernels that share a file have their own columns, so each is typed alone.
        numbered = [pair for own in by_kernel.values() for pair in _trials(header, own, decimal)]
    except TunerError as error:
        raise TunerError(f"{path}{',' if str(error).startswith('line') else ''} {error}") from None
    return [trial for _, trial in sorted(numbered, key=lambda pair: pair[0])]


def write_landscape(path: Path, trials: Iterable[Trial]) -> None:
    """Gzipped if the name ends in .gz. Of several trials of one task and config, the last is kept."""
    kept = {(trial.task, key_of(trial.config)): trial for trial in trials}.values()
    dims = list(dict.fromkeys(name for trial in kept for name in trial.task.shape))
    params = list(dict.fromkeys(name for trial in kept for name in trial.config))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    named = [*(f"dim.{name}" for name in dims), *(f"param.{name}" for name in params)]
    writer.writerow(["kernel", "gpu", "dtype", *named, "status", "latency_us", *_OPTIONAL, "reason"])
    for trial in kept:
        task, found = trial.task, trial.measurement
        values = [_cell(task.shape[name]) if name in task.shape else "" for name in dims]
        values += [_cell(trial.config[name]) if name in trial.config else "" for name in params]
        measured = [found.status, found.latency_us, *(getattr(found, name) for name in _OPTIONAL), found.reason]
        labels = map(_cell, (task.kernel, task.gpu, task.dtype))
        writer.writerow([*labels, *values, *("" if value is None else _cell(value) for value in measured)])
    data = text.getvalue().encode()
    write_atomically(path, gzip.compress(data, mtime=0) if path.suffix.lower() == ".gz" else data)


def _cell(value: Value) -> str:
    return f"'{value}" if isinstance(value, str) and _needs_quote(value) else str(value)


def _needs_quote(text: str) -> bool:
    """Whether text must follow an apostrophe, or a spreadsheet would run it or `read_landscape` would change it."""
    text = text.lstrip("'")
    is_word = clean(text).lower() in ("", "true", "false") or clean(text) == "None" or NO_NUMBER.fullmatch(text)
    return bool(is_word) or is_number(clean(text)) or text != text.strip() or text.startswith((*"=+-@#", "```", ":---"))


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_quote(cell) else cell


@lru_cache(maxsize=4096)  # equal cells then share one string, which halves the memory
def _trimmed(cell: str) -> str:
    return cell.strip() if _text(cell) == cell else cell


def _column_name(cell: str) -> str:
    """Our part of a column's name has no case; a dimension's or parameter's own name does."""
    kind, dot, name = cell.partition(".")
    return kind.lower().replace(" ", "_") + dot + name


def _header_score(row: Row, below: Row) -> tuple[int, ...] | None:
    count = len({*_REQUIRED} & set(map(_column_name, row.cells)))
    return (count,) if count else None


def _table(text: str) -> tuple[list[str], list[Row], str]:
    """The header, the rows below it, and the mark that may stand for a decimal point."""
    delimiter, top = find_header(text, _header_score) or (",", Row(1, []))
    lines = read_rows(text, delimiter, _trimmed)
    header = list(map(_column_name, next((row.cells for row in lines if row.line == top.line), [])))
    with located(f"line {top.line}"):
        if missing := [name for name in _REQUIRED if name not in header]:
            raise TunerError(f"a landscape's header needs the columns {', '.join(missing)}")
        if not any(name.startswith("param.") for name in header):
            raise TunerError("a landscape needs a column for each parameter, such as param.BLOCK")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise TunerError(f"the column {twice[0]} appears twice")
    rows: list[Row] = []
    status, most = header.index("status"), min(MAX_ROWS, MAX_CELLS // len(header))
    for line, cells in lines:
        if any(cells[len(header) :]) or len(cells) <= status:
            raise TunerError(f"line {line}: {len(cells)} cells, where the header has {len(header)}")
        if len(rows) == most:
            raise TunerError(f"has more than the limit of {most:,} rows")
        if cells[status].lower() != "status":  # files that were joined repeat their header
            rows.append(Row(line, cells[: len(header)] + [""] * (len(header) - len(cells))))
    if not rows:
        raise TunerError("has no rows below its header")
    return header, rows, "." if delimiter == "," else ","


def _literal(name: str, cell: str, decimal: str) -> Value:
    """The flag or number that a cell spells, None if it is empty, or else the cell."""
    text = clean(cell)
    if text in ("", "None") or text.lower() in ("true", "false"):
        return {"true": True, "false": False}.get(text.lower())
    if not is_number(text):
        return cell
    with suppress(ValueError):  # as Python writes it, so that 1.125 is not in doubt
        if str(value := float(text)) == text:
            return value
    number = parse_number(name, text)
    if number is None or not math.isfinite(number) or (decimal == "." and re.fullmatch(r"\d+,\d\d?", text)):
        return cell
    return int(number) if number == int(number) else float(number)


def _columns(header: Sequence[str], rows: Sequence[Row], prefix: str, decimal: str) -> Iterator[_Column]:
    """The columns in use. One word makes a whole column text, and one of whole numbers holds integers."""
    for place, name in enumerate(header):
        first_lines = {cells[place]: line for line, cells in reversed(rows)} if name.startswith(prefix) else {}
        values = {}
        for cell, line in first_lines.items():
            with located(f"line {line}"):
                values[cell] = _literal(name, cell, decimal)
        words = [cell for cell, value in values.items() if isinstance(value, str) and _text(cell) == cell]
        for word in words:  # `inf` may be a choice beside 1 and 2, as for the order of a norm
            if NO_NUMBER.fullmatch(word) and word != "inf" and len(words) < len(values):
                raise TunerError(f"line {first_lines[word]}: {name} is {word}, where a value should be")
        if words:
            values = {cell: cell for cell in values}
        elif all(value.is_integer() for value in values.values() if isinstance(value, float)):
            values = {cell: int(value) if isinstance(value, float) else value for cell, value in values.items()}
        if any(values):
            yield (
                name.removeprefix(prefix),
                place,
                {c: _text(v) if isinstance(v, str) else v for c, v in values.items()},
            )


def _trials(header: list[str], rows: Sequence[Row], decimal: str) -> Iterator[tuple[int, Trial]]:
    dims, params = (list(_columns(header, rows, prefix, decimal)) for prefix in ("dim.", "param."))
    task_places = [*map(header.index, ("kernel", "gpu", "dtype")), *(place for _, place, _ in dims)]
    places = {name: header.index(name) for name in ("status", "latency_us", "reason", *_OPTIONAL) if name in header}
    tasks: dict[tuple[str, ...], Task] = {}
    first_line: dict[tuple[Task, tuple[Value, ...]], int] = {}
    for line, cells in rows:
        try:
            label = tuple(cells[place] for place in task_places)
            if label not in tasks:
                kernel, gpu, dtype = map(_text, label[:3])
                if not (kernel and gpu and dtype):
                    raise ValueError("kernel, gpu and dtype must not be empty")
                with suppress(TunerError):  # another tuner may know other dtypes
                    dtype = dtype_name(dtype)
                shape = {name: values[cells[place]] for name, place, values in dims if cells[place]}
                tasks[label] = Task(kernel, gpu, dtype, shape)
            config = {name: values[cells[place]] for name, place, values in params}
            if (first := first_line.setdefault((tasks[label], tuple(config.values())), line)) != line:
                raise ValueError(f"the same GPU, dtype, shape and config as line {first}; keep one of the two")
            measurement = _measurement({name: _text(cells[place]) for name, place in places.items()}, decimal)
        except ValueError as error:
            raise TunerError(f"line {line}: {error}") from None
        yield line, Trial(tasks[label], config, measurement)


def _number(name: str, cell: str, decimal: str) -> float:
    try:
        value = float(cell.replace(decimal, "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number such as 12.5, not {cell!r}")
    return value


def _measurement(cells: dict[str, str], decimal: str) -> Measurement:
    status: Any = cells["status"].lower()
    reason, latency = cells.get("reason") or None, None
    if status == "ok":
        if not (latency := _number("latency_us", cells["latency_us"], decimal)):
            raise ValueError("latency_us must be above 0")
    elif status not in _STATUSES:
        if not status or cells["latency_us"]:
            raise ValueError(f"unknown status {cells['status']!r}; {choices(status, _STATUSES)}")
        # Other tuners have their own words for a failure.
        status, reason = "crashed", reason or f"recorded as {cells['status']}"
    details: dict[str, Any] = {
        name: cell if kind is str else kind(_number(name, cell, decimal))
        for name, kind in _OPTIONAL.items()
        if (cell := cells.get(name))
    }
    return Measurement(status, reason, latency, **details)
