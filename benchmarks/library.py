"""Searches the built-in kernels' studies, and prints each winner's speed against its rivals. Above 1 is faster.

Every kernel meets its own baseline. One that declares no `flops` is bound by memory, and also meets
`torch.compile` of its reference and a copy that moves as many bytes.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from tuner.bench.cards import Card, choose_card
from tuner.core.errors import TunerError, summary
from tuner.core.task import text_of
from tuner.workload.kernel_target import builtin_kernels

Result = dict[str, Any]

RIVALS = {"baseline": "Baseline", "compiled": "`torch.compile`", "copy": "Copy"}
LARGE_BYTES = 2**26  # a smaller call mostly measures the launch, so it is not set against a copy
TUNER = [sys.executable, "-m", "tuner"]


def search(kernels: list[str], flags: list[str]) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        study = Path(folder, "library.toml")
        study.write_text("".join(f'[[kernels]]\ntarget = "{name}"\n' for name in kernels))
        done = subprocess.run([*TUNER, "search", str(study), "--json", *flags], stdout=subprocess.PIPE, text=True)
    if not done.stdout:
        sys.exit(done.returncode)
    results: list[Result] = json.loads(done.stdout)["results"]
    return results


def template_of(result: Result) -> Any:
    from tuner.bench.loading import load

    return load(builtin_kernels()[result["kernel"]]).template


def compiled_call(result: Result, card: Card) -> "partial[Any]":
    """The reference under `torch.compile`, run once, with its arguments."""
    import torch

    template, on_card = template_of(result), card.index is not None
    device = torch.device("cuda", card.index) if on_card else torch.device("cpu")
    args, kwargs = template.make_inputs(result["shape"], getattr(torch, result["dtype"]), device)
    # Inductor must choose among its launch configs again in the timing process, which has the card to itself.
    how: dict[str, Any] = {"options": {"autotune_local_cache": False}} if on_card else {"backend": "aot_eager"}
    torch.compiler.reset()
    call = partial(torch.compile(template.reference, fullgraph=True, dynamic=False, **how), *args, **kwargs)
    call()
    return call


def fill_cache(result: Result, card: Card) -> None:
    compiled_call(result, card)


def race(result: Result, card: Card, stopwatch: Any) -> None:
    """Adds the compiled reference's time and the copy's, as they stand to the winner's in the same rounds."""
    import torch

    from tuner.gate.tree import tensors_in

    compiled = compiled_call(result, card)
    ours = partial(template_of(result).function, *compiled.args, **compiled.keywords, config=result["config"])
    tensors = tensors_in([compiled.args, compiled.keywords, ours()])
    traffic = sum(tensor.nbytes for tensor in tensors)
    source = torch.ones(traffic // 2, dtype=torch.uint8, device=tensors[0].device)
    calls = [ours, compiled, partial(torch.empty_like(source).copy_, source)]
    timings, complaint = stopwatch.time(calls, lambda: None, 1 if card.index is None else 30)
    if complaint:
        print(f"warning: {complaint}", file=sys.stderr)
    own, theirs, copy = map(median, timings)
    result["speeds"] |= {"compiled": theirs / own} | ({"copy": copy / own} if traffic >= LARGE_BYTES else {})


def race_all(results: list[Result], card: Card) -> None:
    from tuner.bench.stopwatch import Stopwatch

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the processes below are the parallelism
    workers = max(min(len(os.sched_getaffinity(0)) - 2, len(results), 14), 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for result in results:
            pool.submit(fill_cache, result, card)  # a failure shows again in the race
    if card.index is not None:
        import torch

        torch.cuda.set_device(card.index)
    stopwatch = Stopwatch(card, timeout_s=60)
    for result in results:
        try:
            race(result, card, stopwatch)
        except Exception as error:  # the other rows are still worth having
            print(f"warning: {result['kernel']} {text_of(result['shape'])}: {summary(error)}", file=sys.stderr)


def print_table(results: list[Result]) -> None:
    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    def speeds(rows: list[Result]) -> list[str]:
        known = ([result["speeds"][key] for result in rows if key in result["speeds"]] for key in RIVALS)
        return [f"{geometric_mean(values):.2f}" if values else "" for values in known]

    print(f"Speed relative to each rival on {results[0]['gpu']}\n")
    row("Kernel", "Shape", "us", *RIVALS.values())
    row(*["---"] * (3 + len(RIVALS)))
    for kernel in dict.fromkeys(result["kernel"] for result in results):
        own = [result for result in results if result["kernel"] == kernel]
        for result in own:
            latency = f"{result['latency_us']:.1f}" if result["status"] == "ok" else "failed"
            row(f"`{kernel}`", f"{text_of(result['shape'], ' ')} {result['dtype']}", latency, *speeds([result]))
        row(f"**`{kernel}`**", "**geometric mean**", "", *speeds(own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kernels", nargs="*", metavar="KERNEL", help="default: all but cutlass_matmul, which cutlass_race.py times"
    )
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--time", metavar="90s", help="for the whole search")
    parser.add_argument("--trials", metavar="N", help="for each shape")
    parser.add_argument("--export", metavar="DIR", help="replace the kernels' config files there")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every winner, rejection and speed")
    options = parser.parse_args()
    kernels = options.kernels or [name for name in builtin_kernels() if name != "cutlass_matmul"]
    for name in set(kernels) - set(builtin_kernels()):
        parser.error(f"unknown kernel {name!r}; there are {', '.join(builtin_kernels())}")
    try:
        card = choose_card(options.gpu)
    except TunerError as error:
        parser.error(str(error))
    if card.index is None:
        os.environ["TRITON_INTERPRET"] = "1"
    flags = [f"--{name}={value}" for name in ("gpu", "time", "trials") if (value := getattr(options, name))]
    results = search(kernels, flags)
    failed = any(result["status"] != "ok" for result in results)
    for name in kernels if options.export else ():
        command = [*TUNER, "export", builtin_kernels()[name], "--gpu", card.gpu.name, "-o", options.export, "--replace"]
        failed |= subprocess.run(command, stdout=sys.stderr).returncode != 0
    for result in results:
        timed = result["latency_us"] and result["baseline_us"]
        result["speeds"] = {"baseline": result["baseline_us"] / result["latency_us"]} if timed else {}
    race_all([result for result in results if result["status"] == "ok" and not template_of(result).flops], card)
    print_table(results)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
