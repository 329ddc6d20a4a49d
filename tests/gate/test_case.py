import ctypes
import re

import pytest
import torch

from tuner import TunerError


def double(x, y):
    return x * 2


def poke(tensor, offset, size=2):
    """A store that torch knows nothing of."""
    ctypes.memset(tensor.data_ptr() + offset, 0x11, size)


def test_a_reason_names_the_element_and_both_values(case):
    def one_off(x, y):
        out = x * 2
        out[3, 42] = 50
        return {"first": x + 0, "second": out}

    verdict = case(lambda x, y: {"first": x + 0, "second": x * 2}).check(one_off)
    assert re.fullmatch(r"output\['second'\]\[3, 42\] is 50, expected \S+ \(allowed error \S+\)", verdict.reason)


@pytest.mark.parametrize("offset", [-2, 1600])
def test_the_case_is_usable_after_a_stray_write_an_exception_and_a_clobber(case, offset):
    judged = case(double)
    assert judged.check(lambda x, y: poke(x, offset)).status == "out_of_bounds"
    assert judged.check(double).ok
    with pytest.raises(ZeroDivisionError):
        judged.check(lambda x, y: (x.zero_(), 1 / 0))
    assert judged.check(double).ok
    assert "the input x[0, 0] was changed" in judged.check(lambda x, y: x.mul_(2)).reason
    assert judged.check(double).ok


def test_damage_from_elsewhere_is_not_blamed_on_the_next_config(case):
    judged = case(double)
    poke(judged.arguments[0][0], 0)
    assert judged.check(double).ok
    judged._expected["output"].held[0].zero_()
    assert judged.check(double).ok
    assert not judged.check(lambda x, y: x * 0).ok


def test_strides_aliases_and_alignment_are_kept(case):
    made = []

    def inputs(M, N, dtype, device):
        made.append(torch.randn(M, 2 * N + 1, dtype=dtype))
        return made[0][:, 1::2], made[0][:1, 3:4].expand(M, N)

    judged = case(torch.add, inputs=inputs)
    (x, y), _ = judged.arguments
    assert (x.stride(), y.stride(), y.data_ptr() - x.data_ptr()) == ((201, 2), (0, 0), 4)
    assert x.data_ptr() != made[0].data_ptr() + 2
    assert x.data_ptr() % 256 == (made[0].data_ptr() + 2) % 256
    assert judged.check(torch.add).ok
    assert judged.check(lambda x, y: (poke(x, 10 * 2 + 2), x + y)[1]).status == "out_of_bounds"


def test_an_in_place_kernel_gets_fresh_inputs(case):
    judged = case(lambda x, y: x.add_(1))
    (x, _), _ = judged.arguments
    before = x.clone()
    x.add_(1)
    judged.restore()
    assert torch.equal(x, before)
    assert all(judged.check(call).ok for call in (lambda x, y: x.add_(1), lambda x, y: (x.add_(1), None)[1]))
    assert not judged.check(lambda x, y: x + 1).ok
    assert judged.traffic_bytes == 2 * x.nbytes


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x, y: (x * 2).T, "output has shape [100, 8], expected [8, 100]"),
        (lambda x, y: (x * 2).float(), "output has dtype float32, expected float16"),
        (lambda x, y: None, "output is None, expected a tensor"),
        (lambda x, y: (x * 2, x), "the call gave output[0], output[1], but the reference gives output"),
    ],
)
def test_results_of_the_wrong_form(case, call, reason):
    assert reason in case(double).check(call).reason


@pytest.mark.parametrize(
    ("reference", "wrong"),
    [
        (lambda x, y: x.sum(), lambda x, y: x[1:].sum()),
        (lambda x, y: x.sum().item(), lambda x, y: x.sum().item() + 1),
        (lambda x, y: (x[:0], 3, "text", None), lambda x, y: (x[:0], 4, "text", None)),
        (lambda x, y: x > 0, lambda x, y: x > 0.01),
        (lambda x, y: x.to(torch.float8_e4m3fn), lambda x, y: (x * 1.1).to(torch.float8_e4m3fn)),
        (lambda x, y: x.log(), lambda x, y: x.abs().log()),
        (lambda x, y: x.relu().log(), lambda x, y: x.relu().log().nan_to_num()),
        (lambda x, y: torch.fft.fft(x.float()), lambda x, y: torch.fft.ifft(x.float())),
        (lambda x, y: (x.view(torch.int16) & 0x7FFF).view(x.dtype), lambda x, y: x + 0),
        (lambda x, y: torch.from_numpy(x.numpy().cumsum(1)), lambda x, y: x.cumsum(0)),
        (lambda x, y: (x.float().mul_(2) + x).half(), lambda x, y: x * 4),
        (lambda x, y: (x.sign().char().float() @ x.sign().char().float().T).int(), lambda x, y: (x @ x.T).int()),
    ],
)
def test_unusual_results_and_references(case, reference, wrong):
    judged = case(reference)
    assert judged.check(reference).ok
    assert judged.check(wrong).status == "wrong"


def test_a_reference_that_torch_lacks_in_half_precision(case):
    judged = case(lambda x, y: torch.linalg.inv(x[:, :8] + 8 * torch.eye(8, dtype=x.dtype)))
    assert judged.check(lambda x, y: torch.linalg.inv(x[:, :8].float() + 8 * torch.eye(8)).half()).ok
    assert not judged.check(lambda x, y: torch.eye(8).half() / 8).ok


def test_keyword_and_nested_inputs(case):
    def inputs(M, N, dtype, device):
        return {"y": {"parts": [torch.randn(N, dtype=dtype), torch.randn(N, dtype=dtype)]}}

    judged = case(lambda x, y: sum(y["parts"]), inputs=inputs)
    assert judged.check(lambda x, y: y["parts"].pop() + y["parts"].pop()).ok
    assert "y['parts'][1][0] was changed" in judged.check(lambda x, y: y["parts"][1].add_(y["parts"][0])).reason


@pytest.mark.parametrize(
    ("compare", "reason"),
    [
        (lambda got, expected: None, None),
        (lambda got, expected, x: torch.equal(got, x * 3), None),
        (lambda got, expected, *args: len(args) == 2, None),
        (lambda got, expected: got == expected, "`compare` refused the results"),
        (lambda got, expected: "too far", "too far"),
        (lambda got, expected: torch.testing.assert_close(got, expected), "not close"),
    ],
)
def test_compare_replaces_the_tolerance_but_not_the_guards(case, compare, reason):
    judged = case(double, compare=compare)
    verdict = judged.check(lambda x, y: x * 3)
    assert verdict.ok if reason is None else reason in verdict.reason
    assert judged.check(lambda x, y: (poke(x, -2), x * 3)[1]).status == "out_of_bounds"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": lambda M, N: 1 / 0}, "`inputs` of _host failed: ZeroDivisionError"),
        ({"reference": lambda x, y: x @ x}, "`reference` of _host failed: RuntimeError"),
        ({"shape": lambda x, y: {"M": 9}}, "made M=9 when asked for M=8"),
        ({"vary": ["z"]}, "names no argument 'z'"),
    ],
)
def test_mistakes_in_a_template(case, options, message):
    with pytest.raises(TunerError, match=message):
        case(**{"reference": double, **options})
