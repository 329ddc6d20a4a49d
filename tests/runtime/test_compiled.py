"""Tuned kernels inside torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tuner
from tuner.kernels import bmm, matmul, rmsnorm


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def templated(function, reference, **options):
    return tuner.template(
        space={"BLOCK": [1, 2]},
        default=lambda N: {"BLOCK": 1 + (N > 4)},
        shape=lambda x, *_, **__: {"N": len(x)},
        inputs=lambda N: (torch.ones(N),),
        reference=reference,
        **options,
    )(function)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_serves_every_length_and_config(backend):
    weight, gain = torch.randn(48, 32), torch.randn(48)

    def layer(x):
        return rmsnorm(matmul(x, weight.T), gain, eps=1e-3)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    inputs = [torch.randn(rows, 32) for rows in (3, 17, 70)]
    assert len({str(matmul.config_for(x, weight.T)) for x in inputs}) == 3
    for x in inputs:
        assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changed_arguments_and_nested_results(mode):
    def reference(x, extra, count):
        x += extra["step"][0] * count
        return x, [x * 2, None, x.argmax()]

    def host(x, extra, count, *, config):
        return reference(x, extra, count + config["BLOCK"] - 2)

    kernel = templated(host, reference)

    def program(x, step):
        found = kernel(x, {"step": [step]}, count=len(x), config={"BLOCK": 2})
        return found[0] + 1, found[1]

    with mode():
        x = torch.arange(3.0)
        after, (doubled, nothing, best) = torch.compile(program, fullgraph=True, backend="aot_eager")(x, torch.ones(3))
    assert (x.tolist(), after.tolist(), doubled.tolist()) == ([3, 4, 5], [4, 5, 6], [6, 8, 10])
    assert (nothing, best.item()) == (None, 2)


def test_a_result_gets_the_layout_that_the_graph_expects_and_memory_of_its_own():
    def host(x, *, config):
        return x.T, x

    kernel, x = templated(host, lambda x: (x.T.contiguous(), x + 0)), torch.arange(6.0).view(2, 3)
    flipped, same = torch.compile(lambda x: kernel(x), fullgraph=True, backend="aot_eager")(x)
    assert flipped.is_contiguous() and torch.equal(flipped, x.T)
    assert torch.equal(same, x) and same.data_ptr() != x.data_ptr()


def test_outputs_stands_in_for_a_reference_that_differs():
    def host(x, *, config):
        return x.half()

    x = torch.ones(3)
    without, given = templated(host, lambda x: x + 0), templated(host, lambda x: x + 0, outputs=lambda x: x.half())
    assert torch.compile(lambda x: given(x), fullgraph=True, backend="aot_eager")(x).dtype == torch.float16
    with pytest.raises(tuner.TunerError, match="outputs="):
        torch.compile(lambda x: without(x), fullgraph=True, backend="aot_eager")(x)


def test_a_gradient_is_never_dropped():
    compiled, x = torch.compile(lambda x: bmm(x, x), fullgraph=True), torch.ones(1, 4, 4, requires_grad=True)
    with pytest.raises(Exception, match="bmm has no backward pass"):
        compiled(x)


def test_a_dict_of_results_breaks_the_graph_and_is_still_right():
    kernel = templated(lambda x, *, config: {"y": x + 1}, lambda x: {"y": x + 1})
    assert torch.compile(lambda x: kernel(x)["y"] * 2, backend="aot_eager")(torch.ones(2)).tolist() == [4, 4]
