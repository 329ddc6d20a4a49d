"""Which of an engine's kernels a model runs, and at which sizes."""

import pytest

from tuner.api.tune import SearchOptions
from tuner.core.errors import TunerError
from tuner.workload.engine import Serving, engine_plan
from tuner.workload.model_config import packaged_table

QWEN3 = {"model_type": "qwen3_moe", "head_dim": 128, "torch_dtype": "bfloat16"}  # Qwen3-30B-A3B
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CHANNELS = {"quantization_config": {"quant_method": "fbgemm_fp8"}}
DEEPSEEK = {"model_type": "deepseek_v3"} | BLOCKS
GLM = {"model_type": "glm4_moe", "head_dim": 128}


def compressed(*ignore, strategy="block", targets=("Linear",)):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": [128, 128]}
    group = {"targets": targets, "weights": weights, "input_activations": {"num_bits": 8}}
    config = {"quant_method": "compressed-tensors", "ignore": ignore, "config_groups": {"group_0": group}}
    return {"quantization_config": config}


def fp8(**more):
    return {"quantization_config": BLOCKS["quantization_config"] | more}


@pytest.fixture
def planned(saved):
    def plan(config, *serving, tokens="1", arch="sm_90", **more):
        jobs = engine_plan(saved(config), Serving(*serving), tokens, arch, **more).jobs
        return {job.target.partition(":")[2].partition("_")[2]: job.requests for job in jobs}

    return plan


def test_a_model_in_block_fp8_gets_its_experts_and_products_at_18_token_counts(planned):
    found = planned(QWEN3 | BLOCKS, "vllm", tokens=None)
    assert [len(found[name]) for name in found] == [18, 36]
    assert {(r.shape["N"], r.shape["K"]) for r in found["block_fp8"]} == {(5120, 2048), (2048, 4096)}
    assert {request.dtype for requests in found.values() for request in requests} == {"float8_e4m3fn"}


@pytest.mark.parametrize(
    ("config", "serving", "expected"),
    [
        (QWEN3, ("vllm", 2), {"E": 128, "N": 384, "K": 2048, "top_k": 8, "routing": "even"}),
        (QWEN3, ("vllm", 2, 8, "skewed"), {"E": 16, "N": 768, "ep": 8, "routing": "skewed"}),
        (QWEN3 | CHANNELS, ("sglang", 8, 2), {"E": 64, "N": 192, "quant": "channel", "block": 0}),
        (QWEN3 | BLOCKS, ("vllm", 4), {"N": 192, "block": 64}),
        (QWEN3 | BLOCKS, ("vllm", 8), {"N": 96, "block": 32}),
        (QWEN3 | BLOCKS, ("vllm", 16), {"N": 128, "block": 128}),
        (QWEN3 | BLOCKS, ("sglang", 4, 2), {"N": 384, "block": 128}),
        (QWEN3 | fp8(weight_block_size=[128.0, "128"]), ("vllm",), {"quant": "block", "block": 128}),
        (QWEN3 | fp8(weight_block_size="[64, 64]"), ("vllm",), {"quant": "block", "block": 64}),
        (QWEN3 | fp8(weight_block_size=None), ("vllm",), {"quant": "tensor"}),
        (GLM | compressed("lm_head", strategy="channel"), ("sglang", 4), {"E": 129, "shared": 1}),
        (GLM | compressed("re:.*shared_experts.*", strategy="channel"), ("sglang", 4), {"E": 128, "shared": 0}),
        (DEEPSEEK, ("vllm", 8), {"E": 256, "N": 256, "top_k": 8, "shared": 0}),
        (DEEPSEEK, ("sglang", 8), {"E": 257, "N": 256, "top_k": 9, "shared": 1}),
        (DEEPSEEK, ("sglang", 8, 8), {"E": 32, "N": 2048, "top_k": 8, "shared": 0}),
    ],
)
def test_one_ranks_experts(planned, config, serving, expected):
    (request,) = planned(config, *serving)["experts"]
    assert request.shape.items() >= expected.items()


@pytest.mark.parametrize(
    ("quantisation", "experts", "products"),
    [
        (compressed("lm_head", "re:.*mlp.gate$"), [128], 2),
        (compressed("re:.*mlp.experts.*"), [None], 2),
        (compressed(targets=["re:.*self_attn.*"]), [None], 2),
        (compressed(*(f"model.layers.{n}.self_attn.{name}_proj" for n in range(24) for name in "qkvo")), [128], 0),
        (fp8(modules_to_not_convert=["self_attn", "mlp.gate"]), [128], 0),
        (fp8(ignored_layers=["model.layers.0"]), [None, 128], 2),
        (fp8(ignored_layers=["model.layers.24", "visual.layers.0"]), [128], 2),
    ],
)
def test_layers_that_are_left_unquantised(planned, quantisation, experts, products):
    found = planned(QWEN3 | quantisation, "vllm")
    assert [request.shape.get("block") for request in found["experts"]] == experts
    assert len(found.get("block_fp8", ())) == products


