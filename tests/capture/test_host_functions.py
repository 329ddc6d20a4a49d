"""A host function's tiles are found, gated and pinned, and its constants with a meaning stay."""

import os
from functools import partial

import pytest
import torch
import torch.utils.checkpoint

from tuner.capture.pin.files import save_pin
from tuner.capture.replay.template import Captured
from tuner.core.errors import TunerError
from tuner.core.gpu import INTERPRETER
from tuner.core.result import Origin, Result
from tuner.core.space import serves
from tuner.core.task import Task
from tuner.gate.case import Case
from tuner.gate.full import full_gate
from tuner.workload.capture_target import capture_jobs

from . import hosts
from .conftest import CPU
from .hosts import N, data, ints


class Recorded:
    """One call of a host function, captured and loaded as a search loads it."""

    def __init__(self, bench, name, program):
        self.unit = bench.capture(program, launches_only=False)[name]
        (self.launch,) = self.unit.launches
        assert self.launch.reason is None
        self.call, self.dtype = self.launch.call, getattr(torch, self.launch.dtype)
        self.template = Captured(bench.folder, name).template
        self.default = self.template.default_for(self.launch.shape, self.dtype, INTERPRETER)

    def verdict(self, changes, whole=False):
        call, shape = partial(self.template.function, config=self.default | changes), self.launch.shape
        if whole:
            return full_gate(self.template, shape, self.dtype, CPU, call, 0, [])
        return Case(self.template, shape, self.dtype, CPU, 0).check(call)


LAYER = hosts.Layer()
FREE = {
    "local": (hosts.local, "page_size"),
    "literal": (hosts.literal, "BLOCK"),
    "module_constant": (hosts.module_constant, "GROUP_SIZE"),
    "constant_in_lambda": (hosts.constant_in_lambda, "GROUP_SIZE"),
    "config_dict": (hosts.config_dict, "SETTINGS.BLOCK"),
    "from_helper": (hosts.from_helper, "_tiling.side"),
    "from_cached_helper": (hosts.from_cached_helper, "_tiling.side"),
    "default_argument": (hosts.default_argument, "width"),
    "single_config": (hosts.single_config, "BLOCK"),
    "Layer.forward": (LAYER, "self.width"),
    "Square.backward": (hosts.gradient_of_square, "width"),
    "custom_op": (hosts.custom_op, "width"),
    "closure": (hosts.make_and_call, "width"),
    "with_dropout": (hosts.with_dropout, "width"),
    "partly_written": (lambda x: hosts.partly_written(x)[0], "width"),
}


@pytest.mark.parametrize("name", FREE)
def test_a_free_tile_is_found_passes_the_gate_and_is_pinned(bench, name):
    function, tile = FREE[name]  # held from before the capture and the pin, as after `from library import function`
    recorded = Recorded(bench, name, lambda: function(data()))
    assert recorded.call.tiles == [tile]
    assert serves(
        recorded.template.space, recorded.default | {tile: 128}, "float32", INTERPRETER, recorded.launch.shape
    )
    assert recorded.verdict({tile: 128}, whole=name == "partly_written").ok

    def program():
        for x in (data(), data(), data(N + 16 * (function is not LAYER))):
            torch.testing.assert_close(function(x), 2 * x)

    bench.pin(recorded.unit, **{tile: 128})
    hosts.SEEN.clear()
    outcomes = bench.run(program)
    assert [128, 128, 128 if function is LAYER else 16] == hosts.SEEN
    assert outcomes["hit"] == hosts.SEEN.count(128)
    assert (hosts.GROUP_SIZE, hosts.SETTINGS["BLOCK"], LAYER.width) == (16, 16, 16)


def test_a_kernel_may_be_defined_inside_its_pinned_host_function(bench):
    recorded = Recorded(bench, "with_its_kernel_inside", lambda: hosts.with_its_kernel_inside(data()))
    assert recorded.verdict({"GROUP_SIZE": 128}).ok
    bench.pin(recorded.unit, GROUP_SIZE=128)
    assert bench.run(lambda: torch.testing.assert_close(hosts.with_its_kernel_inside(x := data()), 2 * x)) == {"hit": 1}


def test_partial_sums_follow_their_tile_and_each_launch_has_its_own(bench):
    recorded = Recorded(bench, "two_launches", lambda: hosts.two_launches(data()))
    assert list(recorded.default) == ["block__1", "_sums.num_warps", "_looped_sum.num_warps"]
    assert recorded.verdict({"block__1": 64, "_sums.num_warps": 1}, whole=True).ok
    assert recorded.verdict({"block__1": 4}).ok


def test_a_tile_that_is_passed_to_a_launcher_belongs_to_the_function_that_chose_it(bench):
    recorded = Recorded(bench, "through_a_launcher", lambda: [hosts.through_a_launcher(data()) for _ in range(2)])
    assert searched(bench) == ["through_a_launcher"]
    assert recorded.verdict({"width": 64}, whole=True).ok


