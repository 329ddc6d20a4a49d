"""Times `tuner search cutlass_matmul` from empty caches, then races its winners, Triton's `matmul` and cuBLAS.

`matmul` runs its shipped configs. The winners are read from their exported JSON, as a program would read them.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from cold_start import empty_caches, tuner

from tuner.bench.cards import Card, choose_card
from tuner.core.task import text_of

ROUNDS = 40


def race(results: list[dict[str, Any]], card: Card) -> None:
    """Adds the three times to each result. The CUTLASS call must also give the same bits from a CUDA graph."""
    import torch

    from tuner.bench.timing.stopwatch import Stopwatch
    from tuner.kernels import cutlass_matmul, matmul

    torch.cuda.set_device(card.index)
    stopwatch = Stopwatch(card, timeout_s=60)
    for result in results:
        operands, _ = cutlass_matmul.template.make_inputs(result["shape"], getattr(torch, result["dtype"]), "cuda")
        calls = [partial(function, *operands) for function in (matmul, cutlass_matmul, torch.mm)]
        _, eager, _ = (call() for call in calls)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = cutlass_matmul(*operands)
        graph.replay()
        if cutlass_matmul.config_for(*operands) != result["config"] or not torch.equal(captured, eager):
            print(f"warning: {text_of(result['shape'])}: the exported winner is not what ran, or its graph differs")
        timings, complaint = stopwatch.time(calls, lambda: None, ROUNDS)
        result["raced_us"] = dict(zip(("triton", "cutlass", "cublas"), map(median, timings), strict=True))
        if complaint:
            print(f"warning: {text_of(result['shape'])}: {complaint}")


def report(results: list[dict[str, Any]]) -> None:
    def speed(result: dict[str, Any], name: str) -> float:
        return float(result["raced_us"]["cublas"] / result["raced_us"][name])

    print("| M x N x K | cuBLAS, us | Triton | CUTLASS | CUTLASS's winner |\n| --- | --- | --- | --- | --- |")
    for r in results:
        shape, winner = " x ".join(str(r["shape"][name]) for name in "MNK"), " ".join(map(str, r["config"].values()))
        speeds = f"{speed(r, 'triton'):.2f} | {speed(r, 'cutlass'):.2f}"
        print(f"| {shape} | {r['raced_us']['cublas']:.1f} | {speeds} | {winner} |")
    means = (geometric_mean(speed(result, name) for result in results) for name in ("triton", "cutlass"))
    print("| **Geometric mean** | | **{:.3f}** | **{:.3f}** | |".format(*means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--store", type=Path, metavar="DIR", help="keep the search's store there; it must be new")
    parser.add_argument("--export", type=Path, metavar="DIR", help="replace cutlass_matmul's config file there")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every winner, rejection and time")
    options = parser.parse_args()
    if options.store and options.store.exists():
        parser.error(f"{options.store} exists, and the search would resume from it")
    card = choose_card(options.gpu)
    with empty_caches() as env:
        kept = {"TUNER_STORE": options.store, "TUNER_CONFIG_DIR": options.export}
        env |= {name: str(path.resolve()) for name, path in kept.items() if path}
        # A shape with no winner must not cost the minutes that the others took.
        found, seconds = tuner(["search", "cutlass_matmul", "--gpu", options.gpu], env, allowed=(0, 1))
        results = found["results"]
        won = [result for result in results if result["status"] == "ok"]
        trials = sum(result["trials"] for result in results)
        print(f"{card.gpu.name}: {len(won)} of {len(results)} shapes, {trials:,} trials, {seconds:.0f} s\n", flush=True)
        try:
            export = [sys.executable, "-m", "tuner", "export", "cutlass_matmul", "--gpu", card.gpu.name, "--replace"]
            subprocess.run(export, env=env, stdout=sys.stderr)
            os.environ.update(env)
            race(won, card)
        finally:
            if options.json:
                options.json.write_text(json.dumps(found | {"seconds": seconds}, indent=1))
    report(won)
    sys.exit(len(won) < len(results))


if __name__ == "__main__":
    main()
