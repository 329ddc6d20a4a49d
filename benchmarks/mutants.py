"""Runs the mutant suite through the full gate, and through `torch.allclose` on one input.

    python benchmarks/mutants.py --device cuda

Exits 1 if the gate gives any wrong verdict.
"""

import argparse
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner.backends.dispatch import Interceptor, Operator
from tuner.core.errors import summary
from tuner.gate.storage import Copies, flat, has_memory, moved, placed
from tuner.gate.tree import map_tensors, tensors_in
from tuner.gate.wording import short

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "gate"))

_PADDING = 2**20


@dataclass(frozen=True)
class Outcome:
    family: str
    name: str
    faulty: bool
    status: str
    reason: str | None
    allclose: bool
    seconds: float

    @property
    def misjudged(self) -> bool:
        return self.status == "error" or (self.status == "ok") == self.faulty


def padded(storage: torch.UntypedStorage, keep: bool = True) -> torch.UntypedStorage:
    """A storage amid zeros, as in fresh pages: a stray access there neither faults nor is noticed."""
    buffer = torch.zeros(storage.nbytes() + 2 * _PADDING, dtype=torch.int8, device=storage.device)
    if keep:
        buffer[_PADDING:-_PADDING] = flat(storage, torch.int8)
    return buffer.untyped_storage()[_PADDING : _PADDING + storage.nbytes()]  # type: ignore[no-any-return]


class PaddedAllocations(Interceptor):
    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def pad(tensor: torch.Tensor) -> torch.Tensor:
            keep = "empty" not in operator.name
            return placed(tensor, padded(tensor.untyped_storage(), keep)) if has_memory(tensor) else tensor

        result = operator.call(*args, **kwargs)
        return map_tensors(pad, result) if operator.allocates else result


def passes_allclose(entry: Any, device: torch.device) -> bool:
    """The usual test: one input, one call, and everything that the call returns, with its gradients if it has any."""
    template = entry.kernel.template
    torch.manual_seed(0)
    arguments = template.make_inputs(entry.shape, entry.dtype, device)
    args, kwargs = Copies().of(arguments)
    expected = tensors_in(template.reference(*args, **kwargs))
    if template.backward:
        expected += gradients(template.reference, args)
    homes = {tensor.untyped_storage(): padded(tensor.untyped_storage()) for tensor in tensors_in(arguments)}
    args, kwargs = moved(arguments, lambda tensor: (homes[tensor.untyped_storage()], tensor.dtype))
    with PaddedAllocations():
        got = tensors_in(entry.call(*args, **kwargs))
        if template.backward:
            got += gradients(entry.kernel, args)
    return all(torch.allclose(g.double(), e.double(), atol=1e-2, rtol=1e-2) for g, e in zip(got, expected, strict=True))


def gradients(function: Any, args: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    """Those of the arguments, for one random gradient of the first result."""
    leaves = [tensor.detach().requires_grad_() for tensor in args]
    result = tensors_in(function(*leaves))[0]
    torch.manual_seed(1)
    return list(torch.autograd.grad(result, leaves, torch.randn_like(result), materialize_grads=True))


def entries_for(device: str, family: str | None) -> list[Any]:
    from suite import ENTRIES  # Triton must not be imported before TRITON_INTERPRET is set

    entries = [entry for entry in ENTRIES if device in entry.devices and family in (None, entry.family)]
    twins = [entry for entry in entries if device == "cuda" and entry.dtype == torch.float16 and entry.bfloat16]
    return [*entries, *(replace(entry, dtype=torch.bfloat16) for entry in twins)]


def run_entry(device: str, family: str | None, number: int, seed: int) -> Outcome:
    warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's numpy warns of each provoked overflow
    torch.set_num_threads(1)
    entry, start = entries_for(device, family)[number], time.monotonic()
    try:
        allclose = passes_allclose(entry, torch.device(device))
        verdict = entry.judge(torch.device(device), seed)
        status, reason = str(verdict.status), verdict.reason
    except Exception as error:
        allclose, status, reason = False, "error", summary(error)
    name = f"{entry.name} {short(entry.dtype)}"
    return Outcome(entry.family, name, entry.status != "ok", status, reason, allclose, time.monotonic() - start)


def table_row(title: str, outcomes: list[Outcome]) -> str:
    faulty, right = ([outcome for outcome in outcomes if outcome.faulty == kind] for kind in (True, False))
    cells = (
        len(faulty),
        sum(outcome.misjudged for outcome in faulty),
        sum(outcome.allclose for outcome in faulty),
        len(right),
        sum(outcome.misjudged for outcome in right),
        sum(not outcome.allclose for outcome in right),
    )
    return f"{title:<12}" + "".join(f"{cell:>10}" for cell in cells)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), required=True, help="cpu is Triton's interpreter")
    parser.add_argument("--family", help="only this one, such as gradients")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="processes; they share the card")
    parser.add_argument("--verbose", action="store_true", help="print every verdict, not only the wrong ones")
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(options.device == "cpu"))
    count, start = len(entries_for(options.device, options.family)), time.monotonic()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = list(pool.map(partial(run_entry, options.device, options.family, seed=options.seed), range(count)))
    for outcome in outcomes:
        if options.verbose or outcome.misjudged:
            mark = "MISJUDGED " if outcome.misjudged else ""
            print(f"{mark}{outcome.name} ({outcome.seconds:.1f} s): {outcome.status} {outcome.reason or ''}")
    where = torch.cuda.get_device_name() if options.device == "cuda" else "Triton's interpreter"
    print(f"\n{where}, torch {torch.__version__}, {time.monotonic() - start:.0f} s")
    print(f"{'':<22}{'let through by':>20}{'':<10}{'refused by':>20}")
    print(f"{'family':<12}" + "".join(f"{t:>10}" for t in ("faulty", "gate", "allclose", "right", "gate", "allclose")))
    for family in dict.fromkeys(outcome.family for outcome in outcomes):
        print(table_row(family, [outcome for outcome in outcomes if outcome.family == family]))
    print(table_row("all", outcomes))
    return int(any(outcome.misjudged for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
