import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import optuna
import psutil
import pytest
import torch
import triton
import triton.language as tl

import tuner
from tuner.api.templates import target_of
from tuner.bench.workers.client import ForkServer

from ..tracking.samples import blank_database

TEMPLATES = Path(__file__).parents[1] / "templates"
FACTOR = 2


@pytest.fixture(autouse=True)
def _store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "store").mkdir()
    (tmp_path / "store/mlflow.db").write_bytes(blank_database())


@pytest.fixture(autouse=True, scope="module")
def _no_server_is_kept_for_other_tests():
    yield
    ForkServer.keep_idle = False
    ForkServer.close_idle()


@triton.jit
def _scale(x, y, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, factor * tl.load(x + at, at < n), at < n)


def scale(x, factor, block):
    y = torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), block),)](x, y, x.numel(), factor, BLOCK=block)
    return y


def doubling(**changes):
    return tuner.template(
        **{
            "space": {"BLOCK": [128, 256, 512]},
            "default": {"BLOCK": 64},
            "shape": lambda x: {"N": x.numel()},
            "inputs": lambda N, dtype, device: (torch.randn(N, dtype=dtype, device=device),),
            "reference": lambda x: 2 * x,
            "shapes": [{"N": 100}],
        }
        | changes
    )


@doubling()
def double(x, *, config):
    return scale(x, FACTOR, config["BLOCK"])


def test_results_have_the_keys_of_the_json_and_a_study_each(tmp_path, capfd, monkeypatch):
    results = tuner.tune(double, shapes=[{"N": [1000, 700]}], dtypes=[torch.float32, "fp16"], gpu="cpu", trials=3)
    assert results.ok and capfd.readouterr() == ("", "")
    assert [(r.shape["N"], r.dtype) for r in results] == [(n, d) for n in (1000, 700) for d in ("float32", "float16")]
    for result, study in zip(results, results.studies, strict=True):
        attributes = {key: getattr(result, key) for key in result.to_json()}
        assert json.dumps(attributes, default=vars) == json.dumps(result.to_json())
        assert isinstance(study, optuna.Study) and len(study.trials) == 3
        assert result.config in [trial.params for trial in study.trials]
    assert repr(results).startswith("double on cpu-interpreter, float32\n   N  ")

    monkeypatch.setenv("TUNER_CONFIG_DIR", "mine")
    assert double.config_for(torch.ones(1000)) == {"BLOCK": 64}
    assert results.export("mine") == [tmp_path / "mine/double/cpu-interpreter.json"]
    assert double.config_for(torch.ones(1000)) == results[0].config != {"BLOCK": 64}
    (module,) = results.export("module", format="python")
    assert str(results[0].config) in module.read_text()


@pytest.mark.parametrize("seed", [0, 1])
def test_a_search_with_a_budget_starts_from_the_config_that_a_call_gets_today(tmp_path, monkeypatch, seed):
    @doubling(space={"BLOCK": [2**power for power in range(7, 15)]})
    def wide(x, *, config):
        return scale(x, 2, config["BLOCK"])

    monkeypatch.setenv("TUNER_CONFIG_DIR", "mine")
    (path,) = tuner.tune(wide, shapes=["N=900"], gpu="cpu", trials=1).export("mine")
    file = json.loads(path.read_text())
    file["entries"][0]["config"] = in_use = {"BLOCK": 2048 << seed}
    path.write_text(json.dumps(file))
    (study,) = tuner.tune(wide, shapes=["N=1000"], gpu="cpu", trials=2, seed=seed).studies
    assert [trial.params for trial in study.trials] == [{"BLOCK": 64}, in_use]


