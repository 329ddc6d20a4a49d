from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import tuner
from tuner.gate import full
from tuner.gate.bitwise import BitwiseCheck, first_difference
from tuner.gate.case import Case

CPU = torch.device("cpu")
_calls = count()


@tuner.template(
    space={"WHEN": ["never", "always", "large", "ragged", "at random"]},
    default={"WHEN": "never"},
    shape=lambda x: {"N": len(x)},
    inputs=lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
    reference=lambda x: x.mul_(3),
)
def triple(x, *, config):
    """In place, and at times one step too high, which the gate allows."""
    cases = {"always": True, "large": x.abs().max() > 50, "ragged": len(x) % 2, "at random": next(_calls) % 2}
    x.mul_(3)
    if cases.get(config["WHEN"]):
        x[:1] = x[:1].nextafter(x[:1] + 1)
    return x


def verdict(when, default="never", bitwise=True):
    ours, theirs = (partial(triple.template.function, config={"WHEN": value}) for value in (when, default))
    check = BitwiseCheck(triple.template, lambda case: theirs, when == default) if bitwise else Case.check
    return full.full_gate(triple.template, {"N": 8}, torch.float32, CPU, ours, 0, [{"N": 7}], check=check)


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    monkeypatch.setitem(full._REPEAT_SECONDS, "cpu", 0)


@pytest.mark.parametrize(("when", "where"), [("always", "not the"), ("large", "with "), ("ragged", "at the nei")])
def test_one_bit_on_any_input_of_the_full_gate_is_refused(when, where):
    assert verdict(when, bitwise=False).ok
    found = verdict(when)
    assert (found.status, found.doubtful) == ("wrong", True)
    assert found.reason.startswith(where)
    assert "not the default's bits (--bitwise): output[0] is" in found.reason


def test_a_default_passes_only_if_it_repeats_itself():
    assert verdict("never").ok
    assert "the default gives other bits on each run" in verdict("at random", default="at random").reason


class Slotted:
    __slots__ = ("itself", "y")

    def __init__(self, y):
        self.y, self.itself = y, self


@pytest.mark.parametrize(
    ("wrap", "difference"),
    [
        (lambda y: SimpleNamespace(parts=[y], dtype=y.dtype, kind=float), "output[1].parts[0][0] is -0.0, not 0.0"),
        (Slotted, "output[1].y[0] is -0.0, not 0.0"),
        (lambda y: SimpleNamespace(scale=y.item()), "output[1].scale is -0.0, not 0.0"),
        (lambda y: complex(1, y.item()), "output[1].imag is -0.0, not 0.0"),
        (lambda y: str(y.item()), "output[1] is '-0.0', not '0.0'"),
    ],
)
def test_results_that_only_a_templates_own_compare_can_judge_are_compared_too(wrap, difference):
    def call(x, zero=0.0):
        return x + 1, wrap(torch.tensor([zero]))

    template = replace(triple.template, reference=lambda x: call(x), compare=lambda got, expected: True)
    case, check = Case(template, {"N": 8}, torch.float32, CPU, 0), BitwiseCheck(template, lambda case: call, False)
    assert check(case, call).ok
    assert difference in check(case, partial(call, zero=-0.0)).reason


def test_bits_are_compared_and_not_values():
    nan, zero = torch.tensor([float("nan")]), torch.zeros(1)
    assert first_difference({"y": nan}, {"y": nan.clone()}) is None
    assert first_difference({"y": -zero}, {"y": zero}) == "y[0] is -0.0, not 0.0; 1 of 1 elements differ"
    assert first_difference({"y": zero.half()}, {"y": zero}) == "y is float16 [1], not float32 [1]"
    assert first_difference({"y": zero[0] + 1}, {"y": zero[0]}) == "y is 1.0, not 0.0; 1 of 1 elements differ"
