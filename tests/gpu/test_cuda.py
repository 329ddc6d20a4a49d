"""CUDA C++ on a card."""

import json
import shutil
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not find_cards() or not shutil.which("nvcc"), reason="needs a GPU and nvcc")
TESTS = Path(__file__).parents[1]


def test_the_gate_rejects_a_missing_bounds_check_and_the_search_goes_on(cli):
    done = cli("search", f"{TESTS}/templates/cuda_faults.py:twice", "--exhaustive", "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert result["config"] == {"THREADS": 128, "CHECKED": True}
    rejected = {r["config"]["THREADS"]: r["status"] for r in result["rejected"]}
    assert rejected == {100: "compile_error", 128: "out_of_bounds", 2048: "out_of_resources"}


def test_cutlass_in_a_graph_and_on_awkward_operands(python):
    if find_cards()[0].gpu.capability != 90:
        pytest.skip("needs Hopper")
    assert python(Path(__file__).with_name("cutlass_calls.py")).stdout == "ok\n"
