"""Searches M=1..8192 for the linear layers of Llama-3-8B, and times the export at numbers of tokens drawn afresh.

The search starts from empty caches. At each drawn shape three calls take turns, with L2 cold: the exported choice, the
config of the nearest shipped entry, and cuBLAS.
"""

import argparse
import json
import os
import random
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from typing import Any

import torch
from cold_start import empty_caches, tuner

from tuner.bench.cards import Card, choose_card
from tuner.bench.timing.timer import ColdTimer
from tuner.core.shape_rules import ShapeRules
from tuner.core.space import facts_of
from tuner.core.task import Shape
from tuner.formats.config_file import config_path, read_config_file
from tuner.kernels import matmul
from tuner.runtime.lookup import ConfigIndex

LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MOST_TOKENS = 8192
POWERS = (1, 16, 64, 256, 1024, 4096)  # the sizes of the built-in study
ROUNDS = 6
H100 = "NVIDIA H100 80GB HBM3"


def search(options: argparse.Namespace, layers: list[tuple[int, int]], env: dict[str, str]) -> None:
    shapes = [flag for N, K in layers for flag in ("--shape", f"M=1..{MOST_TOKENS},N={N},K={K}")]
    found, seconds = tuner(["search", "matmul", "--gpu", options.gpu, "--time", options.time, *shapes], env)
    trials = sum(result["trials"] for result in [*found["results"], *found["ranges"]])
    print(f"Searched in {seconds:.1f} s, with {trials:,} trials")
    for each in found["ranges"]:
        print(
            each["shape"],
            len(each["samples"]),
            "shapes",
            {key: each[key] for key in ("held_out", "loss", "worst_loss")},
        )
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "search.json").write_text(json.dumps(found))
    tuner(["export", "matmul", "-o", str(options.output)], env)


def nearest_entries(card: Card, example: Shape) -> ConfigIndex:
    """The shipped H100 entries, as a file with no ranges would serve them."""
    file = read_config_file(config_path(matmul.template.file.parent / "configs", "matmul", H100))
    rules = ShapeRules(matmul.template.space, facts_of({}, "bfloat16", card.gpu), example)
    return ConfigIndex([entry for entry in file.entries if entry.dtype == "bfloat16"], rules, example, ())


def race(card: Card, shapes: list[tuple[int, int, int]]) -> list[dict[str, Any]]:
    timer, rows = ColdTimer(card), []
    weights = {(N, K): torch.randn(N, K, dtype=torch.bfloat16, device="cuda").T for N, K in LAYERS}
    tokens = {K: torch.randn(MOST_TOKENS, K, dtype=torch.bfloat16, device="cuda") for _, K in LAYERS}
    plain: Shape = {"M": 1, "N": 1, "K": 1, "a_layout": "row", "b_layout": "col", "epilogue": "none", "tf32": False}
    nearest = nearest_entries(card, plain)
    for M, N, K in shapes:
        a, b = tokens[K][:M], weights[N, K]
        config = nearest.choose(plain | {"M": M, "N": N, "K": K})
        calls = [partial(matmul, a, b), partial(matmul, a, b, config=config), partial(torch.mm, a, b)]
        ours, _, expected = (call() for call in calls)
        torch.testing.assert_close(ours, expected, rtol=0.02, atol=0.02 * K**0.5)
        rounds = [timer.time(calls[turn % 3 :] + calls[: turn % 3], lambda: None) for turn in range(ROUNDS)]
        times = [median(own[(position - turn) % 3] for turn, own in enumerate(rounds)) for position in range(3)]
        rows.append({"M": M, "N": N, "K": K, "config": matmul.config_for(a, b), "us": times})
    return rows


def summary(rows: list[dict[str, Any]], position: int) -> str:
    speeds = [row["us"][2] / row["us"][position] for row in rows]
    return f"{geometric_mean(speeds):.3f} | {quantiles(speeds, n=20, method='inclusive')[0]:.2f} | {min(speeds):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to export to, which also gets the timings")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--time", default="80s", help="of the search")
    parser.add_argument("--layers", type=int, nargs="+", default=range(len(LAYERS)), help="which of the four, from 0")
    parser.add_argument("--count", type=int, default=200, help="shapes of each distribution")
    options = parser.parse_args()
    card, rng, layers = choose_card(options.gpu), random.Random(), [LAYERS[at] for at in options.layers]
    drawn = {
        "uniform": [rng.randint(1, MOST_TOKENS) for _ in range(options.count)],
        "log-uniform": [round(MOST_TOKENS ** rng.random()) for _ in range(options.count)],
        "the study's": [M for M in POWERS for _ in layers],
    }
    with empty_caches() as env:
        search(options, layers, env)
        os.environ.update(env, TUNER_CONFIG_DIR=str(options.output))
        print(
            f"{card.gpu.name}\n\n| M | Ranges against cuBLAS | 5th percentile | Worst | Nearest entry | 5th | Worst |"
        )
        for name, sizes in drawn.items():
            rows = race(card, [(M, *layers[number % len(layers)]) for number, M in enumerate(sizes)])
            (options.output / f"{name}.json").write_text(json.dumps(rows))
            print(f"| {name} | {summary(rows, 0)} | {summary(rows, 1)} |", flush=True)


if __name__ == "__main__":
    main()
