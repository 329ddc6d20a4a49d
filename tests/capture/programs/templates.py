"""FlexAttention forward, backward and decode, and matrix products, from Inductor's templates. Each is checked."""

import torch
import triton
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

device = "cpu" if triton.knobs.runtime.interpret else "cuda"
if device == "cpu":
    import cpu_templates  # noqa: F401

torch.manual_seed(0)
TRITON_ONLY = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}


def normal(*shape):
    return torch.randn(shape, device=device, dtype=torch.float16)


def check(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-2, rtol=1e-2, check_dtype=False)


def attention(queries, keys, rule, block, gradients=False, **options):
    """Two heads of queries share one of keys."""
    inputs = [normal(1, 2, queries, 16), normal(1, 1, keys, 16), normal(1, 1, keys, 16)]
    inputs = [tensor.requires_grad_(gradients) for tensor in inputs]
    mask = create_block_mask(rule, None, None, queries, keys, device=device, BLOCK_SIZE=block)
    got = torch.compile(flex_attention, dynamic=False)(
        *inputs, block_mask=mask, enable_gqa=True, kernel_options=options
    )
    allowed = rule(0, 0, torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device))
    expected = scaled_dot_product_attention(*(tensor.float() for tensor in inputs), allowed, enable_gqa=True)
    check(got, expected)
    if gradients:
        weights = normal(*got.shape)
        check(torch.autograd.grad(got, inputs, weights), torch.autograd.grad(expected, inputs, weights.float()))


small = {"bwd_BLOCK_M1": 64, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 64, "BLOCK_M": 64, "BLOCK_N": 64}
attention(130, 100, lambda b, h, q, k: q >= k, 64, gradients=True, **small)
attention(1, 256, lambda b, h, q, k: k < 200 + q, 128)

product = torch.compile(lambda a, b: (a @ b).relu(), options=TRITON_ONLY, dynamic=True)
for rows in (40, 70):
    a, b = normal(rows, 24).float(), normal(24, 50).float()
    check(product(a, b), (a @ b).relu())
a, b = normal(2, 40, 96).float(), normal(2, 96, 20).float()
check(torch.compile(torch.bmm, options=TRITON_ONLY)(a, b), a @ b)
