"""Ties and exact zeros. Plain torch functions stand for kernels."""

import pytest
import torch
from torch.nn import functional

K = 5


def pair(M, N, dtype, device):
    return torch.randn(M, N, dtype=dtype), torch.randn(M, N, dtype=dtype)


def ranked(x, order):
    """The indices of each row in descending order, with equal values first to last, last to first, or shuffled."""
    size = x.shape[-1]
    columns = {
        "first": torch.arange(size),
        "last": torch.arange(size).flip(0),
        "shuffled": torch.randperm(size, generator=torch.Generator().manual_seed(1)),
    }[order]
    return columns[x[..., columns].argsort(descending=True, stable=True)]


def distinct(x):
    """A top-k that removes all elements equal to the one that it has just picked."""
    picks = []
    for _ in range(K):
        picks.append(x.argmax(1, keepdim=True))
        x = x.masked_fill(x == x.gather(1, picks[-1]), -torch.inf)
    return torch.cat(picks, 1)


def gradient(function):
    def reference(x, y):
        x = x.detach().requires_grad_()
        out = function(x)
        return torch.autograd.grad((out * y[:, : out.shape[1]]).sum(), x)[0]

    return reference


def routed(x, y, order):
    windows = x.view(len(x), -1, 4)
    chosen = ranked(windows, order)[..., :1]
    return torch.zeros_like(windows).scatter_(2, chosen, y[:, : windows.shape[1], None]).view_as(x)


def above(x, indices):
    return x.masked_fill(x < x.gather(1, indices[:, -1:]), -torch.inf)


