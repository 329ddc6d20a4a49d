"""The memory-bound kernels on the interpreter: every algorithm against torch, on input that random data never holds."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core.gpu import INTERPRETER, Gpu
from tuner.core.space import serves
from tuner.gate.case import Case
from tuner.kernels.activation import activation
from tuner.kernels.cross_entropy import cross_entropy
from tuner.kernels.layernorm import layernorm
from tuner.kernels.quantize_fp8 import _encode, quantize_fp8
from tuner.kernels.reduce import reduce
from tuner.kernels.rmsnorm import rmsnorm
from tuner.kernels.rope import rope
from tuner.kernels.softmax import softmax
from tuner.kernels.swiglu import swiglu
from tuner.workload.study import study_jobs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities put in on purpose

INF, NAN, CPU = torch.inf, torch.nan, torch.device("cpu")
KERNELS = [activation, cross_entropy, layernorm, quantize_fp8, reduce, rmsnorm, rope, softmax, swiglu]
CARDS = [INTERPRETER, Gpu("A100", 80, 108, 166912), Gpu("H100", 90, 132, 232448), Gpu("B200", 100, 148, 232448)]
PLAIN = {"STREAM": False, "num_warps": 1}
# For rows of 65 to 96: read once, read twice, and split.
SWEEPS = [{"ROWS": r, "BLOCK": b, "SPLIT": s, **PLAIN} for r, b, s in [(2, 128, False), (2, 32, False), (1, 32, True)]]
SPLITS = [{"ROWS": 2, "BLOCK": block, "SPLITS": splits, **PLAIN} for block, splits in [(128, 1), (32, 1), (32, 3)]]
REDUCTIONS = [config | {"UNROLL": 1} for config in SPLITS]


def check(kernel, *args, config=None, **kwargs):
    """The call gives what its reference does in float64, in the reference's own dtypes, and dense."""
    args, _ = kernel.template.bind(args, kwargs)
    wide = [a.double() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
    results = kernel(*args, config=config), kernel.template.reference(*args), kernel.template.reference(*wide)
    for got, own, truth in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        assert got.dtype == own.dtype
        assert got.is_contiguous()
        rtol = 0.13 if got.itemsize == 1 else 2e-5  # a tie between two fp8 values may go either way
        torch.testing.assert_close(got.double(), truth.double(), rtol=rtol, atol=2e-5, equal_nan=True)


def spoilt(N):
    """Rows with -inf in stretches and throughout, and with NaN and inf."""
    x = torch.randn(6, N, generator=torch.Generator().manual_seed(0))
    x[0, :70], x[1], x[2, 40], x[3, -1], x[4, 0] = -INF, -INF, NAN, INF, NAN
    return x


@pytest.mark.parametrize(
    ("kernel", "flags"),
    [
        (softmax, {}),
        (rmsnorm, {"residual": True}),
        (layernorm, {"residual": True}),
        (layernorm, {"bias": False}),
        (quantize_fp8, {}),
        (cross_entropy, {"reduction": "none"}),
        (reduce, {"op": "sum"}),
        (reduce, {"op": "argmax", "K": 3}),
    ],
)
@pytest.mark.parametrize("N", [80, 83])
def test_every_algorithm_passes_the_quick_gate(kernel, flags, N):
    case = Case(kernel.template, {"M": 3, "N": N, **flags}, torch.float16, CPU, seed=0)
    for config in {cross_entropy: SPLITS, reduce: REDUCTIONS}.get(kernel, SWEEPS):
        verdict = case.check(lambda *args, config=config: kernel(*args, config=config))
        assert verdict.ok, (config, verdict.reason)


@pytest.mark.parametrize("config", SWEEPS)
def test_infinities_and_nan_spread_as_in_torch(config):
    check(softmax, spoilt(83), log=config["BLOCK"] == 32 and not config["SPLIT"], config=config)
    check(quantize_fp8, spoilt(83)[2:], config=config)


@pytest.mark.parametrize("config", SWEEPS)
def test_layernorm_far_from_zero(config):
    x = torch.randn(2, 83) + 1e4
    out = layernorm(x, torch.ones(83), config=config)
    torch.testing.assert_close(out, F.layer_norm(x.double(), [83]).float(), rtol=0, atol=1e-2)


@pytest.mark.parametrize("config", REDUCTIONS)
def test_maxima_keep_nan_and_the_first_of_equals_wins(config):
    ties = torch.randint(-3, 0, (5, 83), generator=torch.Generator().manual_seed(0)).float()
    ties[0, :4], ties[1, :-1], ties[2, 50], ties[2, 60], ties[3, 30], ties[3, -1] = -9, -9, -0.0, 0.0, NAN, NAN
    x = torch.cat([spoilt(83), ties])
    check(reduce, x, "max", config=config)
    check(reduce, x, "argmax", config=config)
    check(reduce, x.half(), "argmax", config=config)
    check(reduce, x.T, "argmax", 0, config=config)


@pytest.mark.parametrize("config", SPLITS)
def test_cross_entropy_of_masked_and_ignored_rows(config):
    target = torch.tensor([75, 3, 7, 0, 7, 82])
    check(cross_entropy, spoilt(83), target, 7, "none", config=config)
    check(cross_entropy, spoilt(83)[[0, 5]], torch.tensor([0, 1]), config=config)  # a masked target costs inf
    check(cross_entropy, spoilt(83)[[0, 2, 5]], target[[0, 2, 5]], 7, "mean", config=config)


def test_cross_entropy_with_no_class_to_count():
    x = torch.randn(3, 5)
    assert cross_entropy(x, torch.tensor([5, -1, 2**40]), reduction="none").isnan().all()
    for reduction in ("mean", "sum"):
        check(cross_entropy, x, torch.full((3,), -100), reduction=reduction)


def views():
    whole = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    strided = [whole[:3, 1:20], whole[:3, :32:2], whole[:1, :16].expand(3, 16), whole[:4, :6].T]
    return [*strided, whole[:1, :1], whole[:3, :1], whole[:0], whole[:2, :0]]


@pytest.mark.parametrize("x", views(), ids=lambda x: f"{tuple(x.shape)}{x.stride()}")
def test_views_and_sizes_0_and_1(x):
    vector = torch.randn(2 * x.shape[1])[::2]
    check(softmax, x)
    check(rmsnorm, x, vector, residual=x.flip(0))
    check(layernorm, x, vector, vector, eps=0.1)
    check(swiglu, x, x.flip(0), "gelu_tanh")
    check(activation, x)
    check(reduce, x)
    check(quantize_fp8, x)
    check(quantize_fp8, x, (2, 8))
    if x.shape[1]:
        check(cross_entropy, x, torch.zeros(2 * len(x), dtype=torch.int64)[::2])


def test_more_strided_rows_than_a_side_of_the_grid_holds(monkeypatch):
    monkeypatch.setattr("tuner.kernels._rows.pointwise._GRID_SIDE", 3)
    check(swiglu, *torch.randn(7, 80).chunk(2, 1), config={"ROWS": 1, "BLOCK": 32, **PLAIN})


def test_any_dimension_of_any_rank():
    x = torch.randn(2, 5, 3, 4).transpose(0, 1)
    for dim in (0, 2, -1):
        check(softmax, x, dim)
        check(reduce, x, "argmax", dim)
    check(reduce, x, "argmax", None)
    check(reduce, torch.tensor(2.0), "max", None)
    check(rmsnorm, x, torch.randn(4))
    check(quantize_fp8, torch.randn(2, 3, 20), (1, 8))
    check(quantize_fp8, torch.zeros(9))


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "silu"])
def test_activations_over_the_whole_range(kind):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e30, -200, 200, 1e30, NAN])])
    check(activation, x, kind)
    check(swiglu, x[:-5], x[:-5].flip(0) / 12, kind)
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    halves = halves[~halves.isinf()]
    out = activation(halves, kind, config={"BLOCK": 2**14, "STREAM": False, "num_warps": 16})
    truth = activation.template.reference(halves.double(), kind)
    torch.testing.assert_close(out.double(), truth, rtol=2**-11 + 1e-4, atol=5e-8, equal_nan=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_a_complex_product(interleaved):
    x = torch.randn(2, 5, 7, 12)[:, :, 1:4].transpose(1, 2)
    for angles in (torch.randn(5, 12), torch.randn(1, 5, 12), torch.randn(2, 5, 12)):
        cos, sin = angles.cos()[..., :6], angles.sin()[..., :6]
        pairs = x.unflatten(-1, (6, 2)) if interleaved else x.unflatten(-1, (2, 6)).mT
        turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin).unsqueeze(-3))
        expected = (turned if interleaved else turned.mT).flatten(-2)
        torch.testing.assert_close(rope(x, cos, sin, interleaved), expected)
        torch.testing.assert_close(rope.template.reference(x, cos, sin, interleaved), expected)
    check(rope, x[..., ::3], cos[..., ::3], sin[..., :2], interleaved)
    check(rope, x[:0], cos[0], sin[0], interleaved)


