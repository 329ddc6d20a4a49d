"""FlexAttention and matrix products that torch.compile really generated from its templates."""

import json
import re
import sys
from functools import partial

import pytest
import torch

from tuner.capture.arguments import with_tensors
from tuner.capture.replay.launch import LaunchReplay
from tuner.capture.replay.template import Captured
from tuner.core.domain import RuleDomain
from tuner.formats.capture import read_capture
from tuner.gate.case import Case

from .test_inductor import CPU, PROGRAMS, kernels_in

# By the kernel's sizes: its kind, the grid that Inductor passes, and other tiles that are right.
KINDS = {
    "ZQ=1 HQ=2 Q_LEN=130 KV_LEN=100": ("forward", (3, 1, 2), {"BLOCK_M": 32, "BLOCK_N": 32}),
    "Z=1 HKV=1 Q_LEN=1 KV_LEN=256": ("decode", (1, 1, 2), {"BLOCK_M": 32, "BLOCK_N": 128}),
    "M=40 N=50 K=24": ("mm", (12, 1, 1), {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 32}),
    "M=40 N=20 K=96": ("bmm", (6, 2, 1), {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 32}),
}
BACKWARD = "backward", (8, 1, 1), {"BLOCK_N2": 32, "BLOCK_M2": 32}


class Generated:
    """One template of the program, with the first launch that was recorded of it."""

    def __init__(self, bench, kernel, files):
        self.bench, self.kernel = bench, kernel
        launch = min(kernel.recorded, key=lambda each: each.shape.get("M", 0))
        self.shape, self.default = launch.shape, launch.recording.default
        sizes = " ".join(f"{name}={size}" for name, size in launch.shape.items() if name != "id")
        self.kind, self.grid, self.tiles = BACKWARD if "BLOCK_M1" in self.default else KINDS[sizes]
        self.replay = LaunchReplay(bench.folder, launch.recording, self.default)
        name, is_decode = kernel.name.partition("-")[0], self.kind == "decode"
        (self.file,) = (
            file
            for file, text in files.items()
            if re.search(rf"def {name}_\d+\(", text) and ("SPLIT_KV" in text) == is_decode
        )
        self.expected = self.replay.tensors(CPU)
        self.replay.run(self.expected, self.default)

    def load(self, old="", new=""):
        """Inductor's kernel object, with this change to its text."""
        file = self.file.with_name(f"{self.file.stem}{abs(hash(new))}.py")
        file.write_text(self.file.read_text().replace(old, new))
        return kernels_in(file)[0][1]

    def launch(self, kernel, grid=None):
        """As Inductor's host code would, and checks the results."""
        tensors = self.replay.tensors(CPU)
        tensors[max(label for label in tensors if label.startswith("out_ptr"))].zero_()
        kernel.run(*with_tensors(self.replay.recipe.args, tensors), *(grid or self.grid), stream=0)
        torch.testing.assert_close(tensors, self.expected, atol=4e-3, rtol=4e-3, equal_nan=True)

    def outcome(self, tiles, kernel=None, grid=None):
        self.bench.pin(self.kernel, **tiles)
        (outcome,) = self.bench.run(partial(self.launch, kernel or self.load(), grid))
        return outcome

    def allows(self, **tiles):
        domain = RuleDomain(Captured(self.bench.folder, self.kernel.name).template.space, self.shape)
        row = domain.encode({name: (self.default | tiles).get(name) for name in domain.values})
        return row is not None and bool(domain.allows(row[None]))


