"""What looking a config up adds to a call of each built-in kernel, on this machine's processor."""

import os
import timeit
import warnings
from dataclasses import replace
from functools import partial

import torch

os.environ["TRITON_INTERPRET"] = "1"

from tuner.bench.workers.loading import load
from tuner.runtime.kernel import Kernel
from tuner.workload.study import study_jobs
from tuner.workload.targets import builtin_kernels

CALLS = 2000


def microseconds(call: partial[None]) -> float:
    return min(timeit.repeat(call, number=CALLS, repeat=50)) / CALLS * 1e6


def added_us(name: str, target: str, device: str) -> tuple[int, float]:
    """The call's tensors, and the cost of the lookup round a host function that does nothing."""
    template = load(target).template
    job = next(job for job in study_jobs(template.shapes, "cpu") if job.target.rpartition(":")[2] == name)
    args, _ = template.make_inputs(job.requests[0].shape, torch.float16, device)

    defaults = [parameter.default for parameter in template.signature.parameters.values()]
    while args[-1] is defaults[len(args) - 1]:  # a program would leave these out
        args = args[:-1]

    def idle(*args: object, config: object) -> None:
        pass

    hollow = replace(template, function=idle)
    vars(hollow)["signature"] = template.signature
    with_lookup, bare = partial(Kernel(hollow), *args), partial(idle, *args, config={})
    tensors = sum(isinstance(value, torch.Tensor) for value in args)
    return tensors, microseconds(with_lookup) - microseconds(bare)


def main() -> None:
    warnings.simplefilter("ignore")  # that the hollow kernels have no configs
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("| Kernel | Tensors | Added |")
    for name, target in sorted(builtin_kernels().items()):
        if name == "cutlass_matmul" and device == "cpu":
            continue
        print("| {} | {} | {:.1f} us |".format(name, *added_us(name, target, device)))


if __name__ == "__main__":
    main()
