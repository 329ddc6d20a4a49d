"""Reads a Hugging Face `config.json` as the sizes of one rank's share of the model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from tuner.core.dtypes import dtype_name
from tuner.core.errors import TunerError, located
from tuner.core.files import read_text, read_toml
from tuner.core.task import Shape
from tuner.workload.model_fields import MAX_SIZE, Fields, list_at, share_at, size_at
from tuner.workload.quantisation import plain_modules, storage_of

FORMAT = 1
MAX_BYTES = 2**24
_MAX_LAYERS = 1024  # later ones are taken to be quantised as these are

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_FLOATS = ("bfloat16", "float16", "float32")
_SYNONYMS = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts", "hidden_activation": "hidden_act"}


def packaged_table(name: str) -> Fields:
    return read_toml(Path(str(files("tuner.studies") / name)), FORMAT)


def read_sizes(path: Path, tp: int) -> tuple[Shape, str | None]:
    """The sizes under tensor parallelism over `tp` ranks, and the dtype if the file names one.

    A size of 0 means that the model has no such layer.
    """
    with _config(path) as (whole, written, family):
        fields, traits = _fields(whole, written, family)
        weights, group = storage_of(fields["quantization_config"])
        vocabulary = size_at(fields, "vocab_size")
        sizes: Shape = {"hidden": size_at(fields, "hidden_size"), "ranks": tp, "weights": weights, "group": group}
        sizes["family"] = family or ""
        sizes |= {"vocabulary": vocabulary, "vocabulary_share": -(-vocabulary // tp)}
        sizes |= _heads(fields, tp) | _attention(fields) | _linear_attention(fields, tp)
        return sizes | _feed_forward(fields, tp, traits["shared_expert"]) | traits, _dtype(written, whole)


def read_quantised_parts(path: Path, modules: Fields) -> Shape:
    """The `quant_method`, and for each part of a block whether any layer has it `quantised_` and any has it `plain_`.

    `modules` names the linear layers of each part, as `usual` and for each family that differs.
    """
    with _config(path) as (whole, written, family):
        fields = _fields(whole, written, family)[0]
        config = fields["quantization_config"] if isinstance(fields["quantization_config"], dict) else {}
        roots = ["model"] if written is whole else ["model.language_model", "language_model.model"]
        is_plain, layers = plain_modules(config), _layers_by_part(fields)
        found: Shape = {"quant_method": str(config.get("quant_method"))}
        for part, names in (modules["usual"] | modules.get(family or "", {})).items():
            aliases = ([[f"{root}.layers.{n}.{name}" for root in roots] for name in names] for n in layers[part])
            plain = [not fields["quantization_config"] or all(map(is_plain, layer)) for layer in aliases]
            found |= {f"plain_{part}": any(plain), f"quantised_{part}": not all(plain)}
        return found


def read_mamba_sizes(path: Path, tp: int, families: Fields) -> tuple[Shape, str | None] | None:
    """The same for its Mamba-2 layers, or None if it is of none of the `families`, which give each size's key."""
    with _config(path) as (whole, written, family):
        if family not in families:
            return None
        keys = families[family]
        sizes: Shape = {"headdim": _mamba_head_size(written, keys), "dstate": size_at(written, *keys["dstate"])}
        sizes |= {"family": family, "heads": share_at(written, keys["heads"][0], tp, keys["heads"][1])}
        # Ranks that outnumber the groups each hold a copy of one.
        groups = size_at(written, *keys["groups"])
        sizes["groups"] = 1 if tp % groups == 0 else share_at(written, keys["groups"][0], tp, groups)
        if "cache_dtype" in keys:
            sizes["cache_dtype"] = dtype_name(written.get(keys["cache_dtype"][0]) or keys["cache_dtype"][1])
        return sizes, _dtype(written, whole)


def _mamba_head_size(written: Fields, keys: Fields) -> int:
    """With "auto", the heads share the layer's width. Unless that is given, it is a multiple of the hidden size."""
    key, default = keys["headdim"]
    if default != "auto":
        return size_at(written, key, default)
    if written.get(key) is not None and str(written[key]).strip().lower() != "auto":
        return size_at(written, key)
    if "width" in keys and written.get(*keys["width"]) is not None:
        width = size_at(written, *keys["width"])
    else:
        width = size_at(written, *keys["expand"]) * size_at(written, *keys["hidden"])
    if width % (heads := size_at(written, *keys["heads"])):
        raise TunerError(f"{keys['heads'][0]}, {heads}, does not divide the width of its Mamba layers, {width}")
    return width // heads


