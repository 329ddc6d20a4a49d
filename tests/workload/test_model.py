import json
from pathlib import Path

import pytest

from tuner.core.errors import TunerError
from tuner.workload.model import PROJECTIONS, model_plan, read_model_plan
from tuner.workload.model_config import packaged_table

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": None}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "mlp_only_layers": [],
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return tmp_path

    return save


def shapes(plan):
    return {job.target.rpartition(":")[2]: [tuple(r.shape.values()) for r in job.requests] for job in plan.jobs}


def test_llama_on_two_ranks(saved):
    plan = model_plan(saved(LLAMA), 2, [16, 4096], "sm_90")
    layers = [(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)]
    products = [(M, *layer) for layer in layers for M in (16, 4096)] + [(16, 64128, 4096), (1, 64128, 4096)]
    assert shapes(plan) == {
        "matmul": [(*sizes, "none") for sizes in products],
        "attention": [(16, 16, 4, 1, 2048, 128, True), (1, 16, 4, 4096, 4096, 128, True)],
        "rmsnorm": [(M, 4096, residual) for residual in (False, True) for M in (16, 4096)],
        "rope": [(B, H, S, 128, False) for H in (16, 4) for B, S in [(16, 1), (1, 4096)]],
        "swiglu": [(16, 7168, "silu"), (4096, 7168, "silu")],
        "softmax": [(16, 128256), (1, 128256)],
        "reduce": [(16, 128256, "argmax"), (1, 128256, "argmax")],
    }
    assert {type(value) for job in plan.jobs for r in job.requests for value in r.shape.values()} == {int, bool, str}
    assert {tuple(job.dtypes) for job in plan.jobs} == {("bfloat16",)}


def test_experts(saved):
    mixtral = shapes(model_plan(saved(MIXTRAL), 2, [4], "sm_90"))
    assert mixtral["fused_moe"] == [(4, 8, 7168, 4096, 2)]
    assert "swiglu" not in mixtral
    qwen = shapes(model_plan(saved(QWEN3_MOE), 8, [4], "sm_90"))
    assert qwen["fused_moe"] == [(4, 128, 96, 2048, 8)]
    assert [shape[:3] for shape in qwen["matmul"]] == [(4, 768, 2048), (4, 2048, 512), (4, 128, 2048), (4, 18992, 2048)]
    assert qwen["rmsnorm"][2:] == [(16, 128, False), (4, 128, False)]
    mixed = QWEN3_MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 5632, "mlp_only_layers": [0]}
    assert shapes(model_plan(saved(mixed), 1, [4], "sm_90"))["swiglu"] == [(4, 6144, "silu"), (4, 5632, "silu")]


def test_a_vision_model_gives_its_text_model_and_the_outer_dtype(saved):
    plain = model_plan(saved(QWEN3_MOE | {"dtype": "float16"}), 1, [1], "sm_90")
    inner = QWEN3_MOE | {"model_type": "qwen3_vl_moe_text"}
    folder = saved({"model_type": "qwen3_vl_moe", "hidden_size": 1, "dtype": "float16", "text_config": inner})
    assert model_plan(folder / "config.json", 1, [1], "sm_90") == plain


def test_llava_takes_llamas_defaults(saved):
    llama = model_plan(saved(LLAMA | {"intermediate_size": 11008, "num_key_value_heads": 32}), 1, [1], "sm_90")
    inner = {"vocab_size": 128256, "torch_dtype": "bfloat16"}
    for text_config in (inner, inner | {"model_type": "llama"}):
        assert model_plan(saved({"model_type": "llava", "text_config": text_config}), 1, [1], "sm_90") == llama


def test_fused_projections_keep_their_bias_and_only_one_rank_adds_the_outputs(saved):
    qwen = shapes(model_plan(saved(LLAMA | {"model_type": "qwen2"}), 1, [4], "sm_90"))
    assert qwen["matmul"][:2] == [(4, 6144, 4096, "bias"), (4, 4096, 4096, "none")]
    assert shapes(model_plan(saved({"model_type": "gpt_oss"}), 2, [4], "sm_90"))["matmul"][:3] == [
        (4, 2560, 2880, "bias"),
        (4, 2880, 2048, "bias"),
        (4, 2880, 2048, "none"),
    ]
    fused, separate, both = (
        set(shapes(model_plan(saved(LLAMA), 1, [4], "sm_90", kind))["matmul"]) for kind in PROJECTIONS
    )
    assert fused != separate and both == fused | separate


def test_latent_attention_on_eight_ranks(saved):
    plan = model_plan(saved({"model_type": "deepseek_v3"}), 8, [4], "sm_90")
    found = shapes(plan)
    assert [shape[1:3] for shape in found["matmul"][:4]] == [(7168, 2048), (2112, 7168), (3072, 1536), (4096, 512)]
    assert found["rope"] == [(4, 16, 1, 64, True), (4, 1, 1, 64, True)]
    assert "attention" not in found
    assert plan.notes == ["The library has no kernel for: latent attention; the choice of experts."]


def compressed(weights, activations=None):
    scheme = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


FLOAT8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4, "symmetric": True, "group_size": 128}
PER_CHANNEL = {"matmul": (4, 6144, 4096, "row_scales"), "quantize_fp8": (4, 4096)}


