"""The warm and sustained regimes on a card."""

import json
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
GRAPHS = Path(__file__).parents[1] / "templates/graphs.py"


def test_calls_that_work_in_place_or_wait_for_the_card(cli, tmp_path):
    tables = (f'[[kernels]]\ntarget = "{GRAPHS}:{name}"\n' for name in ("in_place", "waiting", "always_waiting"))
    (tmp_path / "study.toml").write_text('timing = "warm"\n' + "".join(tables))
    in_place, waiting, always = json.loads(cli("search", "study.toml", "--exhaustive", "--json", code=1).stdout)[
        "results"
    ]
    assert (in_place["timing"], in_place["config"]) == ("warm", {"PASSES": 1})
    assert sorted(each["config"]["WAIT"] for each in waiting["rejected"]) == ["item", "synchronize"]
    for reason in waiting["baseline_error"], waiting["rejected"][0]["reason"], always["reason"]:
        assert "cannot be replayed in a CUDA graph" in reason


def test_energy_from_the_search_to_verify(cli):
    cli("search", "matmul", "--shape", "M=4096,N=4096,K=4096", "--trials", 4, "--objective", "energy")
    cli("export", "matmul", "-o", "configs")
    (result,) = json.loads(cli("verify", "--json").stdout)["results"]
    assert (result["timing"], result["objective"]) == ("sustained", "energy")
    assert 50 < 1e6 * result["energy_j"] / result["latency_us"] < 2000  # watts
