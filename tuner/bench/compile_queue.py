"""Compiling on every core, once per distinct binary."""

import asyncio
import shutil
import tempfile
from collections.abc import Sequence

from tuner.backends.binary import Binary
from tuner.bench.deadline import COMPILE_LIMIT_S
from tuner.bench.workers.client import Worker, WorkerDied
from tuner.core.errors import TunerError
from tuner.core.task import Config, Task

_Built = dict[str, Binary | None]


class CompileQueue:
    """One worker, the planner, only finds which binaries a config needs, and the others compile those that are new.

    So a config that needs no compile never waits behind one that does.
    """

    def __init__(self, planner: Worker, compilers: Sequence[Worker]) -> None:
        self._planner = planner
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        for compiler in compilers:
            self._idle.put_nowait(compiler)
        self._builds: dict[str, asyncio.Task[_Built]] = {}
        self.workers = len(compilers)
        self.running = 0  # builds queued or under way
        self.unplanned: set[object] = set()  # trials that may yet need one

    def __len__(self) -> int:
        return len(self._builds)

    async def plan(self, target: str, task: Task, config: Config) -> tuple[str, ...]:
        try:
            return await self._planner.call("plan", target, task, config)  # type: ignore[no-any-return]
        except WorkerDied:
            return ()

    async def build(self, target: str, task: Task, config: Config, names: Sequence[str]) -> list[Binary]:
        """These binaries of the config, once they are in the cache."""
        if missing := [name for name in names if name not in self._builds]:
            self.running += 1
            self._builds |= dict.fromkeys(missing, asyncio.create_task(self._compile(target, task, config, missing)))
        built = [(await asyncio.shield(self._builds[name])).get(name) for name in names]
        return [binary for binary in built if binary]

    async def _compile(self, target: str, task: Task, config: Config, names: list[str]) -> _Built:
        compiler = await self._idle.get()
        try:
            built: _Built = await compiler.call("build", target, task, config, names)
        except WorkerDied as death:
            reason = f"compiling took over {COMPILE_LIMIT_S:g} s" if death.timed_out else f"compiling, {death}"
            seconds = COMPILE_LIMIT_S if death.timed_out else 0.0
            built = dict.fromkeys(names, Binary("compile_error", reason, seconds, doubtful=death.killed))
        finally:
            self._idle.put_nowait(compiler)
            self.running -= 1
        if any(binary and binary.status == "compile_error" for binary in built.values()):
            _check_scratch_space()
        return built


def _check_scratch_space() -> None:
    """ptxas reports a full disk as it does a bad kernel, and the config must not get the blame."""
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < 2**22:
        raise TunerError(f"cannot compile: the disk of {folder} is full")