@torch.library.custom_op("test_ties::top_k", mutates_args=())
def top_k_op(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tuple(x.topk(K))


# A reference, and a kernel that is given the indices of its top-k.
TOP_K = {
    "values": (lambda x, y: x.topk(K).values, lambda x, y, i: x.gather(1, i)),
    "both": (lambda x, y: tuple(x.topk(K)), lambda x, y, i: (x.gather(1, i), i)),
    "indices": (lambda x, y: x.topk(K).indices.int(), lambda x, y, i: i.int()),
    "sliced sort": (lambda x, y: x.argsort(descending=True)[:, :K], lambda x, y, i: i),
    "transposed": (lambda x, y: x.T.topk(K, dim=0).indices, lambda x, y, i: i.T),
    "router": (lambda x, y: x.float().softmax(1).topk(K).indices, lambda x, y, i: i),
    "weights": (lambda x, y: x.topk(K).values.softmax(1), lambda x, y, i: x.gather(1, i).softmax(1)),
    "threshold": (lambda x, y: above(x, x.topk(K).indices), lambda x, y, i: above(x, i)),
    "sparse": (
        lambda x, y: torch.zeros_like(x).scatter_(1, x.topk(K).indices, x.topk(K).values),
        lambda x, y, i: torch.zeros_like(x).scatter_(1, i, x.gather(1, i)),
    ),
    "custom op": (lambda x, y: top_k_op(x), lambda x, y, i: (x.gather(1, i), i)),
}


@pytest.mark.parametrize("name", TOP_K)
def test_a_top_k_may_break_ties_in_any_way_but_not_drop_them(special, name):
    reference, kernel = TOP_K[name]
    for order in ("first", "last", "shuffled"):
        verdict = special(reference, lambda x, y, order=order: kernel(x, y, ranked(x, order)[:, :K]))
        assert verdict.ok, verdict.reason
    verdict = special(reference, lambda x, y: kernel(x, y, distinct(x)))
    assert verdict.reason.startswith("with ties and exact zeros in the inputs: ")


EITHER_WAY = {
    "argmax": (lambda x, y: x.argmax(1), lambda x, y, order: ranked(x, order)[:, 0]),
    "argmin of all": (lambda x, y: x.argmin(), lambda x, y, order: ranked(-x.flatten(), order)[0]),
    "max": (lambda x, y: x.max(1, keepdim=True).indices, lambda x, y, order: ranked(x, order)[:, :1]),
    "argsort": (lambda x, y: x.argsort(), lambda x, y, order: ranked(-x, order)),
    "kthvalue": (lambda x, y: x.kthvalue(7).indices, lambda x, y, order: ranked(-x, order)[:, 6]),
    "gathered": (lambda x, y: y.gather(1, x.topk(K).indices), lambda x, y, o: y.gather(1, ranked(x, o)[:, :K])),
    "one hot": (
        lambda x, y: functional.one_hot(x.argmax(1), 100),
        lambda x, y, order: functional.one_hot(ranked(x, order)[:, 0], 100),
    ),
    "numpy": (lambda x, y: torch.from_numpy(x.numpy().argmax(1)), lambda x, y, order: ranked(x, order)[:, 0]),
    "max pool": (gradient(lambda x: functional.max_pool1d(x, 4)), routed),
    "amax": (gradient(lambda x: x.view(8, -1, 4).amax(2)), routed),
}


@pytest.mark.parametrize("order", ["last", "shuffled"])
@pytest.mark.parametrize("name", EITHER_WAY)
def test_a_tie_may_go_either_way(special, name, order):
    reference, kernel = EITHER_WAY[name]
    verdict = special(reference, lambda x, y: kernel(x, y, order), inputs=pair)
    assert verdict.ok, verdict.reason


@pytest.mark.parametrize("name", ["argmax", "argsort", "gathered", "max pool"])
def test_so_may_one_that_16_bits_make_by_chance(case, name):
    def inputs(M, N, dtype, device):
        x, y = pair(M, N, dtype, device)
        x[3, :2] = 9
        return x, y

    reference, kernel = EITHER_WAY[name]
    judged = case(reference, torch.bfloat16, inputs=inputs)
    assert judged.check(lambda x, y: kernel(x, y, "last")).ok
    assert not judged.check(lambda x, y: kernel(-x, y, "last")).ok


def test_ties_that_inputs_makes_on_purpose_must_go_as_in_torch(case):
    judged = case(lambda x, y: x.argmax(1), inputs=lambda M, N, dtype: (torch.randint(3, (M, N)).to(dtype),))
    assert judged.check(lambda x, y: ranked(x, "first")[:, 0]).ok
    assert not judged.check(lambda x, y: ranked(x, "last")[:, 0]).ok


def quantised(x, rounding):
    return rounding(x / (x.abs().amax(1, keepdim=True) / 127)).to(torch.int8)


RIGHT = {
    "half away from zero": (lambda x, y: x.round(), lambda x, y: (x.abs() + 0.5).floor() * x.sign()),
    "half up": (lambda x, y: (x * 2 + y).round().int(), lambda x, y: (x * 2 + y + 0.5).floor().int()),
    "a zero row is 0 / 0": (
        lambda x, y: quantised(x, torch.round),
        lambda x, y: quantised(x, lambda steps: (steps + 0.5).floor().nan_to_num(127)),
    ),
    "a zero row is NaN": (lambda x, y: x / x.norm(dim=1, keepdim=True), lambda x, y: functional.normalize(x)),
    "maximum": (gradient(lambda x: torch.maximum(x, torch.zeros_like(x))), lambda x, y: y * (x > 0)),
    "divides": (lambda x, y: x / y, lambda x, y: x * y.reciprocal()),
    "relu after a product": (lambda x, y: x @ y.T * 0.1 > 0, lambda x, y: (x * 0.1) @ y.T > 0),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernels_pass_on_zeros(special, name):
    verdict = special(*RIGHT[name], inputs=pair)
    assert verdict.ok, verdict.reason


def split_evenly(x, y, counts):
    windows = x.view(8, -1, 4)
    chosen = windows == windows.amax(2, keepdim=True)
    return (chosen * y[:, :25, None] / (chosen.sum(2, keepdim=True) if counts else 1)).view_as(x)


# A reference, and a kernel that is right if its last argument is true.
FLAWED = {
    "relu by autograd": (gradient(torch.relu), lambda x, y, ok: y * (x > 0 if ok else x >= 0)),
    "relu by where": (lambda x, y: torch.where(x > 0, y, 0), lambda x, y, ok: y * (x > 0 if ok else x >= 0)),
    "relu after a bias": (lambda x, y: y * (x + y > 0), lambda x, y, ok: y * (x > -y if ok else x >= -y)),
    "leaky relu": (gradient(functional.leaky_relu), lambda x, y, ok: y.where(x > 0 if ok else x >= 0, y * 0.01)),
    "mask": (lambda x, y: x > y, lambda x, y, ok: x > y if ok else x >= y),
    "sign": (lambda x, y: x.sign(), lambda x, y, ok: x.sign() if ok else torch.ones_like(x).copysign(x)),
    "max pool": (EITHER_WAY["max pool"][0], split_evenly),
    "amax": (EITHER_WAY["amax"][0], split_evenly),
    "stable sort": (
        lambda x, y: x.argsort(descending=True, stable=True),
        lambda x, y, ok: ranked(x, "first" if ok else "last"),
    ),
    "no epsilon": (
        lambda x, y: functional.normalize(x),
        lambda x, y, ok: x / x.norm(dim=1, keepdim=True).clamp(min=1e-12 * ok),
    ),
}


@pytest.mark.parametrize("name", FLAWED)
def test_faults_that_only_ties_and_zeros_show(special, name):
    reference, kernel = FLAWED[name]
    verdict = special(reference, lambda x, y: kernel(x, y, True), inputs=pair)
    assert verdict.ok, verdict.reason
    assert special(reference, lambda x, y: kernel(x, y, False), inputs=pair).reason.startswith("with ties and exact")


def test_a_compare_that_knows_no_ties_refuses_no_right_kernel(special):
    options = {"reference": lambda x, y: x.topk(K).indices, "compare": lambda got, expected: torch.equal(got, expected)}
    assert special(call=lambda x, y: ranked(x, "last")[:, :K], **options).ok
    assert not special(call=lambda x, y: distinct(x), **options).ok
