"""The ways in which other people wrap and launch their kernels."""

import json
import shutil
import sys
import threading
from collections import Counter
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.api.scheduling import disagreements
from tuner.bench.cards import choose_card
from tuner.bench.problems import load_workload
from tuner.bench.workers.describer import Describer
from tuner.capture.pin.files import clear_pins, store_folder
from tuner.capture.pin.report import NO_GAIN, Miss, PinReport
from tuner.capture.spaces import Traits, triton_space
from tuner.core.errors import TunerError
from tuner.core.result import Rejection, Result
from tuner.formats.capture import DATA, INDEX, read_capture
from tuner.gate.case import Case
from tuner.workload.targets import read_plan

FACTOR = tl.constexpr(3)
helpers = ModuleType("no_such_module")  # a worker could not import it


@triton.jit
def _tripled(values):
    return values * FACTOR


helpers.tripled = _tripled


@triton.jit
def scale(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False, COPY: tl.constexpr = False):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, mask=(places < n) | EVEN)
    tl.store(y + places, values if COPY else helpers.tripled(values), mask=(places < n) | EVEN)


def configs(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def launch(kernel, n=96, **constants):
    x, y = torch.randn(n), torch.empty(n)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, n, **constants)
    assert torch.equal(y, 3 * x)


class Cached(Autotuner):
    """As FLA has it."""

    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


def test_heuristics_on_both_sides_of_a_subclassed_autotuner(bench):
    inner = triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})(scale)
    autotuner = Cached(inner, inner.arg_names, configs(32, 64), ["n"], None, None)
    kernel = triton.heuristics({"COPY": lambda given: given["n"] < 0})(autotuner)
    verdict = bench.judge(lambda: launch(kernel))
    assert verdict(BLOCK=128).ok  # which it is only if EVEN follows the block
    bench.pin(bench.capture(lambda: launch(kernel))["scale"], BLOCK=128)
    autotuner.cache.clear()
    assert bench.run(lambda: [launch(kernel), launch(kernel)]) == {"hit": 2}
    assert (autotuner.best_config.kwargs, autotuner.cache) == ({"BLOCK": 128}, {})
    assert bench.run(lambda: launch(kernel, 95)) == {"shapes that were not tuned": 1}
    assert (autotuner.best_config.kwargs, autotuner.cache) == ({"BLOCK": 64}, {})


def test_a_pruner_is_a_rule_and_the_author_s_configs_go_first(bench):
    def dividing(offered, named, **_):
        return [config for config in offered if named["n"] % config.kwargs["BLOCK"] == 0]

    kernel = triton.autotune(configs(16, 32, 64), ["n"], prune_configs_by={"early_config_prune": dividing})(scale)
    bench.capture(lambda: launch(kernel))
    describer = Describer(card := choose_card("cpu"))
    pool = SimpleNamespace(card=card, on_card=False, ask=lambda name, *args: getattr(describer, name)(*args))
    workload = load_workload(pool, *read_plan(str(bench.folder), "cpu", [], None, []).jobs)
    (problem,) = workload.problems
    assert problem.domain.values["BLOCK"] == (8, 16, 32)
    assert [config["BLOCK"] for config in problem.first] == [16, 32]
    rejected = [Rejection(config, "wrong", "") for config in (problem.first[1], problem.default | {"BLOCK": 8})]
    (warning,) = disagreements(workload, [Result(problem.task, "ok", rejected=rejected)])
    assert "1 of the author's configs give other results" in warning


@triton.jit
def negate(source, target, BLOCK: tl.constexpr):
    target.store([tl.program_id(0) * BLOCK], -source.load([tl.program_id(0) * BLOCK]))


