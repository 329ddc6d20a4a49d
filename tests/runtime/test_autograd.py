"""Templates in training: autograd, autocast, torch.compile and torch.export."""

import inspect
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import tuner
from tuner import kernels

layernorm = runpy.run_path(Path(__file__).parents[2] / "examples/layernorm.py")["layernorm"]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def templated(function, reference=None):
    """A template whose host function autograd cannot see into, as with a real kernel."""

    def host(*args, config, **kwargs):
        with torch.no_grad():
            return function(*args, **kwargs)

    host.__signature__ = _with_config(function)
    return tuner.template(
        space={"BLOCK": [1]},
        default={"BLOCK": 1},
        shape=lambda *args, **kwargs: {},
        inputs=lambda: (),
        reference=reference or function,
    )(host)


def _with_config(function):
    signature = inspect.signature(function)
    config = inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY)
    return signature.replace(parameters=[*signature.parameters.values(), config])


def compiled(function, backend="aot_eager", **options):
    return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, backend=backend, **options)


both_modes = pytest.mark.parametrize("mode", [lambda function: function, compiled], ids=["eager", "compiled"])


class Net(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.norm = torch.nn.Linear(8, 24), torch.nn.Linear(24, 1), norm
        self.gain = torch.nn.Parameter(torch.ones(24))

    def forward(self, x):
        return self.last(self.norm(self.first(x), self.gain).tanh())


def ours(x, gain):
    return layernorm(x, gain)[0]


def torchs(x, gain):
    return functional.layer_norm(x.float(), gain.shape, gain).to(x.dtype)


def losses(net, autocast):
    optimiser, found = torch.optim.SGD(net.parameters(), lr=0.05), []
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))
    for rows in (6, 5, 6, 5, 6, 5, 6):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            loss = functional.mse_loss(net(x[:rows]).float(), x[:rows, :1].sin())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_model_trains_as_it_does_on_torchs_operator(compiles, autocast):
    net = torch.compile(Net(ours), fullgraph=True, dynamic=True, backend="aot_eager") if compiles else Net(ours)
    expected = losses(Net(torchs), autocast)
    assert losses(net, autocast) == pytest.approx(expected, rel=0.02 if autocast else 1e-4)
    assert expected[-1] < expected[0] / 2


def test_an_exported_program_runs_and_trains():
    x, reference = torch.randn(6, 8), Net(torchs)
    program = torch.export.export(Net(ours), (x,), dynamic_shapes=({0: torch.export.Dim("rows")},)).module()
    for net in (program, reference):
        net(x[:3]).sum().backward()
    torch.testing.assert_close(program(x), reference(x))
    torch.testing.assert_close(program.gain.grad, reference.gain.grad)


@both_modes
def test_the_backward_sees_the_arguments_as_the_host_function_names_them(mode):
    kernel, seen = templated(lambda times, xs, y, shift=None, *, scale=1.0: (sum(xs) * y * times * scale, None)), []

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        times, xs, y, _ = inputs
        ctx.factor = times * keyword_only_inputs["scale"]
        ctx.save_for_backward(*xs, y)

    def backward(ctx, dout, nothing):
        *xs, y = ctx.saved_tensors
        seen.append((ctx.needs_input_grad, nothing))
        return None, [None, dout * y * ctx.factor], dout * sum(xs) * ctx.factor

    kernel.register_autograd(backward, setup_context=setup_context)
    a, b, y = torch.ones(2), torch.ones(2, requires_grad=True), torch.full((2,), 5.0, requires_grad=True)
    mode(kernel)(3, [a, b], y=y, scale=2.0)[0].sum().backward()
    assert (b.grad.tolist(), y.grad.tolist()) == ([30, 30], [12, 12])
    assert seen[-1] == ((False, [False, True], True, False), None)


