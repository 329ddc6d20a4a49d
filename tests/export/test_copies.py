"""Copies of a project, with a real template whose hashes a worker finds."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from tuner.api.export import export_kernel
from tuner.api.records import compare_results, latest_results
from tuner.core.errors import TunerError
from tuner.export.python_module import read_module
from tuner.formats.config_file import read_config_file
from tuner.tracking.templates import describe

from ..tracking.samples import H100, Store, result, run

TEMPLATE = Path(__file__).with_name("rows.py")


@pytest.fixture(scope="module")
def origin():
    return asdict(describe(f"{TEMPLATE}:rows").origin)


@pytest.fixture
def search(tmp_path, origin, monkeypatch):
    """Records a shape as searched in a checkout. Both checkouts exist, and the copy is the working folder."""
    store = Store(tmp_path / "store")
    for name in ("original", "copy"):
        (tmp_path / name / "kernels").mkdir(parents=True)
        shutil.copy(TEMPLATE, tmp_path / name / "kernels")
    monkeypatch.chdir(tmp_path / "copy")

    def search(checkout, n, gpu=H100, **changes):
        file = str(tmp_path / checkout / "kernels/rows.py")
        store.add(run(result(n, "rows", gpu), **origin | {"file": file} | changes))

    return search


def exported(kernel, folder):
    [path] = export_kernel(kernel).paths
    assert path.parents[2] == folder / "kernels"
    return [entry.shape["N"] for entry in read_config_file(path).entries]


def test_a_copy_finds_the_results_of_its_own_source_and_writes_beside_itself(search, tmp_path):
    search("original", 1)
    search("original", 2, source="edited after it was copied")
    assert exported("rows", tmp_path / "copy") == [1]
    assert not (tmp_path / "original/kernels/configs").exists()


def test_two_checkouts_pool_their_results(search, tmp_path, monkeypatch):
    search("original", 1)
    search("copy", 2)
    for name in ("rows", "rows:rows", "kernels/rows.py:rows"):
        assert exported(name, tmp_path / "copy") == [1, 2]
    [listed] = latest_results()
    assert (listed.template.file, len(listed.runs)) == (tmp_path / "copy/kernels/rows.py", 2)
    assert len(compare_results("h100", "latest", "rows").changes) == 2
    (tmp_path / "original/tests").mkdir()
    monkeypatch.chdir(tmp_path / "original/tests")
    assert exported("rows", tmp_path / "original") == [1, 2]


def test_a_moved_project_writes_beside_itself(search, tmp_path):
    search("original", 1)
    shutil.rmtree(tmp_path / "original")
    assert exported("rows", tmp_path / "copy") == [1]


@pytest.mark.parametrize("edit", [("else 3", "else 4"), ("lambda x: 2 * x", "lambda x: 3 * x")])
def test_another_template_of_the_same_name_gets_nothing(search, tmp_path, edit):
    search("original", 1)
    Path("kernels/rows.py").write_text(TEMPLATE.read_text().replace(*edit))
    with pytest.raises(TunerError, match="has no results"):
        export_kernel("rows")
    assert not list(tmp_path.rglob("configs"))
    assert exported(f"{tmp_path}/original/kernels/rows.py:rows", tmp_path / "original") == [1]


def test_an_unrelated_script_of_the_same_name_is_not_run(search, tmp_path):
    search("original", 1)
    Path("kernels/rows.py").write_text("open('ran', 'w')")
    assert exported("rows", tmp_path / "original") == [1]
    assert not Path("ran").exists()


def test_an_origin_tells_apart_the_templates_of_two_notebooks(tmp_path):
    ours, theirs = (
        run(result(n), template="__main__:scale", file=str(tmp_path / name / "<cell>"), source=name)
        for n, name in enumerate(["ours", "theirs"])
    )
    Store(tmp_path / "store").add(ours, theirs)
    done = export_kernel("not loaded", origin=ours.origin)
    assert done.paths[0].parents[1] == tmp_path / "ours/configs" and done.hint is None
    assert [entry.shape["N"] for entry in read_config_file(done.paths[0]).entries] == [0]


def test_a_copy_with_a_corrected_reference_drops_the_entries_that_came_with_it(search, tmp_path):
    for n in (1, 2):
        search("original", n, reference="earlier")
    search("copy", 1)
    [path] = export_kernel("rows").paths
    file = json.loads(path.read_text())
    del file["reference"]  # as the first release wrote it
    file["entries"].append(file["entries"][0] | {"shape": {"M": 4, "N": 2}})
    path.write_text(json.dumps(file))
    assert exported("rows", tmp_path / "copy") == [1]


def test_a_module_loses_the_entries_of_an_earlier_reference_on_every_gpu(search, origin):
    search("copy", 1, gpu="A")
    search("copy", 1)
    search("copy", 2)
    export_kernel("rows", format="python", output="tuned.py")
    # As if the module and the store dated from before a correction, after which one shape was searched again.
    Path("tuned.py").write_text(Path("tuned.py").read_text().replace(origin["reference"], "earlier"))
    for n, gpu in [(1, "A"), (2, H100)]:
        search("copy", n, gpu, reference="earlier")
    search("copy", 1)
    done = export_kernel("rows", H100, format="python", output="tuned.py")
    assert [(part.file.gpu, len(part.file.entries)) for part in read_module(Path("tuned.py"))] == [(H100, 1)]
    assert "dropped 2 of the entries" in done.warnings[-1] and done.files[0].backup.exists()
