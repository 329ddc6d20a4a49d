import random
from fractions import Fraction
from math import prod

from hypothesis import given
from hypothesis import strategies as st

from tuner.core.expression import Expression
from tuner.core.gpu import Gpu
from tuner.core.shape_rules import ShapeRules
from tuner.core.space import Space, facts_of, serves
from tuner.formats.config_file import Entry
from tuner.runtime.lookup import ConfigIndex, may_serve

GPU = Gpu("card", 90, sms=12, shared_bytes=512)
FACTS = facts_of({}, "float16", GPU)
SPACE = Space.parse({"BLOCK": [1], "id": [0]}, ["BLOCK == 8 or N % BLOCK == 0", "BLOCK < 8 or cdiv(M, BLOCK) < sms"])
sizes = st.sampled_from([0, 1, 2, 3, 4, 8, 10, 16, 30, 90, 100, 4096])
shapes = st.fixed_dictionaries({"N": sizes, "M": sizes, "causal": st.booleans()})


def nearest_first(entries, shape, dtype, exact):
    """The documented order, worked out plainly: the shape's own entry, then by distance, then the smaller shape."""

    def rank(entry):
        pairs = [(max(entry.shape[name], 1), max(size, 1)) for name, size in shape.items() if type(size) is int]
        distance = prod(Fraction(max(pair), min(pair)) for pair in pairs)
        return entry.shape != shape, distance, prod(theirs for theirs, _ in pairs), entry.order

    return sorted((e for e in entries if e.dtype == dtype and may_serve(e.shape, shape, exact)), key=rank)


def check(tuned, asked, exact=()):
    entries = [Entry("float16", shape, {"BLOCK": block, "id": i}) for i, (shape, block) in enumerate(tuned)]
    index = ConfigIndex(entries, ShapeRules(SPACE, FACTS, asked[0]), asked[0], exact)
    for shape in asked:
        configs = (entry.config for entry in nearest_first(entries, shape, "float16", exact))
        assert index.choose(shape) == next((c for c in configs if serves(SPACE, c, "float16", GPU, shape)), None)


@given(
    st.lists(st.tuples(shapes, st.sampled_from([1, 2, 8, 16])), max_size=30),
    st.lists(shapes, min_size=1, max_size=4),
    st.sampled_from([(), ("N",), ("M", "N")]),
)
def test_the_nearest_shape_that_obeys_the_rules_is_chosen(tuned, asked, exact):
    check(tuned, asked, exact)


def test_so_it_is_among_hundreds_of_entries():
    rng = random.Random(0)
    drawn = [{"M": int(300 ** rng.random()), "N": int(5000 ** rng.random())} for _ in range(440)]
    check([(shape, rng.choice([2, 3, 8, 16])) for shape in drawn[40:]], drawn[:40])


def test_so_it_is_far_from_a_sweep_of_square_shapes():
    tuned = [({"M": size, "N": size}, size % 2 + 7) for size in range(1, 900, 9)]
    check(tuned, [{"M": m, "N": n} for m in (1, 7, 95, 4000) for n in (2, 70, 701)])


def test_a_tie_goes_to_the_smaller_shape():
    entries = [Entry("float16", {"M": size}, {"id": size}) for size in (90, 10)]
    index = ConfigIndex(entries, ShapeRules(Space({}), FACTS, {"M": 1}), {"M": 1}, ())
    assert index.choose({"M": 30}) == {"id": 10}


def _combined(parts):
    forms = ["({} %s {})" % op for op in ["+", "-", "*", "/", "//", "%", "<", "<=", "==", "!=", "and", "or"]]  # noqa: UP031
    forms += ["min({}, {})", "cdiv({}, {})", "({} in (1, {}))", "({} if M > 2 else {})", "(not {} < {} < N)"]
    forms += ["(next_power_of_2({}) > {})", "(log2({}) < -{})", "({} > M ** P or {} > N << 2)", "({} > M & {})"]
    return st.builds(str.format, st.sampled_from(forms), parts, parts)


@given(
    st.recursive(
        st.sampled_from(["M", "N", "P", "0", "2.5", "(W == 'a')", "(Q is None)", "(Q > 1)"]), _combined, max_leaves=6
    ),
    st.fixed_dictionaries({"P": st.integers(-1, 3), "W": st.sampled_from("ab"), "Q": st.sampled_from([None, 2])}),
    st.fixed_dictionaries({"M": sizes, "N": sizes}),
)
def test_a_reduced_rule_judges_as_the_search_does(text, config, shape):
    rules = ShapeRules(Space({}, (Expression(text),)), FACTS, shape)
    assert (rules.broken(config, shape) is None) == Expression(text).holds(config | shape)
