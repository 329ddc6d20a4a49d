"""Finding out whether a piece of work killed its worker, at the cost of one more worker at most."""

import asyncio
from collections import Counter
from collections.abc import Hashable
from typing import Any

from tuner.bench.interface import Unmeasurable
from tuner.cluster.node_client import NodeClient
from tuner.cluster.node_group import WAIT_STEP_S, NodeGroup
from tuner.cluster.placement import Device
from tuner.cluster.protocol import NodeLost
from tuner.core.task import Config, Task, key_of


class KilledNode(Exception):
    """A worker was lost while it ran nothing else."""


class Quarantine:
    """Work that was on a lost node runs again one piece at a time, on a node that is given nothing else meanwhile."""

    def __init__(self, group: NodeGroup) -> None:
        self._group = group
        self._lock = asyncio.Lock()
        self._prepared: set[tuple[Device, Task]] = set()
        self._suspects: Counter[Hashable] = Counter()  # configs' keys; None for other work
        self._fatal: dict[Hashable, str] = {}  # tasks, and configs' keys
        self.isolated: NodeClient | None = None

    async def admit(self, task: Task, config: Config) -> None:
        """Waits while the config is suspected on any shape. Raises if it or the task is known to kill workers."""
        key = key_of(config)
        while self._suspects[key]:
            await asyncio.sleep(WAIT_STEP_S)
        self._check(task, key)

    async def run(self, method: str, task: Task, *args: Any) -> tuple[Device, Any]:
        key = key_of(args[0]) if method in ("trial", "check") else None
        self._suspects[key] += 1
        try:
            await self._group.wait_for_scheduler()
            async with self._lock:
                self._check(task, key)
                device = await self._idle_device()
                # The inputs come first, or each of the task's configs would be blamed for them, and cost a worker.
                if (device, task) not in self._prepared:
                    await self._alone(device, task, "prepare", task)
                    self._prepared.add((device, task))
                return device, await self._alone(device, key, method, task, *args)
        finally:
            self._suspects[key] -= 1
            if not self._suspects.total():
                self.isolated = None

    def _check(self, task: Task, key: Hashable) -> None:
        if task in self._fatal:
            raise Unmeasurable(f"while its inputs and reference were built, {self._fatal[task]}")
        if key in self._fatal:
            raise KilledNode(self._fatal[key])

    async def _idle_device(self) -> Device:
        while self.isolated is None or self.isolated.lost.done() or self.isolated.unanswered:
            if self.isolated is None or self.isolated.lost.done():
                self.isolated = min(
                    await self._group.wait_for(lambda: self._group.ready), key=lambda node: node.unanswered
                )
            else:
                await asyncio.sleep(WAIT_STEP_S)
        return Device(self.isolated, 0)

    async def _alone(self, device: Device, suspect: Hashable, method: str, task: Task, *args: Any) -> Any:
        try:
            return await device.node.call(device.card, method, task, *args)
        except NodeLost as loss:
            await self._group.wait_for_scheduler()
            verdict = f"two workers were lost, the second while it ran nothing else ({loss})"
        if suspect is not None:
            self._fatal[suspect] = verdict
        self._check(task, suspect)
        raise KilledNode(verdict)
