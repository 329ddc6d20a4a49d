import json
import re
import sys

import pytest

from tuner.cli.render.table import Row
from tuner.cli.render.why import print_why
from tuner.core.explanation import Contender, Edge
from tuner.core.why import findings, unknowns

from ..tracking.samples import H100, Store, explained, failure, result, run


def test_the_terminal_json_and_mlflow_give_the_same_figures(cli, tmp_path):
    store = Store(tmp_path / "store")
    store.add(run(explained()))
    assert cli("show", "--why").stdout.splitlines() == [
        f"scale on {H100}, float16, M=4 N=8",
        "",
        "2.00x the default, 1.50x cuBLAS",
        "            time ceiling registers spills shared occupancy limited by waves",
        "winner   2.00 us     70%        96      0  64 KB       12%     shared  1.00",
        "default  4.00 us     35%       255     38  32 KB       12%  registers  0.50",
        "rival 1  2.50 us     56%        96      0  64 KB       12%     shared  1.00",
        "winner: BLOCK=64",
        "default: BLOCK=16",
        "rival 1: BLOCK=32",
        "It reaches 70% of the card's compute ceiling.",
        "The default spills 38 registers of each thread, and the winner none.",
        "The default's 66 blocks keep the multiprocessors 50% busy, and the winner's 264 keep them 100% busy.",
        "The closest rival takes 25% longer.",
        "It lies on the edge of its space: BLOCK=64 is the largest, so add 128 and 256.",
    ]
    assert "vs cuBLAS" in cli("show").stdout
    [shown] = json.loads(cli("show", "--why", "--json").stdout)["results"]
    assert (shown["bound"], shown["ceiling_share"], shown["at_limit"]) == ("compute", 0.7, False)
    assert [each["ceiling_share"] for each in shown["contenders"]] == [0.7, 0.35, 0.56]
    assert shown["contenders"][1]["launches"][0]["spills"] == 38 and shown["edges"][0]["add"] == [128, 256]

    [stored] = store.search()
    figures = {"registers": 96, "waves": 1, "default.spills": 38, "rival1.ceiling_share": 0.56, "ceiling_share": 0.7}
    assert figures.items() <= stored.data.metrics.items()
    assert {"baseline": "cuBLAS", "edges": "BLOCK", "default.config": "BLOCK=16"}.items() <= stored.data.tags.items()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"flops": 1.36e9}, "more tuning is pointless: it reaches 97% of the card's compute ceiling"),
        ({"traffic_bytes": 5_400_000}, "more tuning is pointless: it reaches 96% of the card's memory ceiling"),
        ({"probes_us": {"empty": 0.6}}, "pointless: it reaches 70% of the card's compute ceiling, and even an empty"),
        ({"flops": 1.36e9, "warning": "the card is throttled"}, "It reaches 97%"),
        ({"traffic_bytes": 10**8}, "It reaches 70% of the card's compute"),  # it cannot have read all of its inputs
        ({"dtype": "float8_e4m3fn"}, "It reaches 35%"),
        ({"edges": [Edge("BLOCK", "largest", [128], 1.01)]}, "edge at BLOCK=64, but other values did as well"),
    ],
)
def test_findings(changes, said):
    assert said in " ".join(findings(explained(**changes)))


def test_what_is_unknown_is_said_and_not_guessed():
    assert findings(result()) == findings(failure()) == [] and "earlier version" in unknowns(result())
    interpreted = result(timing="interpreter", contenders=[Contender("winner", {"BLOCK": 64}, 2.0)])
    assert "nothing is compiled" in unknowns(interpreted) and unknowns(explained()) is None


@pytest.mark.parametrize("width", [50, 80])
def test_it_fits_a_terminal(width, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    print_why([Row(each, {}) for each in (explained(8), result(16), failure(32))])
    text = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert max(map(len, text.splitlines())) <= width
    assert {"255", "0.50", "wrong"} <= set(text.split())
