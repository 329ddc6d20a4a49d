"""The nodes of one kind of card, which come and go during a search."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tuner.bench.device_group import Usage
from tuner.bench.loop_thread import LoopThread
from tuner.bench.problems import Description, Workload
from tuner.cluster.link import Link
from tuner.cluster.protocol import NodeLost
from tuner.core.errors import TunerError
from tuner.core.gpu import Gpu
from tuner.workload.plan import Job

T = TypeVar("T")

GLANCE_S = 0.02
_MUST_AGREE = {
    "source": "kernel source",
    "harness": "`inputs`, `reference` or CUDA toolchain",
    "triton": "Triton",
    "torch": "torch",
}


class NodeGroup:
    """All but `submit`, `usage` and `check` belongs to the fleet's event loop."""

    def __init__(self, gpu: Gpu, timeout_s: float, loop: LoopThread) -> None:
        self.gpu, self.timeout_s, self._loop = gpu, timeout_s, loop
        self.ready: list[Link] = []  # those that have loaded the template in hand
        self.rounds = 0
        self.failure: str | None = None  # why the search cannot go on
        self.roll_calls = 0  # how often the scheduler has answered
        self._open: list[Link] = []
        self._past: dict[str, list[Link]] = {}
        self._description: Description | None = None
        self._change: asyncio.Future[None] | None = None

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._loop.submit(work)

    def check(self) -> None:
        if self.failure:
            raise TunerError(self.failure)

    def usage(self) -> Usage:
        used = [[link.usage for link in links if link.usage] for links in list(self._past.values())]
        # A host that was opened again still has only its own cards and cores.
        again = [Usage(0, 0, usage.binaries, usage.busy_s) for usages in used for usage in usages[1:]]
        return sum([*(usages[0] for usages in used if usages), *again], Usage(0, 0, 0, Counter()))

    async def serve(self, link: Link) -> None:
        """Gives an open node work until it is lost. Raises `TunerError` if it cannot load a template as others do."""
        self._open.append(link)
        self._past.setdefault(link.host, []).append(link)
        loaded = None
        try:
            while not link.lost.done():
                if (wanted := self._description) is not None and wanted is not loaded:
                    description, self.rounds = await link.call(None, "begin", wanted.target)
                    _compare(description, wanted)
                    loaded = wanted
                    if wanted is self._description:
                        self.ready = [*self.ready, link]
                else:
                    news: list[asyncio.Future[Any]] = [link.lost, self._changed()]
                    await asyncio.wait(news, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._open.remove(link)
            self.ready = [other for other in self.ready if other is not link]

    def _changed(self) -> asyncio.Future[None]:
        if self._change is None or self._change.done():
            self._change = asyncio.get_running_loop().create_future()
        return self._change

    async def begin(self, description: Description) -> None:
        self._description, self.ready = description, []
        self._changed().set_result(None)
        await self.some(lambda: self.ready)

    async def load(self, job: Job) -> Workload:
        """From the first node that can: one may lack a package that the template needs."""
        errors: dict[Link, Exception] = {}
        while True:
            untried = [link for link in await self.some(lambda: self._open) if link not in errors]
            if not untried or sum(isinstance(error, NodeLost) for error in errors.values()) > 1:
                raise TunerError(str(next(iter(errors.values()))))
            try:
                return await untried[0].call(None, "load", job)  # type: ignore[no-any-return]
            except TunerError as error:
                errors[untried[0]] = error
            except NodeLost as error:
                errors[untried[0]] = NodeLost(f"a worker was lost while it loaded {job.target}: {error}")

    async def some(self, links: Callable[[], list[Link]]) -> list[Link]:
        """Those of `links()` that are alive, once there are any."""
        while True:
            self.check()
            if alive := [link for link in links() if not link.lost.done()]:
                return alive
            await asyncio.sleep(GLANCE_S)

    async def confirm(self) -> None:
        """Waits until the scheduler has answered anew. Its end takes the workers along, and is no config's fault."""
        enough = self.roll_calls + 2
        while self.roll_calls < enough:
            self.check()
            await asyncio.sleep(GLANCE_S)


def _compare(theirs: Description, ours: Description) -> None:
    for field, name in _MUST_AGREE.items():
        if (found := getattr(theirs.origin, field)) != (wanted := getattr(ours.origin, field)):
            raise TunerError(f"for {ours.name}, its {name} is {found}, and the other workers' is {wanted}")
