"""vLLM's own Triton kernels. The default is the config that vLLM would use now, and the baseline has no tuned file."""

from typing import Any

import torch

import tuner

from . import _experts, _float8, _state_update
from ._experts import Layer, Sorted
from ._installed import Engine, nearest, replaced, six_parameters

Tensor = torch.Tensor
Config = dict[str, Any]

_VLLM = Engine("vllm", "vLLM", "0.35.0")
_UNTUNED = "untuned vLLM"


def _kernels(name: str, **calls: str) -> Any:
    if not getattr(_VLLM.module("triton_utils"), "HAS_TRITON", True):
        raise tuner.TunerError("vLLM has switched its Triton kernels off, as it does on a machine with no GPU driver")
    return _VLLM.module(name, **calls)


def _moe() -> Any:
    return _kernels(
        "model_executor.layers.fused_moe.fused_moe",
        invoke_fused_moe_triton_kernel="""A B C A_scale B_scale topk_weights sorted_token_ids expert_ids
            num_tokens_post_padded mul_routed_weight top_k config compute_type use_fp8_w8a8 use_int8_w8a8
            use_int8_w8a16 use_int4_w4a16 per_channel_quant block_shape""",
        try_get_optimal_moe_config="w1_shape w2_shape top_k dtype M block_shape",
        get_default_config="M E N K topk dtype block_shape",
    )


def _sort(ids: Tensor, E: int, rows: int, layer: Layer) -> Sorted:
    visits, experts = ids.numel(), E * layer.ep
    if layer.ep == 1 and 4 * visits <= E:  # vLLM sorts nothing here, and gives each visit a tile
        return None, ids.flatten(), ids.new_full((1,), visits * rows)
    length = visits + experts * (rows - 1)
    length = min(length, visits * rows) if visits < experts else length
    return _experts.sorted_visits(ids, E, rows, length, with_remote=False)


def _experts_inputs(
    M: int,
    E: int,
    N: int,
    K: int,
    top_k: int,
    dtype: torch.dtype,
    device: torch.device,
    quant: str = "none",
    block: int = 0,
    ep: int = 1,
    shared: int = 0,
    routing: str = "even",
) -> tuple[Any, ...]:
    _moe()  # now, since the import takes longer than one run of a config may
    return _experts.make_inputs((M, E, N, K, top_k), Layer(quant, block, ep, shared, routing), dtype, device, _sort)


def _experts_default(M: int, E: int, N: int, K: int, top_k: int, quant: str, block: int, dtype: torch.dtype) -> Config:
    config = _moe().try_get_optimal_moe_config(
        w1_shape=(E, 2 * N, K),
        w2_shape=(E, K, N),
        top_k=top_k,
        dtype=_experts.dtype_key(quant, dtype),
        M=M,
        block_shape=[block, block] if block else None,
    )
    own = six_parameters(config)
    return own | {"BLOCK_SIZE_K": min(own["BLOCK_SIZE_K"], block)} if block else own  # as its launcher does


def _experts_untuned(*arguments: Any) -> object:
    found, layer = _experts.shape(*arguments), arguments[-1]
    sizes = {name: found[name] for name in ("M", "E", "N", "K")}
    key = _experts.dtype_key(layer.quant, arguments[0][0].dtype)
    config = _moe().get_default_config(**sizes, topk=found["top_k"], dtype=key, block_shape=layer.block_shape)
    return vllm_experts.template.function(*arguments, config=config)


class _OnCard(Tensor):
    """Weights without data, for compiling. vLLM loads them through TMA only if it sees that they are on a card."""

    device = torch.device("cuda", 0)


@tuner.template(
    **_experts.EXPERTS,
    default=_experts_default,
    shape=lambda *arguments: _experts.shape(*arguments) | _VLLM.dimensions(),
    inputs=_experts_inputs,
    baseline=_experts_untuned,
    baseline_name=_UNTUNED,
)
def vllm_experts(
    activations: tuple[Any, ...],
    weights: tuple[Any, ...],
    shares: Tensor,
    ids: Tensor,
    tables: dict[int, Sorted],
    layer: Layer,
    *,
    config: Config,
) -> tuple[Tensor, ...]:
    """Both launches of `fused_moe_kernel`."""
    both, (visits, tile_experts, padded) = _experts.products(activations, weights, ids), _experts.table(tables, config)
    for product in both:
        _moe().invoke_fused_moe_triton_kernel(
            A=product.a,
            B=product.b.as_subclass(_OnCard) if product.b.is_meta else product.b,
            C=product.out,
            A_scale=product.a_scale,
            B_scale=product.b_scale,
            topk_weights=shares if product.weighted else None,
            sorted_token_ids=visits,
            expert_ids=tile_experts,
            num_tokens_post_padded=padded,
            mul_routed_weight=product.weighted,
            top_k=product.visits_per_row,
            config=config,
            compute_type=product.compute_type,
            **layer.flags,
        )
    return tuple(product.out for product in both)


