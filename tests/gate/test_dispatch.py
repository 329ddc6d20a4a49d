"""The private torch names behind tuner/backends/dispatch.py."""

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
