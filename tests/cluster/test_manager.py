"""Many simulated nodes in this process: where work goes, and what becomes of it when cards differ or fail."""

from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tuner.api.observer import Observer
from tuner.api.scheduling import run_jobs
from tuner.bench.workers.client import WorkerDied
from tuner.cluster.hosts import ThisMachine
from tuner.cluster.manager import ClusterManager
from tuner.core.errors import TunerError
from tuner.search.journal import Journal
from tuner.search.loop import Budget
from tuner.workload.plan import Job

from .rig import A100, H100, assert_each_once, latency_of, run_search, simulated, wait_until, write_hill

TRIALS = 4 * 6 * 6
WINNERS = [{"A": n, "B": 2} for n in range(4)]


class Machines(ThisMachine):
    """Hosts that live in this process. `calls` has what each card and compiler was asked."""

    name = "the test's machines"

    def __init__(self, landscape):
        self.landscape, self.nodes, self.calls = landscape, {}, []

    def add(self, host, *cards, player=simulated.Player, **settings):
        machine = simulated.Machine(self.landscape, cards, **{"cores": 2, "noise": 0, "check_s": 0.01} | settings)
        calls = self.calls

        class Watched(player):
            async def call(self, method, *args):
                calls.append((host, self.card.index, method, *args[1:]))
                return await super().call(method, *args)

        self.nodes[host] = type("Node", (simulated.SimulatedNode,), {"player": Watched, "machine": lambda *_: machine})

    async def present(self):
        return list(self.nodes)

    async def survey(self, host, interpret):
        return await self.nodes[host].survey(interpret)

    async def start(self, host, setup):
        return self.nodes[host](setup)


