"""The library in training: gates each backward pass, races it, and times a step of examples/train_llama.py.

A backward pass is timed through autograd, so with any copy that it makes, on the card's clock with L2 cold. Speeds are
relative to each rival, and above 1 is faster. Eager products are cuBLAS's and cuDNN's. Liger is raced where it is
installed. Calls take their configs as in any program, so set TUNER_CONFIG_DIR to try exported ones.
"""

import argparse
import os
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import tuner
from tuner.bench.cards import Card, choose_card
from tuner.core.errors import TunerError, summary
from tuner.core.task import Shape, text_of
from tuner.workload.study import study_jobs

Function = Callable[..., Any]

ROOT = Path(__file__).parents[1]
RIVALS = ("eager", "`torch.compile`", "flash", "cuDNN", "Liger")
PARTS = ("gate", "race", "step")
# Ragged, and large enough for several tiles and splits. The full gate adds neighbours.
GATED: dict[str, list[Shape]] = {
    "activation": [{"N": 100003, "kind": kind} for kind in ("gelu", "gelu_tanh", "silu")],
    "attention": [
        {"B": 2, "HQ": 8, "HKV": 2, "SQ": 512, "SKV": 512, "D": 128, "causal": True},
        {"B": 2, "HQ": 4, "HKV": 4, "SQ": 301, "SKV": 577, "D": 64},
    ],
    "conv2d": [{"N": 4, "C": 64, "H": 28, "W": 28, "K": 64, "R": 3, "S": 3, "padding": 1, "bias": True}],
    "cross_entropy": [{"M": 64, "N": 50257}, {"M": 512, "N": 1000, "reduction": "none"}],
    "layernorm": [{"M": 2048, "N": 768, "residual": True}, {"M": 256, "N": 12288}],
    "matmul": [{"M": 256, "N": 384, "K": 512, "epilogue": epilogue} for epilogue in ("none", "bias+gelu", "relu")],
    "rmsnorm": [{"M": 1024, "N": 4096, "residual": True}, {"M": 256, "N": 16384}],
    "rope": [{"B": 2, "H": 8, "S": 100, "D": 128}],
    "softmax": [{"M": 512, "N": 1000, "log": True}, {"M": 8, "N": 50257}],
    "swiglu": [{"M": 64, "N": 14336}],
}
# The backward templates' study gives the shapes of the others.
RACED = {
    "conv2d": [{"N": 128, "C": 128, "H": 28, "W": 28, "K": 128, "R": 3, "S": 3, "padding": 1}],
    "matmul": [{"M": 4096, "N": 4096, "K": 4096}, {"M": 4096, "N": 14336, "K": 4096}],
    "rope": [{"B": 4, "H": 32, "S": 2048, "D": 128}],
}


def shapes_in_study(template: Any, card: Card) -> list[Shape]:
    jobs = study_jobs(template.shapes, card.gpu.arch)
    return [each.shape for job in jobs if job.target.endswith(f":{template.name}") for each in job.requests]


def gate(names: list[str], card: Card, gpu: str) -> bool:
    from tuner import kernels

    passed = True
    for name in names:
        shapes = GATED[name] if card.index is not None else shapes_in_study(getattr(kernels, name).template, card)[:1]
        passed &= tuner.check(name, shapes=shapes, gpu=gpu).ok
    return passed


def sdpa(backend: str, query: Any, key: Any, value: Any, causal: bool, scale: float | None) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)


def liger(name: str, shape: Shape) -> Function | None:
    """Its call with our arguments. Its cross-entropy finds the gradient in the forward pass, so see both passes."""
    if not find_spec("liger_kernel") or shape.get("residual") or shape.get("log") or shape.get("bias") is False:
        return None
    from liger_kernel.ops import cross_entropy, layer_norm, rms_norm, softmax, swiglu

    calls = {
        "cross_entropy": lambda logits, target, *_: cross_entropy.LigerCrossEntropyFunction.apply(logits, target, None),
        "layernorm": lambda x, weight, bias, eps, _: layer_norm.LigerLayerNormFunction.apply(x, weight, bias, eps),
        "rmsnorm": lambda x, weight, eps, _: rms_norm.LigerRMSNormFunction.apply(x, weight, eps),
        "softmax": lambda x, *_: softmax.LigerSoftmaxFunction.apply(x),
        "swiglu": lambda gate, up, _: swiglu.LigerSiLUMulFunction.apply(gate, up),
    }
    return calls.get(name) if shape.get("kind", "silu") == "silu" else None


def compiled(function: Function, card: Card) -> Function:
    import torch

    backend = "aot_eager" if card.index is None else "inductor"
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def rivals_of(template: Any, shape: Shape, card: Card) -> dict[str, Function | None]:
    if template.name == "attention":
        return {"flash": partial(sdpa, "FLASH_ATTENTION"), "cuDNN": partial(sdpa, "CUDNN_ATTENTION")}
    if template.flops:
        return {"eager": template.baseline}
    reference = template.reference
    return {"eager": reference, "`torch.compile`": compiled(reference, card), "Liger": liger(template.name, shape)}


