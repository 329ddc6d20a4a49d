"""The built-in kernels against torch, on the interpreter."""

import itertools
from importlib import import_module

import pytest
import torch

from tuner import kernels
from tuner.bench.workers.loading import load
from tuner.core.choice import Chooser
from tuner.core.gpu import Gpu
from tuner.core.ranges import draw_shapes
from tuner.core.shape_rules import ShapeRules
from tuner.core.space import facts_of, serves
from tuner.formats.config_file import config_path, read_config_file
from tuner.kernels import matmul
from tuner.kernels._matmul import launches
from tuner.workload.targets import builtin_kernels

from .tile_tools import CARDS

TILES = {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8, "num_warps": 4, "num_stages": 3}
ALGORITHMS = [("pointer", 1), ("pointer", 3), ("tma", 1), ("tma", 2), ("persistent", 1)]


def operands(M, N, K, dtype, a_layout="row", b_layout="col"):
    shape = {"M": M, "N": N, "K": K, "a_layout": a_layout, "b_layout": b_layout}
    arguments = matmul.template.make_inputs(shape, dtype, "cpu")
    assert matmul.template.shape_of(arguments) == shape | {"epilogue": "none", "tf32": False}
    return arguments[0][:2]


def assert_product(out, a, b):
    torch.testing.assert_close(out, (a.double() @ b.double()).to(a.dtype), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("algorithm", "split"), ALGORITHMS)
@pytest.mark.parametrize("layouts", list(itertools.product(["row", "col"], repeat=2)))
def test_every_algorithm_and_layout(algorithm, split, layouts):
    a, b = operands(72, 88, 104, torch.float16, *layouts)
    assert_product(matmul(a, b, config={**TILES, "ALGORITHM": algorithm, "SPLIT_K": split}), a, b)


@pytest.mark.parametrize("b_layout", ["row", "col"])
def test_a_tile_of_two_parts(b_layout):
    (a, b), bias = operands(72, 136, 104, torch.float16, "row", b_layout), torch.randn(136).half()
    out = matmul(a, b, bias, config={**TILES, "BLOCK_N": 80, "ALGORITHM": "tma", "SPLIT_K": 1})
    torch.testing.assert_close(out, (a.double() @ b.double() + bias).half(), rtol=2e-3, atol=1e-3)


# On the interpreter's 4 multiprocessors, the last wave has 1, 2, no and 3 tiles. Those 3 take three turns.
@pytest.mark.parametrize(
    ("M", "N", "K", "splits"), [(72, 136, 1104, 4), (72, 88, 1304, 2), (40, 88, 1304, 0), (24, 136, 8200, 4)]
)
def test_stream_k_splits_the_last_wave(M, N, K, splits, monkeypatch):
    summed, add_up = [], launches.sum_last_tiles
    monkeypatch.setattr(
        launches, "sum_last_tiles", lambda parts, *rest: (summed.append(len(parts)), add_up(parts, *rest))
    )
    (a, b), bias = operands(M, N, K, torch.float16), torch.randn(N).half()
    config = {**TILES, "BLOCK_K": 256, "ALGORITHM": "stream_k", "SPLIT_K": 1}
    out = matmul(a, b, bias, activation="relu", config=config)
    torch.testing.assert_close(out, (a.double() @ b.double() + bias).relu().half(), rtol=2e-3, atol=1e-3)
    assert sum(summed) == splits


def test_a_large_tile_is_stored_in_halves():
    a, b = operands(136, 392, 40, torch.float16)
    config = {**TILES, "BLOCK_M": 128, "BLOCK_N": 256, "ALGORITHM": "persistent", "SPLIT_K": 1, "num_warps": 8}
    assert_product(matmul(a, b, config=config), a, b)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 67, 5), (67, 1, 5), (33, 65, 1), (0, 4, 4), (4, 0, 4), (4, 4, 0)])
def test_awkward_sizes(sizes):
    M, N, K = sizes
    a, b = torch.randn(M, K), torch.randn(K, N)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8_e4m3fn", "int8"])
def test_the_default_obeys_the_rules(dtype):
    template, cards = matmul.template, [gpu for gpu in CARDS if gpu.capability >= 89 or "float8" not in dtype]
    for gpu, M, N, tf32 in itertools.product(cards, [1, 64, 65, 10**6], [1, 4096], [False, dtype == "float32"]):
        shape = {"M": M, "N": N, "K": 197, "a_layout": "row", "b_layout": "col", "epilogue": "none", "tf32": tf32}
        assert serves(template.space, template.default_for(shape, getattr(torch, dtype), gpu), dtype, gpu, shape)


