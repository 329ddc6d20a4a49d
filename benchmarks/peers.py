"""tuner beside triton.autotune, Inductor's max-autotune and Helion, on the same bf16 products and card.

Each tunes all the shapes in one fresh process with empty caches, and its time runs from that process's start.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from cold_start import empty_caches, tuner

PEERS = ["tuner", "triton.autotune", "inductor", "helion"]
SHAPES = ["16x4096x4096", "256x4096x14336", "1024x6144x4096", "4096x4096x4096", "640x3584x18944"]


def measure(name: str, gpu: str, shapes: list[list[int]]) -> dict[str, Any]:
    with empty_caches() as env:
        seconds = None
        if name == "tuner":
            flags = [word for M, N, K in shapes for word in ("--shape", f"M={M},N={N},K={K}")]
            _, seconds = tuner(["search", "matmul", "--gpu", gpu, *flags], env)
            tuner(["export", "matmul"], env)
        start = time.time()
        command = [sys.executable, str(Path(__file__).with_name("peer.py")), name, json.dumps(shapes)]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        return {"error": f"exit code {done.returncode}"}
    turn: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return turn | {"seconds": seconds or turn["tuned_at"] - start}


def draw(turns: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, turn in turns.items():
        colour, point = "C1" if name == "tuner" else "C0", (turn["seconds"], geometric_mean(turn["speeds"]))
        axes.scatter([point[0]] * len(turn["speeds"]), turn["speeds"], s=12, color=colour, alpha=0.35)
        axes.scatter(*point, s=70, color=colour)
        axes.annotate(name, point, xytext=(8, -3), textcoords="offset points")
    axes.axhline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set_xlim(0, 1.2 * max(turn["seconds"] for turn in turns.values()))
    axes.set(xlabel="seconds to tune every shape, start-up included", ylabel="speed against cuBLAS")
    axes.set_title(f"{next(iter(turns.values()))['gpu']}: each shape, and their geometric mean", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="MxNxK")
    parser.add_argument("--chart", type=Path, default=Path("peers.png"))
    options = parser.parse_args()
    shapes, turns = [list(map(int, shape.split("x"))) for shape in options.shapes], {}
    print(f"| Tuner | Seconds | Geometric mean | {' | '.join(options.shapes)} |", flush=True)
    for name in options.peers:
        turn = measure(name, options.gpu, shapes)
        if "error" in turn:
            print(f"| {name} | did not run: {turn['error']} |", flush=True)
            continue
        turns[name] = turn
        speeds = " | ".join(f"{speed:.2f}" for speed in turn["speeds"])
        print(f"| {name} | {turn['seconds']:.1f} | {geometric_mean(turn['speeds']):.3f} | {speeds} |", flush=True)
        draw(turns, options.chart)


if __name__ == "__main__":
    main()