def test_a_pruner_s_enumeration_needs_no_import_of_its_library(bench, monkeypatch):
    library = ModuleType("gone_library")
    monkeypatch.setitem(sys.modules, library.__name__, library)
    exec(
        "import enum\nclass Limit(enum.Enum):\n    BLOCK = 32\n"
        "def prune(configs, named, **_): return [c for c in configs if c.kwargs['BLOCK'] <= Limit.BLOCK.value]",
        vars(library),
    )
    kernel = triton.autotune(configs(16, 32, 64), ["n"], {"early_config_prune": library.prune})(scale)
    bench.capture(lambda: launch(kernel), autotune=False)
    monkeypatch.delitem(sys.modules, library.__name__)
    template = bench.template()
    default = template.default(template.shapes[0]["id"])
    kept = template.prune([default | {"BLOCK": size} for size in (8, 128)], template.shapes[0]["id"])
    assert [config["BLOCK"] for config in kept] == [8]


def test_an_autotuner_that_times_nothing_takes_a_config_that_compiles_quickly(bench):
    listed = [triton.Config({"BLOCK": 16 * warps}, num_warps=warps) for warps in (2, 8, 16)]
    (kernel,) = bench.capture(lambda: launch(triton.autotune(listed, ["n"])(scale)), autotune=False).values()
    assert kernel.recorded[0].recording.default["num_warps"] == 8


def test_inputs_that_a_case_holds_are_not_read_again(bench):
    template = bench.template(lambda: [launch(scale, n, BLOCK=32) for n in (32, 64, 96, 128)])
    cases = [Case(template, shape, torch.float32, torch.device("cpu"), 0) for shape in template.shapes]
    shutil.rmtree(bench.folder / DATA)
    again = Case(template, template.shapes[0], torch.float32, torch.device("cpu"), 1)
    assert len(cases) == 4 and again.check(partial(template.function, config=template.default(again.shape["id"]))).ok


