import math

from hypothesis import given
from hypothesis import strategies as st

from tuner.formats.config_file import Entry
from tuner.runtime.lookup import nearest_first

sizes = st.sampled_from([0, 1, 2, 3, 4, 8, 16, 100, 4096])
shapes = st.fixed_dictionaries({"M": sizes, "N": sizes, "causal": st.booleans()})
tuned = st.lists(shapes, max_size=8, unique_by=lambda shape: tuple(sorted(shape.items())))


def entries(listed):
    return [Entry("float16", shape, {}) for shape in listed]


def distance(a, b):
    return sum(abs(math.log(max(a[name], 1) / max(b[name], 1))) for name in "MN")


@given(tuned, shapes, st.randoms())
def test_the_nearest_comes_first_whatever_the_order_of_the_file(listed, shape, random):
    found = [entry.shape for entry in nearest_first(entries(listed), shape, "float16", ())]
    alike = [other for other in listed if other["causal"] == shape["causal"]]
    assert len(found) == len(alike)
    assert all(distance(found[0], shape) <= distance(other, shape) + 1e-9 for other in alike)
    assert shape not in listed or found[0] == shape
    random.shuffle(listed)
    assert [entry.shape for entry in nearest_first(entries(listed), shape, "float16", ())] == found


@given(tuned, shapes)
def test_exact_dimensions_and_dtypes_are_never_approximated(listed, shape):
    assert all(entry.shape["N"] == shape["N"] for entry in nearest_first(entries(listed), shape, "float16", ["N"]))
    assert nearest_first(entries(listed), shape, "float32", ()) == []


def test_a_tie_goes_to_the_smaller_shape():
    assert nearest_first(entries([{"M": 90}, {"M": 10}]), {"M": 30}, "float16", ())[0].shape == {"M": 10}
