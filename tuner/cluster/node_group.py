"""The nodes of one kind of card, which come and go during a search."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tuner.bench.description import Description
from tuner.bench.device_group import Usage
from tuner.bench.loop_thread import LoopThread
from tuner.bench.problems import Workload
from tuner.cluster.node_client import NodeClient
from tuner.cluster.protocol import NodeLost
from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.workload.plan import Job

T = TypeVar("T")

WAIT_STEP_S = 0.02
_MUST_AGREE = {
    "source": "kernel source",
    "harness": "`inputs`, `reference` or CUDA toolchain",
    "triton": "Triton",
    "torch": "torch",
    "compiler_options": "setting of Triton's compiler",
}


class NodeGroup:
    """Only `submit`, `usage` and `raise_if_failed` may be called from outside the manager's event loop."""

    def __init__(self, gpu: Gpu, timeout_s: float, loop: LoopThread) -> None:
        self.gpu, self.timeout_s, self._loop = gpu, timeout_s, loop
        self.ready: list[NodeClient] = []  # those that have loaded the current template
        self.rounds = 0
        self.failure: str | None = None  # why the search cannot go on
        self.polls = 0  # how often the scheduler has answered
        self._open: list[NodeClient] = []
        self._by_host: dict[str, list[NodeClient]] = {}
        self._description: Description | None = None
        self._change: asyncio.Future[None] | None = None

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._loop.submit(work)

    def raise_if_failed(self) -> None:
        if self.failure:
            raise TunerError(self.failure)

    def usage(self) -> Usage:
        used = [[node.usage for node in nodes if node.usage] for nodes in list(self._by_host.values())]
        # A host that was opened again still has only its own cards and cores.
        again = [Usage(0, 0, usage.binaries, usage.busy_s) for usages in used for usage in usages[1:]]
        return sum([*(usages[0] for usages in used if usages), *again], Usage(0, 0, 0, Counter()))

    async def serve(self, node: NodeClient) -> None:
        """Gives an open node work until it is lost. Raises `TunerError` if it cannot load a template as others do."""
        self._open.append(node)
        self._by_host.setdefault(node.host, []).append(node)
        loaded = None
        try:
            while not node.lost.done():
                if (wanted := self._description) is not None and wanted is not loaded:
                    description, self.rounds = await node.call(None, "begin", wanted.target, wanted.origin.goal)
                    _require_same(description, wanted)
                    loaded = wanted
                    if wanted is self._description:
                        self.ready = [*self.ready, node]
                else:
                    events: list[asyncio.Future[Any]] = [node.lost, self._changed()]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._open.remove(node)
            self.ready = [other for other in self.ready if other is not node]

    def _changed(self) -> asyncio.Future[None]:
        if self._change is None or self._change.done():
            self._change = asyncio.get_running_loop().create_future()
        return self._change

    async def begin(self, description: Description) -> None:
        self._description, self.ready = description, []
        self._changed().set_result(None)
        await self.wait_for(lambda: self.ready)

    async def load(self, job: Job) -> Workload:
        """Loads it on the first node that can: one may lack a package that the template needs."""
        errors: dict[NodeClient, Exception] = {}
        while True:
            untried = [node for node in await self.wait_for(lambda: self._open) if node not in errors]
            if not untried or sum(isinstance(error, NodeLost) for error in errors.values()) > 1:
                raise TunerError(str(next(iter(errors.values()))))
            try:
                return await untried[0].call(None, "load", job)  # type: ignore[no-any-return]
            except TunerError as error:
                errors[untried[0]] = error
            except NodeLost as error:
                errors[untried[0]] = NodeLost(f"a worker was lost while it loaded {job.target}: {error}")

    async def wait_for(self, nodes: Callable[[], list[NodeClient]]) -> list[NodeClient]:
        """Waits until some of `nodes()` are alive, and returns those."""
        while True:
            self.raise_if_failed()
            if alive := [node for node in nodes() if not node.lost.done()]:
                return alive
            await asyncio.sleep(WAIT_STEP_S)

    async def wait_for_scheduler(self) -> None:
        """Waits for a new answer from the scheduler. Workers end when it does, and that is no config's fault."""
        enough = self.polls + 2
        while self.polls < enough:
            self.raise_if_failed()
            await asyncio.sleep(WAIT_STEP_S)


def _require_same(theirs: Description, ours: Description) -> None:
    for field, name in _MUST_AGREE.items():
        if (found := getattr(theirs.origin, field)) != (wanted := getattr(ours.origin, field)):
            raise TunerError(f"for {ours.name}, its {name} is {found}, and the other workers' is {wanted}")