@pytest.fixture
def templates(cli, bench, tmp_path, monkeypatch):
    variables = {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    cli("capture", "-o", bench.folder, "--", sys.executable, PROGRAMS / "templates.py", **variables)
    kernels = read_capture(bench.folder).kernels
    assert {launch.reason for kernel in kernels for launch in kernel.launches} == {None}
    texts = {file: file.read_text() for file in tmp_path.glob("inductor/*/*.py")}
    files = {file: text for file, text in texts.items() if "async_compile" not in text}
    monkeypatch.setattr("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))  # or Inductor sets it for good
    found = [Generated(bench, kernel, files) for kernel in kernels if "_tem_" in kernel.name]
    return {each.kind: each for each in found}


def test_templates_are_captured_gated_pinned_and_compiled_alike(templates, python):
    """One test, since generating the kernels takes most of its time."""
    assert templates.keys() == {"forward", "backward", "decode", "mm", "bmm"}
    assert sorted(launch.shape["M"] for launch in templates["mm"].kernel.recorded) == [40, 70]
    for each in templates.values():
        assert each.allows()
        assert each.outcome(each.tiles) == "hit"
    _check_rules(**templates)
    _check_gate(templates["decode"])
    _check_another_choice_of_inductors(templates["bmm"])
    _check_left_alone(templates["bmm"])
    _check_binaries(templates["forward"], python)


def _check_rules(forward, backward, decode, mm, bmm):
    """A search does not try such tiles, and an edited pin that has them falls back to Inductor's."""
    assert forward.allows(BLOCK_N=32)
    assert mm.allows(BLOCK_K=32)  # its loads are masked
    assert not backward.allows(BLOCK_M1=32)  # 160 queries, where Inductor's loop covers 192
    assert not decode.allows(BLOCK_N=256)
    for each, tiles, rule in [
        (forward, {"BLOCK_M": 128}, "64 % BLOCK_M == 0"),
        (bmm, {"BLOCK_K": 64}, "K % BLOCK_K == 0"),
    ]:
        assert not each.allows(**tiles)
        assert each.outcome(tiles).endswith(f"the tiles break {rule}")
    safe = decode.load("ROWS_GUARANTEED_SAFE : tl.constexpr = False", "ROWS_GUARANTEED_SAFE : tl.constexpr = True")
    assert decode.outcome(decode.tiles, safe) == "not tuned on this card"


def _check_gate(decode):
    template = Captured(decode.bench.folder, decode.kernel.name).template
    case = Case(template, decode.shape, None, CPU, 0)
    assert case.check(partial(template.function, config=decode.default | decode.tiles)).reason is None


def _check_another_choice_of_inductors(bmm):
    """Its autotuner may choose other tiles in the next run, and the pin must still serve."""
    other = bmm.load("BLOCK_M : tl.constexpr = 16", "BLOCK_M : tl.constexpr = 64")
    assert bmm.outcome(bmm.tiles, other, (2, 2, 1)) == "hit"


def _check_left_alone(bmm):
    from torch._inductor.virtualized import V

    def reasons(kernel, grid=None):
        captured = bmm.bench.capture(partial(bmm.launch, kernel, grid))
        return [launch.reason for each in captured.values() for launch in each.launches]

    kernel = bmm.load()
    with V.set_graph_handler(object()):  # Inductor is timing a choice of its own
        assert bmm.bench.run(partial(bmm.launch, kernel)) == {}

    def wrapper(tensors):  # stands for Inductor's host code, which is no host function to tune
        kernel.run(*with_tensors(bmm.replay.recipe.args, tensors), *bmm.grid, stream=0)

    settings = {"data": str(bmm.bench.folder / "data"), "max_bytes": 2**24, "max_shapes": 1}
    with bmm.bench.hooked(bmm.bench.folder.with_name("session"), capture=settings) as events:
        for _ in range(2):
            wrapper(bmm.replay.tensors(CPU))
    assert {event["name"] for event, _ in events if "name" in event} == {"triton_tem_fused_bmm"}
    # A template with another grid has rules of its own, which nothing here knows.
    kernel = bmm.load("    grid_m = ", "    if pid >= 6:\n        return\n    grid_m = ")
    assert reasons(kernel, (7, 2, 1)) == ["this version of torch derives its grid from its tiles in an unknown way"]
    kernel.deterministic_mode = True
    assert reasons(kernel) == ["Inductor's deterministic mode fixes the order of its sums"]


def _check_binaries(forward, python):
    config = forward.default | {"BLOCK_M": 32, "maxnreg": 168}
    done = python(PROGRAMS / "offline.py", json.dumps({forward.kernel.source: [forward.grid, config]}), forward.file)
    assert [*json.loads(done.stdout).values()] == [
        {"same": True, "default": True, "grid": [5, 1, 2], "tiles": [32, 64]}
    ]
