"""Results as the JSON object, or as one table for each kernel, GPU and dtype."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from statistics import geometric_mean
from textwrap import wrap
from typing import Any, NamedTuple

from rich.text import Text

from tuner.cli.render.columns import Cell, Column, Line, lines_of, panels, width_of
from tuner.cli.render.console import console, print_json, printable
from tuner.cli.render.ranges import result_lines
from tuner.core.goal import Goal
from tuner.core.gpu import INTERPRETER
from tuner.core.result import FORMAT, Result, baseline_of
from tuner.core.task import Config, Value, text_of
from tuner.core.text import common_values, energy_text, ratio_text, time_text, value_text

_NOISE = 0.02  # a speed-up closer to 1 than this gets no colour


class Row(NamedTuple):
    result: Result
    extra: Mapping[str, Any]  # more keys for the JSON; `target`, `slowdown` and `rejected_omitted` also shape the table


def print_results(results: Sequence[Result], as_json: bool, ranges: Sequence[Result] = ()) -> None:
    print_rows([Row(result, {}) for result in results], as_json, ranges)


def print_rows(rows: Sequence[Row], as_json: bool, ranges: Sequence[Result] = ()) -> None:
    if as_json:
        learned = {"ranges": [result.to_json() for result in ranges]} if ranges else {}
        print_json({"format": FORMAT, "results": [row.result.to_json() | dict(row.extra) for row in rows], **learned})
    else:
        print_lines(_lines(rows) + [[(plain(line), "bold")] for line in result_lines(ranges)])


def results_text(results: Sequence[Result]) -> str:
    return "\n".join("".join(text for text, _ in line) for line in _lines([Row(result, {}) for result in results]))


def results_html(results: Sequence[Result]) -> str:
    """For a notebook, which gives the tables their style."""
    parts, every = [], [Row(result, {}) for result in results]
    for name, rows in groups(every):
        own = [row.result for row in rows]
        common = common_values([result.task.shape for result in own])
        winners = _winner_columns([result.config or {} for result in own], {})
        columns = [*_key_columns(own, common), *(replace(c, heading=["_".join(c.heading)]) for c in winners)]
        columns += _figure_columns(rows)
        head = "".join(f"<th>{escape(' '.join(column.heading))}</th>" for column in columns)
        cells = zip(*(column.cells for column in columns), strict=True)
        body = "".join(f"<tr>{''.join(f'<td>{escape(text)}</td>' for text, _ in row)}</tr>" for row in cells)
        parts.append(f"<p><b>{escape(name)}</b>{escape(title(own[0], common))}</p>")
        parts.append(f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>")
        parts += [f"<p>{escape(text)}</p>" for ((text, _),) in notes(own, common)]
    return "".join(parts + [f"<p>{escape(text)}</p>" for ((text, _),) in interpreter_note(every)])


def groups(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Each table's rows, and its kernel's name. Templates that share a name go by their targets."""
    grouped: dict[tuple[str, str, str, str, Goal], list[Row]] = {}
    for row in rows:
        task = row.result.task
        grouped.setdefault(
            (task.kernel, row.extra.get("target", ""), task.gpu, task.dtype, row.result.goal), []
        ).append(row)
    templates = {(kernel, target) for kernel, target, *_ in grouped}
    for (kernel, target, *_), group in grouped.items():
        yield target if sum(other == kernel for other, _ in templates) > 1 else kernel, group


def _lines(rows: Sequence[Row]) -> list[Line]:
    width = console().width if sys.stdout.isatty() else None
    tables = [line for name, group in groups(rows) for line in [[], *_table(name, group, width)]]
    return tables[1:] + interpreter_note(rows)


def print_lines(lines: Sequence[Line]) -> None:
    if not sys.stdout.isatty():
        sys.stdout.writelines("".join(text for text, _ in line) + "\n" for line in lines)
    elif lines:
        console().print(
            Text.assemble(*(cell for line in lines for cell in [*line, ("\n", "")])), end="", soft_wrap=True
        )


def _table(name: str, rows: list[Row], width: int | None) -> Iterator[Line]:
    """`width` is the terminal's. Without one, a result is one line."""
    results = [row.result for row in rows]
    common = common_values([result.task.shape for result in results])
    yield [(plain(name), "bold cyan"), (plain(title(results[0], common)), "bold")]
    keys = _key_columns(results, common)
    figures = _figure_columns(rows)
    configs = [result.config or {} for result in results]
    if width is None:
        winners = [(plain(text_of(config, " ")), "") for config in configs]
        columns = [*keys, *figures, *([Column(["winner"], winners, left=True)] if any(configs) else [])]
        yield from lines_of([replace(c, heading=[" ".join(c.heading)]) for c in columns], rule=None)
    else:
        yield from _fitted(keys, configs, figures, width)
    yield from notes(results, common)


def title(result: Result, common: Mapping[str, Value]) -> str:
    return ", ".join(filter(None, [f" on {result.gpu}", result.dtype, text_of(common, " "), *result.goal.words]))


def _key_columns(results: Sequence[Result], common: Mapping[str, Value]) -> list[Column]:
    shapes = [result.task.shape for result in results]
    return [_value_column(dimension, shapes, "") for dimension in _names(shapes) if dimension not in common]