def passes(function: Function, template: Any, shape: Shape, card: Card) -> tuple[Function, Function]:
    """A call of the backward pass alone, and one of both passes. Both have run."""
    import torch

    from tuner.gate.tree import tensors_in

    dtype, device = (torch.float16, "cpu") if card.index is None else (torch.bfloat16, "cuda")
    args, kwargs = template.make_inputs(shape, dtype, torch.device(device))
    learned = [x for x in tensors_in(args[:1] if template.name == "rope" else args) if x.is_floating_point()]
    for tensor in learned:
        tensor.requires_grad_()

    def forward() -> list[Any]:
        return [each for each in tensors_in(function(*args, **kwargs)) if each.requires_grad]

    results = forward()
    given = [torch.randn_like(each) if each.dim() else torch.ones_like(each) for each in results]
    backward = partial(torch.autograd.grad, results, learned, given, retain_graph=True)
    calls = backward, lambda: torch.autograd.grad(forward(), learned, given)
    for call in 2 * calls:  # a rival may refuse a second backward pass
        call()
    return calls


def race(names: list[str], card: Card) -> None:
    import torch
    import torch._functorch.config

    from tuner import kernels
    from tuner.bench.timing.stopwatch import Stopwatch

    torch._functorch.config.donated_buffer = False  # a compiled backward pass must run more than once
    stopwatch = Stopwatch(card, timeout_s=60)
    print("\nThe backward pass, and in brackets both passes\n")
    print_rows(["Kernel", "Shape", "us", *RIVALS], ["---"] * (3 + len(RIVALS)))
    for name in names:
        kernel, found = getattr(kernels, name), {rival: list[float]() for rival in RIVALS}
        studied = shapes_in_study(getattr(kernels, name if name in RACED else f"{name}_backward").template, card)
        for shape in studied[:1] if card.index is None else RACED.get(name, studied):
            torch.compiler.reset()
            calls = {"ours": passes(kernel, kernel.template, shape, card)}
            for rival, function in rivals_of(kernel.template, shape, card).items():
                try:
                    calls |= {rival: passes(function, kernel.template, shape, card)} if function else {}
                except Exception as error:
                    print(f"warning: no {rival} for {name} {text_of(shape)}: {summary(error)}", file=sys.stderr)
            flat = [call for pair in calls.values() for call in pair]
            timings, complaint = stopwatch.time(flat, lambda: None, 1 if card.index is None else 20)
            if complaint:
                print(f"warning: {complaint}", file=sys.stderr)
            (us, *alone), (both_us, *both) = ([median(each) for each in timings[start::2]] for start in (0, 1))
            cells = dict.fromkeys(RIVALS, "")
            for rival, theirs, their_both in zip(list(calls)[1:], alone, both, strict=True):
                found[rival].append(theirs / us)
                cells[rival] = f"{theirs / us:.2f} ({their_both / both_us:.2f})"
            print_rows([f"`{name}`", text_of(shape, " "), f"{us:.1f} ({both_us:.1f})", *cells.values()])
        means = (f"{geometric_mean(speeds):.2f}" if speeds else "" for speeds in found.values())
        print_rows([f"**`{name}`**", "**geometric mean**", "", *means])


def step(card: Card) -> bool:
    """Forward and backward by the host's clock, with no optimiser. Then the example's comparison of the losses."""
    import torch

    example, on_card = runpy.run_path(str(ROOT / "examples/train_llama.py")), card.index is not None
    device, count = ("cuda", 20) if on_card else ("cpu", 1)
    large = example["Sizes"](words=32000, hidden=4096, inner=14336, heads=32, key_heads=8, batch=2, length=2048)
    models = {"the example's": example["SMALL"], "Llama-3-8B's": large} if on_card else {"tiny": example["TINY"]}

    def milliseconds(model: Any, text: Any) -> float:
        start = time.perf_counter()
        for tokens in text:
            with torch.autocast(device, torch.bfloat16, enabled=on_card):
                loss = model(tokens)
            model.zero_grad()
            loss.backward()
        loss.item()  # waits for the card
        return (time.perf_counter() - start) * 1e3 / len(text)

    print("\nMilliseconds for a step\n")
    print_rows(["Block", "Library", "compiled", "torch", "compiled"], ["---"] * 5)
    for label, sizes in models.items():
        torch.compiler.reset()
        text, entrants = example["batches"](sizes, count, device), []
        for ops in ("Library", "Torch"):
            model = example["Llama"](example[ops], sizes).to(device)
            entrants += model, compiled(model, card)
        rounds = [[milliseconds(model, text) for model in entrants] for _ in range(4 if on_card else 2)]
        print_rows([label, *(f"{median(own):.2f}" for own in zip(*rounds[1:], strict=True))])
    sizes = next(iter(models.values()))
    text = example["batches"](sizes, 50 if on_card else 2, device)
    curves = [example["train"](example["Llama"](example[ops], sizes).to(device), text) for ops in ("Library", "Torch")]
    apart = float((torch.tensor(curves[0]) / torch.tensor(curves[1]) - 1).abs().max())
    print(f"\nIn {len(text)} steps the loss goes from {curves[0][0]:.3f} to {curves[0][-1]:.3f}")
    print(f"It differs from torch's by at most {apart:.2%}")
    return apart <= 0.02


def print_rows(*rows: list[str]) -> None:
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"default: {' '.join(GATED)}")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all three")
    options = parser.parse_args()
    for name in set(options.kernels) - set(GATED):
        parser.error(f"{name!r} has no backward pass; these have: {', '.join(GATED)}")
    try:
        card = choose_card(options.gpu)
    except TunerError as error:
        parser.error(str(error))
    if card.index is None:
        os.environ["TRITON_INTERPRET"] = "1"
    import torch

    names, parts = options.kernels or list(GATED), options.only or PARTS
    print(f"On {card.gpu.name}, with torch {torch.__version__}")
    passed = "gate" not in parts or gate(names, card, options.gpu)
    if card.index is not None:
        torch.cuda.set_device(card.index)
    if "race" in parts:
        race(names, card)
    passed &= "step" not in parts or step(card)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