def test_any_sampler_is_asked_and_a_failed_shape_does_not_raise():
    asked = []

    class Largest(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            asked.append(name)
            return 512

    @doubling(default={"BLOCK": 128})
    def right_if_even(x, *, config):
        return scale(x, 2 + x.numel() % 2, config["BLOCK"])

    results = tuner.tune(right_if_even, shapes=["N=101", {"N": 2**40}], gpu="cpu", trials=2, sampler=Largest())
    assert not results.ok and not results and "BLOCK" in asked
    assert [rejection.config["BLOCK"] for rejection in results[0].rejected] == [128, 512]
    assert "too large" in results[1].reason and len(results.studies) == 2
    assert "<p>failed at N=101: " in results._repr_html_()
    with pytest.raises(tuner.TunerError, match="no shape has a winner"):
        results.export()


def test_the_template_is_checked_as_this_process_has_it(monkeypatch):
    assert tuner.check(double, gpu="cpu").ok
    monkeypatch.setitem(globals(), "FACTOR", 3)
    (result,) = tuner.check(double, gpu="cpu")
    assert [rejection.status for rejection in result.rejected] == ["wrong"]


def test_rejections_do_not_outlive_a_change_between_two_calls(monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert not tuner.tune(double, gpu="cpu", trials=1).ok
    monkeypatch.setitem(globals(), "FACTOR", 2)
    (result,) = tuner.tune(double, gpu="cpu", trials=1)
    assert (result.status, result.reused) == ("ok", 0)


def test_threads_may_send_templates_at_once():
    def target(_):
        with target_of(double) as text:
            return text

    with ThreadPoolExecutor(4) as threads:
        assert all(text.endswith(".pickle:template") for text in threads.map(target, range(12)))


def test_the_public_names_are_listed_before_they_are_loaded(python):
    assert python("-c", "import tuner; print(set(tuner.__all__) - set(dir(tuner)))").stdout == "set()\n"


@dataclass
class Settings:
    factor: int


def test_a_template_may_use_classes_other_templates_and_autotuned_kernels():
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])(_scale)

    @doubling(reference=lambda x: 4 * x)
    def quadruple(x, *, config):
        y = torch.empty_like(x)
        tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](
            double(x, config=config), y, len(x), Settings(2).factor
        )
        return y

    assert tuner.check(quadruple, gpu="cpu").ok


