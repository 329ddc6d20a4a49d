"""Searches M=1..8192 for the linear layers of Llama-3-8B, and times the export at numbers of tokens drawn afresh.

The search starts from empty caches. At each drawn shape the kernel then takes turns with cuBLAS, with L2 cold: first
with the export, and then with the shipped configs alone.
"""

import argparse
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from typing import Any

from cold_start import empty_caches, tuner

from tuner.bench.cards import Card, choose_card

LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MOST_TOKENS = 8192
ROUNDS = 6


def search(options: argparse.Namespace, layers: list[tuple[int, int]], env: dict[str, str]) -> None:
    shapes = [flag for N, K in layers for flag in ("--shape", f"M=1..{MOST_TOKENS},N={N},K={K}")]
    found, seconds = tuner(["search", "matmul", "--gpu", options.gpu, "--time", options.time, *shapes], env)
    trials = sum(result["trials"] for result in [*found["results"], *found["ranges"]])
    print(f"Searched in {seconds:.1f} s, with {trials:,} trials")
    for each in found["ranges"]:
        tested = {key: each[key] for key in ("held_out", "loss", "worst_loss", "speedup_baseline")}
        print(each["shape"], f"{len(each['samples'])} shapes, {len(each['choice']['configs'])} configs", tested)
    (options.output / "search.json").write_text(json.dumps(found))
    tuner(["export", "matmul", "-o", str(options.output)], env)


def race(card: Card, shapes: list[tuple[int, int, int]]) -> list[dict[str, Any]]:
    import torch

    from tuner.bench.timing.timer import ColdTimer
    from tuner.kernels import matmul

    timer, rows, layers = ColdTimer(card), [], {shape[1:] for shape in shapes}
    weights = {(N, K): torch.randn(N, K, dtype=torch.bfloat16, device="cuda").T for N, K in layers}
    tokens = {K: torch.randn(MOST_TOKENS, K, dtype=torch.bfloat16, device="cuda") for _, K in layers}
    for M, N, K in shapes:
        a, b = tokens[K][:M], weights[N, K]
        ours, cublas = partial(matmul, a, b), partial(torch.mm, a, b)
        error = float((ours() - (expected := cublas())).abs().max() / expected.abs().max())
        times = timer.time([ours, cublas, cublas, ours] * (ROUNDS // 2), lambda: None)
        timed = {"us": median(times[0::4] + times[3::4]), "cublas_us": median(times[1::4] + times[2::4])}
        rows.append({"M": M, "N": N, "K": K, "config": matmul.config_for(a, b), "error": error, **timed})
    return rows


def summary(rows: list[dict[str, Any]]) -> str:
    speeds, error = [row["cublas_us"] / row["us"] for row in rows], max(row["error"] for row in rows)
    low = quantiles(speeds, n=20, method="inclusive")[0]
    return f"{geometric_mean(speeds):.3f} | {low:.2f} | {min(speeds):.2f} | {error:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to export to, which also gets the timings")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--time", default="85s", help="of the search")
    parser.add_argument("--layers", type=int, nargs="+", default=range(len(LAYERS)), help="which of the four, from 0")
    parser.add_argument("--count", type=int, default=200, help="shapes of each distribution")
    options = parser.parse_args()
    card, rng, layers = choose_card(options.gpu), random.Random(), [LAYERS[at] for at in options.layers]
    drawn = {
        "uniform": [rng.randint(1, MOST_TOKENS) for _ in range(options.count)],
        "log-uniform": [round(MOST_TOKENS ** rng.random()) for _ in range(options.count)],
    }
    options.output.mkdir(parents=True, exist_ok=True)
    with empty_caches() as env, ThreadPoolExecutor() as beside:
        os.environ.update(env)
        beside.submit(import_module, "tuner.kernels.matmul")
        search(options, layers, env)
        print(f"{card.gpu.name}\n\n| Configs | M | Against cuBLAS | 5th percentile | Worst | Largest difference |")
        for configs, folder in {"exported": str(options.output), "shipped": ""}.items():
            os.environ["TUNER_CONFIG_DIR"] = folder
            for name, sizes in drawn.items():
                rows = race(card, [(M, *layers[number % len(layers)]) for number, M in enumerate(sizes)])
                (options.output / f"{configs}-{name}.json").write_text(json.dumps(rows))
                print(f"| {configs} | {name} | {summary(rows)} |", flush=True)


if __name__ == "__main__":
    main()