@contextmanager
def _config(path: Path) -> Iterator[tuple[Fields, Fields, str | None]]:
    """The whole file, the part of it for the language model, and that one's family. Errors inside name the file."""
    file = path / "config.json" if path.is_dir() else path
    text = read_text(file, MAX_BYTES)
    with located(file):
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise TunerError(f"it is not valid JSON: {error}") from None
        if not isinstance(whole, dict):
            raise TunerError("it is not a model's config, which is a JSON object with keys such as hidden_size")
        written = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole
        family = written.get("model_type") or whole.get("model_type")
        yield whole, written, None if family is None else str(family).strip().lower().removesuffix("_text")


def _fields(whole: Fields, written: Fields, family: str | None) -> tuple[Fields, dict[str, bool]]:
    """What is written, over the family's defaults; and the family's traits."""
    defaults, traits = _family(family)
    synonyms = {key: written[other] for other, key in _SYNONYMS.items() if written.get(other) is not None}
    quantisation = whole.get("quantization_config") or written.get("quantization_config")
    return defaults | written | synonyms | {"quantization_config": quantisation}, traits


def _family(name: str | None) -> tuple[Fields, dict[str, bool]]:
    """Its defaults, and which traits it has. A config that names no family is read as a Llama with no defaults."""
    families = packaged_table("model_families.toml")
    if name is not None and name not in families:
        known = ", ".join(families)
        raise TunerError(f"model_type {name!r:.60} is not one of {known}; list its shapes in a study instead")
    defaults: Fields = {}
    while name is not None:
        defaults, name = families[name] | defaults, families[name].get("like")
    traits = (trait for family in families.values() for trait in family.get("traits", ()))
    return defaults, {trait: trait in defaults.get("traits", ()) for trait in traits}


