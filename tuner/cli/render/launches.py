"""A capture's launches, for a person."""

import shlex
import sys
from pathlib import Path

from tuner.api.capture import CaptureResult, notes_on, reasons_of
from tuner.capture.session import HOOK_ADVICE
from tuner.cli.render.columns import Column, lines_of
from tuner.cli.render.console import note
from tuner.core.errors import ignoring_broken_stderr
from tuner.core.task import text_of
from tuner.core.text import short_name, time_text
from tuner.formats.capture import DATA, Capture

_MAX_ROWS = 40


def note_capture(result: CaptureResult, folder: Path, as_typed: Path) -> None:
    if sys.stderr is None:
        return
    kernels = result.capture.kernels
    with ignoring_broken_stderr():
        if not kernels:
            note("tuner: the program launched no Triton kernel, so nothing was written.", "yellow")
            note(f"  {HOOK_ADVICE} With no GPU, set TRITON_INTERPRET=1.")
        elif not result.written:
            note(f"tuner: no launch could be recorded, so the older capture {folder} was kept.", "yellow")
        else:
            _note_launches(result.capture, folder)
        for function in result.capture.functions if result.written else ():
            if tiles := dict.fromkeys(name for each in function.launches if each.call for name in each.call.tiles):
                note(f"host function {function.name}: a search varies {', '.join(tiles)}")
        for line in (*reasons_of(kernels), *notes_on(result.capture.functions)):
            note(line, "yellow")
        if any(kernel.recorded for kernel in kernels):
            note(f"Next: tuner search {shlex.quote(str(as_typed))}", "bold")


def _note_launches(capture: Capture, folder: Path) -> None:
    rows = [(kernel, launch) for kernel in capture.kernels for launch in kernel.launches if launch.shape]
    rows.sort(key=lambda row: -row[1].total_us)
    total, shown = sum(launch.total_us for _, launch in rows), rows[:_MAX_ROWS]
    size = sum(file.stat().st_size for file in (folder / DATA).iterdir())
    recorded = sum(len(kernel.recorded) for kernel in capture.kernels)
    note(f"tuner: recorded {recorded} of {len(rows)} shapes in {folder} ({size / 2**20:,.1f} MiB)", "bold")
    texts = {
        "share": [f"{launch.total_us / total:.1%}" if launch.total_us else "" for _, launch in shown],
        "time": [time_text(launch.time_us) for _, launch in shown],
        "launches": [f"{launch.count:,}" for _, launch in shown],
        "kernel": [short_name(kernel.name) for kernel, _ in shown],
        "dtype": [launch.dtype for _, launch in shown],
        "shape": [text_of(launch.shape, " ") for _, launch in shown],
    }
    columns = [Column([k], [(text, "") for text in v], left=i > 2) for i, (k, v) in enumerate(texts.items())]
    for line in lines_of(columns, rule=None):
        note("".join(text for text, _ in line))
    if len(rows) > _MAX_ROWS:
        note(f"and {len(rows) - _MAX_ROWS} more shapes")