@pytest.mark.parametrize(
    ("quantisation", "added"),
    [
        ({"quant_method": "fp8"}, {"matmul": (4, 6144, 4096, "scales")}),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, {"quantize_fp8": (4, 4096, 128)}),
        ({"quant_method": "fbgemm_fp8"}, PER_CHANNEL),
        (compressed(FLOAT8 | {"strategy": "channel"}, FLOAT8), PER_CHANNEL),
        (compressed(INT4), {"matmul_w4a16": (4, 6144, 4096, 128, "int4")}),
        (compressed(INT4, FLOAT8), {}),
        (compressed(INT4 | {"symmetric": False}), {}),
        ({"quant_method": "gptq", "bits": 4, "sym": True, "group_size": -1}, {}),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            {"matmul_w4a16": (4, 6144, 4096, 64, "nf4")},
        ),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, {}),
        ("fp8", {}),
    ],
)
def test_quantisation_adds_shapes_or_is_said_to_be_left_out(saved, quantisation, added):
    plain = shapes(model_plan(saved(LLAMA), 1, [4], "sm_90"))
    plan = model_plan(saved(LLAMA | {"quantization_config": quantisation}), 1, [4], "sm_90")
    new = {name: [s for s in found if s not in plain.get(name, ())] for name, found in shapes(plan).items()}
    assert {name: found[0] for name, found in new.items() if found} == added
    assert all(set(found) <= set(shapes(plan)[name]) for name, found in plain.items())
    assert bool(plan.notes) == {"matmul", "matmul_w4a16"}.isdisjoint(added)


@pytest.mark.parametrize(("arch", "dtypes"), [("sm_89", {None, "float8_e4m3fn"}), ("sm_80", {None}), ("cpu", {None})])
def test_float8_needs_a_card_that_has_it(saved, arch, dtypes):
    plan = model_plan(saved(LLAMA | {"quantization_config": {"quant_method": "fp8"}}), 1, [4], arch)
    assert {request.dtype for request in plan.jobs[0].requests} == dtypes


def test_flags(saved):
    (job,) = read_model_plan(saved(LLAMA), None, " 2, 2;300", "cpu", "swiglu", []).jobs
    assert ([request.shape["M"] for request in job.requests], job.dtypes) == ([2, 300], ["float16"])
    assert read_model_plan(saved(LLAMA), 1, None, "sm_90", None, ["fp32"]).jobs[0].dtypes == ["float32"]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA, {"tp": 3}, "--tp 3 does not divide num_attention_heads, which is 32"),
        (LLAMA | {"num_attention_heads": 24, "head_dim": 8}, {"tp": 12}, "does not divide num_key_value_heads"),
        (LLAMA | {"intermediate_size": 1001}, {"tp": 2}, "does not divide intermediate_size"),
        (LLAMA, {"tp": 0}, "--tp must be from 1"),
        (LLAMA, {"tokens": "4,096"}, "as in 1,16,4096"),
        (LLAMA, {"tokens": "many"}, "as in 1,16,4096"),
        (LLAMA, {"tokens": "0"}, "--tokens must be from 1"),
        (LLAMA, {"target": "fused_moe"}, "does not use fused_moe; it uses attention, matmul"),
        (LLAMA | {"model_type": "mamba"}, {}, "'mamba' is not one of llama"),
        (LLAMA | {"partial_rotary_factor": "half"}, {}, "partial_rotary_factor is 'half'"),
        (LLAMA, {"projections": "split"}, "unknown --projections 'split'"),
        ({"hidden_size": 64}, {}, "it has no vocab_size"),
        (LLAMA | {"hidden_size": None}, {}, "config.json: it has no hidden_size"),
        (LLAMA | {"num_attention_heads": 0}, {}, "num_attention_heads is 0"),
        (LLAMA | {"vocab_size": True}, {}, "vocab_size is True"),
        (MIXTRAL | {"num_experts_per_tok": 9}, {}, "only 8 experts"),
        ("[]", {}, "not a model's config"),
        ("{", {}, "not valid JSON"),
    ],
)
def test_mistakes_are_named(saved, config, flags, message):
    with pytest.raises(TunerError, match=message):
        read_model_plan(saved(config), **{"tp": 1, "tokens": None, "target": None} | flags, arch="sm_90", dtypes=[])


def test_every_family_has_the_layers_that_transformers_builds(saved, python):
    families = [name for name in packaged_table("model_families.toml") if not name.startswith("llava")]
    cases = json.loads(python(Path(__file__).with_name("transformers_layers.py"), *families).stdout)
    assert len(cases) == 3 * len(families)
    for config, layers in cases:
        found = shapes(model_plan(saved(config), 1, [1], "sm_90", "separate"))
        linears = {(N, K, epilogue == "bias") for _, N, K, epilogue in found["matmul"]}
        assert linears == set(map(tuple, layers["linears"])), config
        if config["model_type"] != "llama4_text":  # its norm of the heads has no weights
            assert {shape[1] for shape in found.get("rmsnorm") or found["layernorm"]} == set(layers["norms"]), config
        if config["model_type"] != "gpt_oss":
            experts = {(E, *sorted([N, K])) for _, E, N, K, _ in found.get("fused_moe", ())}
            assert experts == {(E, *sorted(sizes)) for E, *sizes in layers["experts"]}, config
