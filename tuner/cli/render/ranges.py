"""What was learned for each range, and how well it does at shapes that it was not fitted to."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuner.core.choice import held_out_loss
from tuner.core.result import Result
from tuner.core.task import text_of
from tuner.core.text import common_values, ratio_text


def result_lines(results: Sequence[Result]) -> list[str]:
    """One for each range's result."""
    own = [{"dtype": r.dtype, "shape": r.shape, "reason": r.reason, **_summary(r)} for r in results]
    names = [f"{r.kernel} ({', '.join(r.goal.words)})" if r.goal.words else r.kernel for r in results]
    return [f"{name} {line}" for name, line in zip(names, range_lines(own), strict=True)]


def _summary(result: Result) -> dict[str, Any]:
    configs = result.choice and len(result.choice.configs)
    return {"configs": configs, "baseline_name": result.baseline_name, **held_out_loss(result.samples)}


def range_lines(ranges: Sequence[Mapping[str, Any]]) -> list[str]:
    """From the keys that `export --json` gives a range. Flags and words that all the ranges share are left out."""
    shared = common_values([each["shape"] for each in ranges])
    hidden = {name for name, value in shared.items() if type(value) is not int and ".." not in str(value)}
    shapes = [text_of({k: v for k, v in each["shape"].items() if k not in hidden}, " ") for each in ranges]
    return [f"{shape} {each['dtype']}: {_verdict(each)}" for shape, each in zip(shapes, ranges, strict=True)]


def _verdict(summary: Mapping[str, Any]) -> str:
    if not (count := summary["configs"]):
        return f"failed: {summary['reason']}"
    text = f"{count} config{'s' * (count != 1)}"
    if summary["loss"] is None:
        return f"{text}; no shape was held out"
    text += f"; at {summary['held_out']} held-out shape{'s' * (summary['held_out'] != 1)}"
    text += f" {summary['loss']:.1%} slower than the fastest config ({summary['worst_loss']:.1%} at worst)"
    if speedup := summary["speedup_baseline"]:
        text += f", {ratio_text(speedup)} the speed of {summary.get('baseline_name') or 'the baseline'}"
    return text