ROW, SHORT = torch.arange(N, dtype=torch.int32), ints(12)
MEANINGFUL = {
    "group_size": (lambda: hosts.group_size(data()), "of shape [4]"),
    "callers_partial_sums": (lambda: hosts.callers_partial_sums(data(), torch.zeros(N)), "parts["),
    "padded_rows": (lambda: hosts.padded_rows(data()), "strides [160, 1]"),
    "Chunked.forward": (lambda: hosts.Chunked.apply(data().requires_grad_()), "ctx.to_save[0]"),
    "Cache.fill": (lambda: hosts.Cache().fill(data()), "self.layout.page is 32"),
    "in_global": (lambda: hosts.in_global(data()), "the global LAST is '32'"),
    "in_global_list": (lambda: hosts.in_global_list(data()), "PAGES"),
    "in_global_array": (lambda: hosts.in_global_array(data()), "SIZES"),
    "on_result": (lambda: hosts.on_result(data()), "the result.page is 32"),
    "in_returned_closure": (lambda: hosts.in_returned_closure(data()), "BLOCK[0] is 32"),
}


@pytest.mark.parametrize("name", MEANINGFUL)
def test_the_gate_refuses_another_value_of_a_constant_that_outlives_the_call(bench, name):
    program, reason = MEANINGFUL[name]
    bench.folder.mkdir()
    (bench.folder / f"{name}.toml").write_text("[values]\nBLOCK = [16, 32]")  # some would be no candidate
    recorded = Recorded(bench, name, program)
    assert recorded.verdict({"num_warps": 2}).ok
    verdict = recorded.verdict({"BLOCK": 2 * recorded.default["BLOCK"]})
    assert verdict.status == "wrong"
    assert reason in verdict.reason


# On these data every value gives the same results.
HIDDEN = {
    "page_size": (lambda: hosts.page_size(data(), ROW), "a tile's number, in tl.load(table"),
    "block_mask": (
        lambda: hosts.block_mask(data(), torch.ones(N, dtype=torch.int8)),
        "a tile's number, in tl.load(keep",
    ),
    "limit": (lambda: hosts.limit(ROW % 2), "loaded values that are counted in tiles"),
    "ring_buffer": (lambda: hosts.ring_buffer(data(), ints(3), data(1)), "loaded values that are counted in tiles"),
    "where_a_split_starts": (
        lambda: hosts.where_a_split_starts(data(), ints(1)),
        "loaded values that are counted in tiles",
    ),
    "chunk_longer_than_the_data": (lambda: hosts.chunk_longer_than_the_data(data(), SHORT), "a scan that starts anew"),
    "Cache.fill_now_and_then": (lambda: hosts.Cache().fill_now_and_then(data()), "it is stored in self.step"),
    "in_another_branch": (lambda: hosts.in_another_branch(data(), ints(N)), "a branch that only other data takes"),
    "slots_on_the_host": (lambda: hosts.slots_on_the_host(data(), ints(3)), "in positions.long() % BLOCK"),
    "slot_of_a_later_call": (lambda: hosts.slot_of_a_later_call(data()), "in y[STEP % BLOCK]"),
    "returned": (lambda: hosts.returned(data()), "it is returned"),
    "longest_row": (lambda: hosts.longest_row(data(), SHORT), None),
    "iterations": (lambda: hosts.iterations(data(2)), None),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_constant_that_matters_only_on_other_data_is_no_candidate(bench, name):
    program, reason = HIDDEN[name]
    recorded = Recorded(bench, name, program)
    assert recorded.call.tiles == []
    assert "BLOCK" not in recorded.default
    assert reason in recorded.call.kept["BLOCK"] if reason else not recorded.call.kept
    assert searched(bench) == list(bench.capture(program))  # its launches, as before


def searched(bench, launches_only=False):
    return [job.target.rpartition(":")[2] for job in capture_jobs(bench.folder, None, "cpu", [], [], launches_only)]


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("writes_a_file", lambda: (data(), os.devnull), "it changes a file"),
        ("fills_a_cached_buffer", lambda: (data(),), "the tensor parts of _sums outlives the call"),
        ("takes_a_lock", lambda: (data(), LAYER), "it uses a lock, which cannot be copied"),
        ("makes_its_own_data", tuple, "it is passed no tensor"),
    ],
)
def test_a_function_that_cannot_be_run_again_falls_back_to_its_launches(bench, name, arguments, reason):
    units = bench.capture(lambda: getattr(hosts, name)(*arguments()), launches_only=False)
    assert reason in units.pop(name).launches[0].reason
    assert searched(bench) == list(units)


WRITES_AT_EXIT = """
import os, sys

class Log:
    def __del__(self, open=os.open, flags=os.O_CREAT | os.O_WRONLY):
        open("last.log", flags)

os.log = Log()
from tuner.capture.record.effects import noting_effects
with noting_effects(None):
    pass
sys.kept = dict(sys.modules)  # Python clears the modules that are still in use at exit, the newest first
"""


def test_a_program_can_still_write_a_file_while_python_exits(python, tmp_path):
    assert python("-c", WRITES_AT_EXIT).stderr == ""
    assert (tmp_path / "last.log").exists()


