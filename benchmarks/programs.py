"""What libraries.py and inductor.py share: one program run as its author has it, captured, tuned, and run pinned."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean

from tuner.core.task import text_of

_SAMPLE = 2**20  # elements of each result that are compared
_TOLERANCE = {2: 1e-2, 4: 1e-4}  # of the relative error's norm, by the size of the working dtype


def parse_arguments(description: str, budget: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gpu", default="auto", help="as for tuner search; cpu runs tiny shapes on the interpreter")
    parser.add_argument("--time", default=budget, help="for the search")
    parser.add_argument("--keep", type=Path, help="a new folder for the capture, the store and the caches")
    parser.add_argument("--program", type=Path, help=argparse.SUPPRESS)  # be the program, and write results there
    return parser.parse_args()


def be_program(steps: dict, out: Path, on_card: bool, graphs: bool = False) -> None:
    """`steps` maps each name to a function that makes a step, which returns tensors."""
    import torch
    from triton.testing import do_bench

    torch.manual_seed(0)
    made = {name: make() for name, make in steps.items()}
    out.with_suffix(".ready").touch()
    if not sys.stdin.readline():  # the runs import side by side, and then take turns on the card
        return
    report, results = {}, {}
    for name, step in made.items():
        start = time.perf_counter()
        results[name] = [t.detach().flatten()[:: t.numel() // _SAMPLE + 1].float().cpu() for t in step()]
        report[name] = {"first_s": time.perf_counter() - start}
    for name, step in made.items():
        if not on_card or out.stem == "captured":
            step()
            continue
        if graphs:  # or else the host's time would hide a small module's
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        report[name]["step_us"] = 1e3 * do_bench(step, return_mode="median")
    torch.save(results, out.with_suffix(".pt"))
    out.write_text(json.dumps(report))


def run_all(script: str, arguments: argparse.Namespace, folder: Path, variants: dict[str, dict]) -> tuple[list, dict]:
    """The search's results, and each variant's report. Every variant, and the pinned run, starts with empty caches."""
    tuner, capture = [sys.executable, "-m", "tuner"], str(folder / "program.capture")
    shared = {k: v for k, v in os.environ.items() if k not in ("TUNER_CONFIG_DIR", "MLFLOW_TRACKING_URI")}
    shared |= {"TUNER_STORE": str(folder / "store")} | ({"TRITON_INTERPRET": "1"} if arguments.gpu == "cpu" else {})

    def environment(cache: str) -> dict:
        caches = {"TRITON_CACHE_DIR": folder / cache / "triton", "TORCHINDUCTOR_CACHE_DIR": folder / cache / "inductor"}
        return shared | {name: str(path) for name, path in caches.items()} | variants.get(cache, {})

    def start(name: str, prefix: list[str], cache: str) -> subprocess.Popen:
        command = [*prefix, sys.executable, script, "--gpu", arguments.gpu, "--program", str(folder / f"{name}.json")]
        return subprocess.Popen(command, env=environment(cache), stdin=subprocess.PIPE, stdout=sys.stderr)

    def finish(name: str) -> None:
        began = time.monotonic()
        runs[name].communicate(b"go\n")
        if runs[name].returncode:
            sys.exit(f"the {name} run failed")
        print(f"[{name}: {time.monotonic() - began:.0f} s]", file=sys.stderr)

    # With no card Triton's autotuner runs only under the hook. The store has no pins yet.
    runs = {name: start(name, [*tuner, "run", "--"] if arguments.gpu == "cpu" else [], name) for name in variants}
    runs["captured"] = start("captured", [*tuner, "capture", "-o", capture, "--"], "before")
    runs["pinned"] = start("pinned", [*tuner, "run", "--"], "pinned")
    while any(run.poll() is None and not (folder / f"{name}.ready").exists() for name, run in runs.items()):
        time.sleep(0.1)
    for name in (*variants, "captured"):
        finish(name)
    search = [*tuner, "search", capture, "--gpu", arguments.gpu, "--time", arguments.time, "--json"]
    search += ["--timeout", "60"] if arguments.gpu == "cpu" else []
    searched = subprocess.run(search, env=environment("before"), stdout=subprocess.PIPE)
    if searched.returncode > 1:
        sys.exit("the search failed")
    finish("pinned")
    reports = {name: json.loads((folder / f"{name}.json").read_text()) for name in (*variants, "pinned")}
    return json.loads(searched.stdout)["results"], reports


def print_tables(results: list, reports: dict, folder: Path, on_card: bool) -> bool:
    """Whether every kernel has a winner that is no slower, and the pinned results are within tolerance."""
    print(f"On {results[0]['gpu']}" + ("" if on_card else ": these are not GPU timings") + "\n")
    rows, gains = [], []
    for result in results:
        shape = text_of({name: value for name, value in result["shape"].items() if name != "id"}, " ")
        if result["status"] != "ok" or result["default_us"] is None:
            rows.append([result["kernel"], shape, "", "", "", f"failed: {result['reason'] or 'its default'}"])
            continue
        gains.append(result["default_us"] / result["latency_us"])
        times = [f"{result[key]:.1f}" for key in ("default_us", "latency_us")]
        rows.append([result["kernel"], shape, *times, f"{gains[-1]:.2f}x", text_of(result["config"], " ")])
    rows.append([f"**geometric mean of {len(gains)}**", "", "", "", f"**{geometric_mean(gains or [1]):.3f}x**", ""])
    _print_table(["Kernel", "Shape", "Author's, us", "Pinned, us", "Gain", "Winner"], rows)

    errors, rows = _errors(folder), []
    for step, error in errors.items():
        times = [f"{report[step]['step_us']:.1f}" if on_card else "" for report in reports.values()]
        rows.append([step, *times, *(f"{report[step]['first_s']:.1f}" for report in reports.values()), f"{error:.1e}"])
    keys = [("step_us", "Step", "us"), ("first_s", "First step", "s")]
    totals = [sum(step.get(key, 0) for step in report.values()) for key, _, _ in keys for report in reports.values()]
    rows.append(["**all**", *(f"**{total:.1f}**" if total else "" for total in totals), ""])
    _print_table(["", *(f"{title} {name}, {unit}" for _, title, unit in keys for name in reports), "Error"], rows)
    for name in list(reports)[:-1] if on_card else ():
        ratios = [reports[name][step]["step_us"] / reports["pinned"][step]["step_us"] for step in errors]
        print(f"Pinned steps are {geometric_mean(ratios):.3f}x as fast as {name} (geometric mean).")
    checks = {
        "every kernel has a winner": len(gains) == len(results),
        "no kernel is slower": all(gain >= 1 for gain in gains),
        "results are within tolerance": all(error <= _TOLERANCE[2 if on_card else 4] for error in errors.values()),
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return all(checks.values())


def _errors(folder: Path) -> dict[str, float]:
    """Of each step, the largest relative distance between a pinned result and the author's."""
    import torch

    before, pinned = (torch.load(folder / f"{name}.pt") for name in ("before", "pinned"))
    pairs = {name: zip(before[name], pinned[name], strict=True) for name in before}
    return {
        name: float(torch.stack([(a - b).norm() / a.norm().clamp(min=1e-30) for a, b in both]).max())
        for name, both in pairs.items()
    }


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")
    print()
