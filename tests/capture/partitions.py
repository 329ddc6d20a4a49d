"""Host functions of `x`, 128 floats, and `numbers`, 128 integers, in which `BLOCK` either has a meaning or has none.

Each comes with the numbers that are recorded, and with others on which a meaning would show.
"""

import itertools
import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl

N, BLOCK, STEP = 128, 16, 0
COUNTER, STATE = itertools.count(), {}


class Case(NamedTuple):
    function: object
    recorded: int
    other: int
    reason: str | None
    use: str


CASES: dict[str, Case] = {}


def case(recorded, other, reason=None, uses=("",)):
    """A dict of `uses` has a reason for each."""

    def register(function):
        for use in uses:
            own = uses[use] if isinstance(uses, dict) else reason
            CASES[f"{function.__name__} {use}".strip()] = Case(function, recorded, other, own, use)
        return function

    return register


def tiles(n=N):
    return triton.cdiv(n, BLOCK)


@triton.jit
def _attention(x, length, y, window, USE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile, end = tl.program_id(0), tl.load(length)
    rows = tile * ROWS + tl.arange(0, ROWS)
    q, low, high = tl.load(x + rows), 0, tl.minimum((tile + 1) * ROWS, end)
    if USE == "window of blocks":
        low = tl.maximum(tile - 2, 0) * ROWS
    elif USE == "window of tiles' lengths":
        low = tl.maximum(tile * ROWS - 2 * ROWS, 0)
    elif USE == "window from the tile's start" or USE == "window":
        low = tl.maximum(tile * ROWS - 24, 0) // COLUMNS * COLUMNS
    elif USE == "own block":
        low = tile * ROWS
    elif USE == "first blocks":
        high = tl.minimum(tl.cdiv(high, COLUMNS), 2) * COLUMNS
    peak, total, sums = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(low, high, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        k = tl.load(x + columns, columns < end, other=0.0)
        seen = columns[None, :] < end
        if USE != "causal by blocks":
            seen &= columns[None, :] <= rows[:, None]
        if USE == "window" or USE == "window from the host":
            seen &= rows[:, None] - columns[None, :] < (24 if USE == "window" else window)
        elif USE == "near blocks":
            seen &= rows[:, None] // ROWS - columns[None, :] // COLUMNS < 2
        scores = tl.where(seen, q[:, None] * k[None, :], -1e30)
        new = tl.maximum(peak, tl.max(scores, 1))
        weights, old = tl.exp(scores - new[:, None]), tl.exp(peak - new)
        total, sums, peak = total * old + tl.sum(weights, 1), sums * old + tl.sum(weights * k[None, :], 1), new
    tl.store(y + rows, sums / tl.maximum(total, 1e-9), rows < end)


@case(
    1,
    100,
    uses={
        "causal": None,
        "window": None,
        "window of blocks": "a distance that is counted in tiles",
        "window of tiles' lengths": "a distance that is counted in tiles",
        "window from the host": "tile",
        "window from the tile's start": "no mask repeats the end at 24",
        "near blocks": "tile",
        "own block": "only the program's own tile",
        "first blocks": "a distance that is counted in tiles",
        "causal by blocks": "no mask repeats the end",
    },
)
def attention(x, numbers, use):
    y = torch.zeros_like(x)
    _attention[(tiles(),)](x, numbers, y, 2 * BLOCK, use, BLOCK, BLOCK)
    return y


@triton.jit
def _each(x, numbers, y, USE: tl.constexpr, BLOCK: tl.constexpr):
    tile, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    i = tile * BLOCK + lanes
    row, amount = tl.load(x + i), tl.load(numbers)
    if USE == "scan":
        row += amount * tl.cumsum(row)
    elif USE == "sort":
        if amount > 0:
            row = tl.sort(row)
    elif USE == "flip":
        row = tl.where(amount > 0, tl.load(x + tile * BLOCK + BLOCK - 1 - lanes), row)
    elif USE == "rotary halves":
        row += amount * tl.load(x + (i ^ (BLOCK // 2)))
    elif USE == "position in the tile":
        row += amount * lanes
    elif USE == "every other tile":
        row += amount * (tile % 2)
    elif USE == "first tile":
        row = tl.where((tile == 0) & (amount > 0), 0.0, row)
    elif USE == "first tile's branch":
        if tile == 0:
            row += amount
    elif USE == "neighbour in the tile":
        row += amount * tl.load(x + i - 1, lanes > 0, other=0.0)
    elif USE == "previous tile":
        row += amount * tl.load(x + i - BLOCK, i >= BLOCK, other=0.0)
    elif USE == "scale":
        row += amount / BLOCK
    elif USE == "mixes the tile":
        row += amount * tl.sum(row[None, :] * (i[:, None] + i[None, :]), 1)
    elif USE == "seed of each tile":
        row += amount * tl.rand(tile, lanes)
    elif USE == "rolled":
        row += amount * tl.load(x + tile * BLOCK + (lanes + 1) % BLOCK)
    elif USE == "its side":
        row += amount * row.shape[0]
    elif USE == "its elements":
        row += amount * row.numel
    elif USE == "programs":
        row += amount * tl.num_programs(0)
    elif USE == "zeros of its shape":
        row += amount + tl.zeros(row.shape, tl.float32)
    elif USE == "pairs":
        even, odd = tl.split(tl.reshape(row, (BLOCK // 2, 2)))
        row = tl.reshape(tl.join(odd, even), (BLOCK,)) * amount
    elif USE == "groups of four":
        groups = tl.reshape(row, (BLOCK // 4, 4))
        row = tl.reshape(groups / tl.max(tl.abs(groups), 1)[:, None], (BLOCK,)) * amount
    elif USE == "packed":
        row *= (tl.load(numbers + i // 2) >> lanes % 2) & 1
    tl.store(y + i, row)


_BY_TILE = "scan", "sort", "flip", "rotary halves", "position in the tile", "every other tile", "first tile", "scale"
_BY_TILE += "first tile's branch", "neighbour in the tile", "previous tile", "mixes the tile", "seed of each tile"
_BY_TILE += "rolled", "its side", "its elements", "programs"
_BY_POSITION = "pairs", "groups of four", "packed", "zeros of its shape"


@case(0, 1, uses=dict.fromkeys(_BY_TILE, "depends on") | dict.fromkeys(_BY_POSITION))
def elementwise(x, numbers, use):
    y = torch.empty_like(x)
    _each[(tiles(),)](x, numbers, y, use, BLOCK)
    return y


@triton.jit
def _in_turn(x, length, y, USE: tl.constexpr, BLOCK: tl.constexpr):
    n, i, total, best, at = tl.load(length), tl.arange(0, BLOCK), 0.0, -1e30, 0
    weights, lanewise = x + 64, tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        row = tl.load(x + start + i, start + i < n, other=0.0)
        if USE == "decay for each tile":
            total = total * 0.5 + tl.sum(row)
        elif USE == "weight for each tile":
            total += tl.sum(row) * tl.load(weights)
            weights += 1
        elif USE == "last tile":
            total = tl.sum(row)
        elif USE == "sum of maxima":
            total += tl.max(row)
        elif USE == "sum of norms":
            total += tl.sqrt(tl.sum(row * row))
        elif USE == "clipped sums":
            total += tl.minimum(tl.sum(row), 1.0)
        elif USE == "lanewise":
            lanewise += row
        elif USE == "argmax":
            peak = tl.max(tl.where(start + i < n, row, -1e30))
            at = tl.where(peak > best, start + tl.argmax(row, 0), at)
            best = tl.maximum(best, peak)
    tl.store(y, total + tl.sum(lanewise) + at)


_CARRIED = "decay for each tile", "weight for each tile", "last tile", "sum of maxima", "sum of norms", "clipped sums"


@case(1, 96, uses=dict.fromkeys(_CARRIED, "depends on") | dict.fromkeys(["lanewise", "argmax"]))
def in_turn(x, numbers, use):
    y = torch.zeros(1)
    _in_turn[(1,)](x, numbers, y, use, BLOCK)
    return y


@triton.jit
def _recurrence(x, length, y, BLOCK: tl.constexpr):
    state = 0.0
    for t in range(tl.program_id(0) * BLOCK, tl.minimum((tl.program_id(0) + 1) * BLOCK, tl.load(length))):
        state = 0.9 * state + tl.load(x + t)
        tl.store(y + t, state)


@case(1, 100, "a reduction of one tile")
def state_that_starts_anew(x, numbers, _):
    y = torch.zeros_like(x)
    _recurrence[(tiles(),)](x, numbers, y, BLOCK)
    return y


@triton.jit
def _parts(x, length, parts, USE: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.program_id(0)
    i = tile * BLOCK + tl.arange(0, BLOCK)
    inside = i < tl.load(length)
    row = tl.load(x + i, inside, other=0.0)
    if USE == "max":
        tl.store(parts + tile, tl.max(row))
    elif USE == "two largest":
        first = tl.max(row)
        tl.store(parts + 2 * tile, first)
        tl.store(parts + 2 * tile + 1, tl.max(tl.where(row == first, 0.0, row)))
    elif USE == "count":
        tl.store(parts + tile, tl.sum(inside.to(tl.int32) * 7))
    elif USE == "matches":
        place = tl.cumsum(inside.to(tl.int32)) - 1
        tl.store(parts + 16 * tile + place, row, inside & (place < 16))
    elif USE == "atomic":
        tl.atomic_add(parts, tl.sum(row))
    elif USE == "atomic count of tiles":
        tl.atomic_add(parts, tl.max(inside.to(tl.float32)))
    else:
        tl.store(parts + tile, tl.sum(row))


def _partial(x, numbers, use, each=1, dtype=torch.float32):
    parts = torch.zeros(each * tiles(), dtype=dtype)
    _parts[(tiles(),)](x, numbers, parts, use, BLOCK)
    return parts


@case(1, 96, "not simply merged", ["max", "two largest"])
def approximate_top_k(x, numbers, use):
    _parts[(tiles(),)](x.abs().cumsum(0), numbers, parts := torch.zeros(2 * tiles()), use, BLOCK)
    return parts.topk(4).values


@triton.jit
def _merge(parts, y, count, USE: tl.constexpr, WIDTH: tl.constexpr):
    i = tl.arange(0, WIDTH)
    row = tl.load(parts + i, i < count, other=0.0)
    if USE == "second largest":
        row = tl.where(row == tl.max(row), 0.0, row)
    tl.store(y, tl.sum(row) if USE == "sum" else tl.max(row))


@case(1, 96, uses={"sum": None, "max": None, "second largest": "depends on", "largest sum": "depends on"})
def merged_by_a_kernel(x, numbers, use):
    y, parts = torch.zeros(1), torch.zeros(tiles())
    _parts[(tiles(),)](x.abs().cumsum(0), numbers, parts, "sum" if "sum" in use else "max", BLOCK)
    _merge[(1,)](parts, y, len(parts), use, triton.next_power_of_2(len(parts)))
    return y


@case(1, 100, uses={"sum": None, "max": "not simply merged"})
def summed_on_the_host(x, numbers, use):
    total = _partial(x, numbers, use).sum()
    return total.clamp(min=-1e3)


@case(1, 100, "not simply merged")
def clips_partial_sums(x, numbers, _):
    return _partial(x.abs(), numbers, "sum").clamp(max=9.0).sum()


@case(1, 100, "may overflow")
def narrow_counts(x, numbers, _):
    return _partial(x, numbers, "count", dtype=torch.int8).sum()


@case(1, 100, "a limit on a tile's partial result")
def room_for_sixteen_matches(x, numbers, _):
    return _partial(x, numbers, "matches", each=16).sum()


@case(1, 100, uses={"atomic": None, "atomic count of tiles": "depends on"})
def added_atomically(x, numbers, use):
    _parts[(tiles(),)](x, numbers, total := torch.zeros(1), use, BLOCK)
    return total


@case(0, 1, "a tile's number")
def dirty_scratch(x, numbers, _):
    scratch = numbers
    _parts[(tiles(),)](x, torch.full((1,), N), scratch, "count", BLOCK)
    total = scratch.sum()
    scratch.zero_()
    return total


@triton.jit
def _add_earlier(x, length, earlier, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < tl.load(length)
    tl.store(y + i, tl.cumsum(tl.load(x + i, inside, other=0.0)) + tl.load(earlier + tl.program_id(0)), inside)


@case(1, 100)
def scan_in_two_passes(x, numbers, _):
    y, sums = torch.zeros_like(x), _partial(x, numbers, "sum")
    _add_earlier[(tiles(),)](x, numbers, sums.cumsum(0) - sums, y, BLOCK)
    return y


@triton.jit
def _double(x, y, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if MASKED:
        tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)
    else:
        tl.store(y + i, 2 * tl.load(x + i))


def _doubled(x):
    _double[(tiles(),)](x, y := torch.empty_like(x), N, True, BLOCK)
    return y


@case(N, 40, uses={"masked": None, "unmasked": "no mask ends the tiles", "rounded": "a multiple of the tile"})
def length_that_is_read_back(x, numbers, use):
    y, n = torch.zeros_like(x), int(numbers[0])
    programs = (n + BLOCK - 1) // BLOCK
    _double[(programs,)](x, y, programs * BLOCK if use == "rounded" else n, use != "unmasked", BLOCK)
    return y


@case(0, 1)
def padded_on_the_host(x, numbers, _):
    padded = torch.nn.functional.pad(x[:100] + numbers[:100], (0, tiles(100) * BLOCK - 100))
    _double[(tiles(100),)](padded, y := torch.empty_like(padded), 0, False, BLOCK)
    return y[:100].relu()


@case(0, 1, "it acts on a tensor's values", ["repeat", "index", "view", "slice", "operator"])
def mask_that_the_host_expands(x, numbers, use):
    keep, y = 1 - numbers * (torch.arange(N) % 2), _doubled(x)
    if use == "repeat":
        return y * keep.repeat_interleave(BLOCK)[:N]
    if use == "index":
        return y * keep[torch.arange(N) // BLOCK]
    if use == "view":
        return (y.view(-1, BLOCK) * keep[: N // BLOCK, None]).flatten()
    if use == "operator":
        return y * torch.nn.functional.interpolate(keep.float()[None, None], scale_factor=BLOCK)[0, 0, :N]
    y[:BLOCK] *= keep[1]
    return y


@case(0, 1, "it acts on a tensor's values", ["estimator", "hook"])
def only_in_the_gradient(x, numbers, use):
    x = x.clone().requires_grad_()
    y = _doubled(x.detach()) + x - x.detach()
    if use == "hook":
        y.register_hook(lambda gradient: gradient.view(-1, BLOCK).cumsum(1).flatten())
    else:
        estimate = x.view(-1, BLOCK).softmax(1).flatten()
        y = y + (estimate - estimate.detach())
    return y


def _next_step():
    global STEP
    STEP += 1
    return STEP


def _is_late():
    if _next_step() > 1:
        return 1
    return 0


@case(0, 1, "depends on", ["global", "helper", "iterator", "dict", "branch"])
def mode_of_a_later_call(x, numbers, use):
    y, mode = torch.empty_like(x), "plain"
    if use == "global":
        mode = "scan" if _next_step() > 1 else "plain"
    elif use == "helper":
        mode = ("plain", "scan")[_is_late()]
    elif use == "iterator":
        mode = "scan" if next(COUNTER) else "plain"
    elif use == "dict":
        STATE.update(calls=STATE.get("calls", 0) + 1)
        mode = "scan" if STATE.get("calls") > 1 else "plain"
    elif _next_step() > 1:
        mode = "scan"
    _each[(tiles(),)](x, numbers + 1, y, mode, BLOCK)
    return y


@triton.jit
def _matmul(a, b, lengths, c, n, USE: tl.constexpr, BLOCK: tl.constexpr):
    row, column, depth = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK, tl.load(lengths)
    left = tl.make_block_ptr(a, (n, depth), (n, 1), (row, 0), (BLOCK, BLOCK), (1, 0))
    right = tl.make_block_ptr(b, (depth, n), (n, 1), (0, column), (BLOCK, BLOCK), (1, 0))
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(tl.cdiv(depth, BLOCK)):
        tile = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        if USE == "normalised":
            tile /= tl.maximum(tl.max(tl.abs(tile), 1), 1.0)[:, None]
        total = tl.dot(tile, tl.load(right, boundary_check=(0, 1), padding_option="zero"), total)
        left, right = tl.advance(left, (0, BLOCK)), tl.advance(right, (BLOCK, 0))
    tl.store(tl.make_block_ptr(c, (n, n), (n, 1), (row, column), (BLOCK, BLOCK), (1, 0)), total)


@case(1, 50, uses={"plain": None, "normalised": "a limit"})
def block_pointers(x, numbers, use):
    a = x[:64, None] * x[None, 64:]
    _matmul[(tiles(64), tiles(64))](a, a, numbers, c := torch.empty_like(a), 64, use, BLOCK)
    return c


@triton.heuristics({"SPAN": lambda arguments: 2 * arguments["BLOCK"]})
@triton.jit
def _recent(x, length, y, BLOCK: tl.constexpr, SPAN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i + SPAN >= tl.load(length), other=0.0))


@case(1, 100, "depends on a multiple of the tile")
def window_from_a_heuristic(x, numbers, _):
    _recent[(tiles(),)](x, numbers, y := torch.empty_like(x), BLOCK=BLOCK)
    return y


@triton.jit
def _scheduled(x, length, y, USE: tl.constexpr, BLOCK: tl.constexpr):
    program, programs, n, lanes = tl.program_id(0), tl.num_programs(0), tl.load(length), tl.arange(0, BLOCK)
    if USE == "grid stride":
        for start in range(program * BLOCK, n, programs * BLOCK):
            tl.store(y + start + lanes, tl.load(x + start + lanes), start + lanes < n)
    elif USE == "persistent":
        for tile in range(program, tl.cdiv(n, BLOCK), programs):
            i = tile * BLOCK + lanes
            tl.store(y + i, tl.load(x + i), i < n)
    elif USE == "reversed":
        i = (programs - 1 - program) * BLOCK + lanes
        tl.store(y + i, tl.load(x + i), i < n)
    elif USE == "while":
        start = 0
        while start < n:
            tl.store(y + start + lanes, tl.load(x + start + lanes), lanes < n - start)
            start += BLOCK
    elif USE == "each element in turn":
        for step in range(BLOCK):
            t = program * BLOCK + step
            tl.store(y + t, tl.load(x + t), t < n)


@case(1, 100, uses=["grid stride", "persistent", "reversed", "while", "each element in turn"])
def scheduled(x, numbers, use):
    _scheduled[(tiles(),)](x, numbers, y := torch.zeros_like(x), use, BLOCK)
    return y


@triton.jit
def _softmax_parts(x, length, peaks, sums, BLOCK: tl.constexpr):
    tile = tl.program_id(0)
    i = tile * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + i, i < tl.load(length), other=-1e30)
    peak = tl.max(row)
    tl.store(peaks + tile, peak)
    tl.store(sums + tile, tl.sum(tl.exp(row - peak)))


@case(1, 100)
def logsumexp_in_two_stages(x, numbers, _):
    peaks, sums = x.new_empty(tiles()), x.new_empty(tiles())
    _softmax_parts[(tiles(),)](x, numbers, peaks, sums, BLOCK)
    peak = peaks.max()
    return peak + (sums * torch.exp(peaks - peak)).sum().log()


def _rare_path(x):
    return x.view(-1, BLOCK).cumsum(1).flatten()


@case(0, 1, "a branch that only other data takes")
def helper_that_only_other_data_calls(x, numbers, _):
    return _doubled(x) if not numbers[0] else _rare_path(x)


@triton.jit
def _aligned(x, numbers, y, USE: tl.constexpr, BLOCK: tl.constexpr):
    """Its bounds are multiples of 16, and of 32 too on the recorded data."""
    start, lanes = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    first, i = tl.load(numbers), start + lanes
    last = first + tl.load(numbers + 1)
    if USE == "source by the tile's start":
        row = tl.load(x + i, i < last, other=0.0)
        tl.store(y + i, row if start < first else -row)
    elif USE == "address by the tile's start":
        tl.store(y + i, tl.load(x + i) * tl.load(x + (start < first).to(tl.int32)), i < first + 128)
    elif USE == "mask on another entry":
        end = tl.load(numbers + 2) + 64
        if start < first:
            tl.store(y + i, tl.load(x + i), i < end)
    elif USE == "padding stored":
        if start < first:
            tl.store(y + first // 2 + i, tl.load(x + i, i < first, other=1.0))
    elif start < first:
        tl.store(y + i, tl.load(x + i), i < tl.load(numbers))


@case(
    64,
    48,
    uses={
        "source by the tile's start": "no mask repeats the end",
        "address by the tile's start": "an address depends on a comparison of a tile's edge",
        "mask on another entry": "no mask repeats the end",
        "padding stored": "a whole tile is stored past an end",
        "same entry loaded twice": None,
    },
)
def aligned(x, numbers, use):
    _aligned[(tiles(),)](x, numbers, y := torch.zeros_like(x), use, BLOCK)
    return y


@case(1, 100, "a tile's number")
def peaks_that_are_returned(x, numbers, _):
    count = tiles(int(numbers[0]))
    peaks, sums = x.new_empty(count), x.new_empty(count)
    _softmax_parts[(count,)](x, numbers, peaks, sums, BLOCK)
    return peaks


def reset(monkeypatch, calls=0):
    """As after so many calls."""
    module = sys.modules[__name__]
    for name, value in {"STEP": calls, "COUNTER": itertools.count(calls), "STATE": {"calls": calls}}.items():
        monkeypatch.setattr(module, name, value)
