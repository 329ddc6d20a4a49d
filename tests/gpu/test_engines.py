"""The kernels of vLLM and SGLang on a card, where float8, bfloat16 and TMA really run."""

import json
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not any(card.gpu.capability >= 89 for card in find_cards()), reason="needs float8")
SOURCES = Path(__file__).parents[2] / ".engines"
MODEL = {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 256, "hidden_size": 4096}
QUANTISATIONS = {
    "none": None,
    "tensor": {"quant_method": "fp8"},
    "channel": {"quant_method": "fbgemm_fp8"},
    "block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
CASES = {
    f"{engine}-{name}": (engine, MODEL | {"quantization_config": config}, ["--tp", 2, "--ep", 2] * (name == "channel"))
    for engine in ("vllm", "sglang")
    for name, config in QUANTISATIONS.items()
}
CASES["mamba"] = "vllm", {"model_type": "nemotron_h"}, []


@pytest.mark.parametrize(("engine", "model", "more"), CASES.values(), ids=CASES)
def test_every_config_that_fits_passes_the_gate(cli, tmp_path, engine, model, more):
    (tmp_path / "config.json").write_text(json.dumps(model))
    search = "search", "--model", tmp_path, "--engine", engine, "--tokens", "1,100", "--trials", 6, "--json", *more
    results = json.loads(cli(*search, PYTHONPATH=str(SOURCES)).stdout)["results"]
    assert results and all(result["default_us"] and result["baseline_us"] for result in results)
    assert [each for result in results for each in result["rejected"] if each["status"] != "out_of_resources"] == []
