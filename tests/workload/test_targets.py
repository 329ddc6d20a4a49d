import json
from pathlib import Path

import numpy as np
import pytest

from tuner.core.errors import TunerError
from tuner.workload.plan import Job, Plan, Request
from tuner.workload.study import study_jobs
from tuner.workload.targets import builtin_kernels, read_plan

MATMUL = "tuner.kernels.matmul:matmul"
STUDY = """
time = "2m"

[[kernels]]
target = "matmul"
dtypes = ["bf16"]
shapes = [{M = [1, 16], N = 64}, {M = 2, N = 8, dtype = "fp32"}]

[kernels.arch.cpu]
dtypes = "fp16"

[[kernels]]
target = "mine.py:scale"
shapes_file = "shapes.csv"

[kernels.arch.sm_80]
shapes = [{N = 80}]
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    Path("project/mine.py").write_text("raise SystemExit('never imported')")
    Path("project/shapes.csv").write_text("N\n7\n")
    Path("project/study.toml").write_text(STUDY)


def plan(target, shapes=(), file=None, dtypes=()):
    return read_plan(target, "sm_90", shapes, file, dtypes)


def config_file(folder, kernel, template):
    path = Path(folder, kernel, "gpu.json")
    path.parent.mkdir(parents=True)
    entries = [{"dtype": "float16", "shape": {"N": 8}, "config": {"BLOCK": 8}}]
    path.write_text(json.dumps({"format": 1, "kernel": kernel, "gpu": "gpu", "template": template, "entries": entries}))
    return str(path)


def test_each_way_to_name_a_kernel(tmp_path):
    assert builtin_kernels()["matmul"] == MATMUL
    assert plan("matmul") == Plan([Job(MATMUL)])
    assert plan("project/mine.py:scale") == Plan([Job(f"{tmp_path}/project/mine.py:scale")])
    assert plan("some.module:scale") == Plan([Job("some.module:scale")])


def test_flags_and_a_file_add_up_without_repeats():
    [job] = plan("matmul", ["N=7", "N=9"], Path("project/shapes.csv"), ["bf16,fp16", "bfloat16"]).jobs
    assert job == Job(MATMUL, [Request({"N": 7}), Request({"N": 9})], ["bfloat16", "float16"])


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("matmull", "did you mean matmul"),
        ("", "unknown kernel"),
        ("gone.py:scale", "no file gone.py"),
        ("gone.py", "no file gone.py"),
        ("gone.toml", "cannot read gone.toml"),
        ("project/mine.py", "as in project/mine.py:NAME"),
        ("project/mine.py:", "needs a template's name"),
        ("project", "is a folder"),
        ("project/shapes.csv", "--shapes"),
        ("a b:c", "write file.py:name or module:name"),
        ("x" * 300, "cannot be a path"),
    ],
)
def test_a_bad_target_names_the_cause(target, message):
    with pytest.raises(TunerError, match=message):
        plan(target)


def test_a_study_with_paths_relative_to_it(tmp_path):
    shapes = [Request({"M": 1, "N": 64}), Request({"M": 16, "N": 64}), Request({"M": 2, "N": 8}, "float32")]
    own = Job(f"{tmp_path}/project/mine.py:scale", [Request({"N": 7})])
    assert plan("project/study.toml") == Plan([Job(MATMUL, shapes, ["bfloat16"]), own], seconds=120)
    assert study_jobs(Path("project/study.toml"), "cpu") == [Job(MATMUL, shapes, ["float16"]), own]
    assert study_jobs(Path("project/study.toml"), "sm_80")[1].requests == [Request({"N": 80})]


def test_flags_override_a_study():
    job = plan("project/study.toml", shapes=["M=3"]).jobs[0]
    assert (job.requests, job.dtypes) == ([Request({"M": 3})], ["bfloat16"])
    job = plan("project/study.toml", dtypes=["fp16"]).jobs[0]
    assert ([request.dtype for request in job.requests], job.dtypes) == ([None] * 3, ["float16"])


def test_a_study_pasted_from_a_page_and_saved_on_windows():
    text = 'format = 1.0\r\ntrials\xa0= 50.0\r\n[[kernels]]\r\ntarget = "matmul"\r\nshapes = [{m = 4096.0}]\r\n'
    Path("s.toml").write_bytes(text.encode("utf-8-sig"))
    assert repr(plan("s.toml")) == repr(Plan([Job(MATMUL, [Request({"m": 4096})])], trials=50))


@pytest.mark.parametrize(
    ("head", "tail", "message"),
    [
        ("format = 2", "", "format 2"),
        ("trails = 3", "", "did you mean trials"),
        ("trials = 0", "", "at least 1"),
        ("trials = true", "", "at least 1"),
        ('trials = 3\ntime = "3s"', "", "not both"),
        ("", "trials = 3", "move it above"),
        ("", "shapes = []", "shapes is empty"),
        ("", "shapes = [3]", "shape 1: write it as a table"),
        ("", "shapes = [{M = 1}, {M = [2, -1]}]", r"\[\[kernels\]\] 1: shape 2: M is -1"),
        ("", "shapes = [{M = []}]", "empty list"),
        ("", 'shapes = [{M = 1}]\nshapes_file = "a"', "not both"),
        ("", 'shapes_file = "gone.csv"', "cannot read gone.csv"),
        ("", "[kernels.arch.h100]", "unknown architecture"),
        ("", '[kernels.arch.cpu]\ndtypes = ["x"]', "arch.cpu.*unknown dtype"),
        ("", "shapes = [{M = 1", "not valid TOML"),
        ("", f"shapes = [{{M = 0x{'f' * 17}}}]", "more than 64 bits"),
        pytest.param("a." * 300_000 + "a = 1", "", "16 levels", id="dotted"),
        pytest.param("a = " + "[" * 20 + "]" * 20, "", "16 levels", id="nested"),
        pytest.param("a = " + "[" * 100_000, "", "16 levels", id="unclosed"),
    ],
)
def test_a_bad_study_names_the_place(head, tail, message):
    Path("s.toml").write_text(f'{head}\n[[kernels]]\ntarget = "matmul"\n{tail}')
    with pytest.raises(TunerError, match=rf"s\.toml.*{message}"):
        plan("s.toml")


@pytest.mark.parametrize(
    ("folder", "kernel", "template", "target"),
    [
        ("anywhere", "matmul", MATMUL, MATMUL),
        ("anywhere", "matmul", None, MATMUL),
        ("project/configs", "matmul", "mine:matmul", "{}/project/mine.py:matmul"),
        ("a/b", "scale", "project.mine:scale", "{}/project/mine.py:scale"),
        ("a/b", "scale", "installed.module:scale", "installed.module:scale"),
    ],
)
def test_a_config_file_leads_back_to_its_template(tmp_path, folder, kernel, template, target):
    [job] = plan(config_file(folder, kernel, template)).jobs
    assert job == Job(target.format(tmp_path), [Request({"N": 8}, "float16", {"BLOCK": 8})])


def test_an_old_winner_goes_first_only_at_its_own_dtype_and_shape():
    path = config_file("configs", "matmul", MATMUL)
    old = Request({"N": 8}, "float16", {"BLOCK": 8})
    assert plan(path, dtypes=["fp16", "fp32"]).jobs[0].requests == [old, Request({"N": 8}, "float32")]
    assert plan(path, shapes=["N=8", "N=9"]).jobs[0].requests == [old, Request({"N": 9}, "float16")]


def test_a_config_file_without_a_template_says_what_to_add():
    with pytest.raises(TunerError, match='add "template"'):
        plan(config_file("configs", "scale", None))


def test_shapes_from_python_may_be_dicts_of_numpy_integers_and_ranges():
    [job] = read_plan("matmul", "cpu", [{"M": range(1, 3), "N": np.int64(4), "dtype": "torch.half"}], None, []).jobs
    assert repr(job.requests) == repr([Request({"M": m, "N": 4}, "float16") for m in (1, 2)])
    for bad, message in [({1: 2}, "cannot name a dimension"), ((16, 4), "must be a dict"), ({"M": None}, "M is None")]:
        with pytest.raises(TunerError, match=message):
            read_plan("matmul", "cpu", [bad], None, [])
