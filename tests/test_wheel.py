import json
import shutil
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "tuner": "tuner",
    **{name: f"tuner/{name}" for name in ("dashboards", "kernels", "search_spaces", "studies")},
}


def test_the_wheel_is_whole_and_runs_the_main_job(python, tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        f"{installed}/{path.relative_to(tmp_path / 'source' / folder)}"
        for folder, installed in FOLDERS.items()
        for path in (tmp_path / "source" / folder).rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert expected <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")

    site = {"PYTHONPATH": str(tmp_path / "site")}
    done = python("-m", "tuner", "search", "matmul", "--gpu", "cpu", "--trials", 1, "--json", **site)
    assert [result["status"] for result in json.loads(done.stdout)["results"]] == ["ok"] * 3
    assert str(tmp_path / "site/tuner/kernels/matmul.py") in (tmp_path / "store/journal.log").read_text()
    python("-m", "tuner", "report", **site)
    assert "cpu-interpreter" in (tmp_path / "report.html").read_text()
