"""Results of different goals stay apart, wherever they are stored, exported or compared."""

import json
from dataclasses import replace

import pytest

from tuner.analysis.compare import changes, read_side
from tuner.api.export import export_kernel
from tuner.capture.pin.files import pin_folders, pins_of, save_pin, stored_path
from tuner.capture.pin.nearby import Nearby
from tuner.cli.commands.export import export as export_command
from tuner.cli.render.changes import print_changes
from tuner.cli.render.ranges import result_lines
from tuner.core.errors import TunerError
from tuner.core.goal import Goal
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task
from tuner.formats.config_file import read_config_file
from tuner.search.journal import Journal
from tuner.tracking.ui import links
from tuner.workload.targets import read_plan

from ..tracking.samples import H100, ORIGIN, latest, nothing_loads, result, run, template_file  # noqa: F401
from . import test_moe

GOALS = [Goal("warm"), Goal("sustained"), Goal("sustained", "energy"), Goal(bitwise=True), Goal("warm", bitwise=True)]
each_goal = pytest.mark.parametrize("goal", GOALS, ids=str)


def run_for(goal, found=None):
    return run((found or result(config={"BLOCK": 32})).for_goal(goal), **vars(goal))


@pytest.fixture
def export(tmp_path, monkeypatch):
    def export(*runs, **options):
        monkeypatch.setattr("tuner.api.export.read_runs", lambda *_: list(runs))
        return export_kernel("scale", output=tmp_path / "configs", **options)

    return export


def test_no_run_supersedes_that_of_another_goal():
    runs = [run(), *map(run_for, GOALS)]
    assert len({each.slot for each in runs}) == len(runs)
    assert sorted((found.runs for found in latest(runs)), key=lambda own: own[0].id) == [[each] for each in runs]


@each_goal
def test_trials_are_neither_reused_nor_learnt_from(tmp_path, goal):
    journal, origin, task = Journal(tmp_path), replace(ORIGIN, **vars(goal)), result().task
    trial = Trial(task, {"BLOCK": 64}, Measurement("ok", latency_us=2.0))
    journal.add(origin, trial, {})
    assert Journal(tmp_path).recall(origin, [task]) == [trial]
    assert journal.recall(ORIGIN, [task]) == journal.recall(ORIGIN, []) == []


@each_goal
def test_an_export_holds_one_goal_and_replaces_another_only_when_told_to(export, goal):
    runs = run(), run(result(16)), run_for(goal)
    done = export(*runs)
    file = read_config_file(done.paths[0])
    assert (file.goal, [entry.config for entry in file.entries]) == (goal, [{"BLOCK": 32}])
    assert done.warnings == [
        f"scale was last searched with {goal}, so only those results are exported. It also has: {Goal()}"
    ]
    assert read_plan(str(done.paths[0]), "sm_90", ["N=1"], None, []).goal == goal
    with pytest.raises(TunerError, match=f"was tuned with {goal}, and these winners with {Goal()}. It was left alone"):
        export(*runs, goal=Goal())
    [written] = export(*runs, goal=Goal(), replace=True).files
    assert (read_config_file(written.backup).goal, written.entries) == (goal, 2)
    assert not json.loads(written.path.read_text()).keys() & vars(goal)
    with pytest.raises(TunerError, match=f"has no results for {goal}, only for"):
        export(runs[0], goal=goal)


@each_goal
def test_a_file_for_vllm_keeps_its_goal_beside_it(tmp_path, goal):
    usual = test_moe.winner(1)
    other = replace(usual, origin=replace(usual.origin, **vars(goal)))
    for first, second in (usual, other), (other, usual):
        test_moe.export(tmp_path, first, replace=True)
        test_moe.export(tmp_path, first)
        with pytest.raises(TunerError, match="was tuned with"):
            test_moe.export(tmp_path, second)


@each_goal
def test_pins_of_another_goal_are_set_aside_with_a_warning(goal):
    origin, warnings = replace(ORIGIN, template="captured-from.mine:scale"), []
    for id, own in ("a", Goal()), ("b", goal), ("c", goal):
        found = result(task=Task("scale", H100, "float16", {"id": id}))
        save_pin(replace(origin, **vars(own)), found, warnings.append)
    assert list(pins_of(pin_folders(), "scale", origin.source, H100)) == ["b", "c"]
    backup = stored_path("scale", origin.source, H100).with_suffix(".json.bak")
    assert [text.rpartition(" ")[2] for text in warnings] == [str(backup)]
    assert [entry.shape for entry in read_config_file(backup).entries] == [{"id": "a"}]