@triton.jit
def _encode_all(values, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), _encode(tl.load(values + tl.arange(0, BLOCK)), False))


def test_fp8_bytes_are_torchs_for_every_tie_and_its_neighbours():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    halves = halves.where(halves.abs() <= 448, NAN)
    for values in (halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)):
        out = torch.empty(2**16, dtype=torch.uint8)
        _encode_all[(1,)](values, out, 2**16)
        assert torch.equal(out, values.to(torch.float8_e4m3fn).view(torch.uint8))


def test_the_gate_refuses_fp8_that_is_truncated_or_wrongly_scaled():
    case = Case(quantize_fp8.template, {"M": 8, "N": 256, "block_cols": 128}, torch.float16, CPU, seed=0)
    reference = quantize_fp8.template.reference

    def truncated(x, block):
        scales = reference(x, block)[1]
        bits = (x / scales.repeat_interleave(128, 1)).view(torch.int32)
        return (bits & -(2**20)).view(torch.float32).to(torch.float8_e4m3fn), scales

    assert case.check(quantize_fp8).ok
    assert case.check(truncated).status == "wrong"
    assert case.check(lambda x, block: (reference(x, block)[0], reference(x, block)[1] * 1.001)).status == "wrong"


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: softmax(X, 2), "dim=2"),
        (lambda: rmsnorm(X, X[0], residual=X[0]), "residual of shape"),
        (lambda: layernorm(X, X[0], X[:, 0]), "one bias per column"),
        (lambda: layernorm(X, X[0].half()), "all float32"),
        (lambda: cross_entropy(X, X[:, 0]), "int64"),
        (lambda: cross_entropy(X, X[:, 0].long(), reduction="avg"), "mean, sum or none"),
        (lambda: reduce(X, "min"), "sum, max or argmax"),
        (lambda: reduce(X[:, :0], "max"), "no elements"),
        (lambda: activation(X, "relu"), "gelu, gelu_tanh or silu"),
        (lambda: swiglu(X, X.T), "one shape"),
        (lambda: rope(X[None, None], X, X), r"shape \(2, 2\)"),
        (lambda: quantize_fp8(X, (1, 100)), "powers of 2"),
        (lambda: quantize_fp8(X[None], (128, 128)), "needs a matrix"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def small_shapes(kernel):
    return [request.shape for request in study_jobs(kernel.template.shapes, "cpu")[0].requests]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_each_study_passes_the_quick_gate_and_no_gradient_is_dropped(kernel):
    for shape in small_shapes(kernel):
        verdict = Case(kernel.template, shape, torch.float16, CPU, seed=0).check(kernel)
        assert verdict.ok, (shape, verdict.reason)
    if kernel.template.backward is None:
        args, _ = kernel.template.make_inputs(shape, torch.float32, CPU)
        with pytest.raises(RuntimeError, match="no backward"):
            kernel(args[0].detach().requires_grad_(), *args[1:])


SIZES = st.one_of(st.integers(0, 70), st.builds(lambda p, d: 2**p + d, st.integers(1, 32), st.integers(-1, 1)))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
@settings(max_examples=40)
@given(data=st.data())
def test_the_default_obeys_the_rules_on_every_card(kernel, data):
    template = kernel.template
    shape = template.shape_of(template.make_inputs(data.draw(st.sampled_from(small_shapes(kernel))), None, CPU))
    limit = 2**35
    for name in data.draw(st.permutations([name for name in shape if name.isupper()])):
        shape[name] = min(data.draw(SIZES), limit, 1024 if name == "D" else limit)
        limit //= max(shape[name], 1)
    for gpu in CARDS:
        for dtype in ("bfloat16", "float32"):
            config = template.default_for(shape, getattr(torch, dtype), gpu)
            assert serves(template.space, config, dtype, gpu, shape), (gpu.name, shape, config)


@pytest.mark.parametrize("K", [1, 2, 3, 5, 33, 4096])
def test_reduce_keeps_the_card_busy_on_tall_shapes(K):
    card = Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448)  # which has shipped configs, tuned for squarer shapes
    for M, N in product([1, 7, 300], [3**power for power in range(18)]):
        config = reduce.choose({"M": M, "N": N, "K": K, "op": "max"}, torch.bfloat16, card)
        threads = M * K / config["ROWS"] * config["SPLITS"] * config["num_warps"] * 32
        assert N < 10**6 or threads >= 32 * card.sms
