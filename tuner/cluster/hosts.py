"""Where nodes can be opened: this machine, or the workers of a Dask scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from tuner.bench.cards import Card, interpreter_card
from tuner.cluster.node import Node
from tuner.cluster.protocol import Setup
from tuner.cluster.upload import Upload
from tuner.core.errors import TunerError


class Hosts(ABC):
    """Its coroutines all run on one event loop. A `TunerError` from `survey` or `start` concerns only that host."""

    name: str

    @abstractmethod
    async def present(self) -> Collection[str]:
        """The hosts' names, as of now."""

    @abstractmethod
    async def survey(self, host: str, interpret: bool) -> list[Card]: ...

    @abstractmethod
    async def start(self, host: str, setup: Setup) -> Node: ...

    def pack(self, targets: Iterable[str]) -> Upload | None:
        """The files that a host needs in order to load these templates, if it does not share this file system."""
        return None

    def quiet(self) -> AbstractContextManager[None]:
        """A context that silences the logs of whatever library reaches the hosts."""
        return nullcontext()

    async def close(self) -> None:  # noqa: B027
        """Disconnects."""


class ThisMachine(Hosts):
    """Its node lives in this process, so nothing listens on any port."""

    name = "this machine"

    def __init__(self, devices: Sequence[int] | None, node: type[Node] = Node) -> None:
        self._devices, self._node = devices, node

    async def present(self) -> Collection[str]:
        return [self.name]

    async def survey(self, host: str, interpret: bool) -> list[Card]:
        if interpret:
            return [interpreter_card() for _ in self._devices or [0]]
        cards = await self._node.survey(False)
        for device in self._devices or ():
            if device >= len(cards):
                found = ", ".join(f"{card.index} ({card.gpu.name})" for card in cards) or "no GPU"
                raise TunerError(f"--devices names card {device}; found {found}")
        return cards if self._devices is None else [cards[device] for device in self._devices]

    async def start(self, host: str, setup: Setup) -> Node:
        return self._node(setup)
