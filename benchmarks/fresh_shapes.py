"""Times the configs that calls get at shapes drawn afresh, which no search has seen.

python benchmarks/fresh_shapes.py matmul attention rmsnorm --gpu h100

`matmul` takes turns with cuBLAS. The others take turns with the winners of a search of those very shapes. L2 is cold.
Calls take their configs as in any program, so set TUNER_CONFIG_DIR to try exported ones.
"""

import argparse
import json
import os
import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from typing import Any

import tuner
from tuner.bench.cards import Card, choose_card
from tuner.core.task import Shape

ROUNDS = 6
COUNTS = {"matmul": 200, "attention": 12, "rmsnorm": 12, "layernorm": 12}
HEADS = {"HQ": 32, "HKV": 8, "D": 128, "causal": True}  # Llama-3-8B's


def draw(name: str, rng: random.Random, scale: int) -> Shape:
    """Log-uniform sizes, whose upper ends are divided by `scale`."""

    def size(low: int, high: int, step: int = 1) -> int:
        return max(1, round(low * (max(low, high / scale) / low) ** rng.random() / step)) * step

    if name == "matmul":
        return {"M": size(1, 8192), "N": size(512, 32768, 128), "K": size(512, 16384, 128)}
    if name == "rmsnorm":
        return {"M": size(1, 32768), "N": 4096}
    if name == "layernorm":
        return {"M": size(1, 32768), "N": size(512, 8192, 128)}
    if rng.random() < 0.5:
        return {"B": size(1, 64), "SQ": 1, "SKV": size(128, 16384), **HEADS}
    return {"B": 1, "SQ": (length := size(64, 8192)), "SKV": length, **HEADS}


def winners(name: str, shapes: list[Shape], dtype: str, gpu: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as store:
        os.environ["TUNER_STORE"] = store
        found = tuner.tune(name, shapes=shapes, dtypes=dtype, gpu=gpu, trials=2 if gpu == "cpu" else None)
    return [next(each.config for each in found if shape.items() <= each.shape.items()) for shape in shapes]


def race(name: str, shapes: list[Shape], rivals: list[dict[str, Any]] | None, dtype: str, card: Card) -> list[dict]:
    import torch

    from tuner import kernels
    from tuner.bench.timing.stopwatch import Stopwatch

    kernel, stopwatch, rows = getattr(kernels, name), Stopwatch(card, timeout_s=60), []
    device = torch.device("cpu" if card.index is None else "cuda")
    for number, shape in enumerate(shapes):
        args, kwargs = kernel.template.make_inputs(shape, getattr(torch, dtype), device)
        rival = partial(kernel, config=rivals[number]) if rivals else kernel.template.baseline
        ours, theirs = partial(kernel, *args, **kwargs), partial(rival, *args, **kwargs)
        error = float((ours().float() - (expected := theirs().float())).norm() / expected.norm())
        timings, complaint = stopwatch.time([ours, theirs], lambda: None, 1 if card.index is None else ROUNDS)
        us, rival_us = map(median, timings)
        config = kernel.config_for(*args, **kwargs)
        rows.append({**shape, "config": config, "us": us, "rival_us": rival_us, "error": error, "warning": complaint})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", nargs="+", choices=COUNTS)
    parser.add_argument("--gpu", default="h100", help="cpu rehearses it on small shapes")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--count", type=int, help="shapes of each kernel")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every timing")
    options, rng, kept = parser.parse_args(), random.Random(), {}
    card = choose_card(options.gpu)
    if card.index is None:
        os.environ["TRITON_INTERPRET"] = "1"
    print(f"{card.gpu.name}, {options.dtype}\n\n| Kernel | Shapes | Rival | Speed | 5th percentile | Worst | Error |")
    for name in options.kernels:
        shapes = [draw(name, rng, 1024 if card.index is None else 1) for _ in range(options.count or COUNTS[name])]
        rivals = None if name == "matmul" else winners(name, shapes, options.dtype, options.gpu)
        rows = kept[name] = race(name, shapes, rivals, options.dtype, card)
        speeds = [row["rival_us"] / row["us"] for row in rows]
        low, error = quantiles(speeds, n=20, method="inclusive")[0], max(row["error"] for row in rows)
        cells = f"{geometric_mean(speeds):.3f} | {low:.2f} | {min(speeds):.2f} | {error:.0e}"
        print(f"| `{name}` | {len(rows)} | {'its own search' if rivals else 'cuBLAS'} | {cells} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps(kept))


if __name__ == "__main__":
    main()