def test_a_config_s_hook_shapes_descriptors_for_a_new_block(bench):
    def set_blocks(given):
        given["source"].block_shape = given["target"].block_shape = [given["BLOCK"]]

    kernel = triton.autotune(configs(16, 32, pre_hook=set_blocks), [])(negate)
    x, y = torch.randn(128), torch.empty(128)
    descriptors = [TensorDescriptor.from_tensor(tensor, [4]) for tensor in (x, y)]

    def program():
        y.zero_()
        kernel[lambda meta: (128 // meta["BLOCK"],)](*descriptors)
        assert torch.equal(y, -x)

    assert bench.judge(program)(BLOCK=64).ok
    bench.pin(bench.capture(program)["negate"], BLOCK=64)
    assert bench.run(lambda: [program(), program()]) == {"hit": 2}
    assert descriptors[0].block_shape == [64]


def test_only_what_the_author_varies_is_widened():
    authors = [
        {"BLOCK": 32, "CHUNK": 64, "ODD": 3, "num_stages": 3},
        {"BLOCK": 64, "CHUNK": 64, "ODD": 4, "num_stages": 3},
    ]
    plain = triton_space(authors, Traits.of(["def f():  # for a dot(\n  pass"])).values
    assert plain == {"BLOCK": [16, 32, 64, 128], "CHUNK": [64], "ODD": [3, 4], "num_stages": [3]}
    product = Traits.of(["def f():\n  for k in range(n):\n    tl.dot(a, b)"])
    space = triton_space([{"K": size, "num_warps": 4, "num_stages": 3} for size in (16, 32)], product)
    assert space.values == {"K": [16, 32, 64], "num_warps": [1, 2, 4, 8, 16], "num_stages": [1, 2, 3, 4, 5]}
    assert space.rules == ["K <= 16.0 * num_warps"]


def test_a_plain_kernel_varies_launch_options_until_a_file_says_more(bench):
    def program():
        x, y = torch.randn(96), torch.empty(96)
        scale[(1,)](x, y, 96, 128, num_warps=2)
        assert torch.equal(y[:64], 3 * x[:64])
        return torch.equal(y, 3 * x)

    assert bench.template(program).space.values.keys() == {"num_warps", "num_stages", "maxnreg"}
    space = bench.folder / "scale.toml"
    space.write_text('rules = ["BLOCK >= 64"]\n[values]\nBLOCK = [64, 256]\nnum_warps = [8]\n')
    values, verdict = bench.template().space.values, bench.judge(program)
    assert (values["BLOCK"], values["num_warps"]) == ((64, 256), (8,))
    assert (verdict().ok, verdict(BLOCK=256).ok, verdict(BLOCK=64).ok) == (True, True, False)
    bench.pin(bench.capture(program)["scale"], BLOCK=64)
    whole = []
    assert (bench.run(lambda: whole.append(program())), whole) == ({"hit": 1}, [False])
    space.write_text("[values]\nBLOK = [64]\n")
    with pytest.raises(TunerError, match="scale has no parameter BLOK; did you mean BLOCK"):
        bench.template()


def test_a_count_that_changes_with_each_step_is_no_new_shape_for_a_plain_kernel(bench):
    def program():
        for n in (91, 92, 93):
            scale[(1,)](torch.randn(96), torch.empty(96), n, BLOCK=128)

    (launched,) = bench.capture(program)["scale"].launches
    assert launched.count == 3


def times(factor):
    constant = tl.constexpr(factor)

    @triton.jit
    def multiply(x):
        tl.store(x, tl.load(x) * constant)

    return multiply


def test_namesakes_stay_apart_and_an_edit_falls_back(bench, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "constant", None, raising=False)
    x = torch.ones(1)

    def program(*factors):
        for factor in factors:
            sys.modules[__name__].constant = tl.constexpr(factor)  # the interpreter knows no closures
            times(factor)[(1,)](x)

    kernels = bench.capture(lambda: program(2, 5, 5))
    assert sorted(kernel.launches[0].count for kernel in kernels.values()) == [1, 2]
    assert all(name == f"multiply-{kernel.source[:6]}" for name, kernel in kernels.items())
    for kernel in kernels.values():
        bench.pin(kernel, num_warps=1)
    assert bench.run(lambda: program(2, 5, 7)) == {"hit": 2, "edited since it was tuned": 1}
    assert x.item() == 50 * 70


def test_a_bad_pin_never_stops_the_program(bench):
    kernel = triton.autotune(configs(32, 64), [])(scale)
    bench.pin(bench.capture(lambda: launch(kernel))["scale"], WIDTH=3)
    (outcome,) = bench.run(lambda: launch(kernel))
    assert outcome.endswith("fails: TunerError: the kernel has no parameter WIDTH")
    next(store_folder().glob("*/*.json")).write_text("{")
    with pytest.warns(UserWarning, match="is not valid JSON"):
        assert bench.run(lambda: launch(kernel)) == {"not tuned on this card": 1}


def test_a_kernel_whose_search_gained_nothing_is_not_called_untuned(bench):
    kernel = bench.capture(lambda: launch(scale, BLOCK=32))["scale"]
    bench.pin(kernel, num_warps=1)
    clear_pins(kernel.name, kernel.source, "cpu-interpreter")
    assert bench.run(lambda: launch(scale, BLOCK=32)) == {NO_GAIN: 1}
    report = PinReport(0, 0, Counter({Miss("a", NO_GAIN): 2, Miss("b", NO_GAIN): 3}), [], [])
    assert list(report._lines())[1:] == [f"missed: 2 kernels, 5 launches: {NO_GAIN}"]


@triton.jit
def through_table(table, like):
    tl.store(tl.load(table).to(like.dtype), 1.0)


def test_what_a_copy_would_not_repeat_is_left_alone(bench):
    target, lock = torch.zeros(2**16), threading.Lock()

    def program():
        through_table[(1,)](torch.tensor([target.data_ptr()]), torch.zeros(1))
        assorted[(0,)](target, torch.from_numpy(target.numpy()[8:]), None, None, None, ACTIVATE=None)
        scale[lambda meta: (1 + lock.locked(),)](torch.randn(4), torch.empty(4), 4, BLOCK=4)

    reasons = {name: kernel.launches[0].reason for name, kernel in bench.capture(program).items()}
    assert target[0] == 1
    assert reasons["through_table"].startswith("table is a tensor of pointers")
    assert reasons["assorted"] == "two of its tensors overlap without sharing a storage"
    assert reasons["scale"].startswith("it cannot be recorded: TypeError: cannot pickle")


@triton.jit
def assorted(pair, flags, nothing, absent, words, ACTIVATE: tl.constexpr):
    places = tl.arange(0, 16)
    tl.store(pair[1] + places, ACTIVATE(tl.load(pair[0] + places * 0)))
    tl.store(flags + places, places % 3 == 0)
    tl.store(words + places, places)


def test_arguments_of_every_kind(bench):
    def program():
        pair, words = (torch.randn(1).expand(16), torch.empty(16)), torch.empty(16, dtype=torch.int32)
        flags = torch.empty(16, dtype=torch.bool)
        assorted[(1,)](pair, flags, torch.empty(0), None, triton.reinterpret(words, tl.uint32), ACTIVATE=_tripled)
        assert torch.equal(pair[1], 3 * pair[0])

    assert bench.judge(program)(num_warps=1).ok
    bench.pin(bench.capture(program)["assorted"], num_warps=1)
    assert bench.run(program) == {"hit": 1}


@triton.jit
def idle(x):
    tl.load(x)


def test_check_gates_the_pin_and_goes_on_past_what_cannot_be_tuned(bench, cli):
    target = torch.zeros(2**16)

    def program():
        idle[(1,)](torch.randn(1))
        through_table[(1,)](torch.tensor([target.data_ptr()]), torch.zeros(1))
        launch(triton.autotune(configs(32, 64), [])(scale))

    bench.pin(bench.capture(program)["scale"], BLOCK=128)
    done = cli("check", bench.folder, "--gpu", "cpu", "--json", code=1)
    results = {result["kernel"]: result for result in json.loads(done.stdout)["results"]}
    assert (results["scale"]["status"], results["scale"]["config"]["BLOCK"]) == ("ok", 128)
    assert "changes none of its tensors" in results["idle"]["reason"]
    assert "left alone: through_table: table is a tensor of pointers" in done.stderr


def test_the_budgets_hold(bench):
    def program():
        for n in (1000, 4000, 1001, 1002, 1002, 1003):
            launch(scale, n, BLOCK=4096)

    launches = bench.capture(program, max_bytes=45_000, max_shapes=3)["scale"].launches
    outcomes = {each.shape.get("size"): (each.count, each.reason and each.reason[-13:]) for each in launches}
    too_large = {"4000": (1, "ed --max-size"), "1002": (2, "ed --max-size")}  # so 1002 does not displace 1000
    assert outcomes == {"1000": (1, None), "1001": (1, None), None: (1, "--max-shapes)"), **too_large}
    assert sum(file.stat().st_size for file in (bench.folder / DATA).iterdir()) <= 45_000


def test_lost_data_is_named(bench):
    (recorded,) = bench.capture(lambda: launch(scale, BLOCK=128))["scale"].launches
    (bench.folder / DATA / recorded.recording.storages[0][0]).write_bytes(b"")
    with pytest.raises(TunerError, match="is missing or cut short; capture the program again"):
        bench.judge(None)


@triton.jit
def add_up(x, out, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr = FACTOR):  # a default of its own name
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + places, mask=places < n, other=0.0)) * FACTOR)


