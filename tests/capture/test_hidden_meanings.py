"""Sizes that give the same results at any value on the recorded data, and free tiles that look much like them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tuner.api.capture import left_alone, varied_despite_meaning

from .hosts import SEEN, _scale, data, ints
from .test_host_functions import Recorded

N = 128


@triton.jit
def _kernel(x, numbers, y, USE: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    i = start + tl.arange(0, BLOCK)
    row, first = tl.load(x + i), tl.load(numbers)
    if USE == "first entry":
        row *= tl.load(numbers + start)
    elif USE == "first page":
        row = tl.load(x + tl.load(numbers + start // 64) + i)
    elif USE == "padded length":
        if start >= first:
            return
    elif USE == "clipping":
        row *= tl.minimum(1.0, 1e9 / tl.sum(row * row))
    elif USE == "drops NaN":
        row = tl.where(tl.max((row != row).to(tl.int32), 0) > 0, 0.0, row)
    elif USE == "tile's number":
        row += tl.load(numbers + i) // BLOCK
    elif USE == "low bits":
        row += tl.load(numbers + i) & (BLOCK - 1)
    elif USE == "draws in tile":
        row = tl.where(tl.rand(tl.program_id(0), tl.arange(0, BLOCK)) <= first, row, 0.0)
    elif USE == "each entry":
        row *= tl.load(numbers + i)
    elif USE == "masked length":
        if start >= first:
            return
        row = tl.where(i < first, row, 0.0)
    elif USE == "row's sum":
        row /= tl.sum(tl.load(x + tl.arange(0, 4)[None, :] + 0 * i[:, None]), 1)
    elif USE == "draws by position":
        row *= tl.rand(7, i)
    tl.store(y + i, row)


def in_kernel(x, numbers, use):
    BLOCK = 16
    y = torch.zeros_like(x)
    _kernel[(N // BLOCK,)](x, numbers, y, use, BLOCK)
    return y


@triton.jit
def _loop(x, length, y, USE: tl.constexpr, BLOCK: tl.constexpr):
    n, i, total = tl.load(length), tl.arange(0, BLOCK), 0.0
    if USE == "padded steps":
        for start in range(0, n, BLOCK):
            total += tl.sum(tl.load(x + start + i))
    elif USE == "padded count":
        for tile in range(n // BLOCK):
            total += tl.sum(tl.load(x + tile * BLOCK + i))
    elif USE == "carried sum":
        for tile in range(tl.cdiv(n, BLOCK)):
            at = tile * BLOCK + i
            row = tl.load(x + at, at < n, other=0.0)
            tl.store(y + at, total + tl.cumsum(row), at < n)
            total += tl.sum(row)
    tl.store(y, total)


def in_loop(x, numbers, use):
    y = torch.zeros_like(x)
    _loop[(1,)](x, numbers, y, use, BLOCK=16)
    return y


def returns_early(x, numbers, _):
    BLOCK = 16
    if numbers[0] < 0:
        return x.view(-1, BLOCK).cumsum(1)
    _scale[(N // BLOCK,)](x, x, N, BLOCK)
    return x


def acts_afterwards(x, numbers, _):
    BLOCK = 16
    _scale[(N // BLOCK,)](x, x, N, BLOCK)
    if numbers[0] < 0:
        x[:BLOCK].zero_()


def loops_over_data(x, numbers, _):
    BLOCK = 16
    _scale[(N // BLOCK,)](x, x, N, BLOCK)
    for tile in (numbers < 0).nonzero().flatten().tolist():
        x[tile * BLOCK : (tile + 1) * BLOCK] = 0


def rounds_down(x, numbers, _):
    BLOCK = 16
    _scale[(numbers[0].item() // BLOCK,)](x, x, N, BLOCK)


def rounds_up(x, numbers, _):
    BLOCK, n = 16, numbers[0].item()
    if n > 0:
        _scale[((n + BLOCK - 1) // BLOCK,)](x, x, n, BLOCK)


@pytest.mark.parametrize(
    ("function", "use", "number", "reason"),
    [
        (in_kernel, "first entry", 1, "depends on where a tile starts, in tl.load(numbers + start)"),
        (in_kernel, "padded length", N, "no mask repeats the end at numbers"),
        (in_loop, "padded steps", N, "no mask repeats the end at length"),
        (in_loop, "padded count", N, "no mask repeats the end at length"),
        (in_kernel, "clipping", 0, "a limit on a tile's partial result"),
        (in_kernel, "drops NaN", 0, "a limit on a tile's partial result"),
        (in_kernel, "tile's number", 0, "a stored value depends on"),
        (in_kernel, "low bits", 0, "a stored value depends on the tile's size"),
        (in_kernel, "draws in tile", 1, "a stored value depends on"),
        (returns_early, "", 0, "a branch that only other data takes"),
        (acts_afterwards, "", 0, "a branch that only other data takes"),
        (loops_over_data, "", 0, "a branch that only other data takes"),
        (rounds_down, "", N, "in numbers[0].item() // BLOCK"),
        (in_kernel, "each entry", 1, None),
        (in_kernel, "masked length", N, None),
        (in_kernel, "row's sum", 0, None),
        (in_kernel, "first page", 0, None),
        (in_kernel, "draws by position", 0, None),
        (in_loop, "carried sum", N, None),
        (rounds_up, "", N, None),
    ],
)
def test_a_size_stays_only_if_other_data_would_show_a_meaning(bench, function, use, number, reason):
    call = Recorded(bench, function.__name__, lambda: function(data(N), ints(*[number] * N), use)).call
    assert call.tiles == ([] if reason else ["BLOCK"])
    assert reason in call.kept["BLOCK"] if reason else not call.kept


def test_a_tile_that_reads_one_entry_for_its_page_stays_within_the_page(bench):
    call = Recorded(bench, "in_kernel", lambda: in_kernel(data(N), ints(*[0] * N), "first page")).call
    assert call.values["BLOCK"] == [1, 2, 4, 8, 16, 32, 64]


@triton.jit
def _weighted(x, length, y, BLOCK: tl.constexpr):
    n, i, total, peak = tl.load(length), tl.arange(0, BLOCK), 0.0, 0.0
    for start in range(0, n, BLOCK):
        row = tl.load(x + start + i, start + i < n, other=0.0)
        peak = tl.maximum(peak, tl.max(row))
        total += tl.sum(row * peak)
    tl.store(y, total)


def weighted_by_the_peak_so_far(x, length):
    _weighted[(1,)](x, length, y := x.new_empty(()), BLOCK=32)
    return y


def test_a_small_tile_shows_what_looks_like_an_online_softmax_and_is_none(bench):
    x = torch.linspace(0.1, 3, N)
    recorded = Recorded(bench, "weighted_by_the_peak_so_far", lambda: weighted_by_the_peak_so_far(x, ints(20)))
    assert recorded.verdict({"num_warps": 2}).ok
    assert "when it is smaller" in recorded.verdict({"BLOCK": 64}).reason


def test_listing_a_constant_that_would_stay_gets_a_warning(bench):
    Recorded(bench, "rounds_down", lambda: rounds_down(data(N), ints(N), ""))
    target = str(bench.folder)
    assert left_alone(target)[0].startswith("kept as written: BLOCK of rounds_down")
    assert not list(varied_despite_meaning(target, ["num_warps"]))
    (warning,) = varied_despite_meaning(target, ["_scale.BLOCK"])
    assert warning.startswith("varying BLOCK of rounds_down as listed, which may be wrong on other data: it acts")
    (bench.folder / "rounds_down.toml").write_text("[values]\nBLOCK = [16, 32]")
    assert (left_alone(target), list(varied_despite_meaning(target))) == ([], [warning])


def tells_a_callback(x, note):
    BLOCK = 16
    _scale[(N // BLOCK,)](x, x, N, BLOCK)
    note(BLOCK)


def test_what_a_builtin_method_is_given_is_a_result(bench):
    recorded = Recorded(bench, "tells_a_callback", lambda: tells_a_callback(data(N), [].append))
    assert "is 32, where the function as written gives 16" in recorded.verdict({"BLOCK": 32}).reason


def draws_for_each_tile(x, generator):
    BLOCK = 16
    torch.rand(N // BLOCK, generator=generator) if generator else np.random.rand(N // BLOCK)
    _scale[(N // BLOCK,)](x, x, N, BLOCK)


def test_no_pin_leaves_a_random_generator_in_another_state(bench):
    recorded = Recorded(bench, "draws_for_each_tile", lambda: draws_for_each_tile(data(N), None))
    assert recorded.verdict({"num_warps": 2}).ok
    assert "the next random numbers" in recorded.verdict({"BLOCK": 32}).reason
    units = bench.capture(lambda: draws_for_each_tile(data(N), torch.Generator()), launches_only=False)
    assert "it uses a Generator" in units["draws_for_each_tile"].launches[0].reason


SETTINGS, ENABLED, OPTIONS = {"negate": False}, set(), SimpleNamespace(negate=False)


def _options():
    return OPTIONS


def with_modes(x):
    BLOCK = 16
    SETTINGS["ran"] = True
    _scale[(N // BLOCK,)](x, x, N, BLOCK)
    return -x if SETTINGS.get("negate") or "negate" in ENABLED or _options().negate else x


def test_a_pin_does_not_serve_another_mode(bench, monkeypatch):
    bench.pin(Recorded(bench, "with_modes", lambda: with_modes(data(N))).unit, BLOCK=64)

    def program():
        for change in (
            lambda undo: undo.setitem(SETTINGS, "negate", True),
            lambda undo: undo.setitem(globals(), "ENABLED", {"negate"}),
            lambda undo: undo.setattr(OPTIONS, "negate", True),
        ):
            with_modes(data(N))
            with monkeypatch.context() as undo:
                change(undo)
                with_modes(data(N))

    SEEN.clear()
    bench.run(program)
    assert SEEN == [64, 16] * 3