def test_a_backward_that_has_a_backward_gives_second_derivatives():
    product = templated(lambda a, b: a * b)
    product.register_autograd(
        lambda ctx, dy: (product(dy, ctx.saved_tensors[1]), product(dy, ctx.saved_tensors[0])),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert torch.autograd.gradgradcheck(lambda x: product(x, x), torch.randn(3, dtype=torch.float64).requires_grad_())


@both_modes
def test_register_autocast_casts_only_under_autocast(mode):
    product = templated(lambda a, b: a * b)
    product.register_autograd(lambda ctx, dy: (dy, dy))
    product.register_autocast("cpu")
    a, b = torch.ones(2, requires_grad=True), torch.ones(2)
    assert mode(product)(a, b).dtype == torch.float32
    with torch.autocast("cpu", torch.float16):
        result = mode(product)(a, b)
    result.sum().backward()
    assert (result.dtype, a.grad.dtype) == (torch.float16, torch.float32)


@both_modes
def test_autocast_may_be_registered_for_each_device_and_chosen_by_a_function(mode):
    product = templated(lambda a, b, lower=False: a * b)
    product.register_autocast("cpu", lambda a, b, lower: torch.float16 if lower else None)
    product.register_autocast("cuda")
    a = torch.ones(2)
    with torch.autocast("cpu", torch.bfloat16):
        assert [mode(product)(a, a).dtype, mode(product)(a, a, lower=True).dtype] == [torch.float32, torch.float16]


def test_a_result_may_be_changed_in_place_unless_it_is_a_view_of_an_argument():
    fresh, view = templated(lambda x: (2 * x).T), templated(lambda x: x.T)
    fresh.register_autograd(lambda ctx, dy: 2 * dy.T)
    view.register_autograd(lambda ctx, dy: dy.T)
    x = torch.tensor([[1.0, -1.0]], requires_grad=True)
    fresh(x).relu_().sum().backward()
    assert x.grad.tolist() == [[2, 0]]
    with pytest.raises(RuntimeError, match="is a view"):
        view(x * 1).relu_()


def test_a_reference_may_use_autograd():
    def by_autograd(dy, x):
        assert not torch.autograd.is_multithreading_enabled()  # on a card, torch would fail an internal assertion
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x * x, x, dy)[0]

    kernel, x = templated(lambda dy, x: 2 * dy * x, by_autograd), torch.arange(3.0)
    with torch.inference_mode():
        assert compiled(kernel)(x, x).tolist() == [0, 2, 8]


def test_a_lost_gradient_warns_once_at_the_callers_line():
    kernel, x = templated(lambda x: x * 2), torch.ones(2, requires_grad=True)
    with pytest.warns(UserWarning, match="host has no backward pass") as caught:
        assert kernel(x).tolist() == kernel(x).tolist() == [2, 2]
    assert [warning.filename for warning in caught] == [__file__]


def test_no_warning_where_no_gradient_is_lost():
    x = torch.ones(2, requires_grad=True)
    declare = tuner.template(space={"A": [1]}, default={"A": 1}, shape=lambda x: {}, inputs=tuple, reference=abs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        templated(lambda x: x.argmax())(x)
        templated(lambda x: x * 2)(x.detach())
        assert declare(lambda x, *, config: x * 2)(x).requires_grad
        with torch.no_grad():
            templated(lambda x: x * 2)(x)


def test_mistakes_are_named():
    kernel, x = templated(lambda a, b, *, c=None: a + b), torch.ones(2, requires_grad=True)
    with pytest.raises(tuner.TunerError, match="must be a function"):
        kernel.register_autograd(None)
    with pytest.raises(tuner.TunerError, match=r"must take \(ctx, inputs, output\)"):
        kernel.register_autograd(print, setup_context=lambda ctx: None)
    with pytest.raises(tuner.TunerError, match="not to 'float16'"):
        kernel.register_autocast("cuda", "float16")
    kernel.register_autograd(lambda ctx, dy: dy)
    with pytest.raises(RuntimeError, match=r"returned 1 gradient\(s\) for 2"):
        kernel(x, x).sum().backward()
    with pytest.raises(RuntimeError, match="c requires a gradient"):
        kernel(x, x, c=x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::RuntimeWarning")
def test_other_kinds_of_derivative_are_refused_with_their_cause():
    x, gain = torch.randn(2, 3, requires_grad=True), torch.ones(3)
    with pytest.raises(RuntimeError, match="softmax has no second derivative for create_graph=True: softmax_backward"):
        torch.autograd.grad(kernels.softmax(x)[0, 0], x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"rmsnorm cannot run under the transforms of torch\.func"):
        torch.func.grad(lambda x: kernels.rmsnorm(x, gain).sum())(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        kernels.softmax(forward_ad.make_dual(x, x.detach()))
