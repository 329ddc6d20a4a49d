"""What the mutant suite leaves out: which gradients are judged, and arguments that follow from others."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tuner.gate import full
from tuner.gate.case import Case
from tuner.gate.gradients import BackwardPass, with_other_layouts
from tuner.gate.variation import Variation
from tuner.runtime.autograd import backward_of

CPU, SHAPE = torch.device("cpu"), {"M": 4, "N": 20}


def _pair(M, N, dtype, device):
    return torch.randn(M, N, dtype=dtype), torch.randn(M, N, dtype=dtype)


@pytest.fixture
def trained(template, monkeypatch):
    """The verdict on a right forward pass with this backward one, without the repeats and the rescaled inputs."""
    monkeypatch.setattr(full, "_MAX_REPEATS", 0)
    monkeypatch.setattr(full._Gate, "_variation_groups", lambda self: [])

    def run(reference, backward, inputs=_pair, **options):
        made = template(reference, inputs, **options)
        made = replace(made, backward=backward_of(made, backward, None, in_search=True))
        return full.full_gate(made, SHAPE, torch.float32, CPU, reference, 0, [])

    return run


def test_inputs_may_choose_the_arguments_that_need_a_gradient(trained):
    def only_x(M, N, dtype, device):
        return torch.randn(M, N, requires_grad=True), torch.randn(M, N)

    assert trained(torch.add, lambda ctx, dy: (dy, None), only_x).ok
    assert "y.grad" in trained(torch.add, lambda ctx, dy: (dy, None)).reason


def test_each_results_gradient_counts(trained):
    def both(x, y):
        return x + y, x - y

    assert trained(both, lambda ctx, a, b: (a + b, a - b)).ok
    assert trained(both, lambda ctx, a, b: (a, a)).status == "wrong"


def test_the_templates_compare_may_accept_rough_gradients(trained):
    rough = partial(trained, torch.add, compare=lambda got, expected: torch.allclose(got, expected, rtol=0.02))
    assert rough(lambda ctx, dy: (dy * 1.01, dy)).ok
    assert "x.grad" in rough(lambda ctx, dy: (dy * 1.1, dy)).reason


def test_a_last_stride_of_one_does_not_mean_dense_rows(trained):
    def backward(ctx, dy):
        return dy.as_strided(dy.shape, (dy.shape[1], 1)) if dy.stride(-1) == 1 else dy, dy

    assert "whose rows are padded" in trained(torch.add, backward).reason


def test_a_backward_that_raises_fails_with_its_message(trained):
    verdict = trained(torch.add, lambda ctx, dy: ctx.missing)
    assert verdict.status == "crashed"
    assert verdict.reason.startswith("in the backward pass") and "missing" in verdict.reason


@pytest.mark.parametrize("strides", [(23, 1), (0, 1), (0, 0)])
def test_a_backward_that_misreads_one_layout_fails_on_that_layout(template, strides):
    def backward(ctx, dy):
        return 2 * dy if dy.stride() == strides else dy, dy

    made = template(torch.add, _pair)
    call = BackwardPass(made := replace(made, backward=backward_of(made, backward, None, in_search=True)), torch.add)
    call.probe(Case(made, SHAPE, torch.float32, CPU, 0))
    cases = [Case(each, SHAPE, torch.float32, CPU, 0) for each in with_other_layouts(call.template()).values()]
    assert [case.check(call).ok for case in cases] == [each != strides for each in [(23, 1), (0, 1), (0, 0)]]


def _with_log_sum(M, N, dtype, device):
    x = torch.randn(M, N, dtype=dtype)
    return (x, torch.randn_like(x)), x.logsumexp(-1, keepdim=True)


@pytest.mark.parametrize("variation", [Variation(scale=128), Variation(offset=1000)], ids=str)
def test_a_saved_value_follows_its_source_and_may_lose_its_last_bits(template, variation):
    def by_autograd(pair, log_sum):
        x = pair[0].detach().requires_grad_()
        return torch.autograd.grad(x.log_softmax(-1), x, pair[1])[0]

    def kernel(pair, log_sum, error=1.0):
        x, dy = pair
        assert torch.equal(log_sum, x.logsumexp(-1, keepdim=True)) and x.abs().max() > 100
        return dy - error * (x - log_sum).exp() * dy.sum(-1, keepdim=True)

    case = Case(template(by_autograd, _with_log_sum), SHAPE, torch.float32, CPU, 0, variation)
    assert case.check(kernel).ok
    assert case.check(partial(kernel, error=1.05)).status == "wrong"
