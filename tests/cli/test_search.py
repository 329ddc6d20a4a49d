"""Whole commands, on the interpreter, with real workers, Optuna and MLflow."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tuner.bench.cards import choose_card
from tuner.bench.pool import WorkerPool
from tuner.bench.problems import load_workload
from tuner.core.errors import TunerError
from tuner.workload.targets import read_plan

ROOT = Path(__file__).parents[2]
FAULTY, PLAIN = ROOT / "tests/templates/faulty.py", ROOT / "tests/templates/plain.py"


def results(done):
    return json.loads(done.stdout)["results"]


def test_from_search_to_a_call_that_uses_the_export(cli, python, tmp_path):
    done = cli("search", "matmul", "--gpu", "cpu", "--shape", "m=16,N=128,K=128", "--trials", 5, "--json")
    (found,) = results(done)
    assert "not GPU timings" in done.stderr
    assert "tuner export matmul" in done.stderr
    assert (found["gpu"], found["dtype"], found["status"], found["trials"]) == ("cpu-interpreter", "float16", "ok", 5)
    assert list(found["shape"].values()) == [16, 128, 128, "row", "col", "none", False]
    assert 0 < found["latency_us"] <= found["default_us"]
    assert found["baseline_us"] > 0 and found["baseline_name"] == "torch"
    assert [shown["config"] for shown in results(cli("show", "--json"))] == [found["config"]]

    cli("export", "matmul", "-o", "out")
    called = python(ROOT / "examples/call_matmul.py", TUNER_CONFIG_DIR="out", CUDA_VISIBLE_DEVICES="")
    assert f"config: {found['config']}" in called.stdout
    assert "imported: none" in called.stdout

    (again,) = results(cli("search", "out/matmul/cpu-interpreter.json", "--gpu", "cpu", "--trials", 6, "--json"))
    assert (again["shape"], again["trials"], again["reused"]) == (found["shape"], 6, 5)


def test_a_widened_space_reuses_trials_and_an_edited_kernel_does_not(cli, tmp_path):
    path = Path(shutil.copy(ROOT / "examples/softmax.py", tmp_path))

    def counts_after(old, new):
        path.write_text(path.read_text().replace(old, new))
        (result,) = results(cli("search", "softmax.py:softmax", "--gpu", "cpu", "--exhaustive", "--json"))
        return result["trials"], result["reused"]

    assert counts_after("", "") == (6, 0)
    assert counts_after("[2, 4, 8]", "[16, 8, 4, 2]") == (8, 6)
    assert counts_after("weights / tl.sum(weights)", "weights * (1 / tl.sum(weights))") == (8, 0)


def test_each_fault_costs_one_trial_and_is_blamed_on_its_config(cli):
    done = cli("search", f"{FAULTY}:hostile", "--gpu", "cpu", "--exhaustive", "--timeout", 3, "--json")
    (result,) = results(done)
    rejected = {rejection["config"]["FAULT"]: rejection for rejection in result["rejected"]}
    assert (result["config"]["FAULT"], result["trials"]) == ("none", 9)
    assert {fault: rejection["status"] for fault, rejection in rejected.items()} == {
        "wrong": "wrong",
        "unmasked": "out_of_bounds",
        "uncompilable": "compile_error",
        "raises": "crashed",
        "segfault": "crashed",
        "exits": "crashed",
        "stalls": "timeout",
    }
    assert "not today" in rejected["raises"]["reason"]
    assert "SIGSEGV" in rejected["segfault"]["reason"]
    assert "all have FAULT=wrong" in done.stderr


def test_a_winner_that_fails_on_a_neighbour_gives_way(cli):
    (result,) = results(cli("search", f"{FAULTY}:ragged", "--gpu", "cpu", "--shape", "N=512", "--json"))
    assert result["config"]["FAULT"] == "slow"
    assert [(r["config"]["FAULT"], r["status"]) for r in result["rejected"]] == [("unmasked", "out_of_bounds")] * 2


def test_configs_that_fail_at_a_neighbour_win_once_a_rule_excludes_it(cli):
    search = ["search", f"{ROOT}/tests/templates/picky.py:picky", "--gpu", "cpu", "--json"]
    result, unlucky = results(cli(*search, "--shape", "N=512", "--shape", "N=13", code=1))
    assert result["config"] == {"WAY": "plain"}
    assert {r["config"]["WAY"]: r["status"] for r in result["rejected"]} == {
        "drops_tail": "wrong",
        "asserts": "crashed",
    }
    assert all("neighbouring shape N=511,bytes=2044" in r["reason"] for r in result["rejected"])
    assert "unlucky" in unlucky["reason"]

    (result,) = results(cli(*search, ALIGNED_ONLY="1"))
    assert (result["config"]["WAY"] != "plain", result["rejected"], result["reused"]) == (True, [], 1)
    assert "unlucky" in cli(*search, "--shape", "N=13", code=2).stderr


def test_shapes_without_a_winner_are_reported_and_the_rest_go_on(cli):
    shapes = ["--shape", "N=10000000000000", "--shape", "N=100"]
    huge, wrong = results(cli("search", f"{FAULTY}:hopeless", "--gpu", "cpu", *shapes, "--json", code=1))
    assert (huge["status"], huge["trials"]) == ("failed", 0)
    assert "too large" in huge["reason"]
    assert (wrong["status"], wrong["config"], len(wrong["rejected"])) == ("failed", None, 2)


def test_a_study_of_two_kernels_under_a_time_budget(cli, tmp_path):
    (tmp_path / "study.toml").write_text(
        f'time = "8s"\n[[kernels]]\ntarget = "{PLAIN}:plain"\n'
        '[[kernels]]\ntarget = "rmsnorm"\nshapes = [{M = 2, N = 200}]\n'
    )
    found = results(cli("search", "study.toml", "--gpu", "cpu", "--json"))
    assert [(result["kernel"], result["status"]) for result in found] == [("plain", "ok"), ("rmsnorm", "ok")]


def test_a_mistake_in_one_of_two_kernels_is_told_at_once(cli, tmp_path):
    (tmp_path / "bad.py").write_text(PLAIN.read_text().replace("x: x.mul_(2)", "x: x.nope()"))
    (tmp_path / "s.toml").write_text(f'[[kernels]]\ntarget = "bad.py:plain"\n[[kernels]]\ntarget = "{PLAIN}:plain"')
    done = cli("search", "s.toml", "--gpu", "cpu", "--trials", 2, code=2)
    assert "warning: giving up plain" in done.stderr and done.stderr.count("no attribute 'nope'") == 2
    assert done.stdout.count("plain on cpu-interpreter") == 1
    assert re.search(r" 2  A=\d B=\d", done.stdout)  # the other's winner after two trials; its configs are equally fast


def test_check(cli, tmp_path):
    (one,) = results(cli("check", f"{FAULTY}:ragged", "--gpu", "cpu", "--json"))
    assert (one["status"], one["config"], one["latency_us"]) == ("ok", {"FAULT": "slow", "BLOCK": 256}, None)
    done = cli("check", f"{FAULTY}:hopeless", "--gpu", "cpu", "--exhaustive", code=1)
    assert done.stdout.count("wrong: FAULT=wrong,BLOCK=") == 2
    assert not (tmp_path / "store").exists()


def test_replay(cli, tmp_path):
    rows = [f"k,card,float16,{n},{b},ok,{1 + abs(b - n)}" for n in (3, 9) for b in range(12)]
    (tmp_path / "land.csv").write_text("\n".join(["kernel,gpu,dtype,dim.N,param.B,status,latency_us", *rows]))
    found = results(cli("replay", "land.csv", "--trials", 12, "--json"))
    assert [(result["config"], result["share"]) for result in found] == [({"B": 3}, 1.0), ({"B": 9}, 1.0)]
    assert not (tmp_path / "store").exists()


def test_kernels_and_doctor(cli):
    assert {"matmul", "rmsnorm"} <= {
        kernel["name"] for kernel in json.loads(cli("kernels", "--json").stdout)["kernels"]
    }
    assert "no GPU found" in cli("doctor", CUDA_VISIBLE_DEVICES="").stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["matmull"], "did you mean matmul"),
        (["matmul", "--gpu", "h100"], "no GPU was found. Try --gpu cpu"),
        (["matmul", "--dtype", "fp17"], "unknown dtype"),
        (["matmul", "--trials", "0"], "--trials must be above 0"),
        (["matmul", "--trials", "3", "--exhaustive"], "only one of"),
        (["matmul", "--sampler", "tpee"], "did you mean tpe"),
        (["broken.py:k"], "ZeroDivisionError: division by zero (broken.py, line 2)"),
    ],
)
def test_a_mistake_gets_one_line(cli, tmp_path, args, message):
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    done = cli("search", *args, code=2, CUDA_VISIBLE_DEVICES="")
    (line,) = done.stderr.splitlines()
    assert message in line
    assert done.stdout == ""


def test_mistakes_that_only_the_template_shows_get_one_line_too():
    """They reach the terminal as broken.py's does, so one set of workers serves for all."""
    mistakes = [
        ("matmul", ["M=1,N=2,K=3,Q=4"], [], "unknown dimension Q"),
        ("matmul", ["M=1"], [], "lacks N, K"),
        ("matmul", [], ["bf16"], "computes bfloat16 wrongly"),
        (f"{FAULTY}:empty", [], [], "the space is empty"),
        (f"{FAULTY}:doubling", [], [], "is not a template"),
    ]
    with WorkerPool(choose_card("cpu")) as pool:
        for target, shapes, dtypes, message in mistakes:
            with pytest.raises(TunerError, match=message) as raised:
                load_workload(pool, *read_plan(target, "cpu", shapes, None, dtypes).jobs)
            assert "\n" not in str(raised.value)


def test_shapes_from_a_model(cli, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    flags = ["--model", ".", "--tp", 2, "--tokens", "1,3", "--trials", 1, "--gpu", "cpu", "--json"]
    found = results(cli("search", "swiglu", *flags))
    assert [(r["status"], r["shape"]["M"], r["shape"]["N"]) for r in found] == [("ok", 1, 32), ("ok", 3, 32)]
    for flags in (["--tp", 2, "matmul"], [], ["--model", ".", "--shape", "M=1"]):
        assert "--model" in cli("search", *flags, code=2).stderr
