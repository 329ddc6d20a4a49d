"""What `matmul` and `cutlass_matmul` share: their sizes, and their random operands."""

import torch

from .epilogue import FP8


def product_sizes(kernel: str, a: torch.Tensor, b: torch.Tensor) -> dict[str, int]:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"{kernel} needs an M x K and a K x N matrix, not {tuple(a.shape)} and {tuple(b.shape)}")
    return {"M": a.shape[0], "N": b.shape[1], "K": a.shape[1]}


def random_matrix(rows: int, cols: int, layout: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if layout not in ("row", "col", "strided"):
        raise ValueError(f"a layout is row, col or strided, not {layout!r}")
    sizes = {"row": (rows, cols), "col": (cols, rows), "strided": (rows, 2 * cols)}[layout]
    if dtype == torch.int8:
        whole = torch.randint(-128, 128, sizes, dtype=dtype, device=device)
    else:
        whole = torch.randn(sizes, dtype=torch.float16 if dtype == FP8 else dtype, device=device).to(dtype)
    return whole if layout == "row" else whole.T if layout == "col" else whole[:, ::2]
