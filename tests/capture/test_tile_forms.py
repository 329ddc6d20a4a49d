"""More ways in which host code arrives at a tile. Each function doubles its input."""

from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

from .hosts import SEEN, N, _scale, data, ints
from .test_host_functions import Recorded


def written_twice(x):
    y = torch.empty_like(x)
    _scale[(triton.cdiv(N, 16),)](x, y, N, BLOCK=16)
    return y


def rounded_up_by_hand(x):
    y, programs = torch.empty_like(x), (N + 15) // 16
    grid = (programs,)
    _scale[grid](x, y, N, BLOCK=16)
    return y


def in_bytes(x):
    y, width = torch.empty_like(x), 64 // x.element_size()
    _scale[(triton.cdiv(N, width),)](x, y, N, width)
    return y


def doubled_in_a_loop(x):
    y, width = torch.empty_like(x), 1
    while 8 * width < N:
        width *= 2
    _scale[(triton.cdiv(N, width),)](x, y, N, width)
    return y


def halved_in_no_turn(x):
    y, width = torch.empty_like(x), 16
    while True:
        if N // width >= 4:
            break
        width = width // 2
    _scale[(triton.cdiv(N, width),)](x, y, N, width)
    return y


def _launch(kernel, grid, *args, **kwargs):
    kernel[grid](*args, **kwargs)


def through_stars(x):
    y, width = torch.empty_like(x), 16
    _launch(_scale, (triton.cdiv(N, width),), x, y, N, BLOCK=width)
    return y


def names_itself(x):
    names_itself.calls += 1
    y, width = torch.empty_like(x), 16
    _scale[(triton.cdiv(N, width),)](x, y, N, width)
    return y


def named_in_the_grid(x):
    y = torch.empty_like(x)
    _scale[(triton.cdiv(N, width := 16),)](x, y, N, width)
    return y


def first_that_fits(x):
    y = torch.empty_like(x)
    for width in (64, 32, 16, 8):
        if 4 * width < N:
            break
    _scale[(triton.cdiv(N, width),)](x, y, N, width)
    return y


def updated(x):
    y, config = torch.empty_like(x), {"num_warps": 4}
    config.update(BLOCK=16)
    _scale[(triton.cdiv(N, config["BLOCK"]),)](x, y, N, **config)
    return y


names_itself.calls = 0
FORMS = written_twice, rounded_up_by_hand, in_bytes, doubled_in_a_loop, halved_in_no_turn, through_stars, names_itself
FORMS += named_in_the_grid, first_that_fits, updated


@pytest.mark.parametrize("function", FORMS)
def test_the_tile_is_found_and_its_grid_follows(bench, function):
    recorded = Recorded(bench, function.__name__, lambda: function(data()))
    (tile,) = recorded.call.tiles
    assert recorded.default[tile] == 16
    assert recorded.verdict({tile: 8}).ok  # with the grid as written, half would be missing
    bench.pin(recorded.unit, **{tile: 64})
    SEEN.clear()
    x = data()
    bench.run(lambda: torch.testing.assert_close(function(x), 2 * x))
    assert SEEN == [64]


@triton.jit
def _shifted(x, y, n, LOG: tl.constexpr):
    i = (tl.program_id(0) << LOG) + tl.arange(0, 1 << LOG)
    tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)


def as_a_logarithm(x):
    y, log = torch.empty_like(x), 4
    _shifted[((N + (1 << log) - 1) >> log,)](x, y, N, log)
    return y


def logarithm_of_a_size(x):
    y, width = torch.empty_like(x), 16
    _shifted[(triton.cdiv(N, width),)](x, y, N, width.bit_length() - 1)
    return y


@pytest.mark.parametrize(
    ("function", "tile", "values"),
    [(as_a_logarithm, "log", [*range(9)]), (logarithm_of_a_size, "width", [2**power for power in range(8)])],
)
def test_a_tile_is_found_behind_its_logarithm(bench, function, tile, values):
    recorded = Recorded(bench, function.__name__, lambda: function(data()))
    assert (recorded.call.tiles, recorded.call.values[tile]) == ([tile], values)
    assert recorded.verdict({tile: values[3]}).ok


@triton.jit
def _square(x, y, SIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    i = rows[:, None] * SIDE + columns[None, :]
    tl.store(y + i, 2 * tl.load(x + i))


def two_equal_literals(x):
    y = torch.empty_like(x)
    _square[len(x) // 4, len(x) // 4](x, y, SIDE=len(x), ROWS=4, COLUMNS=4)
    return y


def test_equal_literals_each_follow_their_own_keyword(bench):
    recorded = Recorded(bench, "two_equal_literals", lambda: two_equal_literals(torch.randn(8, 8)))
    assert recorded.call.tiles == ["COLUMNS", "ROWS"]
    assert recorded.verdict({"ROWS": 8, "COLUMNS": 2}).ok


def divides_a_loaded_length(x, length):
    _scale[(length.item() // 16,)](x, x, N, BLOCK=16)


def test_a_literal_that_divides_data_stays(bench):
    assert not Recorded(bench, "divides_a_loaded_length", lambda: divides_a_loaded_length(data(), ints(64))).call.tiles


@dataclass
class Output:
    hidden: torch.Tensor


def returns_an_object(x):
    y, width = torch.empty_like(x), 16
    _scale[(triton.cdiv(N, width),)](x, y, N, width)
    return Output(y)


def test_a_result_inside_an_object_is_seen(bench):
    assert Recorded(bench, "returns_an_object", lambda: returns_an_object(data())).verdict({"width": 64}).ok


class SavesAResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        doubled, width = torch.empty_like(x), 16
        _scale[(triton.cdiv(N, width),)](x, doubled, N, width)
        ctx.save_for_backward(doubled)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_a_forward_that_saves_what_its_kernel_wrote_is_tuned(bench):
    x = data().requires_grad_()
    recorded = Recorded(bench, "SavesAResult.forward", lambda: SavesAResult.apply(x))
    assert recorded.verdict({"width": 64}).ok
    bench.pin(recorded.unit, width=64)
    SEEN.clear()
    bench.run(lambda: SavesAResult.apply(x).sum().backward())
    assert SEEN == [64]
    torch.testing.assert_close(x.grad, 2 * x)
