"""What only a card can show. The faults are few, and the spins end by themselves."""

import json
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

from ..backends.test_occupancy import resident_blocks

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
FAULTY = Path(__file__).parents[1] / "templates/faulty.py"


def test_a_poisoned_context_and_a_spin_each_cost_one_trial(cli):
    done = cli("search", f"{FAULTY}:on_card", "--exhaustive", "--timeout", 1, "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert (result["config"]["FAULT"], result["trials"], result["timing"]) == ("none", 12, "cold")
    statuses = {"wild": "crashed", "spins": "timeout", "unmasked": "out_of_bounds", "uncompilable": "compile_error"}
    assert sorted((r["config"]["FAULT"], r["status"]) for r in result["rejected"]) == sorted([*statuses.items()] * 2)
    assert all("illegal" in r["reason"] for r in result["rejected"] if r["status"] == "crashed")


def test_matmul_in_every_layout_and_dtype(cli):
    layouts = [("row", "row"), ("col", "row"), ("col", "col"), ("strided", "col")]
    shapes = ["M=127,N=1003,K=6143", *(f"M=264,N=392,K=200,a_layout={a},b_layout={b}" for a, b in layouts)]
    flags = [word for shape in shapes for word in ("--shape", shape)]
    done = cli(
        "search", "matmul", *flags, "--dtype", "fp16", "--dtype", "fp32", "--trials", 8, "--sampler", "random", "--json"
    )
    results = json.loads(done.stdout)["results"]
    assert [result["status"] for result in results] == ["ok"] * 10
    assert {rejection["status"] for result in results for rejection in result["rejected"]} <= {"out_of_resources"}


def test_offsets_past_2_to_the_31(python):
    assert python(Path(__file__).with_name("large_tensors.py")).stdout == "ok\n"


def test_cuda_graphs_and_torch_compile(python):
    assert python(Path(__file__).with_name("graphs.py")).stdout == "ok\n"


def test_matmul_in_eight_bits_and_with_epilogues(cli, tmp_path):
    kinds = [("fp8", "row_scales+bias+gelu"), ("fp8", "scales"), ("int8", "none"), ("bf16", "bias+silu")]
    rows = [f"264,400,4112,{dtype},{epilogue},false" for dtype, epilogue in kinds] + ["264,400,208,fp32,bias+relu,true"]
    (tmp_path / "shapes.csv").write_text("\n".join(["M,N,K,dtype,epilogue,tf32", *rows]))
    done = cli("search", "matmul", "--shapes", "shapes.csv", "--trials", 8, "--sampler", "random", "--json")
    results = json.loads(done.stdout)["results"]
    assert [result["status"] for result in results] == ["ok"] * 5
    assert [r for result in results for r in result["rejected"] if r["status"] != "out_of_resources"] == []


def test_the_finalists_have_their_occupancy_and_the_probes_their_times(cli):
    done = cli("search", "matmul", "--shape", "M=256,N=4096,K=4096", "--trials", 8, "--sampler", "random", "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert result["baseline_name"] == "cuBLAS" and result["probes_us"].keys() == {"product", "copy", "empty"}
    launches = [launch for contender in result["contenders"] for launch in contender["launches"]]
    assert len(launches) >= 3 and all(0 < launch["occupancy"] <= 1 and launch["waves"] > 0 for launch in launches)
    for launch in launches if "H100" in result["gpu"] else ():
        expected = resident_blocks(launch["registers"], 32 * launch["warps"], launch["shared_bytes"])
        assert launch["blocks_per_sm"] == expected


def test_cached_calls_of_every_built_in_kernel(python):
    assert "NOT CACHED" not in python(Path(__file__).with_name("cached_calls.py")).stdout
