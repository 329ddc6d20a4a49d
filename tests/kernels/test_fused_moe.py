import sys
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tuner.kernels.fused_moe import fused_moe

from .tile_tools import CARDS, check_defaults, close, gated, misaligned, same_layout, strided

module = import_module("tuner.kernels.fused_moe")


def layer(M, E=3, N=8, K=8, top_k=2):
    return fused_moe.template.inputs(M, E, N, K, top_k, torch.float32, "cpu")[:5]


def token_by_token(x, w1, w2, shares, ids):
    out = torch.zeros_like(x)
    for token, visit in ((ids >= 0) & (ids < len(w1))).nonzero().tolist():
        gate, up = (w1[ids[token, visit]] @ x[token]).chunk(2)
        out[token] += shares[token, visit] * (w2[ids[token, visit]] @ (gate * gate.sigmoid() * up))
    return out


def test_experts_that_span_tiles():
    gated(fused_moe, {"M": 19, "E": 2, "N": 21, "K": 67, "top_k": 2}, BLOCK_SIZE_M=16, GROUP_SIZE_M=3, BLOCK_SIZE_K=64)


def test_the_kernel_reference_and_baseline_follow_the_definition():
    x, w1, w2, shares, ids = arguments = layer(4)
    for function in (fused_moe, fused_moe.template.reference, fused_moe.template.baseline):
        close(function(*arguments, None), token_by_token(*arguments))
    ids = torch.tensor([[2, 2], [-1, 0], [3, -1], [0, 2]])  # an idle expert, and some that are on other cards
    views = strided(x), misaligned(w1), strided(w2), strided(shares), strided(ids)
    close(fused_moe(*views), token_by_token(x, w1, w2, shares, ids))
    same_layout(fused_moe, *layer(1))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (0, 2, 2, 2, 1), (2, 2, 0, 2, 1), (2, 2, 2, 2, 0)])
def test_sizes_0_and_1(sizes):
    arguments = layer(*sizes)
    close(fused_moe(*arguments), token_by_token(*arguments))


def test_vllm_gets_the_config_and_is_left_as_it_was(monkeypatch):
    """A stand-in with vLLM's calls. Like vLLM's, its override is not undone by an exception."""
    vllm = SimpleNamespace(config=None)

    @contextmanager
    def override_config(config):
        vllm.config = config
        yield
        vllm.config = None

    def fused_experts(*arguments):
        if vllm.config["num_stages"] == 5:
            raise MemoryError
        return token_by_token(*arguments) * vllm.config["num_stages"]

    vllm.override_config, vllm.fused_experts, arguments = override_config, fused_experts, layer(2)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.fused_moe", vllm)
    monkeypatch.setattr(module, "_has_vllm", lambda: True)
    config = fused_moe.config_for(*arguments)
    close(fused_moe(*arguments, "vllm", config=config | {"num_stages": 2}), 2 * token_by_token(*arguments))
    with pytest.raises(MemoryError):
        fused_moe(*arguments, "vllm", config=config | {"num_stages": 5})
    assert vllm.config is None

    assert fused_moe.template.shape(*arguments, None)["backend"] == "builtin"  # vLLM cannot run on the interpreter
    monkeypatch.setattr("tuner.gpu_of", lambda x: CARDS[0])
    assert fused_moe.template.shape(*arguments, None)["backend"] == "vllm"


def test_the_default_serves_every_shape():
    check_defaults(fused_moe, M=[0, 1, 50, 90, 171, 400, 9999], E=[8, 256], N=[100], K=[100], top_k=[1, 8])


def test_bad_calls(monkeypatch):
    x, w1, w2, shares, ids = layer(2)
    monkeypatch.setattr(module, "_has_vllm", lambda: False)
    with pytest.raises(ValueError, match="not installed"):
        fused_moe(x, w1, w2, shares, ids, "vllm")
    with pytest.raises(ValueError, match=r"\[E, 2N, K\]"):
        fused_moe(x, w2, w2, shares, ids)
    with pytest.raises(TypeError, match="int32 or int64"):
        fused_moe(x, w1, w2, shares, shares)
    with pytest.raises(RuntimeError, match="no backward"):
        fused_moe(x, w1, w2, shares.requires_grad_(), ids)