@pytest.fixture
def machines(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.cluster.manager._POLL_S", 0.02)
    return Machines(write_hill(tmp_path / "hill.csv", (H100, A100)))


def search(machines, wanted="h100", **options):
    told = []
    with ClusterManager(machines, wanted, told.append) as manager:
        results, log, _ = run_search(manager, **options)
    return results, log, told


def test_cards_that_differ_by_more_than_the_configs_do(machines):
    machines.add("a", (H100, 1.0), (H100, 1.15), (A100, 1.0))
    machines.add("b", (H100, 1.3))
    results, log, _ = search(machines)
    assert [result.config for result in results] == WINNERS
    assert {call[:2] for call in machines.calls if call[2] == "trial"} == {("a", 0), ("a", 1), ("b", 0)}
    for result in results:
        factors = [t.measurement.latency_us / latency_of(t.task, t.config) for t in log if t.task == result.task]
        assert max(factors) == pytest.approx(min(factors), rel=1e-4)
        finals = [c for c in machines.calls if c[2] in ("race", "check") and c[3] == result.task]
        assert len({c[:2] for c in finals if c[2] == "check" or c[-2]}) == 1  # only the finals race the baseline


@pytest.mark.parametrize(("run_time", "binaries"), [([], 36), (["B"], 6)])
def test_a_config_goes_where_its_binary_is(machines, run_time, binaries):
    for host in "abc":
        machines.add(host, (H100, 1.0), (H100, 1.0), run_time=run_time, trial_s=0)
    search(machines)
    ran = defaultdict(set)
    for host, _, method, *args in machines.calls:
        if method == "trial":
            ran[str(args[1])].add(host)
    assert max(map(len, ran.values())) == 1 or run_time
    builds = Counter((call[0], call[5][0]) for call in machines.calls if call[2] == "build")
    assert set(builds.values()) == {1}  # a node's cards share its compilers
    assert len({binary for _, binary in builds}) == binaries


def test_a_host_that_joins_gets_work_and_one_that_leaves_loses_none(machines):
    def come_and_go(count):
        if count == 10:
            machines.add("b", (H100, 1.0))
        if any(call[0] == "b" and call[2] == "trial" for call in machines.calls):
            machines.nodes.pop("a", None)

    machines.add("a", (H100, 1.0), trial_s=0.01)
    results, log, told = search(machines, each_trial=come_and_go)
    assert_each_once(log, TRIALS)
    assert [(result.config, result.rejected) for result in results] == [(winner, []) for winner in WINNERS]
    assert told == ["worker a has left; its work goes to the others"]


def test_a_card_that_breaks_is_dropped_and_no_config_is_blamed(machines):
    trials = []

    class Breaking(simulated.Player):
        async def call(self, method, *args):
            trials.extend([method] * (method == "trial"))
            if self.card.index == 1 and len(trials) > 20:
                raise WorkerDied(1, "the GPU is lost")
            return await super().call(method, *args)

    machines.add("a", (H100, 1.0), (H100, 1.0), player=Breaking)
    results, log, told = search(machines)
    assert_each_once(log, TRIALS)
    assert [(result.config, result.rejected) for result in results] == [(winner, []) for winner in WINNERS]
    assert "a works without card 1" in told[-1]
    assert "the GPU is lost" in told[-1]


def test_inputs_that_kill_hosts_cost_two_and_fail_only_their_shape(machines):
    def deadly(host):
        class Deadly(simulated.Player):
            def prepare(self, target, task):
                if task.shape == {"N": 3}:
                    machines.nodes.pop(host, None)
                    return None, 60
                return super().prepare(target, task)

        return Deadly

    for host in "abcd":
        machines.add(host, (H100, 1.0), player=deadly(host))
    results, _, _ = search(machines)
    assert [result.config for result in results] == [*WINNERS[:3], None]
    assert "while its inputs and reference were built, two workers were lost" in results[3].reason
    assert len(machines.nodes) == 2


@pytest.mark.parametrize(
    ("field", "name", "ours"),
    [
        ("source", "kernel source", "replayed"),
        ("compiler_options", "setting of Triton's compiler", "enable_fp_fusion=true"),
    ],
)
def test_a_host_that_would_build_other_binaries_is_left_out(machines, field, name, ours):
    class Edited(simulated.Player):
        def describe(self, target, *_):
            description, _ = super().describe(target)
            return replace(description, origin=replace(description.origin, **{field: "edited"})), 0

    machines.add("a", (H100, 1.0))
    _, log, told = search(machines, each_trial=lambda n: n == 1 and machines.add("b", (H100, 1.0), player=Edited))
    assert_each_once(log, TRIALS)
    assert told == [f"b is left out: for hill, its {name} is edited, and the other workers' is {ours}"]
    assert not [call for call in machines.calls if call[0] == "b" and call[2] == "trial"]


def test_a_card_serves_one_search_at_a_time(machines):
    machines.add("a", (H100, 1.0))
    surveys, survey = [], machines.survey

    async def same_cards(host, interpret):
        surveys.append(await survey(host, interpret))
        return surveys[0]

    def intrude(count):
        if count == 1:
            with pytest.raises(TunerError, match="a: card 0 is in use by another search"):
                search(machines)

    machines.survey = same_cards
    search(machines, each_trial=intrude)
    assert_each_once(search(machines)[1], TRIALS)


def test_which_kinds_are_meant(machines):
    machines.add("a", (A100, 1.0), (H100, 1.0), (H100, 1.0))

    def kinds(wanted):
        with ClusterManager(machines, wanted, print) as manager:
            return [card.gpu.name for card in manager.kinds()]

    assert [kinds("auto"), kinds("a100"), kinds("all")] == [[H100], [A100], [H100, A100]]
    with pytest.raises(TunerError, match=f"--gpu b200 matches no card of the test's machines; found {H100}, {A100}"):
        kinds("b200")


def test_each_kind_gets_its_own_results_and_resumes(machines, tmp_path, monkeypatch):
    runs = []
    recorder = SimpleNamespace(record=lambda origin, result, search: runs.append(result), close=lambda: None)
    monkeypatch.setattr("tuner.api.recording.Recorder", lambda store: recorder)
    machines.add("a", (A100, 1.0), (H100, 1.0))
    machines.add("b", (H100, 1.05))

    def tune(trials):
        with ClusterManager(machines, "all", print) as manager:
            jobs = dict.fromkeys(manager.groups(dict.fromkeys(manager.kinds(), 10.0), 0, []), [Job("replay:hill")])  # noqa: RUF024
            results = run_jobs(jobs, Budget(trials), "random", 0, Observer()).results
        assert all(result.status == "ok" for result in results)
        return [(result.task.gpu, result.trials, result.reused) for result in results]

    assert tune(5) == [(H100, 5, 0)] * 4 + [(A100, 5, 0)] * 4
    assert {call[:2] for call in machines.calls if call[2] == "trial" and call[3].gpu == A100} == {("a", 0)}
    assert tune(7) == [(H100, 7, 5)] * 4 + [(A100, 7, 5)] * 4
    assert Counter(trial.task.gpu for _, trial in Journal(tmp_path / "store").read()) == {H100: 28, A100: 28}
    assert Counter(result.task.gpu for result in runs) == {H100: 8, A100: 8}


def test_what_the_full_gate_needs_is_compiled_ahead_where_the_finals_will_be(machines):
    for host in "ab":
        machines.add(host, (H100, 1.0))
    with ClusterManager(machines, "h100", print) as manager:
        (group,) = manager.groups(dict.fromkeys(manager.kinds(), 10.0), 0, [])
        workload = group.load(Job("replay:hill"))
        bench, task = group.bench(workload.description), workload.tasks[0]
        bench.anticipate(task, WINNERS[0])
        wait_until(lambda: any(call[2] == "build" for call in machines.calls))
        assert bench.check(task, WINNERS[0]).result().ok
    (built, checked) = [call[0] for call in machines.calls if call[2] in ("build", "check")]
    assert built == checked
