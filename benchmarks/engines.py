"""Tunes models on the own kernels of vLLM and SGLang, and has each engine's loader read the exported files.

python benchmarks/engines.py --gpu h100

It needs no network and no whole engine, only the folder `.engines` that `make engines` unpacks. Every search starts
from empty caches. A gain is from the finals, where the winner, the engine's config and the untuned engine take turns.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from cold_start import empty_caches

from tuner.bench.cards import choose_card
from tuner.core.gpu import Gpu
from tuner.export.engine_layout import ENGINES

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
QWEN3 = {"model_type": "qwen3_moe", "head_dim": 128}  # the family's other defaults are Qwen3-30B-A3B's
# Sizes that the interpreter gets through, in place of any model's.
TINY = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 1, "head_dim": 32}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4, "mamba_num_heads": 1, "mamba_head_dim": 16, "n_groups": 1}
FEW = "--tokens 1,16,64,256,1024,4096"  # of the 18 counts in vLLM's files
DENSE_TOKENS, DENSE_GAIN, LIMIT_S = (1, 64, 512, 4096), 1.8, 180


class Search(NamedTuple):
    model: dict
    arguments: str
    shipped: bool = False  # vLLM has a file for these experts on the H100


SEARCHES = {
    "qwen3-fp8": Search(QWEN3 | FP8, "--engine vllm"),
    "qwen3-bf16": Search(QWEN3, f"--engine vllm {FEW}"),
    "qwen3-bf16-tp2": Search(QWEN3, f"--engine vllm --tp 2 {FEW}", shipped=True),
    "qwen3-next-fp8-tp4": Search(
        {"model_type": "qwen3_next"} | FP8, f"vllm_experts --engine vllm --tp 4 {FEW}", shipped=True
    ),
    "nemotron-h": Search({"model_type": "nemotron_h"}, "--engine vllm --tokens 1,64"),
    "qwen3-fp8-sglang": Search(QWEN3 | FP8, "--engine sglang --tokens 1,512 --trials 40"),
}


def tune(search: Search, gpu: str, work: Path, variables: dict[str, str]) -> tuple[list[dict], float]:
    """The results, and the search's seconds. The winners are exported to `work / "configs"`."""
    rehearsal = ["--tokens", "1", "--trials", "2", "--tp", "1"] if gpu == "cpu" else []
    (work / "config.json").write_text(json.dumps(search.model | (TINY if rehearsal else {})))
    command = [sys.executable, "-m", "tuner"]
    arguments = ["--model", work / "config.json", *search.arguments.split(), "--gpu", gpu, "--json", *rehearsal]
    with empty_caches() as caches:
        env, start = os.environ | caches | variables, time.perf_counter()
        done = subprocess.run([*command, "search", *arguments], env=env, stdout=subprocess.PIPE, text=True)
        seconds = time.perf_counter() - start
        if not done.stdout:
            return [], seconds
        subprocess.run([*command, "export", "-o", work / "configs"], env=env, stdout=subprocess.DEVNULL)
    return json.loads(done.stdout)["results"], seconds


def gain(results: list[dict], over: str) -> float:
    """0 unless every shape has both timings."""
    ratios = [result[over] / result["latency_us"] for result in results if result.get(over)]
    return geometric_mean(ratios) if ratios and len(ratios) == len(results) else 0.0


def report(name: str, results: list[dict], seconds: float) -> dict[str, bool]:
    """Prints the search's rows, and returns whether it met each of its targets."""
    met = {f"{name}: every shape has a winner": {result["status"] for result in results} == {"ok"}}
    for kernel in dict.fromkeys(result["kernel"] for result in results):
        own = [result for result in results if result["kernel"] == kernel]
        now, untuned, trials = gain(own, "default_us"), gain(own, "baseline_us"), sum(r["trials"] for r in own)
        print(
            f"| {name} | {seconds:.0f} s | `{kernel}` | {len(own)} | {trials:,} | {now:.2f}x | {untuned:.2f}x |",
            flush=True,
        )
        if SEARCHES[name].shipped:
            met[f"{name}: {now:.3f}x the speed of the configs that vLLM ships"] = now >= 1
    if name == "qwen3-fp8":
        dense = [r for r in results if r["kernel"] == "vllm_block_fp8" and r["shape"]["M"] in DENSE_TOKENS]
        untuned = gain(dense, "baseline_us")
        met[f"{name}: {seconds:.0f} s, of at most {LIMIT_S}"] = seconds <= LIMIT_S
        met[f"{name}: dense products gain {untuned:.2f}x, of at least {DENSE_GAIN}"] = untuned >= DENSE_GAIN
    return met


def loaded_back(results: list[dict], work: Path, gpu: Gpu) -> int:
    """Installs the files as the export says, and counts the winners that the engines' loaders return."""
    import torch

    from tuner.bench.workers.loading import load

    sys.path.insert(0, str(work / "engines"))
    for name, engine in ENGINES.items():
        os.environ[engine.variable] = str(work / "configs")
        for file in (work / "configs" / f"{name}_block_fp8").glob("*.json"):
            shutil.copy(file, work / "engines" / name / engine.dense_folder)
    count = 0
    for result in results:
        template = load(f"tuner.kernels.engines.{result['shape']['engine']}:{result['kernel']}").template
        count += template.default_for(result["shape"], getattr(torch, result["dtype"]), gpu) == result.get("config")
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("searches", nargs="*", metavar="SEARCH", help=f"of {', '.join(SEARCHES)}; by default, all")
    parser.add_argument("--gpu", default="h100", help="cpu rehearses it on tiny models, and holds it to no speed")
    parser.add_argument("--sources", type=Path, default=Path(__file__).parents[1] / ".engines")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every result")
    options, kept, met = parser.parse_args(), [], {}
    if unknown := set(options.searches) - SEARCHES.keys():
        parser.error(f"unknown search {unknown.pop()}")
    if not (options.sources / "stand_ins.py").exists():
        parser.error(f"{options.sources} was not unpacked; run `make engines`")
    gpu = choose_card(options.gpu).gpu
    os.environ["STAND_IN_GPU"] = gpu.name
    print(f"{gpu.name}\n\n| Search | Time | Kernel | Shapes | Trials | Against its config now | Against untuned |")
    print("| --- | ---: | --- | ---: | ---: | ---: | ---: |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        sources = shutil.copytree(options.sources, (work := Path(folder)) / "engines")
        if find_spec("regex") is None:  # one of vLLM's files imports it, for a function that is not called here
            (sources / "regex.py").write_text("from re import *\n")
        path = os.pathsep.join(filter(None, [str(sources), os.environ.get("PYTHONPATH")]))
        for name in options.searches or SEARCHES:
            results, seconds = tune(SEARCHES[name], options.gpu, work, {"PYTHONPATH": path})
            met |= report(name, results, seconds)
            kept += results
            if options.json:
                options.json.write_text(json.dumps(kept, indent=1))
        count = loaded_back(kept, work, gpu)
    met[f"the engines' loaders return {count} of {len(kept)} winners"] = count == len(kept)
    print("", *(f"{'met   ' if ok else 'MISSED'} {target}" for target, ok in met.items()), sep="\n")
    sys.exit(not all(ok for target, ok in met.items() if gpu.capability or "winner" in target))


if __name__ == "__main__":
    main()
