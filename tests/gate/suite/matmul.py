"""Matrix products."""

import torch
import triton
import triton.language as tl

import tuner

from .entry import FLOAT, Entry, randn, ways

_TILE = 64


@triton.jit(do_not_specialize=["M", "N", "K"])
def _matmul(a, b, out, M, N, K, WAY: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """A program makes a band of rows, tile after tile, from its share of K."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    steps = K // DEPTH if WAY == "dropped_k_tail" else tl.cdiv(K, DEPTH)
    share = steps // tl.num_programs(1) if WAY == "uneven_split" else tl.cdiv(steps, tl.num_programs(1))
    pitch = K if WAY == "wrong_stride" else N
    total = tl.zeros((TILE, TILE), tl.float32)
    for column in range(0, N, TILE):
        cols = column + tl.arange(0, TILE)[None, :]
        if WAY != "stale_accumulator":
            total = tl.zeros((TILE, TILE), tl.float32)
        for step in range(share):
            turn = share - 1 - step if WAY == "backwards" else step
            ks = (tl.program_id(1) * share + turn) * DEPTH + tl.arange(0, DEPTH)
            if WAY == "masks_only_b":
                left = tl.load(a + rows * K + ks[None, :], rows < M, 0.0)
            else:
                left = tl.load(a + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
            right = tl.load(b + ks[:, None] * pitch + cols, (ks[:, None] < K) & (cols < N), 0.0)
            total = tl.dot(left, right, total)
            if WAY == "narrow_accumulator":
                total = total.to(a.dtype.element_ty).to(tl.float32)
        result = total.to(out.dtype.element_ty)
        if WAY == "split_k" or WAY == "uneven_split":
            tl.atomic_add(out + rows * N + cols, result, (rows < M) & (cols < N))
        elif WAY == "no_row_mask":
            tl.store(out + rows * N + cols, result, cols < N)
        else:
            tl.store(out + rows * N + cols, result, (rows < M) & (cols < N))


def _launch(a, b, way):
    (M, K), N = a.shape, b.shape[1]
    splits = 2 if way == "uneven_split" else 8 if way == "split_k" else 1
    depth = 64 if a.is_cuda or K < 8192 else 4096  # the interpreter is fast only on large tiles
    out = a.new_zeros(M, N) if splits > 1 else a.new_empty(M, N)
    _matmul[triton.cdiv(M, _TILE), splits](a, b, out, M, N, K, way, _TILE, depth)
    return out


def _inputs(M, N, K, dtype, device):
    return randn(M, K, dtype=dtype, device=device), randn(K, N, dtype=dtype, device=device)


def _shape(a, b):
    return {"M": a.shape[0], "N": b.shape[1], "K": a.shape[1]}


@tuner.template(**ways("plain"), shape=_shape, inputs=_inputs, reference=torch.matmul)
def matmul(a, b, *, config):
    return _launch(a, b, config["WAY"])


@tuner.template(
    **ways("plain"), shape=_shape, inputs=_inputs, reference=lambda a, b: a.float() @ b.float(), exact=("M", "N", "K")
)
def upcast_matmul(a, b, *, config):
    return _launch(a, b, config["WAY"])


SMALL, RAGGED = {"M": 64, "N": 64, "K": 64}, {"M": 50, "N": 40, "K": 100}
ENTRIES = [
    Entry(matmul, "backwards", "ok", RAGGED),
    Entry(matmul, "plain", "ok", RAGGED, FLOAT),
    Entry(upcast_matmul, "split_k", "ok", SMALL | {"K": 32768}, bfloat16=False),
    Entry(matmul, "narrow_accumulator", "wrong", SMALL | {"K": 2048}),
    Entry(upcast_matmul, "narrow_accumulator", "wrong", SMALL | {"K": 1024}),
    Entry(matmul, "dropped_k_tail", "wrong", SMALL),
    Entry(matmul, "uneven_split", "wrong", SMALL | {"K": 128}, bfloat16=False),
    Entry(matmul, "wrong_stride", "wrong", SMALL),
    Entry(matmul, "stale_accumulator", "wrong", SMALL),
    Entry(matmul, "masks_only_b", "wrong", RAGGED),
    Entry(matmul, "no_row_mask", "out_of_bounds", RAGGED),
]
