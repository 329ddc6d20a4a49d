"""Reads the card's counters, by Nsight Compute, for built-in kernels and their rivals. It shows what bounds each.

A case is a kernel and some of the dimensions of its tuned shapes, such as `reduce:M=64` or `matmul:M=3000,K=8960`.
A plain copy is not a kernel, so it has no row.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from library import SHIPPED, entrants, rows_in

from tuner.bench.cards import Card, choose_card
from tuner.core.task import text_of

PEAK = ".avg.pct_of_peak_sustained_elapsed"
COLUMNS = {
    "us": ("gpu__time_duration.sum", 1e-3),
    "Read, MB": ("dram__bytes_read.sum", 1e-6),
    "Written, MB": ("dram__bytes_write.sum", 1e-6),
    "Memory, %": (f"dram__throughput{PEAK}", 1),
    "L2, %": (f"lts__throughput{PEAK}", 1),
    "Tensor cores, %": (f"sm__pipe_tensor_cycles_active{PEAK}", 1),
    "Issue slots, %": (f"sm__issue_active{PEAK}", 1),
}
MARKER = "spin_kernel"  # launched before each call, to tell the calls' kernels apart


def run_cases(cases: list[str], folder: Path, card: Card) -> list[str]:
    """Runs each call once under the profiler, and returns their labels."""
    import torch

    from tuner.backends.torch_cuda import spin

    torch.cuda.set_device(card.index)
    labels = []
    for kernel, _, wanted in (case.partition(":") for case in cases):
        for row in rows_in(folder, [kernel], card):
            if {*filter(None, wanted.split(","))} <= {row["dtype"], *text_of(row["shape"]).split(",")}:
                for name, call in entrants(row, card).items():
                    labels.append(f"`{kernel}` {row['dtype']} {text_of(row['shape'], ' ')} | {name}")
                    with torch.cuda.profiler.profile():
                        spin(1)
                        call()
    return labels


def print_table(log: Path, labels: list[str]) -> None:
    launches: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for line in csv.DictReader(line for line in log.read_text().splitlines() if line.startswith('"')):
        launches[line["ID"], line["Kernel Name"]][line["Metric Name"]] = line["Metric Value"].replace(",", "")
    print(f"| Case | Call | Launch | {' | '.join(COLUMNS)} |\n{'| --- ' * (3 + len(COLUMNS))}|")
    number = -1
    for (_, name), values in launches.items():
        if MARKER in name:
            number += 1
        else:
            cells = " | ".join(f"{float(values[metric]) * unit:.1f}" for metric, unit in COLUMNS.values())
            print(f"| {labels[number]} | `{name[:50]}` | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--configs", type=Path, default=SHIPPED, metavar="DIR", help="default: the shipped ones")
    parser.add_argument("--labels", type=Path, help=argparse.SUPPRESS)  # given to the run under the profiler
    options = parser.parse_args()
    if options.labels:
        options.labels.write_text(json.dumps(run_cases(options.cases, options.configs, choose_card(options.gpu))))
        return
    if not (ncu := shutil.which("ncu")):
        parser.error("this needs Nsight Compute's ncu on PATH")
    with tempfile.TemporaryDirectory() as folder:
        log, labels = Path(folder, "log.csv"), Path(folder, "labels.json")
        how = ["--clock-control", "none", "--profile-from-start", "off", "--csv", "--print-units", "base"]
        metrics = ",".join(metric for metric, _ in COLUMNS.values())
        program = [sys.executable, *sys.argv, "--labels", labels]
        if subprocess.run([ncu, *how, "--log-file", log, "--metrics", metrics, *program]).returncode:
            sys.exit(log.read_text()[-2000:])
        print_table(log, json.loads(labels.read_text()))


if __name__ == "__main__":
    main()