def test_a_sum_is_zeroed_just_when_the_autotuner_would_zero_it(bench):
    def program(*sizes):
        kernel, out = triton.autotune(configs(32, 64), [], reset_to_zero=["out"])(add_up), torch.full((1,), 1e30)
        for n in sizes:
            kernel[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](torch.ones(n), out, n)
        assert out.item() == 3 * sum(sizes)

    (kernel,) = bench.capture(lambda: program(100, 80, 70)).values()
    bench.pin(kernel, BLOCK=128)
    assert bench.run(lambda: program(100, 80, 50, 70)) == {"hit": 3, "shapes that were not tuned": 1}
    assert bench.run(lambda: program(50, 100)) == {"hit": 1, "shapes that were not tuned": 1}
    assert bench.judge(lambda: program(100))(BLOCK=128).ok


def test_what_does_not_load_is_passed_over_although_it_has_a_hook(bench, monkeypatch):
    kernel = triton.autotune(configs(64, 32, pre_hook=lambda given: None), [])(scale)
    (captured,) = bench.capture(lambda: launch(kernel)).values()
    run = InterpretedFunction.run

    def refusing(self, *args, **kwargs):
        if kwargs["BLOCK"] == 64:
            raise triton.OutOfResources(2, 1, "shared memory")
        return run(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", refusing)
    bench.pin(captured, BLOCK=16)
    kernel.cache.clear()
    assert bench.run(lambda: [launch(kernel), launch(kernel, 95)])["hit"] == 1
    assert kernel.best_config.kwargs == {"BLOCK": 32}
    bench.pin(captured, BLOCK=64)
    (outcome,) = bench.run(lambda: launch(kernel))
    assert "fails: OutOfResources" in outcome


@triton.jit
def by_warps(x, n, num_warps: tl.constexpr):
    places = tl.arange(0, 64 * num_warps)
    tl.store(x + places, 1.0, mask=places < n)


def test_a_count_makes_a_new_shape_if_the_kernel_reads_a_launch_option(bench):
    kernel = triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], [])(by_warps)
    x = torch.zeros(128)
    bench.pin(bench.capture(lambda: kernel[(1,)](x, 60))["by_warps"], num_warps=1)
    assert bench.run(lambda: kernel[(1,)](x, 120)) == {"shapes that were not tuned": 1}
    assert x.sum() == 120


