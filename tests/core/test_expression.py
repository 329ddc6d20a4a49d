import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import TunerError
from tuner.core.expression import Expression

VALUES = {"A": 64, "N": 1003, "kind": "tma", "flag": True, "cap": None}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cdiv(N, A)", 16),
        ("next_power_of_2(N)", 1024),
        ("A & (A - 1)", 0),
        ("1 << 4", 16),
        ("min(A, N, 3) + max(1, 2) + abs(-1) + log2(A)", 12),
        ("16 <= A < 64", False),
        ("kind in ('pointer', 'tma') and not kind == 'x'", True),
        ("A if flag else N", 64),
        ("cap is None or cap >= 64", True),
        ("N % 0 == 0", False),
        ("9 ** 9 ** 9 ** 9 > 1", True),
    ],
)
def test_values(text, expected):
    assert Expression(text).evaluate(VALUES) == expected


def test_columns():
    columns = {"A": np.array([1.0, 2.0, 4.0]), "kind": np.array(["a", "b", "a"])}
    assert Expression("kind == 'a' and A > 1").holds(columns).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "text",
    ["__import__('os')", "A.real", "[x for x in A]", "A[0]", "lambda: 1", "f'{A}'", "(B := 1)", "A >", "-" * 99 + "A"],
)
def test_code_is_refused(text):
    with pytest.raises(TunerError):
        Expression(text)


@pytest.mark.parametrize(
    ("text", "message"), [("n > 1", "did you mean N"), ("kind * 99", "arithmetic on text"), ("cdiv(A)", "cannot")]
)
def test_mistakes_are_named(text, message):
    with pytest.raises(TunerError, match=message):
        Expression(text).evaluate(VALUES)


terms = st.recursive(
    st.sampled_from(["A", "N", "3", "7"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("({} {} 5)".format, inner, st.sampled_from(["//", "%"]))
    ),
    max_leaves=5,
)


@given(terms, st.sampled_from(["<", "<=", "==", "!="]), terms)
def test_agrees_with_python(left, comparison, right):
    text = f"{left} {comparison} {right}"
    assert Expression(text).holds(VALUES) == eval(text, dict(VALUES))


@given(st.text("AN01 ()+-*<=',.[]andorifelse", max_size=20))
def test_any_text_gives_a_truth_or_a_clear_error(text):
    try:
        truth = Expression(text).holds(VALUES)
    except TunerError as error:
        assert str(error)
    else:
        assert truth.shape == ()