def _heads(fields: Fields, tp: int) -> Shape:
    own = share_at(fields, "num_attention_heads", tp)
    if kv_rank := size_at(fields, "kv_lora_rank", 0):  # all heads share one rotated key
        rope_dim, query_rank = size_at(fields, "qk_rope_head_dim"), size_at(fields, "q_lora_rank", 0)
        head_dim, value_dim, kv_heads = size_at(fields, "qk_nope_head_dim") + rope_dim, size_at(fields, "v_head_dim"), 1
    else:
        hidden, heads = size_at(fields, "hidden_size"), own * tp
        kv_heads = size_at(fields, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise TunerError(f"num_key_value_heads, {kv_heads}, does not divide num_attention_heads, {heads}")
        if fields.get("head_dim") is None and hidden % heads:
            raise TunerError(f"it has no head_dim, and {heads} heads do not divide hidden_size, {hidden}")
        # Ranks that outnumber the key heads each hold a copy of one.
        kv_heads = 1 if tp % kv_heads == 0 else share_at(fields, "num_key_value_heads", tp, heads)
        head_dim = value_dim = size_at(fields, "head_dim", hidden // heads)
        rope_dim, query_rank = int(head_dim * _rotated_share(fields)), 0
    dims: Shape = {"head_dim": head_dim, "value_dim": value_dim, "rope_dim": rope_dim}
    return dims | {"heads": own, "kv_heads": kv_heads, "query_rank": query_rank, "kv_rank": kv_rank}


def _rotated_share(fields: Fields) -> float:
    key, rope = "partial_rotary_factor", fields.get("rope_parameters")
    share = (rope.get(key) if isinstance(rope, dict) else None) or fields.get(key) or 1
    if not isinstance(share, int | float) or not 0 < share <= 1:
        raise TunerError(f"{key} is {share!r:.60}; it must be a number above 0 and at most 1")
    return share


def _attention(fields: Fields) -> Shape:
    slides = fields.get("sliding_window") and fields.get("use_sliding_window", True)
    return {
        "positions": size_at(fields, "max_position_embeddings", MAX_SIZE),
        "attention_bias": bool(fields.get("attention_bias")),
        "qkv_bias": bool(fields.get("qkv_bias") or fields.get("attention_bias")),
        "norms_heads": bool(fields.get("use_qk_norm")),
        "soft_cap": bool(fields.get("attn_logit_softcapping")),
        "windowed": bool(slides or fields.get("attention_chunk_size")),
    }


def _linear_attention(fields: Fields, tp: int) -> Shape:
    heads, key_heads = (share_at(fields, f"linear_num_{kind}_heads", tp, 0) for kind in ("value", "key"))
    return {
        "linear_heads": heads,
        "linear_key_width": key_heads * size_at(fields, "linear_key_head_dim", 0),
        "linear_value_width": heads * size_at(fields, "linear_value_head_dim", 0),
    }


def _feed_forward(fields: Fields, tp: int, shared_expert: bool) -> Shape:
    activation = str(fields.get("hidden_act") or "silu").strip().lower()
    if activation not in _ACTIVATIONS:
        raise TunerError(f"hidden_act {activation!r:.60} is not one of {', '.join(_ACTIVATIONS)}")
    experts = size_at(fields, "num_experts", 0)
    sizes: Shape = {"activation": _ACTIVATIONS[activation], "experts": experts}
    sizes["mlp_bias"] = bool(fields.get("mlp_bias"))
    dense_key, expert_key = (
        key if fields.get(key) is not None else "intermediate_size"
        for key in ("intermediate_size_mlp", "moe_intermediate_size")
    )
    sizes["ffn"] = share_at(fields, dense_key, tp) if not experts or _has_dense_layers(fields) else 0
    if not experts:
        return sizes | {"expert_ffn": 0, "shared_ffn": 0, "top_k": 0}
    top_k, expert_ffn = size_at(fields, "num_experts_per_tok"), share_at(fields, expert_key, tp)
    if top_k > experts:
        raise TunerError(f"num_experts_per_tok is {top_k}, but there are only {experts} experts")
    shared = (shared_expert or size_at(fields, "n_shared_experts", 0)) * expert_ffn
    shared = shared or share_at(fields, "shared_expert_intermediate_size", tp, 0)
    return sizes | {"expert_ffn": expert_ffn, "shared_ffn": shared, "top_k": top_k}


def _has_dense_layers(fields: Fields) -> bool:
    """Whether some layers of a model with experts have none."""
    if isinstance(fields.get("moe_layers"), list):
        return len(fields["moe_layers"]) < size_at(fields, "num_hidden_layers")
    return bool(
        fields.get("mlp_only_layers") or size_at(fields, "first_k_dense_replace", 0) or _sparse_step(fields) > 1
    )


def _layers_by_part(fields: Fields) -> dict[str, list[int]]:
    """The numbers of the layers that have each part of a block."""
    layers = range(min(size_at(fields, "num_hidden_layers", 32), _MAX_LAYERS))
    sparse = [n for n in layers if _has_experts(fields, n)]
    linear = [n for n in layers if _has_linear_attention(fields, n)]
    dense, full = ([n for n in layers if n not in others] for others in (sparse, linear))
    return {"experts": sparse, "shared_ffn": sparse, "ffn": dense, "linear_attention": linear, "attention": full}


def _has_experts(fields: Fields, layer: int) -> bool:
    if not size_at(fields, "num_experts", 0):
        return False
    if isinstance(fields.get("moe_layers"), list):
        return layer in fields["moe_layers"]
    is_dense = layer < size_at(fields, "first_k_dense_replace", 0) or layer in list_at(fields, "mlp_only_layers")
    return not is_dense and (layer + 1) % _sparse_step(fields) == 0


def _sparse_step(fields: Fields) -> int:
    return max(size_at(fields, key, 1) for key in ("decoder_sparse_step", "interleave_moe_layer_step"))


def _has_linear_attention(fields: Fields, layer: int) -> bool:
    if not size_at(fields, "linear_num_value_heads", 0):
        return False
    if layer < len(kinds := list_at(fields, "layer_types")):
        return bool(kinds[layer] == "linear_attention")
    return (layer + 1) % size_at(fields, "full_attention_interval", 4) != 0


def _dtype(*places: Fields) -> str | None:
    written = next((fields[key] for fields in places for key in ("dtype", "torch_dtype") if fields.get(key)), "auto")
    # A model that is stored in a narrower dtype still computes in one of these.
    return name if written != "auto" and (name := dtype_name(written)) in _FLOATS else None