def test_a_template_that_cannot_be_pickled_is_imported_or_else_refused(tmp_path, monkeypatch):
    lock = threading.Lock()

    @doubling()
    def locked(x, *, config):
        with lock:
            return 2 * x

    with pytest.raises(tuner.TunerError, match=r"cannot send locked to the workers.*lock.*top level of a file"):
        tuner.check(locked, gpu="cpu")

    (tmp_path / "with_operator.py").write_text(
        "import torch, tuner\n"
        "torch.library.custom_op('api_test::double', lambda x: 2 * x, mutates_args=(), schema='(Tensor x) -> Tensor')\n"
        "@tuner.template(space={'A': [1]}, default={'A': 1}, shape=lambda x: {}, inputs=lambda: (torch.rand(4),),\n"
        "                reference=lambda x: x + x)\n"
        "def by_operator(x, *, config):\n"
        "    return torch.ops.api_test.double(x)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert tuner.check(__import__("with_operator").by_operator, gpu="cpu").ok


def test_text_paths_and_built_in_kernels_are_targets(tmp_path):
    from tuner.kernels import softmax

    (tmp_path / "shapes.csv").write_text("N\n5\n7\n")
    assert [r.shape for r in tuner.check(f"{TEMPLATES}/plain.py:plain", shapes="shapes.csv", gpu="cpu")] == [
        {"N": 5},
        {"N": 7},
    ]
    (result,) = tuner.check(softmax, shapes={"M": 1, "N": 8}, dtypes="float32", gpu="cpu")
    assert (result.kernel, result.status) == ("softmax", "ok")


def test_a_broken_baseline_is_a_python_warning():
    broken = doubling(baseline=lambda x: x.nope())(double.template.function)
    with pytest.warns(UserWarning, match="double has no baseline.*nope"):
        assert tuner.tune(broken, gpu="cpu", trials=1)[0].baseline_us is None


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (scale, {}, "scale is not a template"),
        (3, {}, "3 is not a template"),
        (None, {}, "name a TARGET"),
        ("nope", {}, "unknown kernel 'nope'"),
        (double, {"trials": 0}, "--trials must be above 0"),
        (double, {"trials": 2.5}, "--trials must be a whole number"),
        (double, {"trials": 2, "time": 3}, "give only one of"),
        (double, {"time": "soon"}, "cannot read the time"),
        (double, {"timeout": "1"}, "--timeout must be a number"),
        (double, {"jobs": -1}, "--jobs must be above 0"),
        (double, {"seed": "x"}, "--seed must be a whole number"),
        (double, {"seed": 2**70}, "--seed must fit in 64 bits"),
        (double, {"trials": 10**400}, "--trials must be above 0 and at most"),
        (double, {"timeout": float("nan")}, "--timeout must be above 0"),
        (double, {"gpu": 0}, "--gpu must be a name"),
        (double, {"dtypes": ["float7"]}, "unknown dtype"),
        (double, {"shapes": [(3, 4)]}, "shape"),
        (double, {"shapes": [{"Q": 4}]}, "unknown dimension Q"),
        (double, {"shapes": "missing.csv"}, "cannot read missing.csv"),
        (double, {"sampler": optuna.samplers.TPESampler}, "sampler"),
    ],
)
def test_bad_input_raises_with_its_cause(target, options, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.tune(target, **{"gpu": "cpu"} | options)


def test_a_second_call_reuses_the_fork_server_unless_it_is_dead_or_outdated(monkeypatch):
    def server():
        assert tuner.check(f"{TEMPLATES}/plain.py:plain", gpu="cpu").ok
        return ForkServer._idle[0]

    first = server()
    monkeypatch.setenv("TUNER_STORE", "elsewhere")
    assert server() is first
    os.killpg(first._process.pid, 9)
    first._control.recv(1)
    second = server()
    assert second is not first
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    third = ForkServer.acquire(interpret=True)
    third.close()
    assert third is not second


SCRIPT = """
import json, logging, os, random, signal, sys, threading, warnings
import numpy, optuna, psutil, torch, triton, triton.language as tl
import tuner

print("the script runs")

@triton.jit
def _double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

@tuner.template(space={"BLOCK": [64, 128, 256, 512]}, default={"BLOCK": 64}, shape=lambda x: {"N": len(x)},
                inputs=lambda N, device: (torch.randn(N, device=device),), reference=lambda x: 2 * x)
def double(x, *, config):
    y = torch.empty_like(x)
    _double[(triton.cdiv(len(x), config["BLOCK"]),)](x, y, len(x), **config)
    return y

def state():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": (logging.root.level, logging.root.handlers[:], optuna.logging.get_verbosity()),
        "random": (random.getstate(), numpy.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "python": (os.getcwd(), sys.path[:], sys.getswitchinterval(), torch.is_grad_enabled(), torch.get_num_threads()),
        "warnings": warnings.filters[:],
        "threads": threading.enumerate(),
        "children": psutil.Process().children(recursive=True),
    }

os.environ.pop("KMP_DUPLICATE_LIB_OK", None)  # inherited from the tests, which have imported threadpoolctl
before = state()
results = tuner.tune(double, shapes=[{"N": 300}], gpu="cpu", trials=3)
after = state()
from tuner.bench.workers.client import ForkServer
group = ForkServer._idle[0]._process.pid
left = [process.pid for process in psutil.process_iter() if os.getpgid(process.pid) == group]
print(json.dumps([results.ok, [name for name in before if before[name] != after[name]], left]))
"""


def test_a_script_runs_once_and_is_left_as_it_was(python, cli, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python("script.py")
    greeting, report = done.stdout.splitlines()
    ok, changed, (server,) = json.loads(report)
    assert (greeting, ok, changed, done.stderr) == ("the script runs", True, [], "")
    for _ in range(100):  # it has closed its socket, and may still be releasing its memory
        if not psutil.pid_exists(server) or psutil.Process(server).status() == psutil.STATUS_ZOMBIE:
            break
        time.sleep(0.1)
    else:
        pytest.fail("the fork server outlived the script")

    assert 'if __name__ == "__main__"' in cli("check", "script.py:double", "--gpu", "cpu", code=2).stderr


def test_a_search_also_tunes_and_exports_what_the_backward_calls(tmp_path):
    @doubling(reference=lambda x: 3 * x, shapes=[])
    def tripled(x, *, config):
        return scale(x, 3, config["BLOCK"])

    @doubling(reference=lambda x: 3 * x[:-1], vary=())
    def head(x, *, config):
        return scale(x[:-1], 3, config["BLOCK"])

    head.register_autograd(lambda ctx, dy: torch.nn.functional.pad(tripled(dy.contiguous()), (0, 1)))
    results = tuner.tune(head, gpu="cpu", trials=1)
    assert results.ok
    assert [(result.kernel, result.shape) for result in results] == [("head", {"N": 100}), ("tripled", {"N": 99})]
    assert [path.parent.name for path in results.export(tmp_path / "configs")] == ["head", "tripled"]
