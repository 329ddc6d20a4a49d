from functools import partial

import pytest
import torch

import tuner
from tuner.gate import full
from tuner.gate.case import Case
from tuner.gate.full import full_gate

CPU = torch.device("cpu")


def _host(x=None, y=None, *, config):
    """Only its signature matters: these tests hand the gate plain torch functions as kernels."""


def _rows(M, N, dtype, device):
    return (torch.randn(M, N, dtype=dtype, device=device),)


@pytest.fixture
def template():
    """Makes a template of up to two arguments, x and y, from a reference."""

    def make(reference, inputs=_rows, shape=lambda x, y: {}, **options):
        declare = tuner.template(
            space={"A": [1]}, default={"A": 1}, shape=shape, inputs=inputs, reference=reference, **options
        )
        return declare(_host).template

    return make


@pytest.fixture
def case(template):
    def make(reference, dtype=torch.float16, **options):
        return Case(template(reference, **options), {"M": 8, "N": 100}, dtype, CPU, seed=0)

    return make


@pytest.fixture
def gate(template):
    def run(reference, call, dtype=torch.float16, near=(), **options):
        return full_gate(template(reference, **options), {"M": 8, "N": 100}, dtype, CPU, call, 0, near)

    return run


@pytest.fixture
def special(gate, monkeypatch):
    """The full gate in float32, with no repeats and no scaled or shifted inputs."""
    monkeypatch.setattr(full, "_MAX_REPEATS", 0)
    monkeypatch.setattr(full._Gate, "_variation_groups", lambda self: [])
    return partial(gate, dtype=torch.float32)
