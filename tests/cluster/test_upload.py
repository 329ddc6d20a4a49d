import pickle
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tuner.cluster import upload
from tuner.cluster.upload import UnpackedUpload, pack
from tuner.core.errors import TunerError

KERNEL = """
import os, torch, tuner.core, helper
from . import sibling
from ..common.masks import causal
from pathlib import Path

TABLE = Path(__file__).parent / "data" / "table.json"
OTHER = os.path.join(os.path.dirname(__file__), "data", "other.bin")
NOT_PATHS = "", ".", "\\0", "x" * 5000, "{long}", "{absolute}"

def host():
    import lazy.inner
"""
NEEDED = {
    "lib/__init__.py": "",
    "lib/ops/__init__.py": "",
    "lib/ops/sibling.py": "from . import kernel",
    "lib/ops/space.toml": "not TOML",
    "lib/ops/data/table.json": "{}",
    "lib/ops/data/other.bin": "\0",
    "lib/common/masks.py": "def broken(:",
    "helper.py": "STUDY = 'studies/s.toml'",
    "studies/s.toml": "\ufeff[[kernels]]\r\ntarget = '../second.py:k'\r\nshapes_file = 'shapes.csv'\r\n",
    "studies/shapes.csv": "N\n1\n",
    "second.py": "",
    "lazy/inner.py": "",
}
UNNEEDED = [".env", "train.py", "lib/ops/unused.py", "lib/ops/data/weights.pt", "tuner/core.py"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    kernel = KERNEL.format(long="y" * 5000, absolute=tmp_path / "project/.env")
    for name, text in (NEEDED | {"lib/ops/kernel.py": kernel} | dict.fromkeys(UNNEEDED, "")).items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.parametrize("target", ["{}/lib/ops/kernel.py:k", "lib.ops.kernel:k"])
def test_what_a_template_reaches_travels_and_nothing_else(project, target):
    packed = pack([target.format(project)])
    assert {str(path.relative_to(project)) for path in packed.files} == {*NEEDED, "lib/ops/kernel.py"}
    copy = UnpackedUpload(packed)
    assert copy.folder != project
    assert (copy.folder / "studies/shapes.csv").read_text() == "N\n1\n"
    assert copy.on_sender(f"cannot import {copy.on_node(str(project / 'a.py'))}") == f"cannot import {project}/a.py"
    copy.close()
    assert not copy.folder.exists()


def test_installed_kernels_stay_and_what_cannot_travel_is_refused(project, monkeypatch):
    assert pack(["tuner.kernels.matmul:matmul", "installed.package:k"]).files == {}
    with pytest.raises(TunerError, match=r"run\.capture cannot be sent to a cluster"):
        pack([f"{project}/run.capture:k"])
    monkeypatch.setattr(upload, "_MAX_BYTES", 100)
    with pytest.raises(TunerError, match=r"the largest is .*kernel\.py"):
        pack(["lib.ops.kernel:k"])


def test_a_pickled_template_travels_with_the_modules_that_it_refers_to(project, tmp_path, monkeypatch):
    (project / "notebook_helper.py").write_text("def mask():\n    import lazy.inner\n")
    monkeypatch.syspath_prepend(project)
    monkeypatch.setitem(sys.modules, "notebook_helper", import_module("notebook_helper"))
    file = tmp_path / "k.pickle"
    file.write_bytes(pickle.dumps([sys.modules["notebook_helper"].mask, pack, "train", bytes(17 * 2**20)]))
    packed = pack([f"{file}:k"])
    assert set(packed.files) == {file, project / "notebook_helper.py", project / "lazy/inner.py"}
    copy = UnpackedUpload(packed)
    assert Path(copy.on_node(f"{file}:k").removesuffix(":k")).read_bytes() == file.read_bytes()
    copy.close()