def _fp8() -> Any:
    return _kernels(
        "model_executor.layers.quantization.utils.fp8_utils",
        w8a8_triton_block_scaled_mm="A B As Bs block_size output_dtype",
        get_w8a8_block_fp8_configs="N K block_n block_k",
    )


def _product_inputs(M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, block: int = 128) -> Any:
    _fp8()
    return _float8.product_inputs(M, N, K, block, dtype, device)


def _product_default(M: int, N: int, K: int, block: int) -> Config:
    configs = _fp8().get_w8a8_block_fp8_configs(N=N, K=K, block_n=block, block_k=block)
    return six_parameters(nearest(configs, M)) if configs else _float8.product_config(block, stages=2)


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: int, config: Config | None = None) -> Any:
    with replaced(_fp8(), get_w8a8_block_fp8_configs=lambda *_, **__: {len(a): config} if config else None):
        return _fp8().w8a8_triton_block_scaled_mm(
            A=a, B=b, As=a_scale, Bs=b_scale, block_size=[block, block], output_dtype=_float8.result_dtype(a)
        )


@tuner.template(
    **_float8.PRODUCT,
    space="../../search_spaces/vllm_block_fp8.toml",
    default=_product_default,
    shape=lambda *arguments: _float8.product_shape(*arguments) | _VLLM.dimensions(),
    inputs=_product_inputs,
    baseline=_product,
    baseline_name=_UNTUNED,
)
def vllm_block_fp8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: int, *, config: Config) -> Any:
    """`a @ b.T`, for a linear layer whose weights are scaled by block."""
    return _product(a, b, a_scale, b_scale, block, config)


def _mamba() -> Any:
    return _kernels(
        "model_executor.layers.mamba.ops.mamba_ssm",
        selective_state_update="state x dt A B C D dt_bias dt_softplus state_batch_indices out",
        try_get_optimal_ssm_config="headdim dstate batch nheads cache_dtype is_blackwell",
        _get_default_ssm_launch_config="dstate is_blackwell",
        override_ssm_config="config",
    )


def _update_inputs(
    M: int,
    heads: int,
    headdim: int,
    dstate: int,
    dtype: torch.dtype,
    device: torch.device,
    groups: int = 1,
    cache_dtype: str | None = None,
) -> tuple[Any, ...]:
    _mamba()
    return _state_update.make_inputs((M, heads, headdim, dstate, groups), cache_dtype, dtype, device)


def _update_default(M: int, heads: int, headdim: int, dstate: int, cache_dtype: str, gpu: Any) -> Config:
    blackwell = gpu.capability // 10 == 10
    rows, warps = _mamba().try_get_optimal_ssm_config(
        headdim=headdim, dstate=dstate, batch=M, nheads=heads, cache_dtype=cache_dtype, is_blackwell=blackwell
    )
    return {"BLOCK_SIZE_M": rows, "num_warps": warps}


def _update_untuned(x: Tensor, state: Tensor, *rest: Tensor) -> object:
    blackwell = tuner.gpu_of(x).capability // 10 == 10
    rows, warps = _mamba()._get_default_ssm_launch_config(dstate=state.shape[-1], is_blackwell=blackwell)
    return vllm_state_update.template.function(x, state, *rest, config={"BLOCK_SIZE_M": rows, "num_warps": warps})


@tuner.template(
    space="../../search_spaces/vllm_state_update.toml",
    default=_update_default,
    shape=lambda *arguments: _state_update.shape(*arguments) | _VLLM.dimensions(),
    inputs=_update_inputs,
    reference=_state_update.reference,
    baseline=_update_untuned,
    baseline_name=_UNTUNED,
    dtypes=("bfloat16",),
    exact=("heads", "headdim", "dstate", "groups"),
    vary=("x", "state", "B", "C"),
)
def vllm_state_update(
    x: Tensor,
    state: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    slots: Tensor,
    *,
    config: Config,
) -> Tensor:
    """Mamba's `selective_state_update`, which updates the cache's `slots` in place."""
    out = torch.empty_like(x)
    with _mamba().override_ssm_config(config=(config["BLOCK_SIZE_M"], config["num_warps"])):
        _mamba().selective_state_update(
            state=state,
            x=x,
            dt=dt,
            A=A,
            B=B,
            C=C,
            D=D,
            dt_bias=dt_bias,
            dt_softplus=True,
            state_batch_indices=slots,
            out=out,
        )
    return out
