"""The templates on the engines' own kernels. The interpreter cannot run float8, so float16 holds the same values."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tuner import TunerError
from tuner.core.space import serves
from tuner.kernels.engines import _experts, _float8, _installed
from tuner.kernels.engines.sglang import sglang_block_fp8, sglang_experts
from tuner.kernels.engines.vllm import vllm_block_fp8, vllm_experts, vllm_state_update

from ..kernels.tile_tools import CARDS, gated

pytestmark = pytest.mark.usefixtures("engines")
H100, CPU, HALF = CARDS[2], torch.device("cpu"), torch.float16
LAYER = {"M": 19, "E": 3, "N": 48, "K": 80, "top_k": 2}
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 32}


def inputs(kernel, dtype=HALF, **shape):
    torch.manual_seed(0)
    return kernel.template.make_inputs(shape, dtype, CPU)[0]


@pytest.mark.parametrize("kernel", [vllm_experts, sglang_experts], ids=["vllm", "sglang"])
@pytest.mark.parametrize(
    "changes",
    [
        {"routing": "skewed"},
        {"quant": "tensor", "ep": 2},
        {"quant": "channel", "M": 1, "E": 8},
        {"quant": "block", "block": 32, "shared": 1},
    ],
    ids=["plain", "tensor", "channel", "block"],
)
def test_experts_pass_the_gate(kernel, changes):
    gated(kernel, LAYER | changes, **TILES)


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [(vllm_block_fp8, {}), (sglang_block_fp8, {}), (sglang_block_fp8, {"SPLIT_K": 2, "SWAP_AB": True})],
)
def test_dense_products_pass_the_gate(kernel, changes):
    gated(kernel, {"M": 5, "N": 80, "K": 144, "block": 64}, **changes)


@pytest.mark.parametrize("cache_dtype", ["float16", "float32"])
def test_the_state_update_passes_the_gate(cache_dtype):
    gated(vllm_state_update, {"M": 2, "heads": 4, "headdim": 8, "dstate": 12, "groups": 2, "cache_dtype": cache_dtype})


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (vllm_block_fp8, {"M": 3, "N": 64, "K": 128, "block": 64}),
        (sglang_experts, LAYER | {"M": 2, "quant": "block", "block": 32}),
    ],
)
def test_the_gate_refuses_a_step_that_spans_two_scales(kernel, shape):
    with pytest.raises(AssertionError, match="expected"):
        gated(kernel, shape, BLOCK_SIZE_K=2 * shape["block"])


@pytest.mark.parametrize("batch", [1, 2**26])
@pytest.mark.parametrize("quant", ["none", "channel"])
def test_the_reference_of_experts_agrees_with_sglangs(monkeypatch, quant, batch):
    theirs = import_module("sglang.test.cpu_test_utils")
    monkeypatch.setattr(_experts, "_BATCH", batch)
    dtype = torch.float32 if quant == "none" else _float8.FP8
    (x, h, x_scale, h_scale), w, shares, ids, *rest = inputs(sglang_experts, dtype, **LAYER, quant=quant)
    up, _ = _experts.reference((x, h, x_scale, h_scale), w, shares, ids, *rest)
    if quant == "none":
        _, down = _experts.reference((x, theirs.SiluAndMul(up).flatten(0, 1), None, None), w, shares, ids, *rest)
        torch.testing.assert_close(down.sum(1), theirs.native_fp8_fused_moe(x, *w[:2], shares, ids, 2))
        return
    each = torch.stack([theirs.native_w8a8_per_token_matmul(x, w[0][e], x_scale, w[2][e], None) for e in range(3)])
    torch.testing.assert_close(up, each[ids, torch.arange(len(x))[:, None]])


def test_the_reference_of_block_products_agrees_with_vllms(monkeypatch):
    """vLLM computes the product with torch on one AMD card."""
    theirs = import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")
    monkeypatch.setattr(theirs.current_platform, "is_rocm", lambda: True)
    monkeypatch.setattr(import_module("vllm.platforms.rocm"), "on_gfx1250", lambda: True)
    *tensors, block = inputs(vllm_block_fp8, _float8.FP8, M=5, N=200, K=300)
    expected = theirs.w8a8_triton_block_scaled_mm(*tensors, [block, block], torch.bfloat16)
    torch.testing.assert_close(_float8.product_reference(*tensors, block), expected)


@pytest.mark.parametrize(("M", "ep"), [(1, 1), (4, 1), (5, 1), (40, 1), (1, 2), (40, 2)])
def test_the_tables_have_the_sizes_that_vllm_gives_them(monkeypatch, M, ep):
    """They decide the grid."""
    theirs = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    aligner = sys.modules["vllm.model_executor.layers.fused_moe.moe_align_block_size"]
    monkeypatch.setattr(aligner, "ops", SimpleNamespace(moe_align_block_size=lambda *_: None))
    *_, ids, tables, _ = inputs(vllm_experts, **LAYER | {"M": M, "E": 32, "ep": ep})
    for rows, ours in tables.items():
        config, places = {"BLOCK_SIZE_M": rows}, None if ep == 1 else torch.arange(32 * ep)
        made = theirs._prepare_expert_assignment(ids, config, M, 2, 32 * ep, places, ignore_invalid_experts=True)
        assert [t is None or t.shape for t in ours] == [t is None or t.shape for t in made]


def test_routing_is_even_or_skewed():
    even, skewed = (
        inputs(vllm_experts, **LAYER | {"M": 2000, "E": 16, "routing": routing})[3] for routing in ("even", "skewed")
    )
    assert (even[:, 0] != even[:, 1]).all() and (skewed[:, 0] != skewed[:, 1]).all()
    even, skewed = even.flatten().bincount(), skewed.flatten().bincount()
    assert even.max() < 1.4 * even.min() and skewed[0] > 8 * skewed[-1]


@pytest.mark.parametrize(("kernel", "stages"), [(vllm_block_fp8, 2), (sglang_block_fp8, 3)])
def test_the_default_of_a_product_is_what_the_engine_launches(monkeypatch, kernel, stages):
    module, launches = sys.modules[kernel.template.function.__module__]._fp8(), []
    name = "_w8a8_triton_block_scaled_mm" if kernel is vllm_block_fp8 else "_w8a8_block_fp8_matmul"
    monkeypatch.setattr(getattr(module, name), "run", lambda *_, **given: launches.append(given))
    arguments = inputs(kernel, M=3, N=128, K=128)
    default = kernel.template.default_for(kernel.template.shape(*arguments), HALF, H100)
    kernel.template.baseline(*arguments), kernel.template.function(*arguments, config=default)
    untuned, ours = ({name: value for name, value in given.items() if name != "grid"} for given in launches)
    assert untuned == ours and ours["num_stages"] == stages


def shipped(folder):
    for path in sorted(folder.rglob("[EN]=*.json")):
        if (dtype := re.search(r"dtype=(\w+)", path.name)) is None or dtype[1] == "fp8_w8a8":
            sizes = {name: int(size) for name, size in re.findall(r"\b([ENK])=(\d+)", path.name)}
            block = re.search(r"block_shape=\[(\d+), ?\1\]", path.name)
            quant = "block" if block else "channel" if "per_channel" in path.name else "tensor" if dtype else "none"
            if "_down" not in path.name and ("block_shape" in path.name) == bool(block) and (block or "E" in sizes):
                yield sizes | {"quant": quant, "block": int(block[1]) if block else 0}, json.loads(path.read_text())


@pytest.mark.parametrize(
    ("engine", "experts", "dense"),
    [("vllm", vllm_experts, vllm_block_fp8), ("sglang", sglang_experts, sglang_block_fp8)],
)
def test_the_configs_that_an_engine_ships_are_the_defaults_and_obey_the_rules(engines, engine, experts, dense):
    layers, broken = list(shipped(engines / engine)), []
    for sizes, entries in layers:
        template, dtype = (experts if "E" in sizes else dense).template, "float8_e4m3fn"
        dtype = "bfloat16" if sizes["quant"] == "none" else dtype
        for tokens in filter(str.isdecimal, entries):
            shape = {"K": 4096, "top_k": 2, "ep": 1, "M": int(tokens)} | sizes
            config = template.default_for(shape, getattr(torch, dtype), H100)
            if engine == "vllm" or "E" not in sizes:  # SGLang may have the file for several versions of Triton
                assert config["BLOCK_SIZE_N"] == entries[tokens]["BLOCK_SIZE_N"]
            assert config["BLOCK_SIZE_M"] in _experts.TILE_ROWS
            # SGLang ships a few whose steps span two scales, which gives wrong results.
            spans = 0 < shape["block"] < config["BLOCK_SIZE_K"]
            broken += [] if serves(template.space, config, dtype, H100, shape) or spans else [(shape, config)]
    assert len(layers) > 30 and broken == []


def test_float8_compiles_for_hopper(python, engines, tmp_path):
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "DISABLE_PTXAS_OPT": "1", "PYTHONPATH": str(engines)}
    report = json.loads(python(Path(__file__).with_name("compile_defaults.py"), **variables).stdout.splitlines()[-1])
    assert report == {name: ["ok"] * (2 if "experts" in name else 1) for name in report} and len(report) == 5
    # On a card vLLM loads these weights through TMA, so the binary that is compiled ahead must do so too.
    kernels = [path.read_text() for path in (tmp_path / "cache").glob("*/fused_moe_kernel.ttir")]
    assert sum("tt.descriptor_load" in text for text in kernels) == 2 and all("f8E4M3FN" in text for text in kernels)


def test_a_vllm_that_found_no_driver_says_so(monkeypatch):
    monkeypatch.setattr(import_module("vllm.triton_utils"), "HAS_TRITON", False)
    with pytest.raises(TunerError, match="switched its Triton kernels off"):
        inputs(vllm_block_fp8, M=1, N=128, K=128)


@pytest.mark.parametrize(
    ("module", "calls", "message"),
    [
        ("moved", {}, "cannot import vllm.moved of vLLM 0.35.0"),
        ("utils.math_utils", {"gone": ""}, "vLLM 0.35.0 has no vllm.utils.math_utils.gone"),
        ("utils.math_utils", {"cdiv": "a"}, "cdiv of vLLM 0.35.0 has other parameters .*'b'"),
        ("utils.math_utils", {"cdiv": "a b c"}, "has other parameters .*'c'"),
    ],
)
def test_another_version_is_named(module, calls, message):
    with pytest.raises(TunerError, match=f"{message}.*; tuner makes the calls of vLLM 9.0"):
        _installed.Engine("vllm", "vLLM", "9.0").module(module, **calls)
