"""Which card gets a piece of work. Compiling is the cost, so a config goes where its binary is."""

from collections.abc import Sequence
from typing import NamedTuple

from tuner.cluster.node_client import NodeClient
from tuner.core.binaries import BinaryKey, BinaryKeys
from tuner.core.task import Config, Task


class Device(NamedTuple):
    """One card of one node."""

    node: NodeClient
    card: int

    @property
    def free(self) -> int:
        return self.node.free_trials[self.card]

    def __str__(self) -> str:
        return f"{self.node.host}, card {self.card}"


class Placement:
    def __init__(self) -> None:
        self._sent: list[tuple[Config, NodeClient]] = []
        self._keys: BinaryKeys | None = None  # made from the first config
        self._holders: dict[BinaryKey, set[NodeClient]] = {}  # the nodes that have each binary, or soon will
        self._inputs: dict[Task, set[Device]] = {}
        self._finals_devices: dict[Task, Device] = {}
        self._fastest: dict[Task, tuple[float, Device]] = {}

    def for_trial(self, task: Task, config: Config, nodes: Sequence[NodeClient]) -> tuple[Device, bool]:
        """The card, and whether its node will have to compile."""
        self._keys = self._keys or BinaryKeys(config)
        holders = self._holders.setdefault(self._keys.key(config), set())
        warm = max((node for node in nodes if node in holders), key=lambda node: node.capacity().trials, default=None)
        node = warm
        if node is None or not node.capacity().trials:
            node = max(nodes, key=lambda node: (node.capacity().new_configs, node.free_builds, node.capacity().trials))
            if warm and not node.capacity().new_configs:  # a second compile pays only on a core that would idle
                node = warm
        if compiles := node not in holders:
            holders.add(node)
            self._sent.append((config, node))
        return self._card(task, node), compiles

    def for_finals(self, task: Task, nodes: Sequence[NodeClient]) -> Device:
        """The same card for as long as it lives. At first, where the leader ran, unless others have fewer finals."""
        if task not in self._finals_devices or self._finals_devices[task].node.lost.done():
            taken, leader = list(self._finals_devices.values()), self._fastest.get(task, (0.0, None))[1]
            devices = [Device(node, card) for node in nodes for card in range(len(node.cards))]
            self._finals_devices[task] = min(devices, key=lambda device: (taken.count(device), device != leader))
        return self._finals_devices[task]

    def keep_finals_on(self, task: Task, device: Device) -> None:
        """A race of the finals has run on this card, so the next ones must too."""
        self._finals_devices[task] = device

    def learn(self, task: Task, config: Config, device: Device, binary: str | None, latency_us: float | None) -> None:
        if latency_us is not None and (task not in self._fastest or latency_us < self._fastest[task][0]):
            self._fastest[task] = latency_us, device
        if binary and self._keys and self._keys.learn(task, config, binary):
            self._holders = {}
            for earlier, node in self._sent:
                self._holders.setdefault(self._keys.key(earlier), set()).add(node)

    def _card(self, task: Task, node: NodeClient) -> Device:
        """A card with capacity that has the task's inputs, or else the emptiest."""
        built = self._inputs.setdefault(task, set())
        devices = [Device(node, card) for card in range(len(node.cards))]
        most = max(device.free for device in devices)
        device = max(devices, key=lambda device: (device in built and 2 * device.free >= most, device.free))
        built.add(device)
        return device
