"""From traces of a program to the verdict on its pins."""

import random
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from tuner.analysis import proof as proof_module
from tuner.analysis.proof import PinVerdict, Proof, needs_second_run, prove
from tuner.analysis.verdict import Verdict
from tuner.api.pin_writer import PinWriter
from tuner.api.program_pins import ProgramPins
from tuner.backends.tracers import follow_graphs
from tuner.capture import hooks
from tuner.capture.event_log import EventLog, read_events
from tuner.capture.pin.files import pin_folders
from tuner.capture.proof import prover as prover_module
from tuner.capture.proof import windows as windows_module
from tuner.capture.proof.prover import Prover, turns
from tuner.capture.proof.trace import Mark, Window, attribute
from tuner.capture.proof.windows import Windows
from tuner.core.gpu import INTERPRETER
from tuner.core.measurement import Measurement
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import read_capture
from tuner.search.task_state import TaskState

from .programs.rows import double
from .programs.steps import scale, scale_kernel

STREAM, OTHER_STREAM = (0, 7), (0, 13)
MARKER = None, 1.0, STREAM
GEMM = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 300.0, STREAM
CONVOLUTION = "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_execute_kernel", 100.0, STREAM


def launch(*us):
    return [MARKER, *(("triton_poi_fused_0", each, STREAM) for each in us), MARKER]


def pin(name, search_gain=1.05):
    return PinVerdict(name, {"n": 4, "id": "0"}, {"XBLOCK": 512}, {"XBLOCK": 128}, search_gain)


def traced(times, steps, seed=0, noise=0.02):
    """A window of steps that have two library kernels, and a launch for each pin with its (author's, own) time."""
    rng, order, activities, marks = random.Random(seed), {name: turns(name, False) for name in times}, [], []
    for _ in range(steps):
        activities += [GEMM, CONVOLUTION]
        for name, both in times.items():
            marks.append(Mark(name, pinned := next(order[name])))
            activities += launch(both[pinned] * rng.gauss(1, noise))
    return replace(attribute([*activities, MARKER, MARKER], marks), seconds=0.5)


def test_a_launch_gets_the_kernels_between_its_markers_on_its_own_stream():
    copy = "Memcpy HtoD (Pinned -> Device)", 50.0, OTHER_STREAM
    call = launch(10.0, 5.0)
    activities = [GEMM, *call[:2], copy, *call[2:], *launch(7.0), MARKER, MARKER]
    window = attribute(activities, [Mark("a", True), Mark()])
    assert (window.samples, window.triton_us) == ([("a", True, False, [15.0])], 7.0)
    assert window.others_us == {GEMM[0]: 300.0, copy[0]: 50.0}


