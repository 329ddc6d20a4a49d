import json
import re
import sys

import pytest

from tuner.cli.render.table import print_results
from tuner.core.result import Rejection
from tuner.core.task import Task

from ..tracking.samples import H100, Store, failure, result, run

SIZES = ["BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "SPLIT_K", "num_warps", "num_stages"]


@pytest.fixture
def table(capsys, monkeypatch):
    def table(results, width=None):
        if width:
            monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
            monkeypatch.setenv("COLUMNS", str(width))
            monkeypatch.setenv("TERM", "xterm")
        print_results(results, as_json=False)
        text = capsys.readouterr().out
        return re.sub(r"\x1b\[[0-9;]*m", "", text) if width else text

    return table


def test_plain_text_has_one_line_for_each_shape(table):
    assert table([result(8), result(16, default_us=16.0), failure(32)]).splitlines() == [
        f"scale on {H100}, float16, M=4",
        " N     time  vs default  vs baseline  trials  status  winner",
        " 8  2.00 us       2.00x        1.50x       6  ok      BLOCK=64",
        "16  2.00 us       8.00x        1.50x       6  ok      BLOCK=64",
        "32                                         6  failed",
        "    geomean       4.00x        1.50x",
        "failed at N=32: every config was wrong",
    ]


@pytest.mark.parametrize(("width", "tables"), [(40, 6), (80, 2), (100, 2), (120, 1)])
def test_eight_parameters_fit_a_terminal_uncut(table, width, tables):
    results = [
        result(
            task=Task("matmul", "H100", "bfloat16", {"M": m, "N": 28672 + m, "K": 14336 + m}),
            config={"VARIANT": variant} | {name: 100 * i + m % 7 for i, name in enumerate(SIZES, 1)},
            rejected=[Rejection({}, "wrong", "")],
        )
        for m, variant in [(1, "tma"), (4096, "persistent"), (16, "pointers")]
    ]
    text = table(results, width)
    assert max(map(len, text.splitlines())) <= width
    assert {str(value) for each in results for value in each.config.values()} <= set(text.split())
    assert text.count("32768") == tables


def test_a_lone_winner_that_does_not_fit_is_spelled_out(table):
    config = {f"parameter_{name}": name * 12 for name in "abcdefgh"}
    assert {f"{name}={value}" for name, value in config.items()} <= set(table([result(config=config)], 80).split())


@pytest.mark.parametrize("width", [None, 100])
def test_flags_are_shown_and_users_text_stays_text(table, width):
    odd = result(kernel="[/bold]:smile:", gpu="cpu-interpreter", config={"[red]": "a\x1b[2Jb\nc"}, warning="[i]hot")
    text = table([odd], width)
    for expected in ("[/bold]:smile:", "[red]", "a?[2Jb c", "unwell card: [i]hot", "not GPU timings"):
        assert expected in text


def test_the_interpreter_is_flagged_once(table):
    results = [result(kernel=name, gpu="cpu-interpreter") for name in "ab"]
    assert table(results).count("These are not GPU timings") == 1
    assert "Those on cpu-interpreter are not GPU timings" in table([*results, result()])


def test_a_check_has_no_timing_columns(table):
    checked = result(latency_us=None, default_us=None, baseline_us=None, trials=1)
    assert table([checked]).splitlines()[1].split() == ["trials", "status", "winner"]


def test_json_is_the_results(capsys):
    found = result(rejected=[Rejection({"BLOCK": 1}, "wrong", "off by one")])
    print_results([found], as_json=True)
    assert json.loads(capsys.readouterr().out) == {"format": 1, "results": [found.to_json()]}


def test_looking_creates_no_store(cli, tmp_path):
    done = cli("show", "--json")
    assert json.loads(done.stdout) == {"format": 1, "results": []}
    assert "tuner search" in done.stderr
    assert "tuner search matmul" in cli("export", "matmul", code=2).stderr
    assert "tuner search matmul" in cli("export", "matmul", "--format", "landscape", code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_search_starts_its_workers_before_it_imports_numpy(python):
    python("-c", "import sys, tuner.cli.main, tuner.api.tune; sys.exit('numpy' in sys.modules)")


def test_the_searching_process_leaves_torch_to_its_workers(python):
    python("-c", "import sys, tuner.api.optimize, tuner.api.scheduling; sys.exit('torch' in sys.modules)")


def test_show_reads_the_store_without_heavy_imports(cli, tmp_path):
    rejected = [Rejection({"BLOCK": i}, "wrong", "x" * 300) for i in range(777)]
    runs = [run(result(16, rejected=rejected)), run(result(2)), run(result(gpu="NVIDIA A100"), template="other:scale")]
    Store(tmp_path / "store").add(*runs)
    done = cli("show", "mine:scale", "--gpu", "h100", "--json", PYTHONPROFILEIMPORTTIME="1")
    small, large = json.loads(done.stdout)["results"]
    assert result(2).to_json().items() <= small.items()
    assert len(large["rejected"]) + large["rejected_omitted"] == 777
    assert not re.search(r"\| +(torch|triton|mlflow|optuna)$", done.stderr, re.MULTILINE)
    text = cli("show").stdout
    assert "mine:scale on NVIDIA H100" in text and "other:scale on NVIDIA A100" in text and " 777 " in text
