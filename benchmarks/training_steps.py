"""The programs of optimize.py. Each trains for a few seconds, or answers each line of stdin with one round of figures.

python benchmarks/training_steps.py resnet
"""

import argparse
import json
import os
import random
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

PROGRAMS = "resnet", "llama", "fla", "fla-lengths", "tiny"
CAPTURED_LENGTHS, OTHER_LENGTHS = (1024, 2501, 4112), 20
_TRAINING_S = 4.0  # after the first step
_STEPS = 5  # in one round
_SAMPLE = 1024  # values of a gradient, by which two runs are compared

Step = Callable[[], object]  # returns a gradient


def make_step(name: str, seed: int | None) -> Step:
    """Forward and backward, in bfloat16, with random weights and no optimiser. A `seed` draws other lengths."""
    import torch

    torch.manual_seed(0)
    if name == "resnet":
        from torchvision.models import resnet50

        model = resnet50().to("cuda", torch.bfloat16, memory_format=torch.channels_last)
        images = torch.randn(128, 3, 224, 224).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
        labels = torch.randint(1000, (128,), device="cuda")
        losses = [torch.compile(lambda: torch.nn.functional.cross_entropy(model(images), labels))]
    elif name == "llama":
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000, "num_hidden_layers": 2}
        config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, use_cache=False, **sizes)
        model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
        tokens = torch.randint(32000, (4, 2048), device="cuda")
        losses = [torch.compile(lambda: model(tokens, labels=tokens).loss)]
    elif name.startswith("fla"):
        from fla.layers import GatedDeltaNet

        model = GatedDeltaNet(hidden_size=2048, head_dim=128, num_heads=12).to("cuda", torch.bfloat16)
        sizes = [(4, 2048)] if name == "fla" else [(2, length) for length in _lengths(seed)]
        inputs = [torch.randn(*size, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True) for size in sizes]
        losses = [lambda x=x: model(x)[0].float().square().mean() for x in inputs]
    else:
        sys.path.append(str(Path(__file__).parents[1] / "tests/capture/programs"))
        import steps

        x = torch.randn(500, device=steps.device)
        return lambda: steps.scale(x)
    largest = max(model.parameters(), key=torch.Tensor.numel)

    def step() -> object:
        model.zero_grad()
        for loss in losses:
            loss().backward()
        return largest.grad

    return step


def _lengths(seed: int | None) -> list[int]:
    others = sorted({*range(min(CAPTURED_LENGTHS), max(CAPTURED_LENGTHS))} - {*CAPTURED_LENGTHS})
    return [*CAPTURED_LENGTHS] if seed is None else random.Random(seed).sample(others, OTHER_LENGTHS)


class Rounds:
    """Each method but `seconds` answers the line that holds its name."""

    def __init__(self, step: Step) -> None:
        self._step, self._result = step, None

    def seconds(self, count: int) -> float:
        import torch

        began = time.perf_counter()
        for _ in range(count):
            self._result = self._step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    def first(self) -> dict:
        from triton.runtime.autotuner import Autotuner

        bench, timed = Autotuner._bench, []
        Autotuner._bench = lambda *args, **kwargs: timed.append(None) or bench(*args, **kwargs)
        seconds, values = self.seconds(1), self._result.flatten()
        sample = values[:: len(values) // _SAMPLE + 1].float().tolist()
        return {"first_s": seconds, "autotuned_configs": len(timed), "sample": sample}

    def clock(self) -> dict:
        self.seconds(2)
        return {"step_ms": 1e3 * self.seconds(_STEPS)}

    def profile(self) -> dict:
        import torch

        self.seconds(1)
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            self.seconds(_STEPS)
        events = (event for event in profile.kineto_results.events() if event.device_type().name == "CUDA")
        times = [(event.name(), event.duration_ns() / 1e6 / _STEPS) for event in events]
        inductors = {"inductor_ms": ms} if (ms := sum(ms for name, ms in times if name.startswith("triton_"))) else {}
        return {"gpu_ms": sum(ms for _, ms in times), **inductors}


def first_step(step: Step, part: int, parts: int, folder: Path) -> dict[str, float]:
    """Its seconds, and those in the calls of Inductor's kernels, without the waits for a turn on the card.

    Only this part of Inductor's kernels is tuned, which leaves their configs in its cache.
    """
    from program_run import take_turns
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run, waits, in_kernels = CachingAutotuner.run, take_turns(folder), []

    def without_waits(call: Callable[[], object]) -> float:
        began = time.perf_counter() - sum(waits)
        call()
        return time.perf_counter() - sum(waits) - began

    def run_own(kernel, *args, **kwargs) -> None:
        if zlib.crc32(kernel.fn.src.encode()) % parts != part:
            kernel.inductor_meta["coordinate_descent_tuning"], kernel.save_cache_hook = False, None
            del kernel.launchers[1:]
        in_kernels.append(without_waits(lambda: run(kernel, *args, **kwargs)))

    CachingAutotuner.run = run_own
    return {"seconds": without_waits(lambda: Rounds(step).seconds(1)), "in_kernels": sum(in_kernels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("--rounds", type=int, metavar="SEED", help="answer stdin; the seed draws the lengths")
    parser.add_argument("--first", nargs=3, metavar=("PART", "PARTS", "FOLDER"))
    arguments, answers = parser.parse_args(), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    step = make_step(arguments.program, arguments.rounds)
    if arguments.first:
        *numbers, folder = arguments.first
        print(json.dumps(first_step(step, *map(int, numbers), Path(folder))), file=answers, flush=True)
    elif arguments.rounds is None:
        step()
        until = time.perf_counter() + _TRAINING_S
        while time.perf_counter() < until:
            step()
    else:
        rounds = Rounds(step)
        print("{}", file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(getattr(rounds, line.strip())()), file=answers, flush=True)


if __name__ == "__main__":
    main()