def test_deepseeks_products_are_among_those_that_vllm_ships_files_for(planned, engines):
    names = {path.name.partition(",device")[0] for path in (engines / "vllm").rglob("N=*.json")}
    ours = {"N={N},K={K}".format(**request.shape) for request in planned(DEEPSEEK, "vllm", 8)["block_fp8"]}
    assert len(ours) == 8 and ours - names == {"N=3072,K=1536", "N=512,K=7168", "N=7168,K=256"}


@pytest.mark.parametrize("family", packaged_table("engine_operators.toml")["mamba"]["families"].items(), ids=str)
def test_mambas_keys_and_defaults_are_those_of_transformers(family):
    from transformers import AutoConfig

    theirs = type(AutoConfig.for_model(family[0]))
    assert {key: getattr(theirs, key) for key, _ in family[1].values()} == dict(family[1].values())


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bamba", "hidden_size": 2048},
        {"model_type": "granitemoehybrid", "mamba_d_head": "auto", "mamba_expand": 4},
        {"model_type": "falcon_h1"},
        {"model_type": "falcon_h1", "mamba_n_heads": 24, "mamba_d_ssm": 1536},
        {"model_type": "falcon_h1", "mamba_d_ssm": None},
        {"model_type": "falcon_h1", "mamba_d_head": 8},
    ],
)
def test_mambas_head_size_is_that_of_transformers(planned, config):
    from transformers import AutoConfig

    (request,) = planned(config, "vllm")["state_update"]
    assert request.shape["headdim"] == AutoConfig.for_model(**config).mamba_d_head


def test_one_ranks_mamba_layer(planned):
    (request,) = planned({"model_type": "nemotron_h"}, "vllm", 4, tokens="256,512")["state_update"]
    assert request.shape == {"M": 256, "heads": 32, "headdim": 64, "dstate": 128, "groups": 2, "cache_dtype": "float32"}
    (request,) = planned({"model_type": "bamba"}, "vllm", 2, dtypes=["fp16"])["state_update"]
    assert (request.shape["groups"], request.shape["cache_dtype"]) == (1, "float16")


@pytest.mark.parametrize(
    ("config", "serving", "more", "message"),
    [
        (QWEN3, ("vlm",), {}, "unknown --engine 'vlm'.*vllm"),
        (QWEN3, ("vllm", 1, 1, "zipf"), {}, "unknown --routing"),
        (QWEN3, ("vllm", 4, 2), {}, "--ep must be --tp times"),
        (QWEN3, ("sglang", 1, 2), {}, "--ep must divide --tp"),
        (QWEN3, ("vllm", 1, 3), {}, "--ep 3 does not divide the 128 experts"),
        (QWEN3, ("vllm",), {"dtypes": ["float32"]}, "--dtype is bfloat16 or float16"),
        (QWEN3, ("vllm",), {"target": "matmul"}, "does not use matmul; it uses vllm_experts"),
        (QWEN3 | BLOCKS, ("vllm",), {"arch": "sm_80"}, "nothing to tune.*experts in this model's quantisation"),
        (
            QWEN3 | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 128]}},
            ("vllm",),
            {},
            "nothing",
        ),
        (QWEN3 | BLOCKS, ("sglang", 4), {}, "192 wide, which cuts its blocks of 128; use --ep 4"),
        (QWEN3 | compressed(), ("vllm", 4), {}, "192 wide, which cuts its blocks of 128; use --ep 4"),
        ({"model_type": "llama"} | BLOCKS, ("vllm", 4), {}, "blocks of 128 in its linear layers; use a smaller --tp"),
        (QWEN3 | fp8(weight_block_size=128), ("vllm",), {}, "weight_block_size is 128; it must be two whole numbers"),
        (QWEN3 | compressed("re:("), ("vllm",), {}, "config.json: quantization_config has a bad pattern"),
        ({"model_type": "llama"}, ("vllm",), {}, "nothing to tune"),
        ({"model_type": "llama"} | BLOCKS, ("vllm", 1, 2), {}, "--ep and --routing are for experts"),
        ({"model_type": "mamba2"}, ("sglang",), {}, "SGLang reads no config file"),
        ({"model_type": "mamba2", "head_dim": "wide"}, ("vllm",), {}, "config.json: head_dim is 'wide'"),
    ],
)
def test_bad_input_is_named(planned, config, serving, more, message):
    with pytest.raises(TunerError, match=message):
        planned(config, *serving, **more)


@pytest.mark.parametrize("given", [{"engine": "vllm"}, {"model": "m", "ep": 2}, {"model": "m", "routing": "even"}])
def test_options_that_need_another(given):
    with pytest.raises(TunerError, match="need"):
        SearchOptions(**given)
