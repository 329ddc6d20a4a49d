import pytest
import torch

from tuner.kernels.batched_matmul import bmm, grouped_gemm

from .tile_tools import check_defaults, close, gated, misaligned, same_layout, strided

TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 32, "GROUP_M": 8, "WAVES": 1, "num_warps": 4, "num_stages": 3}
ALGORITHMS = ["pointer", "tma", "persistent"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_bmm_in_every_algorithm(algorithm):
    for N, layout in ((40, "row"), (33, "col")):  # TMA cannot store rows of 33
        shape = {"B": 2, "M": 72, "N": N, "K": 40, "a_layout": layout, "b_layout": layout}
        gated(bmm, shape, ALGORITHM=algorithm, **TILES)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_uneven_and_empty_groups(algorithm):
    config = {"ALGORITHM": algorithm, **TILES}
    gated(grouped_gemm, {"G": 3, "M": 107, "N": 40, "K": 40}, **config)
    a, b = torch.randn(80, 8), torch.randn(4, 8, 4)
    a[70:] = torch.nan  # in no group
    expected = torch.cat([a[:3] @ b[1], a[3:70] @ b[3], torch.zeros(10, 4)])
    for operand in (a, a.T.contiguous().T):
        close(grouped_gemm(operand, b, torch.tensor([0, 3, 3, 70]), config=config), expected)


def test_offsets_beyond_the_rows_are_cut_to_them():
    a, b = torch.randn(8, 4), torch.randn(3, 4, 4)
    close(grouped_gemm(a, b, torch.tensor([-5, 3, 2**40])), torch.cat([a[:3] @ b[1], a[3:] @ b[2]]))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (0, 2, 2, 2), (2, 0, 2, 2), (2, 2, 0, 2), (2, 2, 2, 0)])
def test_sizes_0_and_1(sizes):
    B, M, N, K = sizes
    a, b = torch.randn(B, M, K), torch.randn(B, K, N)
    close(bmm(a, b), a @ b)
    close(grouped_gemm(a.flatten(0, 1), b, M * torch.arange(1, B + 1)), (a @ b).flatten(0, 1))


def test_views_that_tma_cannot_address_get_pointers():
    a, b, offs = torch.randn(2, 8, 8), torch.randn(2, 8, 8), torch.tensor([8, 16], dtype=torch.int32)
    config = {"ALGORITHM": "persistent", **TILES}
    for view in (misaligned, strided):
        close(bmm(view(a), b, config=config), a @ b)
        close(grouped_gemm(a.flatten(0, 1), view(b), view(offs), config=config), (a @ b).flatten(0, 1))
    close(bmm(a, b[:1].expand(2, 8, 8), config=config), a @ b[0])
    same_layout(bmm, a.mT, b.mT)
    same_layout(grouped_gemm, a.flatten(0, 1), b.mT, offs)


def test_the_default_serves_every_shape():
    sizes = {"M": [0, 1, 40, 65, 200, 5000], "N": [0, 1, 100, 999], "K": [1, 999]}
    check_defaults(bmm, B=[3], **sizes)
    check_defaults(grouped_gemm, G=[0, 1, 5], **sizes)


def test_bad_calls():
    a, b = torch.ones(2, 2), torch.ones(1, 2, 2)
    with pytest.raises(ValueError, match=r"\[B, M, K\]"):
        bmm(a, b)
    with pytest.raises(ValueError, match="G offsets"):
        grouped_gemm(a, b, torch.tensor([1, 2]))
    with pytest.raises(TypeError, match="int32 or int64"):
        grouped_gemm(a, b, torch.tensor([2.0]))
    with pytest.raises(RuntimeError, match="no backward"):
        grouped_gemm(a, b.requires_grad_(), torch.tensor([2]))
