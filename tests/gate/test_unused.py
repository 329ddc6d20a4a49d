"""Input elements that the reference never uses, and result elements that it never writes."""

import pytest
import torch
from torch.nn import functional

from tuner import TunerError


def ragged(M, N, dtype, device):
    return torch.randn(M, N, dtype=dtype), torch.randint(1, N, (M,))


def live(x, lengths):
    return torch.arange(x.shape[1]) < lengths[:, None]


def looped(x, lengths):
    return torch.stack([row[:length].sum() for row, length in zip(x, lengths.tolist(), strict=True)])


def filled_in(x, lengths):
    out = x.new_empty(len(x))
    for row in range(len(x)):
        out[row] = x[row, : lengths[row]].sum()
    return out


def by_autograd(x, lengths):
    weights = torch.ones(len(x), dtype=x.dtype, requires_grad=True)
    return torch.autograd.grad(looped(x * weights[:, None], lengths).sum(), weights)[0]


looped_op = torch.library.custom_op(
    "test_unused::looped", looped, mutates_args=(), schema="(Tensor x, Tensor lengths) -> Tensor"
)
ROW_SUMS = {
    "slices": looped,
    "where": lambda x, y: torch.where(live(x, y), x, 0).sum(1),
    "masked after arithmetic": lambda x, y: (x.double() * 2).masked_fill(~live(x, y), 0).sum(1).float() / 2,
    "masked in place": lambda x, y: x.clone().masked_fill_(~live(x, y), 0).sum(1),
    "boolean index": lambda x, y: x.new_zeros(len(x)).index_add_(0, live(x, y).nonzero()[:, 0], x[live(x, y)]),
    "running sum": lambda x, y: x.cumsum(1).gather(1, y[:, None] - 1)[:, 0],
    "filled in": filled_in,
    "no_grad": torch.no_grad()(looped),
    "inference mode": torch.inference_mode()(looped),
    "autograd": by_autograd,
    "custom op": lambda x, y: looped_op(x, y),
}


def selects(x, y):
    return x.where(live(x, y), 0).sum(1)


def multiplies(x, y):
    return (x * live(x, y)).sum(1)


@pytest.mark.parametrize("name", ROW_SUMS)
def test_an_unused_element_may_be_loaded_but_not_multiplied_by_zero(special, name):
    verdict = special(ROW_SUMS[name], selects, inputs=ragged)
    assert verdict.ok, verdict.reason
    if name != "autograd":  # whose backward pass multiplies by zero
        assert special(ROW_SUMS[name], multiplies, inputs=ragged).reason.startswith("with NaN in the input elements")


def test_a_maximum_that_ignores_nan_meets_large_values(special):
    def reference(x, y):
        return x.masked_fill(~live(x, y), -torch.inf).softmax(1)

    def kernel(x, y):
        weights = (x - x.nan_to_num(0).amax(1, keepdim=True)).exp().where(live(x, y), 0)
        return weights / weights.sum(1, keepdim=True)

    assert special(reference, kernel, inputs=ragged).reason.startswith("with large values in the input elements")


def test_stale_scores_and_what_strides_skip_are_unused(special):
    def scores(x, y):
        return (x[0] @ x[1:].T).masked_fill(torch.arange(7) > 3, -torch.inf).softmax(0)

    def added(x, y):
        return (x[0] @ x[1:].T + torch.where(torch.arange(7) > 3, -torch.inf, 0)).softmax(0)

    assert special(scores, scores).ok
    assert not special(scores, added).ok
    part = {"inputs": lambda M, N: (torch.randn(M, N + 4)[:, :N],)}
    wider = torch.arange(104) < 100
    assert special(lambda x, y: x.sum(1), lambda x, y: x.sum(1), **part).ok
    assert not special(lambda x, y: x.sum(1), lambda x, y: (x.as_strided((8, 104), (104, 1)) * wider).sum(1), **part).ok


def test_a_cache_that_is_updated_and_read(special):
    def step(total):
        def call(x, y):
            x[torch.arange(len(x)), y - 1] = 1.0
            return total(x, y)

        return call

    assert special(step(looped), step(selects), inputs=ragged).ok
    assert not special(step(looped), step(multiplies), inputs=ragged).ok
    assert special(
        step(looped),
        step(selects),
        inputs=ragged,
        compare=lambda got, expected: torch.allclose(got, expected, atol=1e-3),
    ).ok


