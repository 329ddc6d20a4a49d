"""The memory-bound kernels on a card, which has bfloat16, its own fp8 cast, and programs that run side by side."""

import json
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
HERE = Path(__file__).parent


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_awkward_shapes(cli, dtype):
    done = cli("search", HERE / "row_kernels.toml", "--dtype", dtype, "--sampler", "random", "--json")
    results = json.loads(done.stdout)["results"]
    assert len({result["kernel"] for result in results}) == 9
    assert [result for result in results if result["status"] != "ok" or result["rejected"]] == []


@pytest.mark.parametrize("checks", ["large", "split", "special"])
def test_what_the_gate_does_not_show(python, checks):
    assert python(HERE / "row_checks.py", checks).stdout == "ok\n"
