"""A host function that chooses one tile, and leaves another to an autotuner whose first config is far too slow."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"COLUMNS": columns}) for columns in (4, 128)], key=["n"])
@triton.jit
def double_kernel(x, out, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    for start in range(0, n, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        at, mask = rows * n + columns, (rows < m) & (columns < n)
        tl.store(out + at, 2 * tl.load(x + at, mask=mask), mask=mask)


def double(x):
    out, (m, n) = torch.empty_like(x), x.shape
    ROWS = 4
    double_kernel[(triton.cdiv(m, ROWS),)](x, out, m, n, ROWS=ROWS)
    return out
