"""The tensor-core kernels on a card, where their TMA, matrix instructions and PTX really run."""

import json
from pathlib import Path

import pytest

from tuner.bench.cards import find_cards

pytestmark = pytest.mark.skipif(not find_cards(), reason="needs a GPU")
HERE = Path(__file__).parent


def test_awkward_shapes_pass_the_gate(cli):
    results = json.loads(cli("search", HERE / "awkward_tiles.toml", "--sampler", "random", "--json").stdout)["results"]
    assert len({result["kernel"] for result in results}) == 8 and {result["status"] for result in results} == {"ok"}
    refused = [(result["kernel"], result["shape"], each) for result in results for each in result["rejected"]]
    assert [each for each in refused if each[2]["status"] != "out_of_resources"] == []


def test_views_and_offsets_past_2_to_the_31(python):
    assert python(HERE / "tile_views.py").stdout == "ok\n"
