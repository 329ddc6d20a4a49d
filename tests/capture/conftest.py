"""Capturing, gating and pinning inside the test's own process."""

import sys
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest
import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tuner.backends import launch_hooks
from tuner.capture import hooks, triton_sites
from tuner.capture.boot import INDUCTOR
from tuner.capture.event_log import read_events
from tuner.capture.host import entry
from tuner.capture.pin.files import pin_folders, save_pin
from tuner.capture.record.assembly import assembled
from tuner.capture.replay.template import Captured
from tuner.core.gpu import INTERPRETER
from tuner.core.result import Origin, Result
from tuner.core.task import Task
from tuner.formats.capture import DATA, read_capture, write_capture
from tuner.gate import full
from tuner.gate.case import Case

CPU = torch.device("cpu")


class Bench:
    def __init__(self, folder):
        self.folder, self._sessions = folder / "test.capture", (folder / f"session{n}" for n in count())

    @contextmanager
    def hooked(self, session, **settings):
        events = []
        session.mkdir(exist_ok=True)
        with pytest.MonkeyPatch.context() as undo:
            for owner, name in [
                *((c, "run") for c in (Autotuner, JITFunction, InterpretedFunction)),
                (Autotuner, "_bench"),
            ]:
                undo.setattr(owner, name, getattr(owner, name))
            undo.setattr(hooks, "_handlers", [])
            undo.setattr(launch_hooks, "routes", {})
            hooks.install(triton, str(session), settings)
            if inductor := sys.modules.get(INDUCTOR):
                undo.setattr(inductor.CachingAutotuner, "run", inductor.CachingAutotuner.run)
                hooks.install(inductor, str(session), settings)
            undo.setattr(triton_sites, "_sites", {})
            try:
                yield events
            finally:
                entry.unwatch()
        events += read_events(session)

    def capture(self, program, max_bytes=2**24, max_shapes=16, launches_only=True, autotune=True):
        """The captured kernels and host functions by name. The program is a function."""
        torch.manual_seed(0)
        (self.folder / DATA).mkdir(parents=True, exist_ok=True)
        settings = {"data": str(self.folder / DATA), "max_bytes": max_bytes, "max_shapes": max_shapes}
        settings["autotune"] = autotune
        with self.hooked(next(self._sessions), capture=settings, launches_only=launches_only) as events:
            program()
        write_capture(self.folder, assembled(events))
        return {kernel.name: kernel for kernel in read_capture(self.folder).units}

    def template(self, program=None):
        if program:
            self.capture(program)
        (kernel,) = read_capture(self.folder).kernels
        return Captured(self.folder, kernel.name).template

    def judge(self, program, whole=False):
        """A function from changes of the author's config to the verdict of the quick gate, or of the full one."""
        template = self.template(program)
        (shape,) = template.shapes
        default = template.default_for(shape, torch.float32, INTERPRETER)
        case = Case(template, shape, torch.float32, CPU, 0)

        def verdict(**changes):
            call = partial(template.function, config=default | changes)
            return full.full_gate(template, shape, torch.float32, CPU, call, 0, []) if whole else case.check(call)

        return verdict

    def pin(self, kernel, **changes):
        """Stores a winner for each of a captured kernel's shapes."""
        origin = Origin(kernel.identity, "", kernel.source, "", "cpu", "interpreter", "", "", "")
        for launch in kernel.recorded:
            task = Task(kernel.name, INTERPRETER.name, launch.dtype, launch.shape)
            save_pin(origin, Result(task, "ok", launch.recording.default | changes), pytest.fail)

    def run(self, program, **options):
        """How many launches had each outcome: `hit`, or why they missed."""
        with self.hooked(next(self._sessions), pins={"folders": [*map(str, pin_folders())], **options}) as events:
            program()
        outcomes = {}
        for facts, launches in events:
            outcomes[facts.get("miss", "hit")] = outcomes.get(facts.get("miss", "hit"), 0) + launches
        return outcomes


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setitem(full._REPEAT_SECONDS, "cpu", 0)
    return Bench(tmp_path)