def test_a_trace_that_lost_its_start_is_used_and_one_that_lost_its_end_is_not():
    marks = [Mark(str(n)) for n in range(6)]
    whole = [*(each for n in range(6) for each in (*launch(n + 1.0), GEMM)), MARKER, MARKER]
    for lost in range(20):
        samples = attribute(whole[lost:], marks).samples
        assert [(name, us) for name, _, _, us in samples] == [(str(n), [n + 1.0]) for n in range(-(-lost // 4), 6)]
    assert not any(attribute(whole[:-lost], marks) for lost in range(1, len(whole)))
    assert attribute([MARKER, MARKER, *whole], marks) is None  # the program spins too


def test_only_pins_that_win_in_the_program_stay():
    times = {"wins": (100, 80), "loses": (100, 105), "ties": (100, 100), "loses a lot": (100, 130)}
    pins = {name: pin(name) for name in times} | {"loses a lot": pin("loses a lot", 2.0)}
    proof = prove(pins | {"rare": pin("rare", 1.5), "rare, slight": pin("rare, slight")}, [traced(times, 100, noise=0)])
    kept = {each.kernel: each.outcome for each in proof.pins if each.outcome != "dropped"}
    assert kept == {"wins": "proven", "rare": "unproven"}
    assert (proof.gpu_time.saved[0], proof.triton_time.saved[0]) == pytest.approx((20 / 800, 20 / 400))
    assert proof.untunable == pytest.approx({"cuBLAS": 3 / 8, "cuDNN": 1 / 8})


def test_the_interval_holds_the_true_saving_nineteen_times_in_twenty(monkeypatch):
    monkeypatch.setattr(proof_module, "_SIDE_EFFECTS", 0)  # these pins have none
    times, held = {"a": (100, 90), "b": (50, 40)}, 0
    for seed in range(200):
        _, low, high = prove({name: pin(name) for name in times}, [traced(times, 20, seed)]).gpu_time.saved
        held += low <= 20 / 550 <= high
        assert high - low < 0.02
    assert held >= 184


def test_each_place_in_a_step_gets_both_configs():
    order = list(islice(turns("pin", False), 400))
    assert all(70 < sum(order[place::2]) < 130 for place in range(2)) and sum(order) == 200
    assert list(islice(turns("pin", True), 400)) == [not each for each in order]


def test_the_totals_leave_out_the_warm_up_and_the_quiet_windows_show_a_host_bound_program():
    warm_up = Window(True, 5, warm_up=True, others_us={"cudnn_benchmark": 1e9})
    steady = traced({"a": (100, 50)}, 50, noise=0)
    for steps_per_second, bound in (500, True), (1900, False):
        proof = prove({"a": pin("a")}, [warm_up, steady, Window(False, steps_per_second, 1.0)])
        verdict = Verdict("train.py", "NVIDIA H100", "faster", proof=proof)
        assert proof.busy == pytest.approx(steps_per_second * 500e-6) and verdict.host_bound is bound
        assert verdict.findings[0].startswith("GPU time falls by 10.0% (95% interval 9.8% to 10.2%)")
        assert "80% of the GPU time cannot be tuned: cuBLAS 60%, cuDNN 20%." in verdict.findings


def test_no_pin_is_dropped_without_a_trace_or_for_a_goal_that_is_not_time():
    assert prove({"a": pin("a")}, []).pins[0].outcome == "unproven"
    proof = prove({"a": pin("a")}, [traced({"a": (100, 120)}, 50, noise=0)], may_drop=False)
    assert proof.pins[0].outcome == "unproven" and proof.triton_time.saved[0] == pytest.approx(-0.2)


def test_a_long_name_keeps_its_row_short_and_its_end():
    name = "triton_red_fused_" + "_native_batch_norm_legit_functional" * 9 + "-a1b2c3"
    (row,) = Verdict("p", "g", proof=prove({"a": pin(name)}, [traced({"a": (100, 50)}, 9)])).rows
    assert len("  ".join(row)) < 100 and row[5].endswith("-a1b2c3")


class Card:
    """A stream that runs what is queued at once, or keeps it for a graph."""

    def __init__(self):
        self.ran, self.graph = [], None
        card = self

        class Graph:
            def capture_begin(self):
                card.graph = self.nodes = []

            def capture_end(self):
                card.graph = None

            def replay(self):
                card.ran += self.nodes

        self.Graph = Graph

    def queue(self, activity):
        (self.ran if self.graph is None else self.graph).append(activity)

    def capturing(self):
        return self.graph is not None

    def mark(self):
        self.queue(MARKER)

    def synchronize(self):
        assert self.graph is None

    def start(self):
        self.ran = []

    def stop(self):
        self.synchronize()
        return self.ran


@contextmanager
def tracing(card, folder, found):
    folder.mkdir()
    windows = Windows(card, EventLog(folder))
    follow_graphs(card.Graph, windows.begin_graph, windows.end_graph, windows.replay)
    yield windows
    windows.close()
    found += [event for event, _ in read_events(folder)]


def test_a_graph_is_timed_with_one_config_in_each_of_two_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(windows_module, "_WINDOW_S", 0)  # a window would end at every launch, even in a capture
    events = []
    for reverse in (False, True):
        with tracing(card := Card(), tmp_path / str(reverse), events) as windows:
            (graph := card.Graph()).capture_begin()
            card.queue(GEMM)
            with windows.span() as span:
                span.mark = Mark("a", next(turns("a", reverse)), span.in_graph)
                card.queue(("kernel", 80.0 if span.mark.pinned else 100.0, STREAM))
            graph.capture_end()
            for _ in range(10):
                graph.replay()
        found = [Window(**event["window"]) for event in events]
        assert needs_second_run(found)
        proof = prove({"a": pin("a")}, found)
        assert proof.pins[0].outcome == ("proven" if reverse else "dropped")
    assert proof.gpu_time.saved == pytest.approx((20 / 400, 18 / 400, 22 / 400))


def test_the_program_goes_on_if_the_profiler_fails(tmp_path):
    card, events = Card(), []
    card.start = lambda: 1 / 0
    with tracing(card, tmp_path / "session", events) as windows, windows.span() as span:
        assert not span.timed
    assert ["ZeroDivisionError" in event["trace_error"] for event in events] == [True]


def test_a_replay_that_is_interrupted_at_the_end_is_no_error(tmp_path):
    card, events = Card(), []
    with tracing(card, tmp_path / "session", events) as windows:
        with windows.span():
            card.queue(GEMM)
        with pytest.raises(KeyboardInterrupt), windows.span():
            raise KeyboardInterrupt
    assert not any("trace_error" in event for event in events)


@pytest.mark.parametrize("more", range(1, 5))
def test_a_graph_is_reversed_however_many_launches_came_before_it(tmp_path, monkeypatch, more):
    monkeypatch.setattr(prover_module, "InterpreterTracer", Card)
    held = []
    for reverse, launches in (False, 2), (True, 2 + more):
        prover = Prover(tmp_path, ["a-0"], reverse, folders=[])
        card = prover._windows._tracer
        route = prover.serve(SimpleNamespace(source="a"), "0", lambda *_: True, lambda *_: False)
        for _ in range(launches):
            route((), {})
        prover._windows.begin_graph(graph := card.Graph())
        graph.capture_begin()
        held.append([route((), {}) for _ in range(6)])
        graph.capture_end()
    assert held[0] == [not pinned for pinned in held[1]]


def test_launches_between_the_traces_are_counted_once_and_open_no_span(tmp_path, monkeypatch):
    monkeypatch.setattr(prover_module, "InterpreterTracer", Card)
    monkeypatch.setattr(windows_module, "_WINDOW_S", 1e9)
    prover = Prover(tmp_path, ["a-0"], False, folders=[])
    route = prover._marked(prover.serve(SimpleNamespace(source="a"), "0", lambda *_: "pin", lambda *_: "author's"))
    route((), {})
    windows = prover._windows
    windows._window = Window(False)
    with monkeypatch.context() as patch:
        patch.setattr(windows, "span", pytest.fail)
        assert [route((), {}) for _ in range(3)] == ["author's"] * 3 and windows._window.launches == 3
    monkeypatch.setattr(windows_module, "_WINDOW_S", 0)
    route((), {})
    assert windows._window.traced


def test_a_host_function_whose_author_won_counts_as_tritons_time(bench, tmp_path):
    x = torch.randn(64)
    bench.pin(bench.capture(lambda: scale(x), launches_only=False)["scale"])
    pins = {"folders": [*map(str, pin_folders())], "compared": [], "reverse": False}
    with bench.hooked(tmp_path / "proof", pins=pins, proof=True) as events:
        for _ in range(3):
            scale(x)
        hooks._handlers[0]._windows.close()
    windows = [Window(**event["window"]) for event, _ in events if "window" in event]
    assert sum(window.launches for window in windows) == 2 and all(window.triton_us for window in windows)


def test_a_capture_counts_the_replays_of_a_graph(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Card().Graph)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def program():
        scale_kernel[(1,)](x := torch.randn(16), torch.empty(16), 16, BLOCK=16)
        scale(x)
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        scale(x)
        graph.capture_end()
        for _ in range(10):
            graph.replay()

    found = bench.capture(program, launches_only=False)
    assert [call.count for call in found["scale"].launches] == [12]
    assert sorted(launch.count for launch in found["scale_kernel"].launches) == [1, 12]


def test_the_end_of_a_last_step_does_not_stand_for_the_program():
    warm_up = replace(traced({"a": (100, 50)}, 10, noise=0), warm_up=True)
    proof = prove({"a": pin("a")}, [warm_up, replace(traced({"b": (9, 9)}, 1), seconds=0.005)])
    assert proof.warm_up and proof.pins[0].launches == 10 and proof.gpu_time.saved_us == pytest.approx(500)


def test_the_conclusion_does_not_contradict_the_pins():
    (won,) = prove({"a": pin("a")}, [replace(traced({"a": (100, 50)}, 9), warm_up=True), traced({"b": (9, 9)}, 9)]).pins
    assert "warm-up" in Verdict("p", "g", "unproven", proof=Proof([won])).findings[0]
    assert "no kernel could be tuned" in Verdict("p", "g", search={"shapes": 2, "failed": 2}).findings[0]


def test_an_autotuner_inside_a_host_function_is_judged_by_its_fastest_config(bench):
    found = bench.capture(lambda: double(torch.randn(4, 16)), launches_only=False, autotune=False)
    assert "its autotuner did not run" in found["double"].launches[0].reason
    (launch,) = (kernel := found["double_kernel"]).recorded
    (first, fastest), task = launch.recording.authors, Task(kernel.name, INTERPRETER.name, launch.dtype, launch.shape)
    state = TaskState(SimpleNamespace(task=task, default=first, first=[first, fastest]))
    for config, us in (first, 900.0), (fastest, 102.0), (winner := fastest | {"num_warps": 2}, 100.0):
        state.add(config, Measurement("ok", latency_us=us))
    state.conclude(result := Result(task, "ok", winner, latency_us=100.0, default_us=900.0))
    origin = Origin(kernel.identity, str(bench.folder), kernel.source, "", "cpu", "interpreter", "", "", "")
    PinWriter(SimpleNamespace(origin=origin, name=kernel.name), [state], pytest.fail).save(result)
    pins = ProgramPins(read_capture(bench.folder), INTERPRETER.name)
    assert [(each.authors, each.search_gain) for each in pins.compared.values()] == [(fastest, 1.02)]
    pins.drop_all()
    assert "no longer waits for 1 autotuner." in Verdict("p", "g", autotuners_pinned=pins.autotuners).findings[1]
