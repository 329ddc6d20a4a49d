"""The tables of programs.py. What a failed stage did not measure is left blank."""

import json
from math import nan, prod
from pathlib import Path
from statistics import geometric_mean

from tuner.core.task import text_of

_TOLERANCE = {2: 1e-2, 4: 1e-4}  # of the relative error's norm, by the size of the working dtype


def print_kernels(results: list, on_card: bool) -> bool:
    """Whether every kernel has a winner that is no slower."""
    print(f"On {results[0]['gpu']}" + ("" if on_card else ": these are not GPU timings"))
    rows, gains = [], []
    for result in results:
        shape = text_of({name: value for name, value in result["shape"].items() if name != "id"}, " ")
        row = [result["kernel"], shape, str(result["trials"])]
        if result["status"] != "ok" or result["default_us"] is None:
            rows.append([*row, "", "", "", f"failed: {result['reason'] or 'its default'}"])
            continue
        gains.append(result["default_us"] / result["latency_us"])
        times = [f"{result[key]:.1f}" for key in ("default_us", "latency_us")]
        rows.append([*row, *times, f"{gains[-1]:.2f}x", text_of(result["config"], " ")])
    if gains:
        rows.append([f"**geometric mean of {len(gains)}**", *[""] * 4, f"**{geometric_mean(gains):.3f}x**", ""])
    _print_table(["Kernel", "Shape", "Trials", "Author's, us", "Pinned, us", "Gain", "Winner"], rows)
    won = _claim("every kernel has a winner", len(gains) == len(results))
    return _claim("no kernel is slower", all(gain >= 1 for gain in gains)) and won


def print_steps(folder: Path, names: list[str], on_card: bool, targets: dict[str, float]) -> bool:
    """Whether the pinned results are within tolerance, and the targets are reached."""
    reports = {name: _merged(json.loads(file.read_text()) for file in folder.glob(f"{name}.*.json")) for name in names}
    orders = {step: facts["order"] for report in reports.values() for step, facts in report.items()}
    steps, errors = sorted(orders, key=orders.get), _errors(folder)
    titles = {"step_us": "Step {}, us", "card_us": "On the card {}, us", "first_s": "First step {}, s"}
    columns = {
        title.format(name): [report.get(step, {}).get(key) for step in steps]
        for key, title in titles.items()
        for name, report in reports.items()
        if any(key in facts for facts in report.values()) or key == "step_us"
    }
    rows = [
        [step, *("" if c[i] is None else f"{c[i]:.1f}" for c in columns.values()), f"{errors.get(step, nan):.1e}"]
        for i, step in enumerate(steps)
    ]
    rows.append(["**all**", *("" if None in c else f"**{sum(c):.1f}**" for c in columns.values()), ""])
    _print_table(["", *columns, "Error"], rows)
    for name in names[:-1]:
        pairs = zip(columns[f"Step {name}, us"], columns["Step pinned, us"], strict=True)
        if ratios := [theirs / ours for theirs, ours in pairs if theirs and ours]:
            print(f"{len(ratios)} pinned steps are {geometric_mean(ratios):.3f}x as fast as {name} (geometric mean).")
    close = all(errors.get(step, nan) <= _TOLERANCE[2 if on_card else 4] for step in steps)
    reached = [_print_gain(reports, word, target) for word, target in targets.items() if on_card]
    return _claim("results are within tolerance", bool(steps) and close) and all(reached)


def _print_gain(reports: dict, word: str, target: float) -> bool:
    """Whether pins reach the target on the card, in the steps whose names end in `word`."""
    before = {step: facts.get("card_us", nan) for step, facts in reports["before"].items() if step.endswith(word)}
    gains = {}
    for name in list(reports)[1:]:
        ratios = [us / reports[name].get(step, {}).get("card_us", nan) for step, us in before.items()]
        gains[name] = prod(ratios) ** (1 / len(ratios)) if ratios else nan
        print(f"{word}, {name}: {gains[name]:.3f}x as fast as before on the card (geometric mean).")
    return _claim(f"{word} steps gain {target}x", gains["pinned"] >= target)


def _errors(folder: Path) -> dict[str, float]:
    """Of each step, the largest relative distance between a pinned result and the author's."""
    import torch

    def distance(a, b):
        return (a - b).norm() / a.norm().clamp(min=1e-30)

    before, pinned = (_merged(map(torch.load, folder.glob(f"{name}.*.pt"))) for name in ("before", "pinned"))
    both = before.keys() & pinned.keys()
    return {name: float(torch.stack([*map(distance, before[name], pinned[name])]).max()) for name in both}


def _merged(parts) -> dict:
    return {key: value for part in parts for key, value in part.items()}


def _claim(claim: str, holds: bool) -> bool:
    print(f"{claim}: {'yes' if holds else 'NO'}", flush=True)
    return holds


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")
    print()
