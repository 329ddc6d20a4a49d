import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tuner.core.choice import Choice
from tuner.core.errors import TunerError
from tuner.core.result import Rejection
from tuner.export.configs import Options, export_configs, folders_read
from tuner.formats.config_file import config_path, read_config_file

from ..tracking.samples import H100, failure, latest, nothing_loads, result, run, template_file  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return config_path(tmp_path / "configs", "scale", H100)


@pytest.fixture
def export(path):
    def export(*runs, kernel="scale", replace=False, allow_unwell=False):
        [found], warnings = latest(runs, kernel), []
        written = export_configs(found, path.parents[1], Options(replace, allow_unwell, warnings.append))
        return SimpleNamespace(**vars(written[0]) if written else {"path": None}, warnings=warnings)

    return export


def entries(path):
    return {entry["shape"]["N"]: entry for entry in json.loads(path.read_text())["entries"]}


def test_the_file(export, path):
    winner = run()
    assert export(winner).path == path
    entry = {"dtype": "float16", "shape": {"M": 4, "N": 8}, "config": {"BLOCK": 64}, "latency_us": 2.0}
    assert json.loads(path.read_text()) == {
        "format": 1,
        "kernel": "scale",
        "gpu": H100,
        "source": "source1",
        "triton": "3.6.0",
        "arch": "sm_90",
        "template": "mine:scale",
        "compiler_options": "enable_fp_fusion=true",
        "entries": [entry | {"run_id": winner.mlflow_id}],
    }


def test_a_merge_keeps_other_entries_and_unknown_keys_and_replace_does_not(export, path):
    export(run(result(16)), run(result(2)))
    path.write_text(
        path.read_text().replace('"kernel"', '"team": "x", "kernel"').replace('"dtype"', '"by": 1, "dtype"')
    )
    done = export(run(result(2, config={"BLOCK": 1})), run(result(4)))
    assert [(n, entry["config"]["BLOCK"], entry.get("by")) for n, entry in entries(path).items()] == [
        (2, 1, 1),
        (4, 64, None),
        (16, 64, 1),
    ]
    assert (json.loads(path.read_text())["team"], done.entries, done.exported, done.backup) == ("x", 3, 2, None)
    export(run(result(4)), replace=True)
    assert list(entries(path)) == [4] and "team" not in path.read_text()


def test_entries_of_other_source_are_dropped_and_every_old_file_is_kept(export, path):
    versions = []
    for n in (1, 2, 3):
        done = export(run(result(n), source=f"source{n}"))
        versions.append(path.read_bytes())
    assert list(entries(path)) == [3]
    assert "other source code" in done.warnings[0] and done.backup.name in done.warnings[0]
    assert {backup.read_bytes() for backup in path.parent.glob("*.bak")} == set(versions[:2])


def test_each_entry_keeps_its_triton_version(export, path):
    def versions():
        return json.loads(path.read_text())["triton"], [entry.get("triton") for entry in entries(path).values()]

    export(run(result(1)))
    export(run(result(2), triton="3.5.0"), run(result(3), triton="3.7.0"))
    assert versions() == ("3.7.0", ["3.6.0", "3.5.0", None])
    export(run(result(2)))
    assert versions() == ("3.6.0", [None, None, "3.7.0"])


def test_a_newer_failure_withdraws_the_old_winner(export, path):
    runs = [run(result(1)), run(result(2))]
    export(*runs)
    done = export(*runs, run(failure(2), triton="3.7.0"))
    assert (list(entries(path)), list(entries(done.backup))) == ([1], [1, 2])
    assert "no winner for M=4,N=2" in done.warnings[0]


@pytest.mark.parametrize("named", [True, False])
def test_entries_of_an_earlier_reference_are_dropped(export, path, named):
    """The oldest records and files have no hash of the reference alone."""
    before = [run(result(n), harness="old", reference="old" * named) for n in (1, 2)]
    export(*before)
    done = export(*before, run(result(2), harness="new", reference="new"))
    assert (list(entries(path)), list(entries(done.backup))) == ([2], [1, 2])
    assert "left out 1 of the shapes, which were searched only against an earlier reference" in done.warnings[0]
    export(run(failure(3), harness="newer", reference="newer"))  # in another store, with no winner
    assert entries(path) == {}


def test_a_file_of_the_first_release_is_still_current(export, path):
    short = "0123456789abcdef"
    first = run(result(1), source=short)
    export(first)
    later = run(result(2), source=f"{short}89abcdef", harness="new", reference="new", older_hashes=(short, "harness"))
    for runs in ([first, later], [later]):
        assert (export(*runs).warnings, list(entries(path))) == ([], [1, 2])


def test_each_entry_keeps_its_compiler_options(export, path):
    export(run(result(1)))
    export(run(result(2), compiler_options="enable_fp_fusion=false"))
    assert json.loads(path.read_text())["compiler_options"] == "enable_fp_fusion=false"
    assert [entry.get("compiler_options") for entry in entries(path).values()] == ["enable_fp_fusion=true", None]