def _fitted(keys: list[Column], configs: list[Config], figures: list[Column], width: int) -> Iterator[Line]:
    """One table if it fits; else without the parameters that never vary; else figures and winners apart."""
    fixed: dict[str, Value] = {}
    winners = _winner_columns(configs, fixed)
    if width_of([*keys, *winners, *figures]) > width:
        fixed = common_values([config for config in configs if config])
        winners = _winner_columns(configs, fixed)
    tight = [*winners[:1], *(replace(column, gap=1) for column in winners[1:])]
    layouts = [[[*keys, *chosen, *figures]] for chosen in (winners, tight)]
    layouts = [layout for layout in layouts if width_of(layout[0]) <= width]
    layouts += [panels(keys, figures, width) + panels(keys, chosen, width) for chosen in (winners, tight)]
    fewest = min(layouts, key=len)
    for number, columns in enumerate(fewest):
        if number:
            yield []
        yield from lines_of(columns, rule="─" if plain("─") == "─" else "-")
    if fixed:
        label = "winner:" if sum(map(bool, configs)) == 1 else "every winner:"
        text = plain(f"{label} {text_of(fixed, ' ')}")
        for line in wrap(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False):
            yield [(line, "cyan")]


def _names(mappings: Sequence[Mapping[str, Value]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _value_column(name: str, mappings: Sequence[Mapping[str, Value]], style: str) -> Column:
    cells = [(plain(value_text(mapping[name])) if name in mapping else "", style) for mapping in mappings]
    return Column([plain(name)], cells, left=any(isinstance(mapping.get(name), str) for mapping in mappings))


def _winner_columns(configs: list[Config], left_out: Mapping[str, Value]) -> list[Column]:
    columns = [_value_column(name, configs, "cyan") for name in _names(configs) if name not in left_out]
    # BLOCK above M is narrower than BLOCK_M, and its values are short.
    return [replace(column, heading=re.split(r"(?<=.)_(?=[^_]+$)", column.heading[0])) for column in columns]


def _figure_columns(rows: list[Row]) -> list[Column]:
    results = [row.result for row in rows]
    rejected = [len(row.result.rejected) + row.extra.get("rejected_omitted", 0) for row in rows]
    statuses = [_status(result) for result in results]
    plain_success = all(result.latency_us is not None and not result.warning for result in results)
    baseline = plain(baseline_of(results).removeprefix("the "))
    columns = [
        Column(["time"], [(time_text(result.latency_us), "") for result in results]),
        _speedups("default", [(result.default_us, result.latency_us) for result in results]),
        _speedups(baseline, [(result.baseline_us, result.latency_us) for result in results]),
        Column(["energy"], [(energy_text(result.energy_j), "") for result in results]),
        replace(
            _speedups("", [(result.default_energy_j, result.energy_j) for result in results]),
            heading=["energy vs", "default"],
        ),
        replace(
            _speedups("", [(result.baseline_energy_j, result.energy_j) for result in results]),
            heading=["energy vs", baseline],
        ),
        Column(["vs", "recorded"], [_speedup((slow := row.extra.get("slowdown")) and 1 / slow) for row in rows]),
        Column(["trials"], [(str(result.trials or ""), "") for result in results]),
        Column(["rejected"], [(str(count or ""), "") for count in rejected]),
        Column(["status"], [] if plain_success else statuses, left=True),
    ]
    return [column for column in columns if any(text for text, _ in column.cells)]


def _speedups(rival: str, times: list[tuple[float | None, float | None]]) -> Column:
    ratios = [theirs / ours if theirs and ours else None for theirs, ours in times]
    known = [ratio for ratio in ratios if ratio]
    return Column(["vs", rival], list(map(_speedup, ratios)), _speedup(geometric_mean(known) if known[1:] else None))


def _speedup(ratio: float | None) -> Cell:
    if ratio is None:
        return "", ""
    style = "green" if ratio > 1 + _NOISE else "yellow" if ratio < 1 - _NOISE else ""
    return ratio_text(ratio), style


def _status(result: Result) -> Cell:
    return ("failed", "red") if result.status == "failed" else ("unwell", "yellow") if result.warning else ("ok", "")


def notes(results: list[Result], common: Mapping[str, Value]) -> Iterator[Line]:
    for result in results:
        own = text_of({name: value for name, value in result.task.shape.items() if name not in common}, " ")
        where = f" at {own}" if own else ""
        if result.status == "failed":
            reason = result.reason or next((rejection.reason for rejection in result.rejected), "no config passed")
            yield [(plain(f"failed{where}: {reason}"), "red")]
        if result.warning:
            yield [(plain(f"unwell card{where}: {result.warning}"), "yellow")]


def interpreter_note(rows: Sequence[Row]) -> list[Line]:
    """Goes once, under the last table."""
    timed = {row.result.gpu for row in rows if row.result.latency_us is not None}
    which = f"Those on {INTERPRETER.name}" if len(timed) > 1 else "These"
    text = f"{which} are not GPU timings: they come from Triton's interpreter on the CPU."
    return [[(text, "yellow")]] if INTERPRETER.name in timed else []


def plain(text: str) -> str:
    """On one line, unable to steer a terminal, and in characters that stdout can take."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text.replace("\n", " ").replace("\t", " ")).encode(encoding, "backslashreplace").decode(encoding)
