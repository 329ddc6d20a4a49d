"""The private torch names behind tuner/backends/dispatch.py."""

import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tuner.backends.dispatch import Interceptor


@pytest.mark.parametrize("name", ["_should_skip_dynamo", "ignore_compile_internals", "__torch_dispatch__"])
def test_torch_dispatch_mode_still_has(name):
    assert name in vars(TorchDispatchMode)


def test_operators_are_described_by_their_schema():
    seen = []

    class Recorder(Interceptor):
        def run(self, operator, args, kwargs):
            seen.append((operator.name, set(operator.written), operator.allocates))
            return operator.call(*args, **kwargs)

    with Recorder():
        torch.empty(2, 2).add_(1).t()
    assert seen == [("empty", set(), True), ("add", {"self"}, False), ("t", set(), False)]


def test_the_gate_imports_no_dynamo(python):
    script = """
import sys, torch, tuner
from tuner.gate.full import full_gate
kernel = tuner.template(space={"A": [1]}, default={"A": 1}, shape=lambda x: {}, inputs=lambda: (torch.randn(9, 9),),
                        reference=lambda x: (x @ x).softmax(1))(lambda x, config=None: (x @ x).softmax(1))
verdict = full_gate(kernel.template, {}, torch.float32, torch.device("cpu"), kernel.template.function, 0, [])
print(verdict.status, "torch._dynamo" in sys.modules, "sympy" in sys.modules)
"""
    assert python("-c", script).stdout == "ok False False\n"


def overrun(x: torch.Tensor, make: str) -> torch.Tensor:
    """Copies `x` through a temporary, and stores one element past the end of that."""
    makers = {"empty": torch.empty_like, "cast": torch.Tensor.float, "contiguous": lambda x: x.T.contiguous()}
    makers["tensor"] = lambda x: torch.tensor([0.0, 0.0])
    if make in makers:
        temporary = makers[make](x)
        ctypes.memset(temporary.data_ptr() + temporary.nbytes, 0x11, 2)
    return x.clone()


def into(x: torch.Tensor, make: str, out: torch.Tensor) -> None:
    out.copy_(overrun(x, make))


LIBRARY = torch.library.Library("test_dispatch", "FRAGMENT")
LIBRARY.define("into(Tensor x, str make, Tensor(a!) out) -> ()")
LIBRARY.impl("into", into, "CPU")


def registered(x: torch.Tensor, make: str) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.ops.test_dispatch.into(x, make, out=out)
    return out


OPS = {
    "custom_op": torch.library.custom_op("test_dispatch::custom", overrun, mutates_args=()),
    "triton_op": torch.library.triton_op("test_dispatch::triton", overrun, mutates_args=()),
    "Library.impl": registered,
    "nested": torch.library.custom_op("test_dispatch::nested", registered, mutates_args=(), device_types="cpu"),
    "inference mode": torch.inference_mode()(overrun),
}


@pytest.mark.parametrize("name", OPS)
def test_what_a_custom_op_allocates_is_guarded(case, name):
    judged = case(lambda x, y: OPS[name](x, "nothing"))
    assert judged.check(lambda x, y: OPS[name](x, "nothing")).ok
    for make in ("empty", "cast", "contiguous", "tensor"):
        assert judged.check(lambda x, y, make=make: OPS[name](x, make)).status == "out_of_bounds"


def test_a_custom_op_may_take_no_tensor(case):
    @torch.library.custom_op("test_dispatch::anywhere", mutates_args=())
    def anywhere(size: int) -> torch.Tensor:
        return torch.empty(size)

    @torch.library.custom_op("test_dispatch::on_device", mutates_args=(), device_types="cpu")
    def on_device(size: int, device: torch.device) -> torch.Tensor:
        return torch.empty(size, device=device)

    judged = case(lambda x, y: torch.zeros(3))
    for call in (lambda x, y: anywhere(3), lambda x, y: on_device(3, x.device)):
        assert "never written" in judged.check(call).reason
