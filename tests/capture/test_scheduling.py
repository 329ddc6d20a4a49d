"""The order and the budgets of a capture's kernels, and dropping their pins."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tuner.api.capture_queue import CaptureQueue, headroom
from tuner.api.program_pins import ProgramPins
from tuner.bench.device_group import Limits
from tuner.capture.pin.files import Pins, pin_files, pins_of, save_pin, store_folder
from tuner.capture.pin.nearby import Nearby
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import INDUCTOR, Capture, CapturedKernel, Launch, Recording, View, write_capture
from tuner.search.loop import Budget

GBPS, BYTES = 3000.0, 300_000_000  # a copy takes 100 us
AUTHORS, OTHER = {"XBLOCK": 128}, {"XBLOCK": 512}


def kernel(name, time_us, count=1, module=INDUCTOR, authors=(AUTHORS,), ids="0"):
    views = {"x": View(0, "float16", [BYTES // 2], [1], 0), "repeated": View(1, "float16", [BYTES], [0], 0)}
    recording = Recording("0", [("1", BYTES), ("2", 2)], views, AUTHORS, list(authors), {})
    launches = [Launch({"id": id}, "float16", count, time_us, recording) for id in ids]
    return CapturedKernel(name, module, f"source_{name}", launches)


@pytest.fixture
def queue(tmp_path):
    def make(kernels, budget, limits, may_skip=True):
        write_capture(tmp_path, Capture("3", [], kernels))
        origin, space = SimpleNamespace(file=str(tmp_path)), SimpleNamespace(values=AUTHORS)
        descriptions = [SimpleNamespace(name=k.name, target=k.name, origin=origin, space=space) for k in kernels]
        workloads = [SimpleNamespace(description=d, tasks=[Task(d.name, "", "", {"id": "0"})]) for d in descriptions]
        return CaptureQueue(workloads, budget, limits, may_skip)

    return make


@pytest.mark.parametrize(("time_us", "expected"), [(103, 0.01), (128, 0.2), (1000, 0.5), (90, 0.01), (10, 0.5)])
def test_headroom_is_the_distance_from_a_copy_unless_the_launch_reads_less(time_us, expected):
    assert headroom(kernel("k", time_us).launches[0], GBPS) == pytest.approx(expected)


def test_a_tensor_that_is_read_and_written_counts_twice():
    (launch,) = kernel("k", 253).launches
    launch.recording.views["in_out_ptr0"] = launch.recording.views.pop("x")
    assert headroom(launch, GBPS) == pytest.approx(0.2)


def test_a_kernel_that_hardly_outlasts_the_timer_comes_late_however_often_it_runs(queue):
    tiny, large = kernel("tiny", 3.3, count=53), kernel("large", 128)
    tiny.launches[0].recording.views.pop("x")
    assert [index for index, _, _ in queue([tiny, large], Budget(), Limits(1, gbps=GBPS)).lane()] == [1, 0]


@pytest.mark.parametrize(("may_skip", "gated"), [(True, [False, True]), (False, [True, True])])
def test_the_authors_config_skips_the_full_gate_only_if_it_will_not_be_pinned(queue, may_skip, gated):
    kernels = [kernel("a", 900), kernel("b", 700, module="fla", authors=[AUTHORS, OTHER])]
    assert [budget.gates_default for _, _, budget in queue(kernels, Budget(), Limits(1), may_skip).lane()] == gated


def test_time_goes_where_most_can_be_won_and_a_kernel_at_copy_speed_gets_few_trials(queue):
    kernels = [kernel("copy", 103, count=50), kernel("small", 203), kernel("large", 203, count=16)]
    now = time.monotonic()
    found = queue(kernels, Budget(deadline=now + 100), Limits(1, gbps=GBPS))
    taken = [(kernels[index].name, budget) for index, _, budget in found.lane()]
    assert [(name, budget.trials) for name, budget in taken] == [("large", None), ("small", None), ("copy", 8)]
    assert taken[0][1].deadline - now == pytest.approx(100 * 40 / (40 + 10 + 7.1), abs=2)
    exact = queue(kernels, Budget(trials=50), Limits(1, gbps=GBPS), may_skip=False)
    assert [budget.trials for _, _, budget in exact.lane()] == [50] * 3


@pytest.mark.parametrize(("may_skip", "expected"), [(True, [0, 2]), (False, [0, 1, 2])])
def test_after_the_deadline_only_kernels_with_an_autotuner_are_searched(queue, may_skip, expected):
    kernels = [kernel("a", 900), kernel("b", 800), kernel("c", 700, module="fla", authors=[AUTHORS, OTHER])]
    late = queue(kernels, Budget(deadline=time.monotonic() - 1), Limits(1), may_skip)
    assert [index for index, _, _ in late.lane()] == expected


def test_kernels_wait_until_their_tensors_fit_on_the_card(queue):
    found = queue([kernel(name, 200) for name in "abc"], Budget(), Limits(7, memory_bytes=30 * BYTES))
    lanes, taken = [found.lane() for _ in range(found.lanes)], []
    assert [next(lane)[0] for lane in lanes[:2]] == [0, 1]
    (third := threading.Thread(target=lambda: taken.append(next(lanes[2])[0]))).start()
    third.join(0.2)
    assert not taken
    lanes[0].close()
    third.join(60)
    assert taken == [2]


def test_a_winner_is_tried_first_on_kernels_of_its_kind(queue):
    kernels = [kernel("triton_poi_a", 900), kernel("triton_red_b", 800), kernel("triton_poi_c", 700)]
    found, offered = queue(kernels, Budget(), Limits(1)), []
    for index, first, _ in found.lane():
        offered.append(first)
        found.learn(index, [Result(Task("", "", "", {}), "ok", OTHER, 1.0, 2.0)])
    assert offered == [[], [], [OTHER]]


def test_a_dropped_pin_leaves_the_authors_config_only_where_that_is_of_use():
    kernels = [kernel("lost", 1), kernel("mixed", 1, ids="01"), kernel("tuned", 1, 1, "fla", [AUTHORS, OTHER])]
    for each in kernels:
        for launch in each.launches:
            result = Result(Task(each.name, "gpu", "float16", launch.shape), "ok", OTHER, 1.0, 2.0)
            origin = Origin(each.identity, "", each.source, "", "cpu", "cold", "", "", "")
            save_pin(origin, result, pytest.fail, Nearby(authors=[AUTHORS]))
    pins = ProgramPins(Capture("3", [], kernels), "gpu")
    assert [pin.search_gain for pin in pins.compared.values()] == [2.0] * 4
    pins.keep_only(replace(pin, outcome="dropped") for pin in pins.compared.values() if pin.shape["id"] == "0")
    left = [pins_of([store_folder()], each.name, each.source, "gpu") for each in kernels]
    assert left == [{}, {"0": AUTHORS, "1": OTHER}, {"0": AUTHORS}]
    assert Pins(pin_files([store_folder()], "gpu", "lost"), kernels[0].source).were_searched
