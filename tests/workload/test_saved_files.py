"""Spaces and config files after a person or another program has edited them."""

import json

import pytest

from tuner.core.errors import TunerError
from tuner.formats.config_file import Entry, read_config_file, write_config_file
from tuner.formats.space import read_space


@pytest.mark.parametrize("table", ["", '[features]\nhalf = "BLOCK / 2"\n'])
def test_rules_below_a_table_are_not_taken_for_part_of_it(tmp_path, table):
    path = tmp_path / "space.toml"
    path.write_text(f'[values]\nBLOCK = [1, 2]\n{table}rules = ["BLOCK > 1"]\n')
    with pytest.raises(TunerError, match="move it above"):
        read_space(path)


def test_an_edited_config_file_still_matches_calls_and_keeps_its_keys(tmp_path):
    path = tmp_path / "gpu.json"
    entry = {"dtype": "BF16", "shape": {"N": 4096.0}, "config": {"BLOCK": 8}}
    data = {"format": 1.0, "kernel": "k", "gpu": "g", "reviewer": None, "entries": [entry]}
    path.write_bytes(json.dumps(data).encode("utf-16"))
    write_config_file(path, read_config_file(path))
    file = read_config_file(path)
    assert repr(file.entries) == repr([Entry("bfloat16", {"N": 4096}, {"BLOCK": 8})])
    assert file.notes == {"reviewer": None}