def test_exported_pins_take_no_ranking_from_the_pins_of_another_goal(export):
    goal, found = Goal("warm"), result(task=Task("scale", H100, "float16", {"id": "a"}))
    origin = replace(ORIGIN, template="captured-from.mine:scale", timing=goal.timing)
    save_pin(origin, found, pytest.fail, Nearby(authors=[{"BLOCK": 16}]))
    runs = [run(found, template=origin.template, timing=timing) for timing in ("cold", "warm")]
    files = [read_config_file(export(*runs, goal=own, replace=True).paths[0]) for own in (Goal(), goal)]
    assert [Nearby.of(file.entries[0]).authors for file in files] == [[], [{"BLOCK": 16}]]


def test_a_backward_pass_is_exported_for_the_goal_of_its_forward_pass(tmp_path, monkeypatch):
    forward, backward = result(backward=["mine:grad"]), result(kernel="grad")
    runs = [run(forward, bitwise=True), *(run(backward, template="mine:grad", bitwise=own) for own in (True, False))]
    for module in "export", "records":
        monkeypatch.setattr(f"tuner.api.{module}.read_runs", lambda *_: runs)
    export_command("scale", output=tmp_path)
    assert [read_config_file(path).goal for path in tmp_path.glob("*/*.json")] == [Goal(bitwise=True)] * 2


def test_a_copys_shapes_of_another_goal_do_not_count_as_outdated(tmp_path):
    old, new = (template_file(tmp_path / name) for name in ("old", "new"))
    runs = [run(result(16), file=old, reference="before"), run(file=new, reference="after", timing="warm")]
    [found] = latest(runs, runs[-1].origin)
    assert found.left_out() == []


def test_the_ui_sets_only_runs_of_one_goal_side_by_side():
    runs = [run(), run_for(Goal("warm")), run_for(Goal("warm"), result(16))]
    compared = links("", "1", runs)["compare"]
    assert [each.mlflow_id in compared for each in runs] == [False, True, True]


def test_the_line_of_a_range_names_its_goal():
    failed = result("1..64", status="failed", reason="why")
    assert result_lines([failed, failed.for_goal(Goal("warm"))]) == [
        "scale M=4 N=1..64 float16: failed: why",
        "scale (warm) M=4 N=1..64 float16: failed: why",
    ]


@each_goal
def test_only_like_is_compared_with_like(export, goal):
    def compare(a, b, *runs):
        return changes(*(read_side(text, None, lambda _: list(runs), pytest.fail) for text in (a, b)))

    path = str(export(run()).paths[0])
    with pytest.raises(TunerError, match=f"cannot be compared: .* with {Goal()}, and .* with {goal}"):
        compare(path, "h100", run_for(goal))
    found = compare(path, "h100", run(), run_for(goal, result(latency_us=9.0)))
    assert {change.either.goal: change.verdict for change in found} == {Goal(): "same", goal: "added"}


def test_winners_by_energy_are_compared_by_energy(export):
    def winner(latency_us, energy_j):
        return run_for(Goal("sustained", "energy"), result(latency_us=latency_us, energy_j=energy_j))

    path, now = str(export(winner(2.0, 0.004)).paths[0]), winner(3.0, 0.002)
    [change] = changes(*(read_side(text, None, lambda _: [now], pytest.fail) for text in (path, "h100")))
    assert (change.verdict, change.speedup) == ("faster", 2.0)


def test_a_comparison_has_a_mean_for_each_goal(capsys):
    runs = [run(), run(result(gpu="A100", latency_us=4.0))]
    runs += [run_for(Goal("warm"), result(gpu=gpu, latency_us=us)) for gpu, us in [(H100, 2.0), ("A100", 1.0)]]
    sides = [read_side(text, None, lambda _: runs, pytest.fail) for text in ("h100", "a100")]
    print_changes(*sides, changes(*sides), markdown=False)
    assert (
        "B has 0.50x the speed of A with --timing cold (geometric mean). "
        "B has 2.00x the speed of A with --timing warm (geometric mean)."
    ) in capsys.readouterr().out


def test_a_flag_overrides_only_its_own_key_and_energy_means_sustained():
    assert Goal("warm", bitwise=True).changed({"timing": "cold", "bitwise": None}) == Goal(bitwise=True)
    assert Goal("warm").changed({"objective": "energy"}) == Goal("sustained", "energy")
    assert Goal("sustained", "energy").changed({"timing": "warm"}) == Goal("warm")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('bitwise = "yes"', "bitwise must be true or false, not 'yes'"),
        ('timing = "hot"', "unknown timing 'hot'"),
        ("objective = [1]", "unknown objective"),
        ('timing = "cold"\nobjective = "energy"', "--objective energy needs --timing sustained, not cold"),
    ],
)
def test_a_study_with_a_bad_goal_is_refused(tmp_path, line, message):
    (study := tmp_path / "study.toml").write_text(f'{line}\n[[kernels]]\ntarget = "matmul"')
    with pytest.raises(TunerError, match=f"study.toml: .*{message}"):
        read_plan(str(study), "sm_90", [], None, [])
