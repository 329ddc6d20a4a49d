"""The library's backward passes against autograd of the references, on the interpreter."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tuner import kernels
from tuner.backends.launch_cache import cached_in_gate
from tuner.core.gpu import INTERPRETER
from tuner.gate import full
from tuner.gate.case import Case
from tuner.gate.gradients import BackwardPass
from tuner.runtime.forms import leaves_of, map_leaves

from .tile_tools import check_defaults, close, gated, misaligned, strided

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked
CPU = torch.device("cpu")
HEADS = {"B": 1, "HQ": 2, "HKV": 1, "D": 24}
IMAGE = {"N": 1, "C": 5, "H": 5, "W": 4, "K": 7, "R": 3, "S": 3, "stride": 2, "padding": 1, "bias": True}
CASES = [
    ("activation", {"N": 203, "kind": "gelu"}),
    ("attention", {**HEADS, "SQ": 9, "SKV": 13, "causal": True}),
    ("conv2d", IMAGE),
    ("cross_entropy", {"M": 3, "N": 43, "reduction": "mean"}),
    ("layernorm", {"M": 3, "N": 43, "residual": True}),
    ("matmul", {"M": 9, "N": 11, "K": 7, "epilogue": "bias+gelu"}),
    ("rmsnorm", {"M": 3, "N": 43, "residual": True}),
    ("rope", {"B": 2, "H": 3, "S": 5, "D": 6}),
    ("softmax", {"M": 3, "N": 43}),
    ("swiglu", {"M": 3, "N": 43, "kind": "silu"}),
]
VARIANTS = [
    ("activation", {"N": 203, "kind": "gelu_tanh"}),
    ("attention", {**HEADS, "SQ": 13, "SKV": 9, "causal": True}),
    ("cross_entropy", {"M": 3, "N": 43, "reduction": "none"}),
    ("cross_entropy", {"M": 3, "N": 43, "reduction": "sum"}),
    ("layernorm", {"M": 3, "N": 43, "bias": False}),
    ("matmul", {"M": 9, "N": 11, "K": 7, "epilogue": "relu", "a_layout": "col", "b_layout": "row"}),
    ("rope", {"B": 2, "H": 3, "S": 5, "D": 6, "interleaved": True}),
    ("softmax", {"M": 3, "N": 43, "log": True}),
]
each_kernel = pytest.mark.parametrize(("name", "shape"), CASES, ids=[name for name, _ in CASES])


def made(name, shape, dtype=torch.float32):
    torch.manual_seed(0)
    kernel = getattr(kernels, name)
    return kernel, *kernel.template.make_inputs(shape, dtype, CPU)


def gradients(function, args, kwargs=None, given=lambda result: torch.arange(result.numel()).cos().view(result.shape)):
    """The results, and then the gradient of each floating argument."""
    args = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    results, leaves = leaves_of(function(*args, **(kwargs or {}))), [x for x in leaves_of(args) if x.requires_grad]
    return [*results, *torch.autograd.grad(results, leaves, [given(each).to(each.dtype) for each in results])]


def assert_like_reference(kernel, *args, function=None, **kwargs):
    args, kwargs = kernel.template.bind(args, kwargs)
    expected = gradients(kernel.template.reference, args, kwargs)
    for got, right in zip(gradients(function or kernel, args, kwargs), expected, strict=True):
        close(got.detach(), right.detach())


def default_call(template, shape, dtype):
    config = template.default_for(template.shape_of(template.make_inputs(shape, dtype, CPU)), dtype, INTERPRETER)
    return lambda *args, **kwargs: template.function(*args, **kwargs, config=dict(config))


@each_kernel
def test_the_gradients_pass_the_full_gate(name, shape, monkeypatch):
    monkeypatch.setattr(full, "_MAX_REPEATS", 0)  # the interpreter has no races
    template, dtype = getattr(kernels, name).template, torch.float16
    backward = BackwardPass(template, default_call(template, shape, dtype))
    backward.probe(Case(template, shape, dtype, CPU, 0))
    verdict = full.full_gate(backward.template(), shape, dtype, CPU, backward, 0, [])
    assert verdict.ok, backward.reworded(verdict.reason)


@pytest.mark.parametrize(("name", "shape"), CASES + VARIANTS)
def test_gradients_of_any_layout(name, shape):
    kernel, args, kwargs = made(name, shape)
    views = map_leaves(lambda x: strided(x) if torch.is_tensor(x) else x, args)
    for arguments, given in [
        (args, lambda result: torch.tensor(0.5).expand(result.shape)),
        (views, lambda result: strided(torch.arange(result.numel()).cos().view(result.shape))),
    ]:
        pairs = (gradients(function, arguments, kwargs, given) for function in (kernel, kernel.template.reference))
        for got, right in zip(*pairs, strict=True):
            torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "config"),
    [
        ("activation_backward", {"N": 1100, "kind": "silu"}, {}),
        ("swiglu_backward", {"M": 3, "N": 75, "kind": "gelu"}, {"ROWS": 2, "BLOCK": 32}),
        ("rmsnorm_backward", {"M": 9, "N": 43}, {"ROWS": 1, "WAVES": 1}),
        ("rmsnorm_backward", {"M": 5, "N": 43, "residual": True}, {"ROWS": 2, "BLOCK": 32}),
        ("layernorm_backward", {"M": 9, "N": 43}, {"ROWS": 2, "WAVES": 1}),
        ("layernorm_backward", {"M": 3, "N": 75, "residual": True}, {"ROWS": 2, "BLOCK": 32}),
        ("softmax_backward", {"M": 3, "N": 75}, {"ROWS": 2, "BLOCK": 32}),
        ("softmax_backward", {"M": 2, "N": 75, "log": True}, {"ROWS": 1, "BLOCK": 32, "SPLITS": 3}),
        ("cross_entropy_backward", {"M": 3, "N": 75}, {"ROWS": 2, "BLOCK": 32}),
        ("cross_entropy_backward", {"M": 2, "N": 75}, {"ROWS": 1, "BLOCK": 32, "SPLIT": True}),
        ("attention_backward", {**HEADS, "SQ": 70, "SKV": 75, "causal": True}, {"TMA": True, "K_STEP": 16}),
        ("attention_backward", {**HEADS, "SQ": 20, "SKV": 20, "causal": True}, {"Q_TILE": 16, "K_TILE": 16}),
        ("attention_backward", {**HEADS, "B": 2, "HQ": 4, "HKV": 2, "SQ": 5, "SKV": 33}, {"Q_STEP": 32}),
        # 8 splits of 33 steps, of which the last has none
        ("attention_backward", {**HEADS, "HQ": 3, "SQ": 170, "SKV": 5}, {"K_STEP": 16, "Q_TILE": 256}),
    ],
)
def test_every_algorithm(name, shape, config):
    gated(getattr(kernels, name), shape, **config)


def test_layernorm_keeps_its_accuracy_far_from_zero_in_long_rows():
    (grad, x), weight = torch.randn(2, 2, 75), torch.randn(75)
    config = kernels.layernorm_backward.config_for(grad, x, weight) | {"BLOCK": 32}
    expected = kernels.layernorm_backward.template.reference(
        grad.double(), (x + 1000).double(), weight.double(), True, 1e-5, None
    )
    for got, right in zip(kernels.layernorm_backward(grad, x + 1000, weight, config=config), expected, strict=True):
        torch.testing.assert_close(got, right.float(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_attention_with_any_scale(scale):
    query, key, value = torch.randn(3, 1, 5, 2, 8).transpose(2, 3)
    got = gradients(kernels.attention, (query, key, value, True, scale))
    mask = torch.ones(5, 5).tril().log()
    expected = gradients(lambda q, k, v: (q @ k.mT * scale + mask).softmax(-1) @ v, (query, key, value))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_other_dimensions():
    x, weight = torch.randn(2, 3, 5), torch.randn(5)
    assert_like_reference(kernels.softmax, x, 1)
    assert_like_reference(kernels.rmsnorm, x, weight, 0.1)
    assert_like_reference(kernels.activation, x[0, 0, 0])
    assert_like_reference(kernels.rope, torch.randn(2, 1, 3, 10), x[0], x[1])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (name, shape | {size: 0})
        for name, shape in CASES
        for size in ("M", "N", "K", "S", "SQ", "SKV")
        if size in shape and (name, size) not in [("cross_entropy", "N"), ("conv2d", "S")]
    ],
)
def test_empty_tensors_give_zeros(name, shape):
    kernel, args, kwargs = made(name, shape)
    found = gradients(kernel, args, kwargs)[1 + shape.get("residual", 0) :]
    assert [each.shape for each in found] == [x.shape for x in leaves_of(args) if x.is_floating_point()]
    assert not any(each.any() for each in found[: 2 if name == "matmul" else None])  # a bias counts without K


def test_cross_entropy_of_ignored_rows_and_unknown_classes():
    logits = torch.randn(3, 5)
    logits[1] = torch.nan
    found = gradients(kernels.cross_entropy, (logits, torch.tensor([2, 3, 5]), 3, "none"))[1]
    close(found[0], logits[0].softmax(0) - torch.eye(5)[2])
    assert not found[1].any() and found[2].isnan().all()
    assert not gradients(kernels.cross_entropy, (logits, torch.tensor([3, 3, 3]), 3))[1].any()


@pytest.mark.parametrize("place", [lambda x: x, lambda x: x.mT.contiguous().mT, misaligned, lambda x: x[0, 0]])
def test_matmul_takes_leading_dimensions(place):
    x, weight, bias = place(torch.randn(2, 3, 8)), torch.randn(5, 8), torch.randn(5)
    got = gradients(lambda x, weight, bias: kernels.matmul(x, weight.T, bias), (x, weight, bias))
    torch.testing.assert_close(got, gradients(functional.linear, (x, weight, bias)))
    assert got[2].is_contiguous()
    template = kernels.matmul.template
    given, as_rows = (template.shape_of(template.bind((a, weight.T), {})) for a in (x, x.contiguous().view(-1, 8)))
    assert given == as_rows


@pytest.mark.parametrize(("name", "shape"), [case for case in CASES if f"{case[0]}_backward" in kernels.__all__])
def test_a_repeated_call_skips_the_host_function(name, shape):
    template, runs = getattr(kernels, f"{name}_backward").template, []
    shape = {key: value for key, value in shape.items() if key in template.settable}
    call = default_call(template, shape, torch.float32)
    cached = cached_in_gate(lambda *args, config, **kwargs: (runs.append(None), call(*args, **kwargs))[1])
    for _ in range(3):
        args, kwargs = template.make_inputs(shape, torch.float32, CPU)
        got = cached(*args, **kwargs, config={})
    assert len(runs) == 2
    torch.testing.assert_close(got, call(*args, **kwargs), rtol=0, atol=0)


@each_kernel
def test_training_under_torch_compile(name, shape):
    torch.compiler.reset()
    kernel, args, kwargs = made(name, shape)
    compiled = torch.compile(lambda *a, **k: kernel(*a, **k), fullgraph=True, backend="aot_eager")
    assert_like_reference(kernel, *args, function=compiled, **kwargs)


@pytest.mark.parametrize(("name", "shape"), [case for case in CASES if case[0] in ("attention", "conv2d", "matmul")])
def test_under_autocast_products_train_in_16_bits_and_keep_their_dtype_otherwise(name, shape):
    kernel, args, kwargs = made(name, shape)
    with torch.autocast("cpu", torch.float16):
        result, *found = gradients(kernel, args, kwargs)
        assert kernel(*args, **kwargs).dtype == torch.float32
        assert torch.equal(kernel(args[0].half(), *args[1:], **kwargs), result)
    assert result.dtype == torch.float16
    for got, right in zip(found, gradients(kernel.template.reference, args, kwargs)[1:], strict=True):
        torch.testing.assert_close(got, right, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("name", "shape"), [c for c in CASES if c[0] in ("layernorm", "rmsnorm", "rope", "swiglu")])
def test_under_autocast_mixed_dtypes_are_promoted(name, shape):
    kernel, (x, *others), kwargs = made(name, shape)
    with torch.autocast("cpu", torch.float16):
        got = gradients(kernel, (x.half(), *others), kwargs)
    expected = gradients(kernel, (x.half().float(), *others), kwargs)
    assert all(torch.equal(mine, right.to(mine.dtype)) for mine, right in zip(got, expected, strict=True))


def test_what_cannot_be_differentiated_raises():
    x = torch.randn(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="activation_backward has no backward pass"):
        torch.autograd.grad(kernels.activation(x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match=r"needs grad of shape \(2, 3\), not \(3, 2\)"):
        kernels.rmsnorm_backward(x.T, x, x[0])


def test_the_defaults_obey_the_rules():
    sizes = [1, 33, 1003, 2048, 4096, 5003, 8192, 16384, 16385, 50257, 10**6]
    for name, residual in itertools.product(("rmsnorm", "layernorm"), (False, True)):
        check_defaults(getattr(kernels, f"{name}_backward"), M=[1, 9, 10**5], N=sizes, residual=[residual])
    for name in ("softmax", "cross_entropy", "swiglu"):
        check_defaults(getattr(kernels, f"{name}_backward"), M=[1, 9, 10**5], N=sizes)
    check_defaults(kernels.activation_backward, N=sizes)
    lengths = [1, 5000]
    check_defaults(kernels.attention_backward, B=[1], HQ=[8], HKV=[2], SQ=lengths, SKV=lengths, D=[1, 64, 80, 128, 256])


def test_the_example_trains_as_torch_does():
    example = runpy.run_path(Path(__file__).parents[2] / "examples/train_llama.py")
    sizes = example["TINY"]._replace(length=8)
    text = example["batches"](sizes, 1, "cpu").expand(3, -1, -1)
    ours, torchs = (example["Llama"](example[ops], sizes) for ops in ("Library", "Torch"))
    torch.compiler.reset()
    expected = example["train"](torchs, text)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert example["train"](compiled, text) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] / 2
