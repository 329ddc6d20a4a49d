"""What `matmul` spends on choosing a config for a shape that it has not met, by the size of its config file."""

import os
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tuner.core.gpu import Gpu
from tuner.core.task import Shape
from tuner.formats.config_file import config_path, read_config_file, write_config_file
from tuner.kernels import matmul
from tuner.runtime.device import set_meta_gpu
from tuner.runtime.kernel import Kernel

H100 = Gpu("NVIDIA H100 80GB HBM3", 90, sms=132, shared_bytes=232448)
SHIPPED = read_config_file(config_path(matmul.template.file.parent / "configs", "matmul", H100.name))
CALLS = 2000
# The layouts that `inputs` makes, which the shipped ranges cover.
USUAL = matmul.template.shape_of(matmul.template.make_inputs({"M": 64, "N": 64, "K": 64}, torch.bfloat16, "meta"))
OUTSIDE_RANGES = USUAL | {"b_layout": "row"}  # such calls take the nearest entry


def random_sizes(rng: random.Random) -> dict[str, int]:
    return {
        "M": int(8192 ** rng.random()),
        "N": 128 * int(4 * 64 ** rng.random()),
        "K": 128 * int(4 * 32 ** rng.random()),
    }


def write_file(folder: Path, count: int, rng: random.Random) -> None:
    """Random shapes, each with the config that the shipped file gives it."""
    shapes: list[Shape] = [OUTSIDE_RANGES | random_sizes(rng) for _ in range(count)]
    entries = [replace(SHIPPED.entries[0], shape=s, config=matmul.choose(s, torch.bfloat16, H100)) for s in shapes]
    write_config_file(config_path(folder, "matmul", H100.name), replace(SHIPPED, entries=entries, ranges=[]))


def microseconds(function: Any, *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start) * 1e6


def measure(rng: random.Random, like: Shape) -> str:
    """The host function does nothing here, and the tensors hold no data."""
    hollow = replace(matmul.template, function=lambda *args, **kwargs: None)
    vars(hollow).update({name: getattr(matmul.template, name) for name in ("signature", "file", "identity", "source")})
    kernel, choices, calls = Kernel(hollow), [], []
    first = microseconds(kernel.choose, like, torch.bfloat16, H100)
    for sizes in {tuple(sizes.values()): sizes for sizes in (random_sizes(rng) for _ in range(CALLS))}.values():
        (a, b, *_), _ = hollow.make_inputs(like | sizes, torch.bfloat16, "meta")
        calls.append(microseconds(kernel, a, b))
        choices.append(microseconds(kernel.choose, like | random_sizes(rng), torch.bfloat16, H100))
    cells = [f"{statistics.median(t):.0f} us ({statistics.quantiles(t, n=20)[-1]:.0f})" for t in (choices, calls)]
    return f"{cells[0]} | {cells[1]} | {first / 1e3:.0f} ms"


def main() -> None:
    set_meta_gpu(H100)
    rng = random.Random(0)
    print("| Entries | The choice (95th percentile) | The whole call | Reading the file |")
    print(f"| shipped ranges | {measure(rng, USUAL)} |")
    for count in 1000, 10_000:
        with tempfile.TemporaryDirectory() as folder:
            write_file(Path(folder), count, rng)
            os.environ["TUNER_CONFIG_DIR"] = folder
            print(f"| {count:,} more | {measure(rng, OUTSIDE_RANGES)} |")
            del os.environ["TUNER_CONFIG_DIR"]


if __name__ == "__main__":
    main()
