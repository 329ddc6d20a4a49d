"""A transformer's operators as a plan, from a Hugging Face `config.json`.

Which kernels those are is data, in `studies/model_operators.toml`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, located
from tuner.core.expression import Expression
from tuner.core.files import read_text, read_toml
from tuner.core.task import Shape
from tuner.formats.table import clean
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel
from tuner.workload.plan import Job, Plan, Request
from tuner.workload.shapes import distinct, parse_dimension, parse_dtypes

FORMAT = 1
DEFAULT_TOKENS = (1, 16, 4096)
MAX_BYTES = 2**24
MAX_SIZE = 2**24  # so that products of sizes stay exact in an expression

# Other models use the same keys for layers of another build, so they are refused and never guessed at.
_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_VISION_WORDS = ("_text", "_5_vl", "_vl")  # as in qwen2_5_vl and qwen3_vl_moe_text
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_FLOATS = ("bfloat16", "float16", "float32")

Fields = dict[str, Any]


def model_plan(path: Path, tp: int, tokens: Sequence[int], arch: str) -> Plan:
    """One rank's operators, for each number of tokens in a step. `path` is a `config.json` or its folder."""
    for flag, value in [("--tp", tp), *(("--tokens", count) for count in tokens)]:
        if not 1 <= value <= MAX_SIZE:
            raise TunerError(f"{flag} must be from 1 to {MAX_SIZE:,}, not {value}")
    sizes, dtype = _read_sizes(path, tp)
    if arch == "cpu" and dtype == "bfloat16":  # which the interpreter computes wrongly
        dtype = "float16"
    operators = read_toml(Path(str(files("tuner.studies") / "model_operators.toml")), FORMAT)
    steps = [sizes | {"tokens": count} for count in tokens]
    for name, text in operators["names"].items():
        for step in steps:
            step[name] = _value(text, step)
    jobs = []
    for table in operators["kernels"]:
        requests = distinct(
            Request({name: _value(text, step) for name, text in shape.items() if name != "when"})
            for shape in table["shapes"]
            for step in steps
            if _value(shape.get("when", "True"), step)
        )
        if requests:
            jobs.append(Job(resolve_kernel(table["target"], Path()), requests, [dtype] if dtype else []))
    return Plan(jobs)


def read_model_plan(
    path: Path, tp: int | None, tokens: str | None, arch: str, target: str | None, dtypes: Sequence[str]
) -> Plan:
    """The same from a command's flags. A `target` keeps only that kernel, and `dtypes` replace the model's."""
    counts = DEFAULT_TOKENS if tokens is None else _parse_tokens(tokens)
    jobs = model_plan(path, 1 if tp is None else tp, counts, arch).jobs
    if target is not None:
        used, wanted = {job.target for job in jobs}, resolve_kernel(target, Path())
        if wanted not in used:
            names = ", ".join(name for name, place in builtin_kernels().items() if place in used)
            raise TunerError(f"this model does not use {target}; it uses {names}")
        jobs = [job for job in jobs if job.target == wanted]
    return Plan([replace(job, dtypes=parse_dtypes(dtypes) or job.dtypes) for job in jobs])


def _parse_tokens(text: str) -> list[int]:
    parts = re.findall(r"[^,;\s]+", clean(text))
    counts = [parse_dimension("--tokens", part) for part in parts]
    # A leading zero is most likely the rest of 4,096.
    if not parts or any(type(count) is not int for count in counts) or any(re.match(r"0\d", part) for part in parts):
        raise TunerError(f"--tokens takes whole numbers with commas between them, as in 1,16,4096, not {text!r:.60}")
    return list(map(int, counts))


def _value(text: str, known: Shape) -> Any:
    value = np.asarray(Expression(text).evaluate(known)).item()
    return int(value) if isinstance(value, float) else value