def zero_padded(M, N, dtype, device):
    x, lengths = ragged(M, N, dtype, device)
    return x * live(x, lengths), lengths


def test_what_a_kernel_may_rely_on_is_left_alone(special):
    assert special(looped, lambda x, y: x.sum(1), inputs=zero_padded).ok
    assert special(multiplies, multiplies, inputs=ragged).ok
    assert special(looped, multiplies, inputs=ragged, vary=()).ok
    assert special(lambda x, y: x[0].relu_(), lambda x, y: x[0].copy_(x[0].where(x[0] > 0, 0))).ok
    assert special(lambda x, y: x[0].where(x[1] > 0, 0), lambda x, y: x[0] * (x[1] > 0)).ok
    assert special(lambda x, y: torch.tensor(x[:4].numpy().argmax(1)), lambda x, y: x[:4].nan_to_num(0).argmax(1)).ok


def test_rows_that_a_loss_ignores(special):
    def inputs(M, N, dtype, device):
        return torch.randn(M, N), torch.randint(N, (M,)).index_fill(0, torch.tensor([1, 4]), -100)

    def losses(x, y):
        return x.logsumexp(1) - x.gather(1, y.clamp(min=0)[:, None])[:, 0]

    def reference(x, y):
        return functional.cross_entropy(x, y, reduction="sum")

    assert special(reference, lambda x, y: losses(x, y).where(y >= 0, 0).sum(), inputs=inputs).ok
    assert not special(reference, lambda x, y: (losses(x, y) * (y >= 0)).sum(), inputs=inputs).ok


@torch.library.custom_op("test_unused::allocate", mutates_args=())
def allocate_op(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


ALLOCATIONS = {
    "empty": lambda x: torch.empty(x.shape, dtype=x.dtype),
    "empty_like": torch.empty_like,
    "empty_strided": lambda x: torch.empty_strided(x.shape, (1, len(x)), dtype=x.dtype),
    "new": lambda x: x.new(*x.shape),
    "resize_": lambda x: x.new_empty(0).resize_(x.shape),
    "cast": lambda x: torch.Tensor(*x.shape).to(x.dtype),
    "concatenated": lambda x: torch.cat([x.new_empty(4, 100), x.new_empty(4, 100)]),
    "custom op": allocate_op,
}


def written(out, values, columns=90):
    out[:, :columns] = values[:, :columns]
    return out


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_what_the_reference_never_writes_is_no_result(case, name):
    def results(allocate, columns=(90, 90, 90)):
        def call(x, y):
            values = x * 2, x.int(), x > -9
            return [written(allocate(each), each, count) for each, count in zip(values, columns, strict=True)]

        return call

    judged = case(results(ALLOCATIONS[name]))
    assert all(judged.check(results(allocate)).ok for allocate in (torch.empty_like, torch.ones_like))
    for columns in [(89, 90, 90), (90, 89, 90), (90, 90, 89)]:
        assert not judged.check(results(torch.empty_like, columns), round_=1).ok


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_an_output_argument_may_have_padding_but_other_arguments_must_keep_theirs(gate, dtype):
    def into(make):
        return lambda M, N: (torch.randn(M, N).half(), make(M, N, dtype=dtype))

    def copy(columns):
        return lambda x, y: written(y, x.sign(), columns)

    assert all(gate(copy(90), copy(columns), inputs=into(torch.empty)).ok for columns in (90, 100))
    assert not gate(copy(90), copy(89), inputs=into(torch.empty)).ok
    assert not gate(copy(90), copy(100), inputs=into(torch.zeros)).ok


def test_a_whole_result_may_stay_unwritten_but_not_be_computed_from_nothing(case):
    def spare(x, y):
        return x * 2, torch.empty_like(x)

    assert case(spare).check(spare).ok
    for reference in (lambda x, y: torch.empty_like(x), lambda x, y: (x * 2, torch.empty_like(x).add_(x))):
        with pytest.raises(TunerError, match="from uninitialised memory"):
            case(reference)