def test_views_that_tma_cannot_address_get_pointers():
    whole = torch.randn(40, 80, dtype=torch.float16)
    for a in (whole[:, 1:33], whole[:, :64:2], whole[:1, :32].expand(40, 32)):
        b = whole[:32, :64]
        assert matmul.template.shape_of(matmul.template.bind((a, b), {}))["a_layout"] == "strided"
        assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (torch.ones(3, 2), "K x N"),
        (torch.ones(2, 2, dtype=torch.float16), "of one dtype"),
        (torch.ones(1, 2, 2), "K x N"),
    ],
)
def test_bad_operands(b, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        matmul(torch.ones(2, 2), b)


@pytest.mark.parametrize(("algorithm", "split"), ALGORITHMS)
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
def test_bias_and_activation(algorithm, split, activation):
    (a, b), bias = operands(40, 72, 104, torch.float32), torch.randn(144)[::2]
    out = matmul(a, b, bias, activation=activation, config={**TILES, "ALGORITHM": algorithm, "SPLIT_K": split})
    exact = a.double() @ b.double() + bias
    exact = getattr(torch.nn.functional, activation)(exact) if activation else exact
    torch.testing.assert_close(out, exact.float(), rtol=1e-4, atol=1e-4)


def test_an_empty_sum_leaves_the_bias_and_relu_keeps_nan():
    out = matmul(torch.ones(2, 0), torch.ones(0, 3), torch.tensor([-1, 2, torch.nan]), activation="relu")
    torch.testing.assert_close(out, torch.tensor([[0, 2, torch.nan]] * 2), equal_nan=True)


@pytest.mark.parametrize(("algorithm", "split"), [*ALGORITHMS, ("stream_k", 1)])
def test_int8_is_exact(algorithm, split):
    a, b = operands(72, 72, 2064, torch.int8)
    a[0], b[:, 0] = 127, 127  # an odd sum past 2^24, which float32 cannot hold
    a[0, 0] = 0
    out = matmul(a, b, config={**TILES, "BLOCK_K": 256, "ALGORITHM": algorithm, "SPLIT_K": split})
    assert out.dtype == torch.int32 and torch.equal(out.long(), a.long() @ b.long())


@pytest.mark.parametrize(
    ("dtype", "extras", "message"),
    [
        (torch.float32, {"bias": torch.ones(3)}, "needs 2 floats"),
        (torch.float32, {"activation": "tanh"}, "not 'tanh'"),
        (torch.float32, {"out_dtype": torch.float16}, "only float8"),
        (torch.float32, {"scale_a": torch.ones(()), "scale_b": torch.ones(())}, "for float8"),
        (torch.float8_e4m3fn, {"scale_a": torch.ones(())}, "together"),
        (torch.float8_e4m3fn, {"scale_a": torch.ones(2), "scale_b": torch.ones(())}, r"shape \(2, 1\)"),
        (torch.int8, {"activation": "relu"}, "exact integers"),
    ],
)
def test_bad_extras(dtype, extras, message):
    a = torch.ones(2, 2).to(dtype)
    with pytest.raises((ValueError, TypeError), match=message):
        matmul(a, a, **extras)


@pytest.mark.parametrize("path", sorted(matmul.template.file.parent.glob("configs/*/*.json")))
def test_the_shipped_configs_are_for_this_source(path):
    file = read_config_file(path)
    assert file.source == getattr(kernels, file.kernel).template.source, "search and export it again"
    assert file.entries


@pytest.mark.parametrize("name", ["matmul", "attention", "rmsnorm", "layernorm", "softmax", "cross_entropy", "swiglu"])
def test_a_shipped_range_has_a_config_of_its_own_for_every_size(name):
    template, card = getattr(kernels, name).template, Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448)
    file = read_config_file(config_path(template.file.parent / "configs", name, card.name))
    space = template.space.for_arch(card.arch)
    assert file.ranges
    for entry in file.ranges:
        shapes = [shape for shape, _ in draw_shapes(entry.shape, 300, seed=11)]
        chooser = Chooser(entry.shape, entry.choice, ShapeRules(space, facts_of({}, entry.dtype, card), shapes[0]))
        assert all(serves(space, chooser.choose(shape), entry.dtype, card, shape) for shape in shapes)


def test_every_registered_kernel_is_exported_whichever_way_it_is_first_imported():
    for name, target in builtin_kernels().items():
        from_its_file = getattr(import_module(target.partition(":")[0]), name)
        assert getattr(kernels, name) is from_its_file is load(f"tuner.kernels:{name}")
    assert set(kernels.__all__) == {*builtin_kernels(), "pack_w4"}
