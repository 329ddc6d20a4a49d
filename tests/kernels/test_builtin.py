"""The built-in kernels against torch, on the interpreter."""

import itertools

import pytest
import torch

from tuner import kernels
from tuner.core.config_file import read_config_file
from tuner.kernels import matmul, rmsnorm

TILES = {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8, "num_warps": 4, "num_stages": 3}
ALGORITHMS = [("pointer", 1), ("pointer", 3), ("tma", 1), ("tma", 2), ("persistent", 1)]


def operands(M, N, K, dtype, a_layout="row", b_layout="col"):
    shape = {"M": M, "N": N, "K": K, "a_layout": a_layout, "b_layout": b_layout}
    arguments = matmul.template.make_inputs(shape, dtype, "cpu")
    assert matmul.template.shape_of(arguments) == shape
    return arguments[0]


def assert_product(out, a, b):
    torch.testing.assert_close(out, (a.double() @ b.double()).to(a.dtype), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("algorithm", "split"), ALGORITHMS)
@pytest.mark.parametrize("layouts", list(itertools.product(["row", "col"], repeat=2)))
def test_every_algorithm_and_layout(algorithm, split, layouts):
    a, b = operands(72, 88, 104, torch.float16, *layouts)
    assert_product(matmul(a, b, config={**TILES, "ALGORITHM": algorithm, "SPLIT_K": split}), a, b)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 67, 5), (67, 1, 5), (33, 65, 1), (0, 4, 4), (4, 0, 4), (4, 4, 0)])
def test_awkward_sizes(sizes):
    M, N, K = sizes
    a, b = torch.randn(M, K), torch.randn(K, N)
    assert_product(matmul(a, b), a, b)


def test_views_that_tma_cannot_address_get_pointers():
    whole = torch.randn(40, 80, dtype=torch.float16)
    for a in (whole[:, 1:33], whole[:, :64:2], whole[:1, :32].expand(40, 32)):
        b = whole[:32, :64]
        assert matmul.template.shape(a, b)["a_layout"] == "strided"
        assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (torch.ones(3, 2), "K x N"),
        (torch.ones(2, 2, dtype=torch.float16), "all float16"),
        (torch.ones(2, 2, requires_grad=True), "no backward"),
    ],
)
def test_bad_operands(b, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        matmul(torch.ones(2, 2), b)


@pytest.mark.parametrize("block", [256, 1024])
def test_rmsnorm(block):
    x, weight = torch.randn(769, 3, 2).permute(2, 1, 0), torch.randn(769)
    out = rmsnorm(x, weight, eps=0.1, config={"ROWS": 4, "BLOCK": block, "num_warps": 4})
    torch.testing.assert_close(out, x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight)


@pytest.mark.parametrize("path", sorted(matmul.template.file.parent.glob("configs/*/*.json")))
def test_the_shipped_configs_are_for_this_source(path):
    file = read_config_file(path)
    assert file.source == getattr(kernels, file.kernel).template.source, "search and export it again"
    assert file.entries
