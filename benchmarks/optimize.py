"""Runs `tuner optimize` on whole training steps from an empty store, and checks its verdict by other means.

pip install torchvision transformers flash-linear-attention
python benchmarks/optimize.py --gpu h100 resnet llama fla
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

from scipy import stats

_SEARCH_TIMES = {"resnet": "90s", "llama": "30s", "fla": "30s", "tiny": "10s"}
_TRAINING_S = 4.0  # for which the optimized program steps after its first step
_ROUNDS, _STEPS = 12, 5
_CLAIMS = {"gpu_ms": "gpu_saved", "inductor_ms": "triton_saved"}  # the verdict's names for the profile's figures


def make_step(name: str) -> Callable[[], None]:
    """Forward and backward, in bfloat16, with random weights and no optimiser."""
    import torch

    torch.manual_seed(0)
    if name == "resnet":
        from torchvision.models import resnet50

        model = resnet50().to("cuda", torch.bfloat16, memory_format=torch.channels_last)
        images = torch.randn(128, 3, 224, 224).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
        labels = torch.randint(1000, (128,), device="cuda")
        loss = torch.compile(lambda: torch.nn.functional.cross_entropy(model(images), labels))
    elif name == "llama":
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000, "num_hidden_layers": 2}
        config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, use_cache=False, **sizes)
        model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
        tokens = torch.randint(32000, (4, 2048), device="cuda")
        loss = torch.compile(lambda: model(tokens, labels=tokens).loss)
    elif name == "fla":
        from fla.layers import GatedDeltaNet

        model = GatedDeltaNet(hidden_size=2048, head_dim=128, num_heads=12).to("cuda", torch.bfloat16)
        hidden = torch.randn(4, 2048, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        loss = lambda: model(hidden)[0].float().square().mean()  # noqa: E731
    else:
        sys.path.append(str(Path(__file__).parents[1] / "tests/capture/programs"))
        import steps

        x = torch.randn(500, device=steps.device)
        return lambda: steps.scale(x)

    def step() -> None:
        model.zero_grad()
        loss().backward()

    return step


def be_program(name: str, timed: bool) -> None:
    """It trains for a few seconds, or answers each line of stdin with one round of timings."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch

    step, on_card = make_step(name), torch.cuda.is_available()

    def seconds(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        if on_card:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    if not timed:
        step()
        until = time.perf_counter() + _TRAINING_S
        while time.perf_counter() < until:
            step()
        return
    print("{}", file=answers, flush=True)
    for line in sys.stdin:
        if line.strip() == "first":
            found = {"first_s": seconds(1)}
        elif line.strip() == "clock":
            seconds(2)
            found = {"step_ms": 1e3 * seconds(_STEPS)}
        else:
            seconds(1)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                seconds(_STEPS)
            times = {each.key: each.self_device_time_total / 1e3 / _STEPS for each in profile.key_averages()}
            found = {"gpu_ms": sum(times.values()), "inductor_ms": sum(v for k, v in times.items() if "triton_" in k)}
        print(json.dumps(found), file=answers, flush=True)


def measure(name: str, gpu: str, folder: Path, descent: bool) -> None:
    def environment(caches: str, **more: str) -> dict[str, str]:
        own = {k: v for k, v in os.environ.items() if k not in ("TUNER_CONFIG_DIR", "MLFLOW_TRACKING_URI")}
        places = {"TRITON_CACHE_DIR": f"{caches}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor"}
        places = {key: str(folder / place) for key, place in (places | {"TUNER_STORE": "store"}).items()}
        return own | places | more | ({"TRITON_INTERPRET": "1"} if gpu == "cpu" else {})

    tuner, program = [sys.executable, "-m", "tuner"], [sys.executable, __file__, "--program", name]
    if name in ("resnet", "llama") and not (folder / "ours").exists():  # its owner has run it before
        (first_s,) = by_turns({"plain": (program, environment("ours"))}, [])["plain"]["first_s"]
        print(f"{name}: from empty caches, the first step takes {first_s:.0f} s", flush=True)
    options = ["--gpu", gpu, "--time", _SEARCH_TIMES[name], "--summary", str(folder / "summary.json")]
    began = time.monotonic()
    subprocess.run([*tuner, "optimize", *options, "--", *program], env=environment("ours"), check=True)
    summary, took = json.loads((folder / "summary.json").read_text()), time.monotonic() - began
    size = sum(file.stat().st_size for file in Path(summary["capture"]).rglob("*"))
    print(f"\n{name}: the command took {took:.0f} s, {summary['seconds']}; its capture has {size / 1e9:.2f} GB")
    # FLA's own first step is wanted with empty caches.
    variants = {"plain": (program, environment("empty" if name == "fla" else "ours"))}
    variants["pinned"] = [*tuner, "run", "--", *program], environment("ours")
    if descent and name in ("resnet", "llama"):
        variants["descent"] = program, environment("descent", TORCHINDUCTOR_COORDINATE_DESCENT_TUNING="1")
    found = by_turns(variants, ["clock"] if gpu == "cpu" else ["clock", "profile"])
    (folder / "rounds.json").write_text(json.dumps(found))
    for variant, figures in found.items():
        print(f"  {variant}: " + ", ".join(f"{key} {median(values):.3f}" for key, values in figures.items()))
    for key in [key for key in found["plain"] if key != "first_s"]:
        saved = [1 - ours / theirs for ours, theirs in zip(found["pinned"][key], found["plain"][key], strict=True)]
        margin = stats.sem(saved) * stats.t.ppf(0.975, len(saved) - 1)
        claimed = [summary["metrics"].get(f"{_CLAIMS.get(key)}{end}") for end in ("_low", "_high")]
        verdict = "" if None in claimed else f"; the verdict says {claimed[0]:.1%} to {claimed[1]:.1%}"
        print(f"  {key} falls by {mean(saved):.1%} ({mean(saved) - margin:.1%} to {mean(saved) + margin:.1%}){verdict}")


def by_turns(variants: dict[str, tuple[list[str], dict]], questions: list[str]) -> dict[str, dict[str, list[float]]]:
    """Each variant's figures in each round. The clock's rounds come first, as a profiler slows later launches.

    The order is reversed in every other round, since the card's clock depends on what it ran just before.
    """
    runs, answers = {}, {variant: defaultdict(list) for variant in variants}
    try:
        for variant, (command, environment) in variants.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            runs[variant] = subprocess.Popen([*command, "--timed"], env=environment, **pipes)
        for run in runs.values():
            run.stdout.readline()  # it has made its model
        for number, question in enumerate(["first", *sorted(questions * _ROUNDS)]):
            for variant in reversed(runs) if number % 2 else runs:
                print(question, file=runs[variant].stdin, flush=True)
                for key, value in json.loads(runs[variant].stdout.readline()).items():
                    answers[variant][key].append(value)
    finally:
        for run in runs.values():
            run.stdin.close()
        for run in runs.values():
            run.wait()
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="+", choices=_SEARCH_TIMES)
    parser.add_argument("--gpu", default="auto", help="as for tuner optimize; cpu runs only tiny")
    parser.add_argument("--descent", action="store_true", help="add Inductor's coordinate descent, which takes minutes")
    parser.add_argument("--keep", type=Path, help="a folder for each program's store, caches and summary")
    parser.add_argument("--program", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--timed", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.programs:
        if arguments.program:
            be_program(name, arguments.timed)
        else:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, arguments.gpu, (arguments.keep or Path(folder)).resolve() / name, arguments.descent)


if __name__ == "__main__":
    main()
