"""The random operands of `matmul` and `cutlass_matmul`."""

import torch

from .epilogue import FP8


def random_matrix(rows: int, cols: int, layout: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if layout not in ("row", "col", "strided"):
        raise ValueError(f"a layout is row, col or strided, not {layout!r}")
    sizes = {"row": (rows, cols), "col": (cols, rows), "strided": (rows, 2 * cols)}[layout]
    if dtype == torch.int8:
        whole = torch.randint(-128, 128, sizes, dtype=dtype, device=device)
    else:
        whole = torch.randn(sizes, dtype=torch.float16 if dtype == FP8 else dtype, device=device).to(dtype)
    return whole if layout == "row" else whole.T if layout == "col" else whole[:, ::2]