def test_a_damaged_index_is_named(bench):
    bench.capture(lambda: launch(scale, BLOCK=128))
    text = (bench.folder / INDEX).read_text()
    for old, new, cause in [
        ('"name": "scale"', '"name": null', "name is None"),
        ('"dtype": "float32", "shape": [96]', '"dtype": 32, "shape": [96]', "dtype is 32"),
        ('"stride": [1]', '"stride": ["1"]', "stride is '1'"),
        ('"storage": 1', '"storage": 2', "a tensor has no storage"),
        ('"id":', '"ID":', "a shape has no id"),
        ('"id": "', '"id": 5, "old": "', "id is 5"),
        ('"dtype": "float32", "count"', '"dtype": "float33", "count"', "dtype is 'float33'"),
        ('"offset": 0', '"offset": -1', "offset is -1"),
        ('"stride": [1]', '"stride": []', "a tensor has the shape"),
        ('"recipe": "', '"recipe": "../', "a data file is named"),
        ('"launches": [', '"launches": [], "others": [', "scale has no launch"),
    ]:
        (bench.folder / INDEX).write_text(text.replace(old, new))
        with pytest.raises(TunerError, match=f"is damaged .*{cause}"):
            read_capture(bench.folder)
    for old, new, cause in [('"float32", "shape"', '"nn", "shape"', "dtype of x"), ("[96]", "[97]", "x reaches past")]:
        (bench.folder / INDEX).write_text(text.replace(old, new, 1))
        template = bench.template()
        with pytest.raises(TunerError, match=f"is damaged .*{cause}"):
            template.make_inputs(template.shapes[0], None, torch.device("meta"))


def test_warps_stay_within_a_quarter_of_the_author_s():
    assert triton_space([{"num_warps": 32}], Traits.of([])).values == {"num_warps": [8, 16, 32]}
