"""Where vLLM and SGLang look for a kernel's configs, under which keys, and what makes them run that kernel."""

import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from tuner.core.task import Config, Task

Kind = Literal["experts", "block_fp8", "state_update"]

PARAMETERS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
DTYPE_SUFFIXES = {"bfloat16": "", "float16": "", "float32": ",dtype=float32"}
# SGLang passes a dense config's keys to a kernel, and the one that it picks for these values has no such parameters.
_LEFT_OUT = {"SPLIT_K": 1, "SWAP_AB": False}


@dataclass(frozen=True)
class Engine:
    title: str
    variable: str  # names a folder of configs
    dense_folder: str  # within its package, the only place where it looks for those of dense products
    flags: dict[Kind, str]  # that select the Triton kernel
    separator: str  # in a block's shape


ENGINES = {
    "vllm": Engine(
        "vLLM",
        "VLLM_TUNED_CONFIG_FOLDER",
        "model_executor/layers/quantization/utils/configs",
        {
            "experts": "--moe-backend triton",
            "block_fp8": "--linear-backend triton",
            "state_update": "--mamba-backend triton",
        },
        ",",
    ),
    "sglang": Engine(
        "SGLang",
        "SGLANG_MOE_CONFIG_DIR",
        "kernels/ops/gemm/configs",
        {"experts": "--moe-runner-backend triton", "block_fp8": "--fp8-gemm-backend triton"},
        ", ",
    ),
}


@dataclass(frozen=True)
class Place:
    """Where one task's config goes."""

    kind: Kind
    folder: str  # under the export's; `{triton}` stands for Triton's version
    name: str
    key: int


def place_of(task: Task, engine: str) -> Place | None:
    """None if the task's dimensions are not those of a kernel that the engine reads a file for."""
    shape, device = task.shape, re.sub(r"[\s/]+", "_", task.gpu)

    def has(*names: str) -> bool:
        return all(type(shape.get(name)) is int for name in names)

    own = shape.get("engine") == engine
    block = f",block_shape=[{shape.get('block')}{ENGINES[engine].separator}{shape.get('block')}]"
    if has("M", "E", "N") and (task.dtype in DTYPE_SUFFIXES or own):
        if engine == "vllm" and "H200" in device.split("_"):  # its experts have one name for all of that family
            device = "NVIDIA_H200"
        quantised = {"tensor": "", "channel": ",per_channel_quant=True" * (engine == "sglang"), "block": block}
        quant = str(shape.get("quant")) if own else "none"
        suffix = DTYPE_SUFFIXES[task.dtype] if quant == "none" else f",dtype=fp8_w8a8{quantised[quant]}"
        name = f"E={shape['E']},N={shape['N']},device_name={device}{suffix}.json"
        return Place("experts", "" if engine == "vllm" else "configs/triton_{triton}", name, int(shape["M"]))
    if own and has("M", "N", "K", "block"):
        name = f"N={shape['N']},K={shape['K']},device_name={device},dtype=fp8_w8a8{block}.json"
        return Place("block_fp8", f"{engine}_block_fp8", name, int(shape["M"]))
    if own and has("M", "heads", "headdim", "dstate"):
        cache = "float16" if shape["cache_dtype"] == "bfloat16" else shape["cache_dtype"]
        name = f"headdim={shape['headdim']},dstate={shape['dstate']},device_name={device},cache_dtype={cache}.json"
        return Place("state_update", "", name, int(shape["M"]) * int(shape["heads"]))
    return None


def entry_of(config: Config) -> Config:
    """With the parameters in the order of the engines' own files."""
    names = [*(name for name in PARAMETERS if name in config), *config]
    return {name: config[name] for name in names if _LEFT_OUT.get(name) != config[name]}


def instructions(engine: str, kinds: Collection[Kind], directory: Path) -> Iterator[str]:
    """What to do so that the engine uses the files of these kinds."""
    known = ENGINES[engine]
    if set(kinds) - {"block_fp8"}:
        yield f"For {engine} to use them: export {known.variable}={shlex.quote(str(directory))}"
        if engine == "sglang":
            yield "SGLang then ignores the files that it ships, also for other models."
    if "block_fp8" in kinds:
        spec = find_spec(engine)
        package = Path(spec.origin).parent if spec and spec.origin else Path("SITE_PACKAGES", engine)
        source, target = (
            shlex.quote(str(p)) for p in (directory / f"{engine}_block_fp8", package / known.dense_folder)
        )
        yield f"{known.title} reads dense products' files only in its own package: cp {source}/*.json {target}/"
    yield from (f"Start {known.title} with {flag}" for kind, flag in known.flags.items() if kind in kinds)
    yield f"Otherwise {known.title} may choose another back end, such as FlashInfer or DeepGEMM. Those were not raced."
