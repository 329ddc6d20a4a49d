"""SGLang's own Triton kernels. The default is the config that it would use now, and the baseline has no tuned file."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

import tuner

from . import _experts, _float8
from ._experts import Layer, Product, Sorted
from ._installed import Engine, nearest, replaced, six_parameters

Tensor = torch.Tensor
Config = dict[str, Any]

_SGLANG = Engine("sglang", "SGLang", "1.0.1")
_UNTUNED = "untuned SGLang"
_QUANTISERS = ("scaled_fp8_quant", "per_token_group_quant_fp8", "sglang_per_token_group_quant_fp8")
# Its plain product refuses these two parameters, so they are passed only where they select its kernel for Hopper.
_PLAIN = {"SPLIT_K": 1, "SWAP_AB": False}


def _moe() -> Any:
    return _SGLANG.module(
        "kernels.ops.moe.fused_moe_triton_kernels",
        invoke_fused_moe_kernel="""A B bias C A_scale B_scale B_zp topk_weights topk_ids sorted_token_ids expert_ids
            num_tokens_post_padded mul_routed_weight top_k config compute_type use_fp8_w8a8 use_int8_w8a8
            use_int8_w8a16 use_int4_w4a16 per_channel_quant block_shape""",
        **dict.fromkeys(_QUANTISERS),
    )


def _moe_configs() -> Any:
    return _SGLANG.module(
        "srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
        get_moe_configs="E N dtype block_n block_k per_channel_quant",
        get_default_config="M E N K topk dtype is_marlin block_shape",
        get_exec=None,
    )


def _usual_server() -> AbstractContextManager[None]:
    """Its loader asks for one of the server's options, which exist only in a server."""
    options = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    return replaced(_moe_configs(), get_exec=lambda: options)


def _quantised_already(product: Product) -> AbstractContextManager[None]:
    """Its launcher would quantise the activations."""
    return replaced(_moe(), **dict.fromkeys(_QUANTISERS, lambda values, *_, **__: (values, product.a_scale)))


def _sort(ids: Tensor, E: int, rows: int, layer: Layer) -> Sorted:
    visits = ids.numel()
    length = visits * rows if visits <= E else visits + (E + 1) * (rows - 1)
    return _experts.sorted_visits(ids, E, rows, -(-length // 4) * 4, with_remote=True)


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
    _moe(), _moe_configs()  # now, since the imports take longer than one run of a config may
    return _experts.make_inputs((M, E, N, K, top_k), Layer(quant, block, ep, shared, routing), dtype, device, _sort)


def _untuned_config(M: int, E: int, N: int, K: int, top_k: int, quant: str, block: int, dtype: torch.dtype) -> Config:
    key, blocks = _experts.dtype_key(quant, dtype), [block, block] if block else None
    with _usual_server():
        config = _moe_configs().get_default_config(
            M=M, E=E, N=N, K=K, topk=top_k, dtype=key, is_marlin=False, block_shape=blocks
        )
    return six_parameters(config)


def _experts_default(M: int, E: int, N: int, K: int, top_k: int, quant: str, block: int, dtype: torch.dtype) -> Config:
    key = _experts.dtype_key(quant, dtype)
    with _usual_server():
        configs = _moe_configs().get_moe_configs(
            E=E, N=N, dtype=key, block_n=block, block_k=block, per_channel_quant=quant == "channel"
        )
    if not configs:
        return _untuned_config(M, E, N, K, top_k, quant, block, dtype)
    return six_parameters(nearest(configs, M))


def _experts_untuned(*arguments: Any) -> object:
    found = _experts.shape(*arguments)
    sizes = {name: found[name] for name in ("M", "E", "N", "K", "top_k", "quant", "block")}
    return sglang_experts.template.function(*arguments, config=_untuned_config(**sizes, dtype=arguments[0][0].dtype))


@tuner.template(
    **_experts.EXPERTS,
    default=_experts_default,
    shape=lambda *arguments: _experts.shape(*arguments) | _SGLANG.dimensions(),
    inputs=_experts_inputs,
    baseline=_experts_untuned,
    baseline_name=_UNTUNED,
)
def sglang_experts(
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
        with _quantised_already(product):
            _moe().invoke_fused_moe_kernel(
                A=product.a,
                B=product.b,
                bias=None,
                C=product.out,
                A_scale=product.a_scale,
                B_scale=product.b_scale,
                B_zp=None,
                topk_weights=shares,
                topk_ids=ids,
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
    return _SGLANG.module(
        "kernels.ops.gemm.fp8_kernel",
        w8a8_block_fp8_matmul_triton="A B As Bs block_size output_dtype",
        get_w8a8_block_fp8_configs="N K block_n block_k",
    )


def _product_inputs(M: int, N: int, K: int, dtype: torch.dtype, device: torch.device, block: int = 128) -> Any:
    _fp8()
    return _float8.product_inputs(M, N, K, block, dtype, device)


def _product_default(M: int, N: int, K: int, block: int) -> Config:
    configs = _fp8().get_w8a8_block_fp8_configs(N=N, K=K, block_n=block, block_k=block)
    config = nearest(configs, M) if configs else _float8.product_config(block, stages=3)
    return six_parameters(config) | {name: config.get(name, plain) for name, plain in _PLAIN.items()}


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: int, config: Config | None = None) -> Any:
    with replaced(_fp8(), get_w8a8_block_fp8_configs=lambda *_, **__: {len(a): config} if config else None):
        return _fp8().w8a8_block_fp8_matmul_triton(
            A=a, B=b, As=a_scale, Bs=b_scale, block_size=[block, block], output_dtype=_float8.result_dtype(a)
        )


@tuner.template(
    **_float8.PRODUCT,
    space="../../search_spaces/sglang_block_fp8.toml",
    default=_product_default,
    shape=lambda *arguments: _float8.product_shape(*arguments) | _SGLANG.dimensions(),
    inputs=_product_inputs,
    baseline=_product,
    baseline_name=_UNTUNED,
)
def sglang_block_fp8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, block: int, *, config: Config) -> Any:
    """`a @ b.T`, for a linear layer whose weights are scaled by block."""
    given = {name: value for name, value in config.items() if _PLAIN.get(name) != value}
    return _product(a, b, a_scale, b_scale, block, given)
