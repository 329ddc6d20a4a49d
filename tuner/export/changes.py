"""What a search changed in host functions, as a Markdown table for their maintainer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tuner.core.result import Result
from tuner.formats.capture import Capture, Recording, shape_text

_HEADINGS = ("Function", "Shape", "File", "Line", "Name", "Old", "New", "Gain")


def changes_table(capture: Capture, results: Sequence[Result]) -> str:
    """One row for each value of each shape's winner that differs from the source. Empty if no function was tuned."""
    recordings = {(f.name, call.shape["id"]): call.recording for f in capture.functions for call in f.recorded}
    tuned = [(r, own) for r in results if r.config and (own := recordings.get((r.kernel, r.shape.get("id", ""))))]
    rows = [row for result, recording in tuned for row in _rows(result, recording, capture.path)]
    if not rows:
        return ""
    lines = [_HEADINGS, ("---",) * 3 + ("---:", "---") + ("---:",) * 3, *rows]
    places = dict.fromkeys(
        "Triton's interpreter, so they are no GPU timings" if result.timing == "interpreter" else result.gpu
        for result, _ in tuned
    )
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{table}\nA shape's gain is that of its changes together. Times are from {' and '.join(places)}.\n"


def _rows(result: Result, recording: Recording, roots: Sequence[str]) -> Iterator[tuple[str, ...]]:
    assert result.config and recording.call
    dimensions = shape_text(result.shape, " ")
    about = f"`{result.kernel}`", f"{dimensions} {result.dtype}"
    changed = {k: v for k, v in result.config.items() if v is not None and v != recording.constants.get(k)}
    if not changed:
        yield *about, "", "", "no change", "", "", "1.00x"
    for name, value in changed.items():
        file, _, line = recording.call.places[name].rpartition(":")
        old = recording.constants[name]
        cells = _relative(file, roots), line, f"`{name}`", "as written" if old is None else str(old), str(value)
        yield *about, *(cell.replace("|", "\\|") for cell in cells), _gain(result)


def _gain(result: Result) -> str:
    if not result.default_us or not result.latency_us:
        return "the original fails"
    return f"{result.default_us / result.latency_us:.2f}x ({result.default_us:,.1f} to {result.latency_us:,.1f} us)"


def _relative(file: str, roots: Sequence[str]) -> str:
    """From the folder that it was imported from, as its repository most likely has it."""
    paths = [str(Path(file).relative_to(root)) for root in roots if Path(file).is_relative_to(root)]
    return min(paths, key=len, default=file)
