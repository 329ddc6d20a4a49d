"""Addresses of MLflow's pages."""

import json
from collections.abc import Sequence
from urllib.parse import quote, urlencode

from tuner.tracking.run import Run

_MAX_COMPARED = 6  # more do not fit side by side

# The runs table shows no tag or metric until someone picks columns, so the experiment carries a view that has them.
VIEW_TAG = "mlflow.sharedViewState.tuner"
_TAGS = ("shape", "gpu", "triton")
_METRICS = ("latency_us", "speedup_default", "speedup_baseline")
VIEW = json.dumps({"selectedColumns": [*(f"metrics.`{key}`" for key in _METRICS), *(f"tags.`{key}`" for key in _TAGS)]})


def links(base: str, experiment: str, runs: Sequence[Run]) -> dict[str, str]:
    """The runs table, and for a few of the runs their comparison and their best-so-far curves."""
    mode = {"workflowType": "machine_learning"}  # or the UI opens on its GenAI pages
    chosen = {"runs": _json([run.mlflow_id for run in _comparable(runs)]), "experiments": _json([experiment])}
    curves = {"metric": _json("best_us"), "plot_metric_keys": _json(["best_us"]), "x_axis": "step"}
    pages = {
        "runs": (f"experiments/{quote(experiment)}/runs", {"viewStateShareKey": VIEW_TAG.rpartition(".")[2]} | mode),
        "compare": ("compare-runs", chosen | mode),
        "curves": ("metric", chosen | curves | mode),
    }
    return {name: f"{base}/#/{page}?{urlencode(query, quote_via=quote)}" for name, (page, query) in pages.items()}


def _comparable(runs: Sequence[Run]) -> list[Run]:
    """The newest shape that was tuned on several GPUs or versions; failing that, the newest kernel's shapes."""
    winners = [run for run in runs if run.result.status == "ok"] or runs
    by_shape: dict[object, list[Run]] = {}
    for run in reversed(winners):
        by_shape.setdefault((run.origin.template, run.result.task.key[2:]), []).append(run)
    alike = [run for run in reversed(winners) if run.origin.template == winners[-1].origin.template]
    return next((group for group in by_shape.values() if group[1:]), alike)[:_MAX_COMPARED]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
