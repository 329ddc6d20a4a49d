"""The kernels of vLLM or SGLang that a model runs, as a plan. Which they are is in `studies/engine_operators.toml`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import TunerError, choices
from tuner.core.task import Shape
from tuner.workload.model import has_float8, operator_plan, parse_tokens
from tuner.workload.model_config import packaged_table, read_mamba_sizes, read_quantised_parts, read_sizes
from tuner.workload.plan import Plan
from tuner.workload.shapes import parse_dtypes

ENGINES = ("vllm", "sglang")
ROUTINGS = ("even", "skewed")


@dataclass(frozen=True)
class Serving:
    """How a model is served."""

    engine: str
    tp: int = 1
    ep: int = 1
    routing: str = "even"

    def __post_init__(self) -> None:
        for flag, value, known in (("--engine", self.engine, ENGINES), ("--routing", self.routing, ROUTINGS)):
            if value not in known:
                raise TunerError(f"unknown {flag} {value!r:.60}; {choices(str(value), known)}")
        if self.engine == "vllm" and self.ep > 1 and self.ep % self.tp:
            raise TunerError("vLLM spreads experts over all ranks, so --ep must be --tp times the data-parallel size")
        if self.engine == "sglang" and self.tp % self.ep:
            raise TunerError("SGLang spreads experts over its tensor-parallel ranks, so --ep must divide --tp")


def engine_plan(
    path: Path,
    serving: Serving,
    tokens: str | None,
    arch: str,
    target: str | None = None,
    dtypes: Sequence[object] = (),
) -> Plan:
    """One rank's kernels, for each number of tokens. A `target` keeps only one; a dtype replaces the model's."""
    if (asked := parse_dtypes(dtypes)) not in ([], ["bfloat16"], ["float16"]):
        raise TunerError("with --engine, --dtype is bfloat16 or float16; the model's config gives the quantisation")
    table = packaged_table("engine_operators.toml")
    if mamba := read_mamba_sizes(path, serving.tp, table["mamba"]["families"]):
        (sizes, stored), operators = mamba, table["mamba"]
    else:
        (sizes, stored), layers = read_sizes(path, serving.tp), packaged_table("model_operators.toml")
        sizes |= read_quantised_parts(path, table["modules"])
        operators = table["transformer"] | {"linears": layers["linears"]}
        operators["names"] = operators["sizes"] | layers["names"] | operators["names"]
    _check_experts(sizes, serving)
    # Both engines run a float32 checkpoint in 16 bits.
    dtype = asked[0] if asked else "float16" if stored == "float16" or arch == "cpu" else "bfloat16"
    sizes = {"cache_dtype": dtype} | sizes | {"engine": serving.engine, "ep": serving.ep, "routing": serving.routing}
    sizes |= {"fused": True, "separate": False, "has_float8": has_float8(arch), "interpreted": arch == "cpu"}
    kernels = [kernel | {"target": kernel["target"].format(engine=serving.engine)} for kernel in operators["kernels"]]
    counts = table["tokens"] if tokens is None else parse_tokens(tokens)
    plan, uncovered = operator_plan(operators | {"kernels": kernels}, sizes, counts, dtype)
    notes = [f"Not tuned: {'; '.join(uncovered)}."] if uncovered else []
    if not plan.jobs:
        tuned = "experts, products in block fp8, and Mamba's state update for up to 256 tokens"
        raise TunerError(" ".join([f"there is nothing to tune: --engine is for {tuned}.", *notes]))
    jobs = {job.target.rpartition(":")[2]: job for job in plan.jobs}
    if target is not None and target not in jobs:
        raise TunerError(f"on {serving.engine}, this model does not use {target}; it uses {', '.join(jobs)}")
    return Plan(plan.jobs if target is None else [jobs[target]], notes=notes)


def _check_experts(sizes: Shape, serving: Serving) -> None:
    experts = int(sizes.get("experts", 0))
    if not experts and (serving.ep > 1 or serving.routing != "even"):
        raise TunerError("--ep and --routing are for experts, and none are tuned for this model")
    if experts % serving.ep:
        raise TunerError(f"--ep {serving.ep} does not divide the {experts} experts")
