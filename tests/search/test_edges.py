import pytest

from tuner.core.domain import RuleDomain
from tuner.core.explanation import Edge
from tuner.core.measurement import Measurement, Trial
from tuner.core.space import Space
from tuner.search.edges import edges

from ..tracking.samples import result


def found(name, values, won, rules=(), times=()):
    trials = [Trial(result().task, {name: value}, Measurement("ok", latency_us=us)) for value, us in times]
    return edges(RuleDomain(Space.parse({name: values}, rules), {"N": 300}), {name: won}, trials)


@pytest.mark.parametrize(
    ("name", "values", "won", "rules", "add"),
    [
        ("BLOCK", [64, 16, 32], 64, [], [128, 256]),
        ("BLOCK", [16, 32, 64], 16, [], [8, 4]),
        ("BLOCK", [16, 32, 64], 32, [], None),
        ("BLOCK", [64, 128], 128, ["BLOCK <= N"], [256]),
        ("BLOCK", [512, 1024], 512, ["BLOCK >= N"], None),
        ("BLOCK", [64], 64, [], None),
        ("num_stages", [2, 3, 4], 4, [], [5, 6]),
        ("num_stages", [2, 3, 4], 2, [], [1]),
        ("SPLIT", [1, 2, 4], 1, [], None),
        ("num_warps", [4, 8, 16], 16, [], [32]),
        ("maxnreg", [None, 128, 168], 168, [], [208, 248]),
        ("maxnreg", [None, 128, 168], None, [], None),
        ("FILL", [0.25, 0.5], 0.25, [], [0.125, 0.0625]),
        ("VARIANT", [0, 1, 2], 2, [], None),
        ("FLAG", [False, True], True, [], None),
        ("KIND", ["a", "b"], "b", [], None),
    ],
)
def test_the_values_to_add_continue_the_space_within_its_rules(name, values, won, rules, add):
    assert [edge.add for edge in found(name, values, won, rules)] == ([add] if add else [])


def test_an_edge_says_how_far_behind_the_other_values_are():
    times = [(64, 10.0), (32, 12.5), (16, 30.0)]
    assert found("BLOCK", [16, 32, 64], 64, times=times) == [Edge("BLOCK", "largest", [128, 256], 1.25)]
