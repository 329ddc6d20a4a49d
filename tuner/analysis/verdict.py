"""The outcome of `tuner optimize`, as the JSON and the sentences that the terminal, MLflow and the report share."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tuner.analysis.proof import Change, PinVerdict, Proof
from tuner.core.errors import TunerError
from tuner.core.files import check_format, read_text
from tuner.core.gpu import INTERPRETER
from tuner.core.text import short_name, time_text
from tuner.formats.capture import shape_text

FORMAT = 1
PROGRAMS = "programs"  # the store's folder of captures
FILE_NAME = "verdict.json"  # in each of those
HEADINGS = ("saves", "before", "after", "launches", "pin", "kernel", "shape")
_MAX_BYTES = 64 * 2**20
_MAX_ROWS = 8
_HOST_BOUND = 0.8  # with the card busy for less of the time


@dataclass
class Verdict:
    program: str  # its script, without the arguments, which may hold secrets
    gpu: str
    status: Literal["faster", "unproven", "nothing_to_win", "failed", "interrupted"] = "nothing_to_win"
    exit_code: int = 0  # the command's
    notes: list[str] = field(default_factory=list)  # why it stopped, or what was left out
    proof: Proof = field(default_factory=lambda: Proof([]))
    goal: str = ""  # as flags
    capture: str | None = None
    search: dict[str, int] = field(default_factory=dict)  # shapes, failed, trials, reused
    seconds: dict[str, float] = field(default_factory=dict)  # of each stage
    autotuners_pinned: int = 0

    @property
    def host_bound(self) -> bool | None:
        return None if self.proof.busy is None else self.proof.busy < _HOST_BOUND

    @property
    def findings(self) -> list[str]:
        """The conclusion comes first."""
        return [*self._conclusion(), *self.notes, *self._on_pins(), *self._on_limits()]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The pins that matter most, with a cell under each of `HEADINGS`."""
        total = self.proof.gpu_time.before_us if self.proof.gpu_time else 0.0
        return [_row(pin, total) for pin in self.proof.pins[:_MAX_ROWS]]

    @property
    def metrics(self) -> dict[str, float]:
        found = {f"{stage}_s": seconds for stage, seconds in self.seconds.items()}
        for name, time in ("gpu", self.proof.gpu_time), ("triton", self.proof.triton_time):
            if time:
                found |= {f"{name}_before_us": time.before_us, f"{name}_after_us": time.after_us}
                found |= dict(zip((f"{name}_saved{end}" for end in ("", "_low", "_high")), time.saved, strict=True))
        found |= {f"pins_{outcome}": count for outcome, count in Counter(p.outcome for p in self.proof.pins).items()}
        found |= {} if self.proof.untunable is None else {"untunable_share": sum(self.proof.untunable.values())}
        return found | ({} if self.proof.busy is None else {"gpu_busy": self.proof.busy})

    def to_json(self) -> dict[str, Any]:
        derived = {"findings": self.findings, "host_bound": self.host_bound, "metrics": self.metrics}
        return {"format": FORMAT, **derived, **asdict(self)}

    def _conclusion(self) -> Iterator[str]:
        whole, triton = self.proof.gpu_time, self.proof.triton_time
        if self.status == "nothing_to_win":
            yield "There is nothing to win: " + (
                "no pin was faster inside the program."
                if self.proof.pins
                else "the search found nothing faster than the authors' configs."
                if self.search.get("shapes", 0) > self.search.get("failed", 0)
                else "no kernel could be tuned."
            )
        elif self.status == "unproven":
            yield (
                "The pins that won did so in the program's warm-up, and the rest of its run did not launch them."
                if any(pin.outcome == "proven" for pin in self.proof.pins)
                else "The search found better configs, but the program's run does not show that they are faster."
            )
        elif self.status == "faster" and whole and triton:
            yield f"GPU time falls by {_fall(whole)}, over the part of the run that was traced."
            if whole != triton:
                yield f"In Triton's kernels alone it falls by {_fall(triton)}."

    def _on_pins(self) -> Iterator[str]:
        counts = Counter[str](pin.outcome for pin in self.proof.pins)
        words = {"proven": "won in the program", "unproven": "kept unproven", "dropped": "dropped"}
        if parts := [f"{counts[outcome]} {text}" for outcome, text in words.items() if counts[outcome]]:
            yield f"Pins: {', '.join(parts)}."
        if count := self.autotuners_pinned:
            yield f"With its pins, the program no longer waits for {count} autotuner{'s' * (count != 1)}."

    def _on_limits(self) -> Iterator[str]:
        if shares := self.proof.untunable:
            parts = ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005)
            yield f"{sum(shares.values()):.0%} of the GPU time cannot be tuned{f': {parts}' if parts else ''}."
        if self.host_bound:
            yield (
                f"The program is bound by the host, or waits for input: kernels run for {self.proof.busy:.0%} of its "
                "time, so faster ones may not show on the clock."
            )
        elif self.proof.busy is not None:
            yield f"The host is not the bound: kernels run for {self.proof.busy:.0%} of the program's time."
        if self.proof.warm_up:
            yield "The run was too short to get past its warm-up, which the totals include. Give it a few more seconds."
        if self.gpu == INTERPRETER.name and self.proof.gpu_time:
            yield "These are not GPU timings: they come from Triton's interpreter."


def _fall(time: Change) -> str:
    saved, low, high = time.saved
    before, after = time_text(time.before_us), time_text(time.after_us)
    return f"{saved:.1%} (95% interval {low:.1%} to {high:.1%}), from {before} to {after}"


def _row(pin: PinVerdict, total_us: float) -> tuple[str, ...]:
    times = (time_text(pin.time.before_us), time_text(pin.time.after_us)) if pin.time else ("", "")
    shape = shape_text(pin.shape, " ")
    saves = f"{pin.saved_us / total_us:.1%}" if pin.saved_us else ""
    return saves, *times, f"{pin.launches:,}", pin.outcome, short_name(pin.kernel, 40), short_name(shape, 32)


def stored_verdicts(store: Path, warn: Callable[[str], None]) -> list[Verdict]:
    """The latest of each program."""
    from pydantic import TypeAdapter

    found = []
    for path in sorted((store / PROGRAMS).glob(f"*/{FILE_NAME}")):
        try:
            data = json.loads(read_text(path, _MAX_BYTES))
            check_format(path, data.get("format"), FORMAT)
            found.append(TypeAdapter(Verdict).validate_python(data))
        except TunerError as error:
            warn(f"left out a verdict: {error}")
        except (ValueError, AttributeError, RecursionError):
            warn(f"left out a verdict: {path} is damaged")
    return found