def test_an_edited_copy_replaces_the_file_that_was_copied_with_it(tmp_path):
    a, b = (template_file(tmp_path / name) for name in "ab")
    runs = [run(file=a, source="a"), run(file=b, source="b")]
    for known in (runs[:1], runs):
        [written] = export_configs(latest(known, known[-1].origin)[0], tmp_path / "b/configs", Options())
    assert json.loads(written.path.read_text())["source"] == "b"


@pytest.mark.parametrize(
    ("size", "status", "is_later", "left"),
    [
        (324, "wrong", True, [32]),
        ("300..900", "out_of_bounds", True, [32]),
        (324, "wrong", False, [64, 32]),
        (324, "timeout", True, [64, 32]),
        (401, "wrong", True, [64, 32]),
    ],
)
def test_a_range_leaves_out_a_config_that_was_later_found_wrong_in_it(export, path, size, status, is_later, left):
    choice = Choice([{"BLOCK": 64}, {"BLOCK": 32}], ["N"], {"input": 0, "limit": 9, "low": [1, 0], "high": [0]})
    other = result(size, config={"BLOCK": 32}, rejected=[Rejection({"BLOCK": 64}, status, "why")])
    found = [result("1..400", config=None, choice=choice), other][:: 1 if is_later else -1]
    singles = [run(result(size, config={"BLOCK": 64})) for size in (400, 5000)]
    done = export(*singles, *(replace(run(each), search_id=str(number)) for number, each in enumerate(found)))
    wide = [entry.shape["N"] for entry in read_config_file(path).entries if entry.config == {"BLOCK": 64}]
    assert sorted(wide) == [400] * (64 in left) + [5000]
    (kept,) = read_config_file(path).ranges
    assert [config["BLOCK"] for config in kept.choice.configs] == left
    if left == [32]:
        assert kept.choice.tree == {"input": 0, "limit": 9, "low": [0], "high": []}
    assert any("found BLOCK=64 wrong" in text for text in done.warnings) == (left == [32])


def test_a_pin_of_the_first_release_is_dropped_when_its_launch_fails_under_its_present_id(export, path):
    def launch(found, id):
        return run(replace(found, task=replace(found.task, shape={"N": 8, "id": id})), template="captured-from.m:scale")

    export(first := launch(result(), "abc"))
    done = export(first, failed := launch(failure(), "abc-123"))
    assert not entries(path) and any("whose shapes have failed since" in text for text in done.warnings)
    export(first, failed, launch(result(), "abc"))
    assert entries(path)[8]["shape"]["id"] == "abc"


def test_failures_alone_write_nothing(export, path):
    assert export(run(failure())).path is None and not path.parent.exists()
    export(run())
    before = path.read_bytes()
    assert export(run(failure(), source="broken")).path is None and path.read_bytes() == before


def test_a_winner_from_an_unwell_card_needs_a_flag_and_carries_its_warning(export, path):
    runs = [run(result(1)), run(result(2, warning="throttled"))]
    assert "--allow-unwell" in export(*runs).warnings[0]
    assert list(entries(path)) == [1]
    export(*runs, allow_unwell=True)
    assert entries(path)[2]["warning"] == "throttled"
    export(run(result(2)))
    assert "warning" not in entries(path)[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (None, "not valid JSON"),
        ({"format": 2}, "format 2"),
        ({"gpu": "NVIDIA A100"}, "holds configs of scale on NVIDIA A100"),
        ({"template": "theirs:scale", "source": "theirs"}, "another template"),
    ],
)
def test_a_file_that_cannot_be_merged_is_left_alone_unless_replaced(export, path, changes, message):
    export(run())
    text = json.dumps(json.loads(path.read_text()) | changes) if changes else "<<<<<<< HEAD"
    path.write_text(text)
    with pytest.raises(TunerError, match=f"{path.name}.*{message}.*--replace"):
        export(run())
    assert path.read_text() == text
    assert export(run(), replace=True).backup.read_text() == text
    assert list(entries(path)) == [8]


def test_a_namesake_in_a_file_of_the_same_name_is_another_template(export, tmp_path):
    a, b = (template_file(tmp_path / name) for name in "ab")
    runs = [run(file=a, source="a"), run(file=b, source="b")]
    export(*runs, kernel=f"{a}:scale")
    with pytest.raises(TunerError, match="another template"):
        export(*runs, kernel=f"{b}:scale")


def test_concurrent_exports_lose_nothing(export, path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(export, [run(result(n)) for n in range(40)]))
    assert list(entries(path)) == list(range(40))
    assert list(path.parent.iterdir()) == [path]


def test_the_default_folder(tmp_path, monkeypatch):
    def folders(each, target="scale"):
        return folders_read(latest([each], target)[0].template)

    own = template_file(tmp_path)
    assert folders(run(file=own)) == folders(run(), f"{own}:scale") == [tmp_path / "configs"]
    assert folders(run()) == folders(run(file=template_file(tmp_path / "site-packages"))) == []
    assert folders(run(result(kernel="matmul"), template="tuner.kernels.matmul:matmul", file=own), "matmul") == []
    monkeypatch.setenv("TUNER_CONFIG_DIR", str(tmp_path / "chosen"))
    assert folders(run(file=own)) == [tmp_path / "chosen", tmp_path / "configs"]
