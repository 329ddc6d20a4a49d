"""The host functions that are measured, each called as a real model calls it.

The list was fixed before the first measurement. A case returns the call, with fresh random inputs. Each size is given
as `size(on the card, on the interpreter)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
import triton.language as tl
from inputs import (
    DEVICE,
    FP8,
    HALF,
    bits,
    full,
    integers,
    lengths,
    normal,
    packed,
    reseed,
    shuffled,
    size,
    starts,
    uniform,
    zeros,
)


@dataclass(frozen=True)
class Case:
    module: str
    function: str
    shape: str
    make: Callable[[Callable], partial]
    needs_card: bool

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def call(self, seed: int = 0, ragged: bool = False) -> partial:
        function = getattr(import_module(self.module), self.function)
        reseed(seed, ragged)
        return self.make(function)


CASES: dict[str, Case] = {}


def case(path: str, shape: str, variant: str = "", needs_card: bool = False) -> Callable:
    """`needs_card` is for a kernel that the interpreter cannot run, such as one that uses libdevice or makes float8."""
    module, _, function = path.rpartition(".")

    def register(make: Callable) -> Callable:
        CASES[f"{function}{variant}"] = Case(module, function, shape, make, needs_card)
        return make

    return register


# Llama-3-8B, unless a case names another model.
HEADS, KV_HEADS, HEAD = size((32, 8, 128), (4, 1, 32))
HIDDEN, INNER, WORDS = size((4096, 14336, 128256), (128, 200, 3000))
TOKENS = size(2048, 12)

# vLLM

_ATTENTION, _LAYERS = "vllm.v1.attention.ops", "vllm.model_executor.layers"


def _unified_attention(function, sequences, queries):
    keys, page = size(2048, 64), 16
    pages = sequences * keys // page
    return partial(
        function,
        q=normal(sequences * queries, HEADS, HEAD),
        k=normal(pages, page, KV_HEADS, HEAD),
        v=normal(pages, page, KV_HEADS, HEAD),
        out=zeros(sequences * queries, HEADS, HEAD),
        cu_seqlens_q=starts(sequences, queries),
        max_seqlen_q=queries,
        seqused_k=lengths(sequences, keys, shortest=queries),
        max_seqlen_k=keys,
        softmax_scale=HEAD**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=shuffled(pages, torch.int32).view(sequences, -1),
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )


_unified = partial(case, f"{_ATTENTION}.triton_unified_attention.unified_attention")


@_unified("Llama-3-8B, 1 x 2,048 queries, 2,048 keys", ":prefill")
def _(function):
    return _unified_attention(function, 1, size(2048, 32))


@_unified("Llama-3-8B, 4 x 256 queries, 2,048 keys", ":chunked")
def _(function):
    return _unified_attention(function, *size((4, 256), (2, 10)))


@_unified("Llama-3-8B, 64 x 1 queries, 2,048 keys", ":decode")
def _(function):
    return _unified_attention(function, size(64, 3), 1)


@case(f"{_ATTENTION}.triton_prefill_attention.context_attention_fwd", "Whisper-large's encoder, 4 x 1,500 frames")
def _(function):
    clips, frames, heads, head = size((4, 1500, 20, 64), (2, 150, 1, 32))
    q, k, v = (normal(clips * frames, heads, head) for _ in range(3))
    spans = starts(clips, frames)[:-1], lengths(clips, frames)
    return partial(function, q, k, v, torch.zeros_like(q), *spans, frames, is_causal=False)


@case(f"{_ATTENTION}.triton_merge_attn_states.merge_attn_states", "Llama-3-8B, 2,048 tokens")
def _(function):
    prefix, suffix = ([normal(TOKENS, HEADS, HEAD), normal(HEADS, TOKENS, dtype=torch.float32)] for _ in range(2))
    return partial(function, zeros(TOKENS, HEADS, HEAD), *prefix, *suffix)


@case(f"{_ATTENTION}.triton_reshape_and_cache_flash.triton_reshape_and_cache_flash", "Llama-3-8B, 2,048 tokens")
def _(function):
    pages, page, one = size(512, 4), 16, full(1, 1, torch.float32)
    new = [normal(TOKENS, KV_HEADS, HEAD) for _ in range(2)]
    caches = [normal(pages, page, KV_HEADS, HEAD) for _ in range(2)]
    slots = (shuffled(pages)[:, None] * page + torch.arange(page, device=DEVICE)).flatten()[:TOKENS]
    return partial(function, *new, *caches, slots, "auto", one, one)


@case(f"{_LAYERS}.fused_moe.fused_moe.invoke_fused_moe_triton_kernel", "Qwen3-30B-A3B, TP 4, gate and up, 512 tokens")
def _(function):
    tokens, experts, top, hidden, inner = size((512, 128, 8, 2048, 192), (12, 4, 2, 128, 32))
    up, down = (experts, 2 * inner, hidden), (experts, hidden, inner)
    config = import_module(function.__module__).try_get_optimal_moe_config(up, down, top, None, tokens)
    weights, chosen = normal(tokens, experts, dtype=torch.float32).softmax(-1).topk(top)
    return partial(
        function,
        *(normal(tokens, hidden), normal(*up) / 32, zeros(tokens, top, 2 * inner), None, None, weights),
        *_grouped_by_expert(chosen, experts, config["BLOCK_SIZE_M"]),
        mul_routed_weight=False,
        top_k=top,
        config=config,
        compute_type=size(tl.bfloat16, tl.float16),
        **dict.fromkeys(["use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"], False),
        per_channel_quant=False,
    )


def _grouped_by_expert(chosen, experts, block):
    """What vLLM's compiled `moe_align_block_size` returns: padded rows, each block's expert, and the rows in use."""
    chosen = chosen.flatten().cpu()
    rows = torch.full((len(chosen) + experts * (block - 1),), len(chosen))
    owners, used = torch.zeros(-(-len(rows) // block)), 0
    for expert in range(experts):
        own = (chosen == expert).nonzero().flatten()
        blocks = -(-len(own) // block)
        rows[used * block :][: len(own)] = own
        owners[used : used + blocks] = expert
        used += blocks
    return [tensor.to(DEVICE, torch.int32) for tensor in (rows, owners, torch.tensor([used * block]))]


@case(f"{_LAYERS}.quantization.utils.fp8_utils.w8a8_triton_block_scaled_mm", "Qwen3-30B-A3B's QKV, 512 tokens")
def _(function):
    m, n, k = size((512, 5120, 2048), (70, 256, 256))
    scales = uniform(m, k // 128, low=0.05, high=0.2), uniform(n // 128, k // 128, low=0.05, high=0.2)
    return partial(function, normal(m, k, dtype=FP8), normal(n, k, dtype=FP8), *scales, [128, 128], HALF)


@case(f"{_LAYERS}.quantization.compressed_tensors.triton_scaled_mm.triton_scaled_mm", "Llama-3-8B's QKV, 256 tokens")
def _(function):
    m, n, k = size((256, 6144, 4096), (40, 96, 256))
    x, weight = (integers(rows, k, low=-127, high=128, dtype=torch.int8) for rows in (m, n))
    return partial(function, x, weight.T, *(uniform(rows, 1, low=1e-3, high=2e-3) for rows in (m, n)), HALF)


@case(f"{_LAYERS}.quantization.awq_triton.awq_gemm_triton", "Llama-3-8B's gate and up, 16 tokens")
def _(function):
    (m, n, k), group, half = size((16, 28672, 4096), (5, 64, 256)), 128, torch.float16
    scales = uniform(k // group, n, low=1e-3, high=4e-3, dtype=half)
    return partial(function, normal(m, k, dtype=half), bits(k, n // 8), scales, bits(k // group, n // 8), 8)


@case(f"{_LAYERS}.mamba.ops.mamba_ssm.selective_state_update", "Nemotron-H-8B, 16 sequences")
def _(function):
    batch, heads, head, state, groups = size((16, 128, 64, 128, 8), (2, 2, 16, 16, 1))
    return partial(
        function,
        state=normal(batch + 1, heads, head, state, dtype=torch.float32),
        x=normal(batch, heads, head),
        dt=normal(batch, heads, 1).expand(-1, -1, head),
        A=uniform(heads, 1, 1, low=-4, high=-1).expand(-1, head, state),
        B=normal(batch, groups, state),
        C=normal(batch, groups, state),
        D=normal(heads, 1).expand(-1, head),
        dt_bias=uniform(heads, 1, low=-4, high=-2, dtype=HALF).expand(-1, head),
        dt_softplus=True,
        state_batch_indices=shuffled(batch, torch.int32) + 1,
        out=zeros(batch, heads, head),
    )


@case("vllm.v1.worker.gpu.sample.gumbel.gumbel_sample", "Llama-3-8B, 64 sequences")
def _(function):
    batch = size(64, 2)
    logits, temperature = 3 * normal(batch, WORDS, dtype=torch.float32), uniform(batch, low=0.6, high=1.0)
    seeds, positions = integers(batch, high=2**62), integers(batch, high=4096)
    return partial(function, logits, shuffled(batch, torch.int32), temperature, seeds, positions, True, False)


@case("vllm.v1.worker.gpu.sample.logprob.compute_token_logprobs", "Llama-3-8B, 64 sequences, 6 tokens of each")
def _(function):
    batch = size(64, 2)
    return partial(function, 3 * normal(batch, WORDS), integers(batch, 6, high=WORDS))


# SGLang

_OPS = "sglang.kernels.ops"


@case(f"{_OPS}.attention.extend_attention.extend_attention_fwd", "Llama-3-8B, 4 x 512 tokens after 1,024 cached")
def _(function):
    batch, new, cached = size((4, 512, 1024), (2, 20, 40))
    q, k, v = (normal(batch * new, heads, HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
    caches = [normal(batch * cached, KV_HEADS, HEAD) for _ in range(2)]
    indices = starts(batch, new), packed(batch, cached), shuffled(batch * cached)
    return partial(function, q, k, v, torch.zeros_like(q), *caches, *indices, None, True, None, new, 1.0, 1.0)


@case(f"{_OPS}.attention.decode_attention.decode_attention_fwd", "Llama-3-8B, 16 sequences of 2,048")
def _(function):
    batch, keys, splits = size((16, 2048, 8), (2, 100, 2))
    q, caches = normal(batch, HEADS, HEAD), [normal(batch * keys, KV_HEADS, HEAD) for _ in range(2)]
    parts = [zeros(batch, HEADS, splits, *last, dtype=torch.float32) for last in ([HEAD], [])]
    tensors = q, *caches, torch.zeros_like(q), packed(batch, keys), shuffled(batch * keys), *parts, full(batch, splits)
    return partial(function, *tensors, splits, HEAD**-0.5, 1.0, 1.0)


@case(f"{_OPS}.attention.fla.chunk_o.chunk_fwd_o", "Qwen3-Next's gated delta net, 2,048 tokens", needs_card=True)
def _(function):
    tokens, key_heads, heads, head = size((2048, 16, 32, 128), (128, 1, 2, 32))
    q, k, v = (normal(1, tokens, count, head) for count in (key_heads, key_heads, heads))
    decay = uniform(1, tokens // 64, 64, heads, low=-0.1, high=0).cumsum(2).flatten(1, 2)
    return partial(function, q, k, v, normal(1, tokens // 64, heads, head, head), decay)


@case(f"{_OPS}.lora.dense.sgemm_lora_a.sgemm_lora_a_fwd", "Llama-3-8B's QKV at rank 16, 8 x 256 tokens")
def _(function):
    batch, length, adapters, rank = size((8, 256, 4, 16), (2, 20, 2, 16))
    info = SimpleNamespace(
        bs=batch,
        max_len=length,
        seg_lens=full(batch, length),
        seg_indptr=starts(batch, length),
        weight_indices=integers(batch, high=adapters, dtype=torch.int32),
        lora_ranks=full(adapters, rank),
        permutation=None,
    )
    return partial(function, normal(batch * length, HIDDEN), normal(adapters, 3 * rank, HIDDEN) / 64, info, stack_num=3)


@case(f"{_OPS}.moe.fused_moe_triton_kernels.moe_sum_reduce_triton", "DeepSeek-V3, 512 tokens")
def _(function):
    tokens, top, hidden = size((512, 8, 7168), (6, 2, 300))
    return partial(function, normal(tokens, top, hidden), zeros(tokens, hidden), 2.5)


@case(f"{_OPS}.quantization.int8_kernel.per_token_group_quant_int8", "DeepSeek-V3, 2,048 tokens")
def _(function):
    return partial(function, normal(TOKENS, size(7168, 256)), 128)


@case(f"{_OPS}.grammar.bitmask_ops.apply_token_bitmask_inplace_triton", "Llama-3-8B, 64 sequences")
def _(function):
    batch = size(64, 2)
    return partial(function, normal(batch, WORDS, dtype=torch.float32), bits(batch, WORDS // 32))


# Liger


@case("liger_kernel.ops.cross_entropy.cross_entropy_forward", "Llama-3-8B, 512 tokens, with the gradient")
def _(function):
    tokens = size(512, 4)
    logits, labels = (3 * normal(tokens, WORDS)).requires_grad_(), integers(tokens, high=WORDS)
    return partial(function, logits, labels, None, -100, 0.0, 0.0, "mean", None, False)


@case("liger_kernel.ops.rms_norm.rms_norm_forward", "Llama-3-8B, 2,048 tokens", needs_card=True)
def _(function):
    return partial(function, normal(TOKENS, HIDDEN), normal(HIDDEN), 1e-5, 0.0, "llama", None)


@case("liger_kernel.ops.layer_norm.layer_norm_backward", "CLIP ViT-L/14, 32 images")
def _(function):
    tokens, hidden = size((32 * 257, 1024), (12, 128))
    gradient, x, weight, bias = normal(tokens, hidden), normal(tokens, hidden), normal(hidden), normal(hidden)
    return partial(function, gradient, x, weight, bias, x.mean(-1), x.var(-1, correction=0).rsqrt())


@case("liger_kernel.ops.swiglu.swiglu_forward", "Llama-3-8B, 2,048 tokens", needs_card=True)
def _(function):
    return partial(function, normal(TOKENS, INNER), normal(TOKENS, INNER))


@case("liger_kernel.ops.rope.rope_forward", "Llama-3-8B, 2,048 tokens")
def _(function):
    q, k = (normal(1, TOKENS, heads, HEAD).transpose(1, 2) for heads in (HEADS, KV_HEADS))
    angles = normal(1, TOKENS, HEAD // 2).repeat(1, 1, 2)
    return partial(function, q, k, angles.cos(), angles.sin())


# FLA


@case("fla.ops.attn.parallel.parallel_attn_fwd", "Llama-3-8B, 2,048 tokens")
def _(function):
    q, k, v = (normal(1, size(2048, 150), heads, HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
    return partial(function, q, k, v, None, None, HEAD**-0.5)


@case("fla.ops.gated_delta_rule.fused_recurrent.fused_recurrent_gated_delta_rule_fwd", "Qwen3-Next, 32 sequences")
def _(function):
    batch, key_heads, heads, head = size((32, 16, 32, 128), (2, 1, 2, 32))
    return partial(
        function,
        *(normal(batch, 1, count, head) for count in (key_heads, key_heads, heads)),
        g=uniform(batch, 1, heads, low=-0.1, high=0),
        beta=uniform(batch, 1, heads, low=0, high=1, dtype=HALF),
        scale=head**-0.5,
        initial_state=normal(batch, heads, head, head, dtype=torch.float32),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


@case("fla.ops.common.fused_recurrent.fused_recurrent_fwd", "GLA-1.3B, 16 x 32 tokens")
def _(function):
    batch, tokens, heads, key, value = size((16, 32, 4, 256, 512), (1, 4, 2, 32, 64))
    return partial(
        function,
        *(normal(batch, tokens, heads, head) for head in (key, key, value)),
        gk=uniform(batch, tokens, heads, key, low=-0.1, high=0, dtype=HALF),
        scale=key**-0.5,
        initial_state=normal(batch, heads, key, value, dtype=torch.float32),
        output_final_state=True,
    )


# torchao

_BLOCKWISE = "torchao.prototype.blockwise_fp8_training.kernels"


@case(f"{_BLOCKWISE}.triton_fp8_gemm_1x128_128x128", "DeepSeek-V3's shared expert, 2,048 tokens")
def _(function):
    m, n, k = size((2048, 2048, 7168), (256, 256, 256))
    scales = uniform(k // 128, m, low=0.05, high=0.2).T, uniform(n // 128, k // 128, low=0.05, high=0.2).T
    return partial(function, normal(m, k, dtype=FP8), normal(n, k, dtype=FP8).T, *scales, 128, HALF)


@case(f"{_BLOCKWISE}.triton_fp8_blockwise_weight_quant_rhs", "DeepSeek-V3's shared expert", needs_card=True)
def _(function):
    return partial(function, normal(*size((2048, 7168), (256, 256))))
