"""Backward passes on a card, where autograd has threads of its own and Inductor compiles."""

import json
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
EXAMPLE = Path(__file__).parents[2] / "examples/layernorm.py"
STEP = f"""
import runpy, torch
layernorm = runpy.run_path({str(EXAMPLE)!r})["layernorm"]
x, weight, gain = (torch.randn(size, device="cuda", requires_grad=True) for size in [(64, 96), (200, 96), 200])

def gradients(norm, wrap=lambda function: function):
    with torch.autocast("cuda", torch.bfloat16):
        loss = wrap(lambda: norm(x @ weight.T).float().square().mean())()
    return torch.autograd.grad(loss, (x, weight, gain))

expected = gradients(lambda h: torch.nn.functional.layer_norm(h, gain.shape, gain))
for wrap in (lambda function: function, torch.compile(fullgraph=True)):
    for got, right in zip(gradients(lambda h: layernorm(h, gain)[0], wrap), expected):
        assert (got - right).norm() < 0.02 * right.norm()
"""


def test_a_search_tunes_both_passes(cli):
    done = cli("search", f"{EXAMPLE}:layernorm", "--shape", "M=2048,N=4096", "--trials", 3, "--json")
    results = json.loads(done.stdout)["results"]
    assert [(each["kernel"], each["status"]) for each in results] == [("layernorm", "ok"), ("layernorm_backward", "ok")]


def test_gradients_under_autocast_in_eager_mode_and_with_inductor(python):
    python("-c", STEP)


@pytest.mark.parametrize("part", ["gate", "step"])
def test_the_librarys_gradients_pass_the_full_gate_and_train_a_llama_block(python, part):
    python(EXAMPLE.parents[1] / "benchmarks/training.py", "--gpu", "auto", "--only", part)
