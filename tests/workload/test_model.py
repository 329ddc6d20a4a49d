import json

import pytest

from tuner.core.errors import TunerError
from tuner.workload.model import model_plan, read_model_plan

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
    assert shapes(plan) == {
        "matmul": [(M, *layer) for layer in layers for M in (16, 4096)] + [(16, 64128, 4096), (1, 64128, 4096)],
        "attention": [(16, 16, 4, 1, 2048, 128, True), (1, 16, 4, 4096, 4096, 128, True)],
        "rmsnorm": [(M, 4096, residual) for residual in (False, True) for M in (16, 4096)],
        "rope": [(16, 16, 1, 128), (1, 16, 4096, 128), (16, 4, 1, 128), (1, 4, 4096, 128)],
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
    assert qwen["matmul"] == [(4, 768, 2048), (4, 2048, 512), (4, 128, 2048), (4, 18992, 2048)]
    assert qwen["rmsnorm"][2:] == [(16, 128, False), (4, 128, False)]
    mixed = QWEN3_MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 5632, "mlp_only_layers": [0]}
    assert shapes(model_plan(saved(mixed), 1, [4], "sm_90"))["swiglu"] == [(4, 6144, "silu"), (4, 5632, "silu")]


def test_a_vision_model_gives_its_text_model_and_the_outer_dtype(saved):
    plain = model_plan(saved(QWEN3_MOE | {"dtype": "float16"}), 1, [1], "sm_90")
    inner = QWEN3_MOE | {"model_type": "qwen3_vl_moe_text"}
    folder = saved({"model_type": "qwen3_vl_moe", "hidden_size": 1, "dtype": "float16", "text_config": inner})
    assert model_plan(folder / "config.json", 1, [1], "sm_90") == plain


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
        (LLAMA | {"model_type": "deepseek_v3"}, {}, "'deepseek_v3' is not one of llama"),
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
