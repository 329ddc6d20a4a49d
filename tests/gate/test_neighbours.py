from hypothesis import given
from hypothesis import strategies as st

from tuner.gate.neighbours import neighbours


def test_a_rule_on_alignment_leaves_aligned_neighbours():
    near = neighbours({"M": 16, "K": 4096}, (), lambda shape: shape["K"] % 8 == 0)
    assert near == [{"M": 15, "K": 4088}, {"M": 17, "K": 4104}, {"M": 16, "K": 4080}]


@given(st.integers(0, 5000), st.integers(1, 5000), st.sampled_from([1, 2, 8, 64]))
def test_neighbours_are_few_distinct_allowed_and_keep_what_is_fixed(M, N, multiple):
    shape = {"M": M, "N": N * multiple, "D": 64, "causal": True, "layout": "row"}
    near = neighbours(shape, ["D"], lambda other: other["N"] % multiple == 0)
    assert 1 <= len(near) <= 3
    assert len({tuple(other.values()) for other in (shape, *near)}) == len(near) + 1
    for other in near:
        assert other["N"] > 0 and other["N"] % multiple == 0 and other["M"] >= min(M, 1)
        assert (other["D"], other["causal"], other["layout"]) == (64, True, "row")


def test_it_needs_no_torch(python):
    assert python("-c", "import sys, tuner.gate.neighbours; print('torch' in sys.modules)").stdout == "False\n"
