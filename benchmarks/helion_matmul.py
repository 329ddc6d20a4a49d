"""A matmul for Helion to tune."""

import helion
import helion.language as hl
import torch


@helion.kernel(static_shapes=True, autotune_effort="quick")
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols], dtype=torch.float32)
        for inner in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, inner], b[inner, cols])
        out[rows, cols] = total
    return out
