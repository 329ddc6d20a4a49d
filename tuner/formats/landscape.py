"""Landscapes: CSV files that hold a whole search space, with every config's measured latency."""

import csv
import gzip
import io
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from tuner.core.errors import TunerError, choices
from tuner.core.files import decode, write_atomically
from tuner.core.measurement import Measurement, Status, Trial
from tuner.core.task import Task, Value, key_of

# A row takes about 700 bytes once read, so these keep a replay under 2 GB.
MAX_BYTES = 128 * 2**20  # also after unzipping
MAX_ROWS = 1_000_000

_REQUIRED = ("kernel", "gpu", "dtype", "status", "latency_us")
_OPTIONAL = {"samples": int, "compile_s": float, "shared_bytes": int, "registers": int, "spills": int, "binary": str}
_STATUSES = get_args(Status)
_WORDS: dict[str, Value] = {"True": True, "False": False, "None": None}
_MAX_TITLE_LINES = 20

_Line = tuple[int, list[str]]


def read_landscape(path: Path) -> list[Trial]:
    """The trials of a plain or gzipped CSV file, in its order."""
    header, lines, decimal = _table(path)
    by_kernel: dict[str, list[_Line]] = {}
    kernel = header.index("kernel")
    for line in lines:
        by_kernel.setdefault(line[1][kernel], []).append(line)
    # Kernels that share a file have their own columns, so each is typed alone.
    numbered = [pair for own in by_kernel.values() for pair in _trials(path, header, own, decimal)]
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
        cells = [*(task.shape.get(name, "") for name in dims), *(trial.config.get(name, "") for name in params)]
        measured = [found.status, found.latency_us, *(getattr(found, name) for name in _OPTIONAL), found.reason]
        writer.writerow([task.kernel, task.gpu, task.dtype, *map(str, cells), *measured])
    data = text.getvalue().encode()
    write_atomically(path, gzip.compress(data, mtime=0) if path.suffix.lower() == ".gz" else data)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise TunerError(f"{path} is a damaged or incomplete gzip file") from None
    except OSError as error:
        raise TunerError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise TunerError(f"{path} holds more than the limit of {MAX_BYTES // 2**20} MiB")
    text = decode(data)
    if "\0" in text:
        raise TunerError(f"{path} is not a text file; save it as CSV in UTF-8")
    return text


def _lines(path: Path, text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    same: dict[str, str] = {}  # equal cells share one string, which halves the memory
    try:
        for cells in reader:
            cells = [same.setdefault(cell, cell) for cell in map(str.strip, cells)]
            if any(cells) and not cells[0].startswith("#"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TunerError(f"{path}, line {reader.line_num}: {error}") from None


def _column_name(cell: str) -> str:
    """Our part of a column's name has no case; a dimension's or parameter's own name does."""
    kind, dot, name = cell.partition(".")
    return kind.lower().replace(" ", "_") + dot + name


def _table(path: Path) -> tuple[list[str], list[_Line], str]:
    """The header, the rows below it, and the mark that may stand for a decimal point."""
    text = _text(path)
    delimiter = max(",;\t|", key=text[:10_000].count)
    lines = _lines(path, text, delimiter)
    top = (line for _, line in zip(range(_MAX_TITLE_LINES), lines, strict=False))
    start, cells = next((line for line in top if set(_REQUIRED) & set(map(_column_name, line[1]))), (1, []))
    header = list(map(_column_name, cells))
    if missing := [name for name in _REQUIRED if name not in header]:
        raise TunerError(f"{path}, line {start}: a landscape's header needs the columns {', '.join(missing)}")
    if not any(name.startswith("param.") for name in header):
        raise TunerError(f"{path}, line {start}: a landscape needs a column for each parameter, such as param.BLOCK")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise TunerError(f"{path}, line {start}: the column {twice[0]} appears twice")
    rows: list[_Line] = []
    status = header.index("status")
    for number, row in lines:
        if any(row[len(header) :]) or len(row) <= status:
            raise TunerError(f"{path}, line {number}: {len(row)} cells, where the header has {len(header)}")
        if len(rows) == MAX_ROWS:
            raise TunerError(f"{path} has more than the limit of {MAX_ROWS:,} rows")
        if row[status].lower() != "status":  # files that were joined repeat their header
            rows.append((number, row + [""] * (len(header) - len(row))))
    if not rows:
        raise TunerError(f"{path} has no rows below its header")
    return header, rows, "." if delimiter == "," else ","


def _literal(cell: str) -> Value:
    """The value that is written exactly so. Raises ValueError for other text."""
    if cell in _WORDS or not cell:
        return _WORDS.get(cell)
    if cell.lstrip("+-").isdecimal():
        return int(cell)
    if math.isfinite(float(cell)) and str(float(cell)) == cell:
        return float(cell)
    raise ValueError(cell)


def _named_columns(header: Sequence[str], lines: Sequence[_Line], prefix: str) -> list[tuple[str, int, dict[str, Any]]]:
    """For each column in use: its name, its place, and what its cells mean."""
    columns = []
    for place, name in enumerate(header):
        if name.startswith(prefix) and any(cells := {row[place] for _, row in lines}):
            try:
                meaning = {cell: _literal(cell) for cell in cells}
            except ValueError:
                meaning = {cell: cell for cell in cells}
            columns.append((name.removeprefix(prefix), place, meaning))
    return columns


def _trials(path: Path, header: list[str], lines: Sequence[_Line], decimal: str) -> Iterator[tuple[int, Trial]]:
    dims, params = _named_columns(header, lines, "dim."), _named_columns(header, lines, "param.")
    task_places = [*map(header.index, ("kernel", "gpu", "dtype")), *(place for _, place, _ in dims)]
    places = {name: header.index(name) for name in ("status", "latency_us", "reason", *_OPTIONAL) if name in header}
    tasks: dict[tuple[str, ...], Task] = {}
    first_line: dict[tuple[Task, tuple[Value, ...]], int] = {}
    for number, row in lines:
        try:
            label = tuple(row[place] for place in task_places)
            if label not in tasks:
                if not all(label[:3]):
                    raise ValueError("kernel, gpu and dtype must not be empty")
                shape = {name: meaning[row[place]] for name, place, meaning in dims if row[place]}
                tasks[label] = Task(label[0], label[1], label[2], shape)
            config = {name: meaning[row[place]] for name, place, meaning in params}
            if (first := first_line.setdefault((tasks[label], tuple(config.values())), number)) != number:
                raise ValueError(f"the same GPU, dtype, shape and config as line {first}; keep one of the two")
            measurement = _measurement({name: row[place] for name, place in places.items()}, decimal)
        except ValueError as error:
            raise TunerError(f"{path}, line {number}: {error}") from None
        yield number, Trial(tasks[label], config, measurement)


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
