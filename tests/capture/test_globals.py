"""A pin holds only under the values of the globals that it was gated with."""

import importlib.util
import json
import sys
from itertools import count

import pytest
import torch
import triton

from tuner.capture.pin.files import store_folder

HEAD = """
import dataclasses, enum, math, os, types
import triton
import triton.language as tl
SET = int(os.environ["GROUP"])
"""
KERNEL = """
@triton.autotune([triton.Config({{"BLOCK": 16}}), triton.Config({{"BLOCK": 32}})], [])
{heuristics}
@triton.jit
def fill(y, BLOCK: tl.constexpr{parameter}):
    tl.store(y, {value})
"""
HELPER = "@triton.jit\ndef helper():\n    return "
HEURISTIC = {"parameter": ", G: tl.constexpr", "value": "G"}
WAYS = {
    "global": ("G = tl.constexpr(SET)", {"value": "G"}),
    "module": ("m = types.ModuleType('m')\nm.G = tl.constexpr(SET)", {"value": "m.G"}),
    "object": ("o = types.SimpleNamespace(G=SET)", {"value": "o.G"}),
    "class": ("class C:\n    G = tl.constexpr(SET)", {"value": "C.G"}),
    "dict": ("D = {}\nD['G'] = SET", {"value": "D['G']"}),
    "type": ("G = tl.constexpr(2 if SET == 256 else 2.0)", {"value": "G"}),
    "default": ("", {"parameter": ", G: tl.constexpr = SET", "value": "G"}),
    "helper": (f"G = tl.constexpr(SET)\n{HELPER}G", {"value": "helper()"}),
    "alias": ("f = tl.max if SET == 256 else tl.sum", {"value": "f(tl.arange(0, 2))"}),
    "constexpr function": ("@triton.constexpr_function\ndef g():\n    return SET", {"value": "g()"}),
    "environment": ("@triton.constexpr_function\ndef g():\n    return int(os.getenv('GROUP'))", {"value": "g()"}),
    "heuristic": ("", {"heuristics": "@triton.heuristics({'G': lambda a: SET > a['BLOCK']})", **HEURISTIC}),
    "heuristic's table": (
        "T = {16: SET}",
        {"heuristics": "@triton.heuristics({'G': lambda a: T.get(16)})", **HEURISTIC},
    ),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module with a kernel `fill`, as a new process with this value of $GROUP would."""
    numbers = count()

    def load(group, setup, heuristics="", parameter="", value=""):
        path = tmp_path / f"{next(numbers)}/grouped.py"
        path.parent.mkdir()
        path.write_text(HEAD + setup + KERNEL.format(heuristics=heuristics, parameter=parameter, value=value))
        monkeypatch.setenv("GROUP", str(group))
        spec = importlib.util.spec_from_file_location("grouped", path)
        monkeypatch.setitem(sys.modules, "grouped", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def launch(module, **constants):
    module.fill[(1,)](torch.zeros(1), **constants)


@pytest.mark.parametrize("way", WAYS)
def test_another_value_misses(bench, load, way):
    def program(group):
        return lambda: launch(load(group, WAYS[way][0], **WAYS[way][1]))

    bench.pin(bench.capture(program(256))["fill"], BLOCK=64)
    assert bench.run(program(256)) == {"hit": 1}
    assert "hit" not in bench.run(program(64))
    forget_values()
    assert way == "alias" or "hit" not in bench.run(program(64))  # Triton's own functions suit the same blocks


@pytest.mark.parametrize("way", ["global", "module", "object", "dict", "helper"])
def test_a_value_that_changes_while_the_program_runs_misses(bench, load, way):
    def program():
        module = load(256, WAYS[way][0], **WAYS[way][1])
        launch(module)
        for group in (64, 256):
            module.SET = group
            exec(WAYS[way][0].partition("@")[0], vars(module))
            launch(module)

    bench.pin(bench.capture(lambda: launch(load(256, WAYS[way][0], **WAYS[way][1])))["fill"], BLOCK=64)
    assert bench.run(program) == {"hit": 2, "tuned for other values of its globals or heuristics": 1}


def test_the_globals_of_a_function_that_is_passed_count(bench, load):
    def program(group):
        module = load(group, WAYS["helper"][0], parameter=", F: tl.constexpr", value="F()")
        launch(module, F=module.helper)

    bench.pin(bench.capture(lambda: program(256))["fill"], BLOCK=64)
    assert bench.run(lambda: program(256)) == {"hit": 1}
    assert "hit" not in bench.run(lambda: program(64))


def test_a_heuristic_s_cache_makes_no_new_kernel(bench, load):
    setup = "calls = []\ndef counted(given):\n    calls.append(1)\n    return 3"
    module = load(1, setup, heuristics="@triton.heuristics({'G': counted})", **HEURISTIC)
    (launched,) = bench.capture(lambda: [launch(module), launch(module)])["fill"].launches
    assert launched.count == 2


def forget_values():
    """Leaves the store's pins as they are when a capture kept no values."""
    for path in store_folder().glob("*/*.json"):
        file = json.loads(path.read_text())
        for entry in file["entries"]:
            entry["shape"]["id"] = entry["shape"]["id"].partition("-")[0]
        path.write_text(json.dumps(file))


@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("G = tl.constexpr(3)", "G"),
        ("G: tl.constexpr = tl.constexpr(1 / math.log(2) * math.e)", "G"),
        ("N = 4\nG = tl.constexpr(triton.next_power_of_2(N + 1))", "G"),
        ("G = tl.constexpr((2, 3))", "G[1]"),
        ("T = tl.float32", "tl.full([], 1, T)"),
        (f"G = tl.constexpr(3)\n{HELPER}G", "helper()"),
    ],
)
def test_a_pin_without_values_holds_if_the_source_fixes_them(bench, load, setup, value):
    bench.pin(bench.capture(lambda: launch(load(1, setup, value=value)))["fill"], BLOCK=64)
    forget_values()
    assert bench.run(lambda: launch(load(2, setup, value=value))) == {"hit": 1}
    module = load(2, setup, value=value)
    module.G, module.T = triton.language.constexpr((5, 6) if "[" in value[:2] else 5), triton.language.int32
    assert "hit" not in bench.run(lambda: launch(module))


def test_a_pin_without_values_holds_for_the_author_s_constants_and_is_replaced(bench, load):
    def program():
        launch(load(256, WAYS["global"][0], value="G"))

    kernel = bench.capture(program)["fill"]
    bench.pin(kernel, BLOCK=32, num_warps=1)
    forget_values()
    assert bench.run(program) == {"hit": 1}
    bench.pin(kernel, BLOCK=64)
    (path,) = store_folder().glob("*/*.json")
    assert len(json.loads(path.read_text())["entries"]) == 1
    forget_values()
    (outcome,) = bench.run(program)
    assert outcome.endswith("capture it again")