def _read_sizes(path: Path, tp: int) -> tuple[Shape, str | None]:
    """The sizes under tensor parallelism over `tp` ranks, and the dtype if the file names one."""
    file = path / "config.json" if path.is_dir() else path
    text = read_text(file, MAX_BYTES)
    with located(file):
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise TunerError(f"it is not valid JSON: {error}") from None
        if not isinstance(whole, dict):
            raise TunerError("it is not a model's config, which is a JSON object with keys such as hidden_size")
        fields = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole
        family = _family(fields.get("model_type") or whole.get("model_type"))
        sizes = _attention(fields, tp) | _feed_forward(fields, tp) | {"norms_heads": family.startswith("qwen3")}
        vocabulary = _size(fields, "vocab_size")
        return sizes | {"vocabulary": vocabulary, "vocabulary_share": -(-vocabulary // tp)}, _dtype(fields, whole)


def _family(model_type: object) -> str:
    family = "llama" if model_type is None else str(model_type).strip().lower()
    for word in _VISION_WORDS:
        family = family.replace(word, "")
    if family not in _FAMILIES:
        known = ", ".join(_FAMILIES)
        raise TunerError(f"model_type {model_type!r:.60} is not one of {known}; list its shapes in a study instead")
    return family


def _attention(fields: Fields, tp: int) -> Shape:
    hidden, heads = _size(fields, "hidden_size"), _size(fields, "num_attention_heads")
    kv_heads = _size(fields, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise TunerError(f"num_key_value_heads, {kv_heads}, does not divide num_attention_heads, {heads}")
    if fields.get("head_dim") is None and hidden % heads:
        raise TunerError(f"it has no head_dim, and {heads} heads do not divide hidden_size, {hidden}")
    return {
        "hidden": hidden,
        "heads": _share(fields, "num_attention_heads", tp),
        # Ranks that outnumber the key heads each hold a copy of one.
        "kv_heads": 1 if tp % kv_heads == 0 else _share(fields, "num_key_value_heads", tp, heads),
        "head_dim": _size(fields, "head_dim", hidden // heads),
        "positions": _size(fields, "max_position_embeddings", MAX_SIZE),
    }


def _feed_forward(fields: Fields, tp: int) -> Shape:
    """A size of 0 means that the model has no such layer."""
    activation = str(fields.get("hidden_act") or "silu").strip().lower()
    if activation not in _ACTIVATIONS:
        raise TunerError(f"hidden_act {activation!r:.60} is not one of {', '.join(_ACTIVATIONS)}")
    experts = _size(fields, "num_experts", 0) or _size(fields, "num_local_experts", 0)
    sizes: Shape = {"activation": _ACTIVATIONS[activation], "experts": experts}
    if not experts:
        return sizes | {"ffn": _share(fields, "intermediate_size", tp), "expert_ffn": 0, "shared_ffn": 0, "top_k": 0}
    top_k = _size(fields, "num_experts_per_tok")
    if top_k > experts:
        raise TunerError(f"num_experts_per_tok is {top_k}, but there are only {experts} experts")
    some_dense = fields.get("mlp_only_layers") or _size(fields, "decoder_sparse_step", 1) > 1
    expert_key = "intermediate_size" if fields.get("moe_intermediate_size") is None else "moe_intermediate_size"
    return sizes | {
        "ffn": _share(fields, "intermediate_size", tp) if some_dense else 0,
        "expert_ffn": _share(fields, expert_key, tp),
        "shared_ffn": _share(fields, "shared_expert_intermediate_size", tp, 0),
        "top_k": top_k,
    }


def _size(fields: Fields, key: str, default: int | None = None) -> int:
    if fields.get(key) is None:
        if default is None:
            raise TunerError(f"it has no {key}")
        return default
    size, least = parse_dimension(key, fields[key]), 0 if default == 0 else 1
    if type(size) is not int or not least <= size <= MAX_SIZE:
        raise TunerError(f"{key} is {fields[key]!r:.60}; it must be a whole number from {least} to {MAX_SIZE:,}")
    return size


def _share(fields: Fields, key: str, tp: int, default: int | None = None) -> int:
    size = _size(fields, key, default)
    if size % tp:
        raise TunerError(f"--tp {tp} does not divide {key}, which is {size}")
    return size // tp


def _dtype(*places: Fields) -> str | None:
    written = next((fields[key] for fields in places for key in ("dtype", "torch_dtype") if fields.get(key)), "auto")
    # A model that is stored in a narrower dtype still computes in one of these.
    return name if written != "auto" and (name := dtype_name(written)) in _FLOATS else None
