"""Races the built-in kernels against their rivals, at each shape that has a config. Above 1 is faster.

Every kernel meets its own baseline, and attention meets cuDNN too. One that declares no `flops` is bound by memory,
and also meets `torch.compile` of its reference and a copy that moves as many bytes.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from tuner.bench.cards import Card, choose_card
from tuner.core.errors import TunerError, summary
from tuner.core.task import text_of
from tuner.formats.config_file import read_config_file
from tuner.workload.kernel_target import builtin_kernels

Row = dict[str, Any]

RIVALS = {"baseline": "Baseline", "cudnn": "cuDNN", "compiled": "`torch.compile`", "copy": "Copy"}
LARGE_BYTES = 2**26  # a smaller call mostly measures the launch, so it is not set against a copy
ROUNDS = 30
SHIPPED = Path(find_spec("tuner.kernels").origin).with_name("configs")


def rows_in(folder: Path, kernels: list[str], card: Card) -> list[Row]:
    files = [read_config_file(path) for kernel in kernels for path in sorted(folder.glob(f"{kernel}/*.json"))]
    return [
        {"kernel": file.kernel, "dtype": entry.dtype, "shape": entry.shape, "config": entry.config}
        for file in files
        if file.gpu == card.gpu.name
        for entry in file.entries
    ]


def cudnn_attention(query: Any, key: Any, value: Any, causal: bool, scale: float | None) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    if causal and query.shape[2] not in (1, key.shape[2]):
        raise ValueError("its causal mask starts from the first key, not the last")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        masked = causal and query.shape[2] > 1
        return scaled_dot_product_attention(query, key, value, is_causal=masked, scale=scale, enable_gqa=True)


def entrants(row: Row, card: Card) -> dict[str, Any]:
    """Our call and each rival's, all run once. A rival that cannot run this shape is left out."""
    import torch

    from tuner.bench.workers.loading import load
    from tuner.gate.tree import tensors_in

    template, on_card = load(builtin_kernels()[row["kernel"]]).template, card.index is not None
    device = torch.device("cuda", card.index) if on_card else torch.device("cpu")
    args, kwargs = template.make_inputs(row["shape"], getattr(torch, row["dtype"]), device)
    calls = {"ours": lambda: template.function(*args, **kwargs, config=dict(row["config"]))}
    traffic = sum(tensor.nbytes for tensor in tensors_in([args, kwargs, calls["ours"]()]))
    rivals = {"baseline": template.baseline or template.reference}
    if row["kernel"] == "attention":
        rivals["cudnn"] = cudnn_attention
    if not template.flops:
        # Inductor must choose among its launch configs again in the timing process, which has the card to itself.
        how: dict[str, Any] = {"options": {"autotune_local_cache": False}} if on_card else {"backend": "aot_eager"}
        torch.compiler.reset()
        rivals["compiled"] = torch.compile(template.reference, fullgraph=True, dynamic=False, **how)
        if traffic >= LARGE_BYTES:
            source = torch.ones(traffic // 2, dtype=torch.uint8, device=device)
            calls["copy"] = partial(torch.empty_like(source).copy_, source)
    for name, rival in rivals.items():
        try:
            rival(*args, **kwargs)
            calls[name] = partial(rival, *args, **kwargs)
        except Exception as error:
            print(f"warning: no {name} for {row['kernel']} {text_of(row['shape'])}: {summary(error)}", file=sys.stderr)
    return calls


def fill_caches(row: Row, card: Card) -> None:
    entrants(row, card)


def race_all(rows: list[Row], card: Card) -> None:
    """Adds to each row its time, and its speed against each rival in the same rounds."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the processes below are the parallelism
    workers = max(min(len(os.sched_getaffinity(0)) - 2, len(rows), 14), 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for row in rows:
            pool.submit(fill_caches, row, card)  # a failure shows again in the race
        import torch
        import torch._inductor.compile_fx  # while they work

        from tuner.bench.timing.stopwatch import Stopwatch
    if card.index is not None:
        torch.cuda.set_device(card.index)
    stopwatch = Stopwatch(card, timeout_s=60)
    for row in rows:
        calls = entrants(row, card)
        timings, complaint = stopwatch.time(list(calls.values()), lambda: None, 1 if card.index is None else ROUNDS)
        if complaint:
            print(f"warning: {complaint}", file=sys.stderr)
        times = dict(zip(calls, map(median, timings), strict=True))
        row["us"] = times.pop("ours")
        row["speeds"] = {name: time / row["us"] for name, time in times.items()}


def print_table(rows: list[Row]) -> None:
    def line(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    def speeds(some: list[Row]) -> list[str]:
        known = ([row["speeds"][key] for row in some if key in row["speeds"]] for key in RIVALS)
        return [f"{geometric_mean(v):.2f}" + f" ({min(v):.2f})" * (len(some) > 1) if v else "" for v in known]

    line("Kernel", "Shape", "us", *RIVALS.values())
    line(*["---"] * (3 + len(RIVALS)))
    for kernel, dtype in dict.fromkeys((row["kernel"], row["dtype"]) for row in rows):
        own = [row for row in rows if (row["kernel"], row["dtype"]) == (kernel, dtype)]
        for row in own:
            line(f"`{kernel}`", text_of(row["shape"], " "), f"{row['us']:.1f}", *speeds([row]))
        line(f"**`{kernel}`**", f"**{dtype}: geometric mean (worst)**", "", *speeds(own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="default: all")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--configs", type=Path, default=SHIPPED, metavar="DIR", help="default: the shipped ones")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every time and speed")
    options = parser.parse_args()
    for name in set(options.kernels) - set(builtin_kernels()):
        parser.error(f"unknown kernel {name!r}; there are {', '.join(builtin_kernels())}")
    try:
        card = choose_card(options.gpu)
        rows = rows_in(options.configs, options.kernels or list(builtin_kernels()), card)
    except TunerError as error:
        parser.error(str(error))
    if not rows:
        parser.error(f"{options.configs} has no configs for {card.gpu.name}; search, export, and give --configs")
    if card.index is None:
        os.environ["TRITON_INTERPRET"] = "1"
    race_all(rows, card)
    print(f"Speed relative to each rival on {card.gpu.name}\n")
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
