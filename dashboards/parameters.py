"""Every trial in a compact form, and how much each parameter matters."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.analysis.report import Section
from tuner.core.task import Value
from tuner.core.text import value_text

from .labels import Labels


def parameter_data(section: Section, labels: Labels) -> dict[str, Any] | None:
    """Configs are columns of places in each parameter's values. A rejected one has no time."""
    seen: dict[str, set[Value]] = {}
    configs = [trial.config for trials in section.trials.values() for trial in trials]
    for name in dict.fromkeys(name for config in configs for name in config):
        seen[name] = {config.get(name) for config in configs}
    values = {name: sorted(found, key=_order) for name, found in seen.items() if len(found) > 1}
    places = {name: {value: place for place, value in enumerate(found)} for name, found in values.items()}
    shapes = []
    for task, trials in section.trials.items():
        times = [trial.measurement.latency_us for trial in trials]
        if not values or not any(times):
            continue
        columns = np.array([[places[name][trial.config.get(name)] for trial in trials] for name in values])
        passed, logs = np.array(list(map(bool, times))), np.log([time for time in times if time])
        importance = [round(explained(column[passed], logs), 4) for column in columns]
        shapes.append({"label": labels.of(task), "columns": columns.tolist(), "us": times, "importance": importance})
    if not shapes:
        return None
    return {
        "names": list(values),
        "values": [list(map(value_text, found)) for found in values.values()],
        "shapes": shapes,
    }


def explained(groups: NDArray[np.int_], samples: NDArray[np.float64]) -> float:
    """The share of the samples' variance that their groups explain, less what chance would: omega squared."""
    counts = np.bincount(groups)
    centred, levels = samples - samples.mean(), np.count_nonzero(counts)
    total = float(centred @ centred)
    if total < 1e-12 or levels == len(samples):
        return 0.0
    between = float((np.bincount(groups, centred) ** 2 / np.maximum(counts, 1)).sum())
    chance = (total - between) / (len(samples) - levels)
    return max(0.0, float((between - (levels - 1) * chance) / (total + chance)))


def _order(value: Value) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
