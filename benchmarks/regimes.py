"""Tunes `matmul` and `cutlass_matmul` in bf16 in each timing regime, and prints speed and energy against cuBLAS.

Every figure is from the finals of the search in its own regime, where cuBLAS takes turns with the finalists.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from statistics import geometric_mean

from cold_start import empty_caches

import tuner
from tuner.core.goal import TIMINGS
from tuner.core.result import Result
from tuner.core.text import energy_text, time_text

SHAPES = ["M=256,N=4096,K=4096", "M=1024,N=6144,K=4096", "M=4096,N=4096,K=4096", "M=4096,N=4096,K=14336"]


def speed(result: Result) -> float | None:
    return result.baseline_us / result.latency_us if result.baseline_us and result.latency_us else None


def cells(result: Result) -> list[str]:
    against = f"{ratio:.2f}x" if (ratio := speed(result)) else "no cuBLAS time"
    timed = f"{against}, {time_text(result.latency_us)}" if result.latency_us else "failed"
    timed += " (unwell)" * bool(result.warning)
    energy = [energy_text(result.energy_j), energy_text(result.baseline_energy_j)]
    return [timed, *energy] if result.timing == "sustained" else [timed]


def table(by_regime: dict[str, list[Result]]) -> str:
    """Each regime's results are of the same shapes, in the same order."""
    headings, means = ["M x N x K"], ["**Geometric mean**"]
    for regime, results in by_regime.items():
        energy = ["Energy", "cuBLAS's energy"] * (regime == "sustained")
        ratios = [ratio for ratio in map(speed, results) if ratio]
        headings += [f"`{regime}`", *energy]
        means += [f"**{geometric_mean(ratios):.2f}x**" if ratios else "", *[""] * len(energy)]
    rows = [
        [" x ".join(str(own[0].shape[name]) for name in "MNK"), *(cell for result in own for cell in cells(result))]
        for own in zip(*by_regime.values(), strict=True)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows, means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["matmul", "cutlass_matmul"], help="kernels or config files")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--shape", action="append", help="as for tuner search; give it again for more")
    parser.add_argument("--timing", action="append", choices=TIMINGS, help="only these regimes")
    parser.add_argument("--trials", type=int, help="for each shape; by default the sampler decides")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every result")
    options, kept = parser.parse_args(), list[Result]()
    with empty_caches() as env:  # the regimes share their binaries, and no trial
        os.environ.update(env)
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        for target in options.targets:
            by_regime = {}
            for regime in options.timing or TIMINGS:
                start, shapes = time.perf_counter(), options.shape or SHAPES
                found = tuner.tune(
                    target, shapes=shapes, dtypes="bfloat16", gpu=options.gpu, trials=options.trials, timing=regime
                )
                print(f"{target}, {regime}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
                by_regime[regime] = list(found)
                kept += found
                if options.json:
                    options.json.write_text(json.dumps([result.to_json() for result in kept], indent=1))
            print(f"\n{kept[-1].kernel} on {kept[-1].gpu}\n\n{table(by_regime)}", flush=True)
    sys.exit(any(result.status != "ok" for result in kept))


if __name__ == "__main__":
    main()
