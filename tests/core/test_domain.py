import itertools

import numpy as np
import pytest

from tuner.core.domain import RuleDomain
from tuner.core.errors import TunerError
from tuner.core.gpu import name_matches
from tuner.core.space import Space


def test_candidates_are_exactly_the_allowed_configs():
    values = {"A": [1, 2, 4], "kind": ["x", "y"], "cap": [None, 64]}
    domain = RuleDomain(Space.parse(values, ["A <= N", "kind == 'x' or cap is None"]), {"N": 2})
    rows, complete = domain.candidates(100, np.random.default_rng(0))
    expected = [c for c in itertools.product(*values.values()) if c[0] <= 2 and (c[1] == "x" or c[2] is None)]
    assert complete
    assert [tuple(domain.decode(row).values()) for row in rows] == expected
    assert all((domain.encode(domain.decode(row)) == row).all() for row in rows)
    assert domain.encode({"A": 3, "kind": "x", "cap": None}) is None


def test_a_huge_space_with_tight_rules_is_sampled():
    space = Space.parse({name: range(100) for name in "ABCDEF"}, ["A == B", "C + D == 7", "E == F + A"])
    domain = RuleDomain(space, {})
    rows, complete = domain.candidates(500, np.random.default_rng(0))
    assert not complete
    assert len(np.unique(rows, axis=0)) == 500
    assert domain.allows(rows).all()


@pytest.mark.parametrize("values", [{"A": []}, {"A": 4}, {"A": "12"}, {"A": [[1]]}, {"A": range(10**12)}, [1]])
def test_bad_spaces(values):
    with pytest.raises(TunerError):
        Space.parse(values)


@pytest.mark.parametrize(
    ("wanted", "name", "matches"),
    [
        ("h100", "NVIDIA H100 80GB HBM3", True),
        ("NVIDIA_H100_80GB_HBM3", "NVIDIA H100 80GB HBM3", True),
        ("rtx4090", "NVIDIA GeForce RTX 4090", True),
        ("a10", "NVIDIA A100-SXM4-80GB", False),
        ("h20", "NVIDIA H200", False),
        ("", "NVIDIA H200", False),
    ],
)
def test_card_names(wanted, name, matches):
    assert name_matches(wanted, name) is matches


def test_equal_values_of_two_types_are_not_dropped_silently():
    with pytest.warns(UserWarning, match="equal values 1 and (1.0|True); only 1 is tried") as caught:
        assert repr(Space.parse({"P": [1, 1.0, True, 2, 2]}).values["P"]) == "(1, 2)"
    assert len(caught) == 2
