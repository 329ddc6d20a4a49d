"""A small capture: the hottest shapes, and a sample in place of data whose places do not matter."""

import json

import pytest
import torch
import triton
import triton.language as tl

from tuner.capture.record.sampling import samples_of

N = 2**18
LOADS = """def kernel():
    a = tl.load(in_ptr0 + x0)
    b = tl.load(in_ptr1 + x1)
    {}
    tl.store(out_ptr0 + x0, c)"""


def normal():
    return torch.randn(N, generator=torch.Generator().manual_seed(0))


def with_one(value, tensor):
    tensor[7] = value
    return tensor


@pytest.mark.parametrize(
    ("line", "data", "is_sampled"),
    [
        ("c = a * b", normal(), True),
        ("c = (a != a) | (a == 0.0) | (a > b)", normal(), True),
        ("c = tl_math.exp(a - b)", normal(), True),
        ("c = tl_math.exp(a - b)", 10 * normal(), False),  # b may be a row's maximum
        ("c = a == b", normal(), False),  # as in the gradient of amax
        ("c = tl.load(in_ptr2 + a.to(tl.int64))", normal(), False),
        ("for r in range(9): c = tl.load(in_ptr2 + last); last = step; step = a", normal(), False),
        ("c = triton_helpers.bucketize_binary_search(b, in_ptr0)", normal(), False),
        ("c = b; tl.device_assert(a < b)", normal(), False),
        ("c = tl.dot(a, b)", normal(), False),
        ("c = a + b", with_one(-torch.inf, normal()), False),
        ("c = a + b", with_one(-1e9, normal()), False),
        ("c = a + b", with_one(torch.nan, normal()), False),
        ("c = a + b", with_one(1.0, torch.zeros(N)), False),
        ("c = a + b", torch.arange(N), False),
        ("c = a + b", normal()[:100].clone(), False),
    ],
)
def test_data_is_kept_where_its_places_matter(line, data, is_sampled):
    tensors = {"in_ptr0": data, "in_ptr1": torch.ones(4), "out_ptr0": torch.full((N,), torch.nan)}
    found = samples_of(tensors, LOADS.format(line))
    assert ("in_ptr0" in found, "in_ptr1" in found, "out_ptr0" in found) == (is_sampled, False, "dot" not in line)


def test_a_storage_is_sampled_only_if_all_its_views_allow_it():
    data = normal()
    assert samples_of({"in_ptr0": data[::2], "in_ptr1": data[1::2]}, LOADS.format("c = a + b")).keys() == {"in_ptr0"}
    assert not samples_of({"in_ptr0": data, "in_ptr1": data}, LOADS.format("c = a + tl.load(in_ptr2 + b)"))
    assert not samples_of({"in_ptr0": data, "in_ptr1": data.view(torch.int32)}, LOADS.format("c = a + b"))


@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, mask=offsets < n) + 1, mask=offsets < n)


def test_the_hottest_shapes_are_recorded_and_every_launch_is_counted(bench):
    def program():
        for n in [10, 11, 12, 13, *[9] * 20, 900, 14, *[10] * 50]:
            add_one[(1,)](torch.randn(n), n, BLOCK=1024)

    launches = bench.capture(program, max_shapes=2)["add_one"].launches
    found = {each.shape.get("size"): (each.count, bool(each.recording)) for each in launches}
    assert found == {"10": (51, True), "900": (1, True), "9": (20, False), "11": (1, False), None: (3, False)}
    assert all(each.recording or "--max-shapes" in each.reason for each in launches)
    assert json.loads((bench.folder / "capture.json").read_text())["format"] == 1
