"""Captures, tunes and pins kernels of liger-kernel and fla-core, forward and backward, as they come installed.

pip install liger-kernel==0.8.7 fla-core==0.6.2
python benchmarks/libraries.py --gpu h100
"""

from functools import partial

from programs import main


def steps(on_card: bool) -> dict:
    import torch
    from fla.modules.norm.l2norm import l2norm
    from fla.ops.simple_gla import chunk_simple_gla
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    device, dtype = ("cuda", torch.bfloat16) if on_card else ("cpu", torch.float32)
    # One sequence of a Llama-like model.
    tokens, hidden, inner, words, heads, head = (
        (2048, 4096, 11008, 32000, 32, 128) if on_card else (5, 48, 72, 90, 2, 16)
    )
    normal = partial(torch.randn, device=device, dtype=dtype)

    def trained(function, *shapes):
        """A forward and a backward pass. These kernels overwrite their inputs and gradients, so they get copies."""
        leaves, gradients = [normal(shape).requires_grad_() for shape in shapes], []

        def step():
            outputs = function(*(leaf.clone() for leaf in leaves))
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            if not gradients:
                gradients.extend(map(torch.randn_like, outputs))
            return *outputs, *torch.autograd.grad(outputs, leaves, [gradient.clone() for gradient in gradients])

        return step

    def cross_entropy():
        labels = torch.randint(words, (tokens,), device=device)
        usual, in_place = (None, -100, 0.0, 0.0, "mean", None, False, False, False, None), True
        return trained(lambda x: LigerCrossEntropyFunction.apply(x, labels, *usual, in_place)[0], (tokens, words))

    def rope():
        angles = normal(1, tokens, head)
        cos, sin = angles.cos(), angles.sin()

        def rotated(q, k):
            return LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

        return trained(rotated, by_head, (1, tokens, max(heads // 4, 1), head))

    rows, by_head = (tokens, hidden), (1, tokens, heads, head)
    every = {
        "Liger cross-entropy": cross_entropy,
        "Liger SwiGLU": partial(trained, LigerSiLUMulFunction.apply, (tokens, inner), (tokens, inner)),
        "Liger RMSNorm": partial(trained, lambda x, w: LigerRMSNormFunction.apply(x, w, 1e-6), rows, hidden),
        "Liger LayerNorm": partial(trained, lambda *a: LigerLayerNormFunction.apply(*a, 1e-6), rows, hidden, hidden),
        "Liger RoPE": rope,
        "FLA l2norm": partial(trained, l2norm, by_head),
        "FLA chunked linear attention": partial(trained, lambda *qkv: chunk_simple_gla(*qkv)[0], *[by_head] * 3),
    }
    # The others need libdevice, or methods that the interpreter's scalars lack.
    return every if on_card else {name: every[name] for name in ("Liger cross-entropy", "Liger RoPE", "FLA l2norm")}


if __name__ == "__main__":
    main(__file__, steps, "40s")
