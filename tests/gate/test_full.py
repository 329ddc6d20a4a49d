import pytest
import torch

from tuner.gate import full


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    monkeypatch.setattr(full, "_MAX_REPEATS", 1)


def shape(x, y):
    return {"M": x.shape[0], "N": x.shape[1]}


def naive_softmax(x, y):
    return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)


@pytest.mark.parametrize(("vary", "status"), [(None, "wrong"), (["x"], "wrong"), ([0], "wrong"), (["y"], "ok")])
def test_vary_says_what_may_be_rescaled(gate, vary, status):
    verdict = gate(lambda x, y: x.softmax(-1), naive_softmax, vary=vary)
    assert verdict.status == status
    assert verdict.ok or verdict.reason.startswith("with the inputs times 128: ")


def test_probabilities_beside_signed_data_stay_probabilities(gate):
    def inputs(M, N, dtype, device):
        return torch.randn(M, N, dtype=dtype), torch.rand(M, N, dtype=dtype)

    assert gate(torch.mul, lambda x, y: x * y.clamp(0, 1), inputs=inputs).ok


def test_a_remembered_result_fails_even_when_nothing_may_vary(gate):
    kept = {}
    verdict = gate(lambda x, y: x * 2, lambda x, y: kept.setdefault(x.shape, x * 2), vary=[])
    assert verdict.reason.startswith("with other random inputs: ")


def test_a_write_that_changes_nothing_is_still_a_result(gate):
    assert gate(lambda x, y: x.relu_(), lambda x, y: (x.relu_(), None)[1]).ok


def test_other_dimensions_are_tried_when_one_cannot_vary(gate):
    def inputs(M, N, dtype, device):
        return (torch.randn(M, 100, dtype=dtype),)

    verdict = gate(
        lambda x, y: x * 2, lambda x, y: x * len(x) / 4, near=[{"M": 7, "N": 97}], inputs=inputs, shape=shape
    )
    assert verdict.reason.startswith("at the neighbouring shape M=7,N=100: ")
    assert "`exact=`" in verdict.reason


def test_a_neighbour_that_the_host_function_refuses_is_skipped(gate):
    def strict(x, y):
        assert x.shape == (8, 100)
        return x * 2

    assert gate(lambda x, y: x * 2, strict, near=[{"M": 7, "N": 97}], shape=shape).ok


def test_the_truth_ignores_tf32_and_leaves_it_on(gate, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    seen = {}

    def reference(x, y):
        seen[x.dtype] = torch.backends.cuda.matmul.allow_tf32
        return x * 2

    assert gate(reference, lambda x, y: x * 2).ok
    assert seen == {torch.float16: True, torch.float32: False}
    assert torch.backends.cuda.matmul.allow_tf32


def running(x):
    return torch.from_numpy(x.float().numpy().cumsum(-1, dtype="float32"))


CORRECT = {
    "tanh from sigmoid": (lambda x, y: x.tanh(), lambda x, y: 2 * (2 * x.float()).sigmoid() - 1),
    "running sum": (lambda x, y: x.sum(), lambda x, y: running(x.flatten())[-1]),
    "narrow subtraction": (lambda x, y: x.softmax(1), lambda x, y: (x - x.amax(1, True)).float().softmax(1)),
    "chained product": (lambda x, y: x.float() @ x.float().T @ x.float(), lambda x, y: x @ x.T @ x),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CORRECT)
def test_ordinary_rounding_passes(gate, name, dtype):
    reference, kernel = CORRECT[name]
    verdict = gate(reference, lambda x, y: kernel(x, y).to(dtype), dtype)
    assert verdict.ok, verdict.reason


def test_empty_and_scalar_inputs(gate):
    def inputs(M, N, dtype, device):
        return torch.randn(0, N, dtype=dtype), torch.randn((), dtype=dtype)

    def reference(x, y):
        return x * y, x.sum(0) + y, x.T @ x, y.exp()

    assert gate(reference, reference, inputs=inputs).ok
    assert not gate(reference, lambda x, y: reference(x, -y), inputs=inputs).ok


def test_centring_shows_a_narrow_accumulator_that_positive_data_hides(gate):
    def inputs(M, N, dtype, device):
        return (torch.rand(M, 2**15, dtype=dtype),)

    verdict = gate(lambda x, y: x.sum(1), lambda x, y: sum(x.split(128, 1)).sum(1), inputs=inputs)
    assert verdict.reason.startswith("with the inputs centred on zero: ")


def test_a_fault_that_fresh_indices_show_is_not_blamed_on_the_scale(gate):
    def inputs(M, N, dtype, device):
        return torch.randn(M, N, dtype=dtype), torch.randint(M, (20,))

    first = []

    def keeps_its_first_indices(x, y):
        first.append(y.clone())
        return x[first[0]]

    verdict = gate(lambda x, y: x[y], keeps_its_first_indices, inputs=inputs)
    assert verdict.reason.startswith("with other random inputs, including fresh indices in y: ")
    assert "vary" not in verdict.reason