def test_a_launch_is_searched_too_unless_a_pin_of_its_function_serves_it(bench):
    bench.capture(lambda: hosts.local(data()), launches_only=False)
    assert (searched(bench), searched(bench, launches_only=True)) == (["local"], ["_scale"])
    (bench.folder / "_scale.toml").write_text("[values]\nnum_warps = [1, 2]")
    assert searched(bench) == ["_scale"]
    (bench.folder / "_scale.toml").unlink()
    bench.capture(lambda: (hosts.local(data()), hosts.returned(data())), launches_only=False)
    assert sorted(searched(bench)) == ["_scale", "local"]


def test_a_space_file_adds_removes_and_widens(bench):
    recorded = Recorded(bench, "two_launches", lambda: hosts.two_launches(data()))
    file = bench.folder / "two_launches.toml"
    file.write_text(
        'rules = ["block__2 <= 8 * _looped_sum.num_warps"]\n'
        "[values]\nblock__1 = [2, 1024]\nblock__2 = [4, 64]\n_sums.num_warps = []"
    )
    template = Captured(bench.folder, "two_launches").template
    assert dict(template.space.values) == {
        "block__1": (2, 1024),
        "block__2": (4, 64),
        "_looped_sum.num_warps": (1, 2, 4, 8, 16, 32),
    }
    config = {"block__1": 1024, "block__2": 64, "_looped_sum.num_warps": 8}
    allowed = partial(serves, template.space, dtype="float32", gpu=INTERPRETER, shape=recorded.launch.shape)
    assert allowed(config=config)
    assert not allowed(config=config | {"_looped_sum.num_warps": 4})
    file.write_text("[values]\nblok__1 = [2]")
    with pytest.raises(TunerError, match=r"two_launches has no parameter blok__1.*block__1"):
        Captured(bench.folder, "two_launches")


def test_a_pin_holds_only_while_what_the_function_reads_does(bench, monkeypatch):
    recorded = Recorded(bench, "module_constant", lambda: hosts.module_constant(data()))
    bench.pin(recorded.unit, GROUP_SIZE=64)

    def program():
        hosts.module_constant(data())
        monkeypatch.setattr(hosts, "GROUP_SIZE", 32)
        hosts.module_constant(data())

    hosts.SEEN.clear()
    bench.run(program)
    assert hosts.SEEN == [64, 32]


def test_a_pin_does_not_serve_a_call_whose_arguments_alias_in_another_way(bench):
    bench.pin(Recorded(bench, "into", lambda: hosts.into(data(), data())).unit, width=64)
    x = data()
    hosts.SEEN.clear()
    bench.run(lambda: (hosts.into(x, data()), hosts.into(x, x)))
    assert hosts.SEEN == [64, 16]


def test_a_pin_does_not_serve_a_call_whose_arguments_overlap_in_part(bench):
    bench.pin(Recorded(bench, "into", lambda: hosts.into(data(), data())).unit, width=64)
    x = data(2 * N)
    hosts.SEEN.clear()
    bench.run(lambda: [hosts.into(x[:N], x[start : start + N]) for start in (N, N - 4, 16)])
    assert hosts.SEEN == [64, 16, 16]


def test_a_pin_that_fails_gives_way_to_the_function_as_written(bench):
    bench.pin(Recorded(bench, "local", lambda: hosts.local(data())).unit, page_size=48)
    x = data()
    outcomes = bench.run(lambda: [torch.testing.assert_close(hosts.local(x), 2 * x) for _ in range(2)])
    assert [count for outcome, count in outcomes.items() if "its pin page_size=48" in outcome] == [2]
    assert not outcomes["hit"]


def test_torch_compile_traces_an_intercepted_function_as_it_is_written(bench):
    def program():
        assert "__tuner_entry__" in hosts.on_any_device.__code__.co_names
        x = data()
        assert torch.equal(torch.compile(hosts.on_any_device, backend="eager", fullgraph=True)(x), 2 * x)

    assert not bench.capture(program, launches_only=False)


def test_a_timed_run_does_not_wait_for_a_value_and_a_gated_one_does(bench, monkeypatch):
    recorded = Recorded(bench, "waits_for_a_length", lambda: hosts.waits_for_a_length(data(), ints(N)))
    case = Case(recorded.template, recorded.launch.shape, torch.float32, CPU, 0)
    call, reads, item = partial(recorded.template.function, config=recorded.default), [], torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, "item", lambda tensor: reads.append(tensor.dtype) or item(tensor))
    call(*case.arguments[0])
    assert not reads
    assert case.check(call).ok
    assert reads == [torch.int32]


def test_a_function_whose_winners_are_as_written_is_intercepted_only_once(bench):
    unit = Recorded(bench, "local", lambda: hosts.local(data())).unit
    origin = Origin(unit.identity, "", unit.source, "", "cpu", "interpreter", "", "", "")
    task = Task(unit.name, INTERPRETER.name, "float32", unit.launches[0].shape)
    save_pin(origin, Result(task, "ok", unit.launches[0].recording.default, latency_us=5.0, default_us=5.0), print)
    written = hosts.local.__code__

    def program():
        hosts.local(data())
        assert hosts.local.__code__ is written
        hosts.local(data())

    assert bench.run(program) == {"hit": 2}
