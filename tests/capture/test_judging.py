"""What the gate says of a config when all it has is the author's."""

import pytest
import torch
import triton
import triton.language as tl

from tuner.capture.accesses import stored_and_loaded
from tuner.core.errors import TunerError


def tuned(kernel, *values, name="BLOCK", **options):
    return triton.autotune([triton.Config({name: value}) for value in values], key=[], **options)(kernel)


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def copy_rows(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * n + columns
    tl.store(y + places, tl.load(x + places, mask=columns < n), mask=columns < n)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.int8])
def test_a_short_block_fails_although_the_buffer_already_held_the_answer(bench, dtype):
    x = (torch.randn(2, 100) * 30).to(dtype)
    verdict = bench.judge(lambda: tuned(copy_rows, 128, 256)[(2,)](x, x.clone(), 100))
    assert verdict(BLOCK=256).ok
    assert verdict(BLOCK=64).status == "wrong"
    assert "y[0, 64]" in verdict(BLOCK=64).reason


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True, ACC: tl.constexpr = tl.float32):
    sums = tl.zeros([BLOCK], ACC)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.load(x + tl.program_id(0) * n + columns, mask=(columns < n) | (not MASKED), other=0).to(ACC)
    tl.store(out + tl.program_id(0), tl.sum(sums.to(tl.float32)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sums_that_cancel_pass_in_another_order(bench, dtype):
    x = torch.randn(2, 4096)
    x = (x - x.mean(1, keepdim=True) + 0.002).to(dtype)
    verdict = bench.judge(lambda: tuned(total, 4096, 512)[(2,)](x, torch.empty(2), 4096), whole=dtype == torch.float16)
    assert verdict(BLOCK=1024).ok


def test_a_missing_mask_fails_where_the_author_s_block_divides(bench):
    verdict = bench.judge(lambda: tuned(total, 128, 64)[(1,)](torch.randn(384), torch.empty(1), 384, MASKED=False))
    assert verdict(BLOCK=32).ok
    assert verdict(BLOCK=256).status == "wrong"


def test_a_narrow_accumulator_fails_and_a_dtype_is_a_value_like_any_other(bench):
    kernel = tuned(total, tl.float32, tl.float16, name="ACC")
    verdict = bench.judge(lambda: kernel[(4,)](torch.rand(4, 1024), torch.empty(4), 1024, BLOCK=256))
    assert bench.template().space.values["ACC"] == ("triton.language.float16", "triton.language.float32")
    assert verdict(ACC="triton.language.float16").status == "wrong"


@triton.jit
def row_reduce(x, out, n, BLOCK: tl.constexpr, MAX: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, mask=columns < n, other=0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.max(row) if MAX else tl.log(tl.sum(tl.where(columns < n, tl.exp(row), 0))))


def test_a_block_that_drops_one_term_in_a_hundred_fails(bench):
    x = torch.randn(4, 1034).half()
    verdict = bench.judge(lambda: tuned(row_reduce, 2048, 4096)[(4,)](x, torch.empty(4), 1034, MAX=False))
    assert verdict(BLOCK=4096).ok
    assert verdict(BLOCK=1024).status == "wrong"


def test_inputs_that_are_all_zeros_hide_nothing(bench):
    verdict = bench.judge(lambda: tuned(row_reduce, 128, 256)[(8,)](torch.zeros(8, 100), torch.zeros(8), 100, MAX=True))
    assert verdict(BLOCK=256).ok
    assert verdict(BLOCK=64).status == "wrong"


def test_the_full_gate_finds_padding_that_the_program_s_data_hides(bench):
    x = torch.randn(1, 64)
    verdict = bench.judge(lambda: tuned(row_reduce, 64, 128)[(1,)](x, torch.empty(1), 64, MAX=True), whole=True)
    assert "shifted by -1000" in verdict(BLOCK=128).reason


@triton.jit
def descend(weights, gradients, n, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    step = 1e-7 * tl.load(gradients + places, mask=places < n)
    tl.store(weights + places, tl.load(weights + places, mask=places < n) - step, mask=places < n)


def test_the_full_gate_finds_a_tiny_update_that_is_left_out(bench):
    weights = torch.rand(100) + 1
    verdict = bench.judge(lambda: tuned(descend, 128, 256)[(1,)](weights, torch.randn(100), 100), whole=True)
    assert verdict(BLOCK=256).ok
    assert verdict(BLOCK=64).status == "wrong"


@triton.jit
def block_sums(x, out, n, BLOCK: tl.constexpr, ATOMIC: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + places, mask=places < n, other=0.0))
    if ATOMIC:
        tl.atomic_add(out, part)
    else:
        tl.store(out + tl.program_id(0), part)


def test_atomics_pass_in_any_order_and_start_afresh(bench):
    x, kernel = torch.randn(1000), tuned(block_sums, 256, 1024, reset_to_zero=["out"])
    verdict = bench.judge(lambda: kernel[blocks(1000)](x, torch.zeros(1), 1000, ATOMIC=True))
    assert [verdict(BLOCK=block).ok for block in (128, 512, 2048, 128)] == [True] * 4


def test_one_sum_for_each_block_keeps_the_author_s_layout(bench):
    x, kernel = torch.randn(1000), tuned(block_sums, 256, 128)
    verdict = bench.judge(lambda: kernel[blocks(1000)](x, torch.empty(8), 1000, ATOMIC=False))
    assert verdict(num_warps=8).ok  # which leaves half of the buffer unwritten, as the author's does
    assert verdict(BLOCK=128).reason == "out[4] is written, and the author's config leaves it alone"
    assert verdict(BLOCK=512).status == "wrong"
    assert verdict(BLOCK=64).status == "out_of_bounds"


@triton.jit
def attend(q, k, v, out, n, BLOCK: tl.constexpr):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    top, weight, sums = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32), tl.zeros([16, 16], tl.float32)
    for start in range(0, n // BLOCK * BLOCK, BLOCK):
        places = (start + tl.arange(0, BLOCK))[:, None] * 16 + tl.arange(0, 16)[None, :]
        scores = tl.dot(tl.load(q + tile), tl.trans(tl.load(k + places))) / 4
        new = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp(scores - new[:, None]), tl.exp(top - new)
        sums = sums * fade[:, None] + tl.dot(p.to(tl.float16), tl.load(v + places))
        top, weight = new, weight * fade + tl.sum(p, 1)
    tl.store(out + tile, sums / weight[:, None])


def test_attention_passes_with_other_roundings_and_fails_without_its_last_keys(bench):
    q, k, v = (torch.randn(rows, 16).half() for rows in (16, 544, 544))
    verdict = bench.judge(lambda: tuned(attend, 32, 16)[(1,)](q, k, v, torch.empty(16, 16), 544))
    assert verdict(BLOCK=16).ok
    assert verdict(BLOCK=64).status == "wrong"


@triton.jit
def gather(x, index, out, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(x + tl.load(index + places, mask=places < n, other=0))
    tl.store(out + places, found, mask=places < n)


def test_indices_keep_their_values(bench):
    index = torch.randperm(50)
    program = lambda: tuned(gather, 64, 32)[blocks(50)](torch.randn(50), index, torch.empty(50), 50)  # noqa: E731
    assert bench.judge(program, whole=True)(BLOCK=128).ok
    (data, args, _), _ = bench.template().make_inputs(bench.template().shapes[0], None, torch.device("cpu"))
    assert (list(data), args["index"].tolist()) == (["x"], index.tolist())
    assert args["out"].isnan().all()


def test_strides_and_aliases_are_kept(bench):
    whole = torch.randn(4, 200)
    assert bench.judge(lambda: tuned(copy_rows, 64, 128)[(1,)](whole[1, ::2], whole[2, 3:53], 50))(BLOCK=128).ok
    (data, args, _), _ = bench.template().make_inputs(bench.template().shapes[0], None, torch.device("cpu"))
    x, y = (data | args)["x"], (data | args)["y"]
    assert (x.stride(), y.data_ptr() - x.data_ptr()) == ((2,), 203 * 4)
    assert torch.equal(x, whole[1, ::2])


@triton.jit
def masked_scores(x, y, BLOCK: tl.constexpr):
    places = tl.arange(0, 64)
    tl.store(y + places, tl.load(x + places) * tl.where(places < BLOCK, 1.0, 1.001))


def test_a_mask_s_huge_values_excuse_nothing_beside_them(bench):
    x = torch.randn(64)
    x[:8] = -1e9
    verdict = bench.judge(lambda: tuned(masked_scores, 64, 128)[(1,)](x, torch.empty(64)))
    assert (verdict(BLOCK=128).status, verdict(BLOCK=32).status) == ("ok", "wrong")


@triton.jit
def centre(x, y, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, 512, BLOCK):
        sums += tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float32) / 511
    tl.store(y + tl.arange(0, 512), tl.load(x + tl.arange(0, 512)).to(tl.float32) - tl.sum(sums) * (511 / 512))


def test_another_order_passes_where_a_shift_leaves_only_whole_numbers(bench):
    x = (torch.randn(512) * 2).half()
    assert bench.judge(lambda: tuned(centre, 512, 256)[(1,)](x, torch.empty(512)), whole=True)(BLOCK=128).ok


def test_a_kernel_that_changes_nothing_is_refused(bench):
    with pytest.raises(TunerError, match="changes none of its tensors"):
        bench.judge(lambda: copy_rows[(1,)](torch.randn(4), torch.empty(4), -1, BLOCK=4))


def test_a_kernel_that_does_not_repeat_itself_is_refused(bench):
    def restless(arguments):
        arguments["x"].normal_()

    kernel = triton.autotune([triton.Config({"BLOCK": 16}, pre_hook=restless)], key=[])(copy_rows)
    with pytest.raises(TunerError, match="other results on each run"):
        bench.judge(lambda: kernel[(1,)](torch.randn(16), torch.empty(16), 16))


def test_addresses_are_followed_through_variables_but_not_through_loads():
    text = """def kernel(x, index, y, described, lock):
        row = y + tl.load(index)
        tl.store(row, tl.load(x).to(y.dtype.element_ty))
        described.store([0], 1)
        tl.atomic_cas(lock, 0, 1)"""
    stored, loaded = (names & {"x", "index", "y", "described", "lock"} for names in stored_and_loaded(text))
    assert (stored, loaded) == ({"y", "described"}, {"x", "index", "lock"})


@triton.jit
def _put(values, target, mask):
    tl.store(target, values, mask=mask)


@triton.jit
def signs(x, first, positive, n, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(first, tl.load(x))
    _put((tl.load(x + places, mask=places < n) > 0).to(tl.int32), positive + places, mask=places < n)


def test_integers_that_a_helper_stores_are_poisoned_too(bench):
    x = torch.randn(100)
    verdict = bench.judge(lambda: tuned(signs, 128, 256)[(1,)](x, torch.empty(1), (x > 0).int(), 100))
    assert (verdict(BLOCK=256).status, verdict(BLOCK=64).status) == ("ok", "wrong")


@pytest.mark.parametrize("make", [torch.zeros_like, torch.clone])
def test_a_kernel_that_writes_past_its_view_is_refused(bench, make):
    x = torch.randn(100)  # or BLOCK=64, which stays inside, would be the only config to pass
    with pytest.raises(TunerError, match="writes outside the view y"):
        bench.judge(lambda: tuned(copy_rows, 128, 256)[(1,)](x, make(x)[:64], 100))


@triton.jit
def add_a_little(pair, n, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    step = 1e-9 * tl.load(pair[0] + places, mask=places < n)
    tl.store(pair[1] + places, tl.load(pair[1] + places, mask=places < n) + step, mask=places < n)


def test_in_a_tuple_the_input_gets_noise_and_what_is_added_to_gets_none(bench):
    verdict = bench.judge(lambda: tuned(add_a_little, 128, 256)[(1,)]((torch.zeros(100), torch.zeros(100)), 100))
    assert (verdict(BLOCK=256).status, verdict(BLOCK=64).status) == ("ok", "wrong")
