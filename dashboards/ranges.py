"""The data of the chart of speed across ranges."""

import math
from collections.abc import Sequence
from typing import Any

from tuner.core.choice import held_out_loss
from tuner.core.ranges import is_range
from tuner.core.result import Result
from tuner.core.task import text_of
from tuner.core.text import common_values


def range_data(results: Sequence[Result]) -> dict[str, Any] | None:
    """Each range's held-out shapes. Speed is against the baseline if every range has one, else the fastest config."""
    tested = [result for result in results if any(sample.latency_us for sample in result.samples)]
    if not tested:
        return None
    common = common_values([result.shape for result in tested])
    has_baseline = all(held_out_loss(result.samples)["speedup_baseline"] for result in tested)
    ranges = []
    for result in tested:
        own = {name: value for name, value in result.shape.items() if name not in common or is_range(value)}
        points = [
            {
                "size": max(1, math.prod(map(int, sample.sizes.values()))),
                "label": text_of(sample.sizes, " "),
                "us": sample.latency_us,
                "speed": rival / sample.latency_us,
                "loss": sample.latency_us / sample.best_us - 1,
            }
            for sample in result.samples
            if sample.latency_us and (rival := sample.baseline_us if has_baseline else sample.best_us)
        ]
        ranges.append({"label": text_of(own, " "), "points": points, **held_out_loss(result.samples)})
    axis = " or ".join(dict.fromkeys(" x ".join(result.samples[0].sizes) for result in tested))
    names = {result.baseline_name or "the baseline" for result in tested}
    baseline = "the baseline" if len(names) > 1 else names.pop()
    return {"ranges": ranges, "axis": axis, "rival": baseline if has_baseline else "the fastest config"}
