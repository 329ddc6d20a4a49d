"""A mixture-of-experts layer with the six parameters of vLLM and SGLang. Where vLLM is installed, it runs vLLM's."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional

import tuner

from ._checks import check_tensors
from ._matmul.experts import run_experts
from ._matmul.tiles import check_indices, needs_small_tiles
from ._sizes import power_of_2

Tensor = torch.Tensor
# Imported by name, so that this template's source hash is the same with vLLM and without it.
_VLLM = "vllm.model_executor.layers.fused_moe"
_MAX_EXPERTS = 4095  # every program holds the experts' offsets in registers


@cache
def _has_vllm() -> bool:
    return find_spec("vllm") is not None


def _chosen(backend: str | None, x: Tensor) -> str:
    if backend is None:
        return "vllm" if _has_vllm() and tuner.gpu_of(x).capability else "builtin"
    if backend not in ("builtin", "vllm"):
        raise ValueError(f"the backend of fused_moe is builtin or vllm, not {backend!r}")
    if backend == "vllm" and not _has_vllm():
        raise ValueError("vLLM is not installed; install it, or use backend=builtin")
    return backend


def _shape(x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, ids: Tensor, backend: str | None) -> dict[str, Any]:
    if w2.dim() == 3 and ids.dim() == 2:
        (E, K, N), (M, top_k) = w2.shape, ids.shape
        if x.shape == (M, K) and w1.shape == (E, 2 * N, K) and shares.shape == ids.shape:
            if E > _MAX_EXPERTS:
                raise ValueError(f"fused_moe takes at most {_MAX_EXPERTS} experts, not {E}")
            return {"M": M, "E": E, "N": N, "K": K, "top_k": top_k, "backend": _chosen(backend, x)}
    found = ", ".join(str(tuple(tensor.shape)) for tensor in (x, w1, w2, shares, ids))
    raise ValueError(f"fused_moe needs [M, K], [E, 2N, K], [E, K, N] and two of [M, top_k], not {found}")


def _inputs(
    M: int, E: int, N: int, K: int, top_k: int, dtype: torch.dtype, device: torch.device, backend: str | None = None
) -> tuple[Any, ...]:
    """Tokens choose their experts evenly, at random. The weights keep each layer's output near 1."""
    if top_k > E:
        raise ValueError(f"a token cannot visit {top_k} of {E} experts")
    w1, w2 = (
        torch.empty(E, rows, cols, dtype=dtype, device=device).normal_(std=max(cols, 1) ** -0.5)
        for rows, cols in ((2 * N, K), (K, N))
    )
    if _chosen(backend, w1) == "vllm" and not w1.is_meta:
        import_module(_VLLM)  # now, since it takes longer than one run of a config may
    logits, ids = torch.randn(M, E, device=device).topk(top_k)
    return torch.randn(M, K, dtype=dtype, device=device), w1, w2, logits.softmax(1), ids.int(), backend


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.tensor_split(2, 1)
    return functional.silu(gate) * up


def _reference(x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, ids: Tensor, backend: str | None) -> Tensor:
    parts = x.new_zeros(*ids.shape, x.shape[1])
    for expert in range(len(w1)):
        tokens, visits = (ids == expert).nonzero(as_tuple=True)
        if len(tokens):
            parts[tokens, visits] = _swiglu(x[tokens] @ w1[expert].T) @ w2[expert].T
    return (parts * shares[..., None]).sum(1).to(x.dtype)


def _grouped(x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, ids: Tensor, backend: str | None) -> Tensor:
    """The layer from torch's own grouped products, which never waits for the device."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    hidden = _swiglu(functional.grouped_mm(x[order // ids.shape[1]], w1.mT, offs=ends))
    parts = x.new_empty(ids.numel(), x.shape[1])
    parts[order] = functional.grouped_mm(hidden, w2.mT, offs=ends)
    return (shares.to(x.dtype)[:, None] @ parts.view(*ids.shape, -1))[:, 0]


def _default(M: int, E: int, N: int, K: int, top_k: int, dtype: torch.dtype) -> dict[str, Any]:
    """A tile holds most experts' tokens, and fits the shared memory of every card since Ampere."""
    small = needs_small_tiles(dtype, N, K)
    rows = min(64 if small else 128, max(16, power_of_2(3 * M * top_k // (2 * max(E, 1)))))
    return {
        "BLOCK_SIZE_M": rows,
        "BLOCK_SIZE_N": 128 if rows >= 64 and not small else 64,
        "BLOCK_SIZE_K": 32 if small else 128 if rows < 64 else 64,
        "GROUP_SIZE_M": 16,
        "num_warps": 4 if rows < 128 else 8,
        "num_stages": 4 if rows < 128 else 3,
    }


def _run_vllm(x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, ids: Tensor, config: dict[str, Any]) -> Tensor:
    if x.is_meta:  # its own operators need a card, so its configs compile as they are measured
        return x.new_empty(x.shape)
    moe = import_module(_VLLM)
    override = moe.override_config(config)
    override.__enter__()
    try:
        out: Tensor = moe.fused_experts(x, w1, w2, shares.float(), ids.int())
    finally:
        override.__exit__(None, None, None)  # given an exception, it would leave this config in force
    return out


@tuner.template(
    space="../search_spaces/fused_moe.toml",
    shapes="../studies/mixtral_8x7b_moe.toml",
    default=_default,
    shape=_shape,
    inputs=_inputs,
    reference=_reference,
    outputs=lambda x, *_: x.new_empty(x.shape),
    baseline=_grouped,
    baseline_name="grouped_mm",
    exact=("E", "N", "K", "top_k"),  # a config belongs to one model, as vLLM's files do
    vary=("hidden_states",),
    flops=lambda M, N, K, top_k: 6 * M * top_k * N * K,
    cache_launches=True,
)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    backend: str | None = None,
    *,
    config: dict[str, Any],
) -> Tensor:
    """Each token's weighted sum of `w2[e] @ (silu(gate) * up)`, where `gate, up = (w1[e] @ token).chunk(2)`.

    `hidden_states` is [M, K], `w1` is [E, 2N, K], `w2` is [E, K, N], and the routing is [M, top_k]. `backend` is
    `builtin` or `vllm`; by default it is vLLM's kernel on a card where vLLM is installed.
    """
    check_tensors("fused_moe", hidden_states, w1, w2)
    check_tensors("fused_moe", topk_weights)
    check_indices("fused_moe", "topk_ids", topk_ids, hidden_states)
    check_indices("fused_moe", "topk_ids", topk_ids, topk_weights)
    if not (w2.numel() and topk_ids.numel()):
        return hidden_states.new_zeros(hidden_states.shape)
    w1, w2 = (weights if weights.stride(2) == 1 else weights.contiguous() for weights in (w1, w2))
    run = _run_vllm if _chosen(backend, hidden_states) == "vllm" else run_experts
    with torch.cuda.device(hidden_states.get_device()):
        return run(hidden_states.contiguous(), w1, w2, topk_weights.contiguous(), topk_ids.contiguous(), config)
