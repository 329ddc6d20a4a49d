import json
import re
import runpy
import shutil
import zipfile
from importlib.metadata import PackageNotFoundError, distribution, packages_distributions
from pathlib import Path

from packaging.requirements import Requirement

from tuner.formats.config_file import ConfigFile, Entry, config_path, write_config_file

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs/shipping.md").read_text()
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


def modules_installed_with(names):
    """The top-level modules that `pip install NAMES` brings."""
    found, waiting = set(), list(names)
    while waiting:
        try:
            package = distribution(waiting.pop())
        except PackageNotFoundError:
            continue
        if package.name not in found:
            found.add(package.name)
            needed = map(Requirement, package.requires or ())
            waiting += [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return {module for module, owners in packages_distributions().items() if found & set(owners)}


def test_the_guides_template_ships_its_configs_and_runs_on_the_runtime_alone(python, tmp_path):
    package = tmp_path / "source/my_kernels"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "double.py").write_text(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1])
    (package.parent / "pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1])
    source = runpy.run_path(str(package / "double.py"))["double"].template.source
    entry = Entry("float32", {"n": 4096}, {"BLOCK": 1024, "num_warps": 2})
    file = ConfigFile("double", "cpu-interpreter", [entry], source, template="my_kernels.double:double")
    write_config_file(config_path(package / "configs", file.kernel, file.gpu), file)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    allowed = {"tuner", *modules_installed_with(re.search(r"pip install (torch .*)", GUIDE)[1].split())}
    absent = sorted(packages_distributions().keys() - allowed)
    assert {"mlflow", "optuna", "scipy", "typer"} <= set(absent)
    program = f"""
import sys, warnings
sys.modules.update((name, None) for name in {absent} if name not in sys.modules)  # importing one now fails
import torch
from my_kernels.double import double
from tuner.kernels import softmax
warnings.simplefilter("error", UserWarning)
x = torch.randn(1500)
assert double.config_for(x) == {entry.config}
assert torch.equal(double(x), 2 * x)
assert torch.equal(torch.compile(lambda x: double(x), backend="aot_eager", fullgraph=True)(x), 2 * x)
torch.testing.assert_close(softmax(x[None]), x[None].softmax(-1))
"""
    python("-c", program, PYTHONPATH=str(tmp_path / "site"), TRITON_INTERPRET="1")
