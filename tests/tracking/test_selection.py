from pathlib import Path

import pytest

from tuner.core.errors import TunerError

from .samples import H100, latest, nothing_loads, result, run, template_file  # noqa: F401


def chosen(runs, kernel, gpu=None):
    return [each for found in latest(runs, kernel, gpu) for each in found.runs]


def test_the_source_searched_last_and_the_newest_run_of_each_shape():
    runs = [run(result(1)), run(result(2)), run(result(3), source="2"), run(result(1), triton="3.7.0")]
    [found] = latest(runs, "scale", None)
    assert (found.runs, len(found.old_source)) == ([runs[1], runs[3]], 1)


def test_a_corrected_reference_outdates_every_gpu_and_another_nvcc_does_not():
    runs = [run(result(1, gpu="A"), reference="old"), run(result(1), reference="old")]
    assert chosen([*runs, run(result(2), reference="old", harness="other nvcc")], "scale")[:2] == runs
    corrected = run(result(2), reference="new")
    found = latest([*runs, corrected], "scale")
    assert [(each.runs, each.old_reference) for each in found] == [([], runs[:1]), ([corrected], runs[1:])]


def test_gpus():
    runs = [run(result(gpu=name)) for name in ("NVIDIA A100", H100, "cpu-interpreter")]
    assert chosen(runs, None) == chosen(runs, "scale", "auto") == runs
    assert chosen(runs, "scale", "h100") == [runs[1]]
    assert chosen(runs, "scale", "cpu") == [runs[2]]
    with pytest.raises(TunerError, match="no results for --gpu a10, only for: NVIDIA A100"):
        chosen(runs, "scale", "a10")


def test_a_bare_name_means_the_built_in_wherever_it_is_installed(tmp_path):
    venvs = [template_file(tmp_path / name) for name in "ab"]
    builtin = [run(result(n, "matmul"), template="tuner.kernels.matmul:matmul", file=venvs[n]) for n in (0, 1)]
    own = [run(result(kernel="matmul"), template="mine:matmul")]
    assert chosen(builtin + own, "matmul") == chosen(builtin + own, "tuner.kernels:matmul") == builtin
    assert chosen(builtin + own, "mine:matmul") == chosen(own, "matmul") == own


def test_two_files_of_one_name_never_mix(tmp_path):
    a, b, c = (template_file(tmp_path / name) for name in "abc")
    runs = [run(file=a, source="a"), run(file=b, source="b")]
    assert [chosen(runs, f"{file}:scale") for file in (a, b, c)] == [runs[:1], runs[1:], []]
    for vague in ("scale", "mine:scale"):
        with pytest.raises(TunerError, match=f"name one of: {a}:scale, {b}:scale"):
            chosen(runs, vague)


def test_a_template_that_moved_keeps_its_runs(tmp_path):
    here = template_file(tmp_path)
    runs = [run(result(1)), run(result(2), file=here)]
    assert chosen(runs[:1], f"{here}:scale") == runs[:1]
    assert [found.template.file for found in latest(runs, "scale", None)] == [Path(here)]
    assert chosen(runs, "scale") == runs


def test_a_renamed_template_answers_to_its_function_too(tmp_path):
    file = template_file(tmp_path, "@tuner.template(name='scale')\ndef host(x, config): ...\nraise SystemExit")
    runs = [run(file=file)]
    assert chosen(runs, f"{file}:host") == chosen(runs, "mine:host") == chosen(runs, f"{file}:scale") == runs


@pytest.mark.parametrize(
    ("kernel", "message"), [("scal", "did you mean scale"), ("' OR ''='", "no kernel named"), ("no.py:x", "no file")]
)
def test_an_unknown_kernel(kernel, message):
    with pytest.raises(TunerError, match=message):
        chosen([run()], kernel)
