"""The workers of a Dask scheduler. Each holds its node as an actor. This is the only module that imports Dask."""

import asyncio
import logging
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, cast

import dask
from distributed import Client
from distributed.comm.addressing import get_address_host_port
from distributed.versions import VersionMismatchWarning

from tuner.bench.cards import Card
from tuner.cluster.hosts import Hosts
from tuner.cluster.node import Node
from tuner.cluster.protocol import Setup
from tuner.cluster.upload import Upload, pack
from tuner.core.errors import TunerError, summary

_PACKAGES = {"triton-tuner": "tuner", "torch": "torch", "triton": "Triton", "distributed": "Dask"}
_SILENT = logging.CRITICAL + 1
_CONNECT_S = 10.0
_SILENCE_S = 60.0  # after which a scheduler that has not hung up counts as lost


class DaskHosts(Hosts):
    def __init__(self, address: str, node: type[Node] = Node) -> None:
        try:
            # Dask would fill in a missing host by looking for a route to the internet.
            host, port = get_address_host_port(address, strict=False)
            valid = host and 0 < port < 2**16 and address.rpartition("://")[0] in ("", "tcp", "tls")
        except (ValueError, NotImplementedError, ImportError):
            valid = False
        if not valid:
            raise TunerError(f"--cluster needs an address such as tls://HOST:8786, not {address!r:.80}")
        self.name, self._address, self._node = f"the cluster at {address}", address, node
        self._client: Any = None

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Each of Dask's complaints that matters reaches the user as one line of ours."""
        with ExitStack() as stack:
            for logger in map(logging.getLogger, ("distributed", "distributed.client", "tornado.application")):
                if logger.level != _SILENT:  # else another search has set it, and will restore it
                    stack.callback(logger.setLevel, logger.level)
                    logger.setLevel(_SILENT)
            yield

    async def _connect(self) -> None:
        # Through the scheduler, each call would cost it a new connection.
        direct = dask.config.get("distributed.client.direct-to-workers") is not False
        try:
            self._client = Client(self._address, timeout=_CONNECT_S, asynchronous=True, direct_to_workers=direct)  # type: ignore[no-untyped-call]
            with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
                await self._client
        except Exception as error:
            doubt = self._address.startswith("tls:") and "ConnectionRefused" not in summary(error)
            hint = ". Check the certificates in Dask's distributed.comm.tls" * doubt
            raise TunerError(f"cannot reach the scheduler at {self._address}: {summary(error)}{hint}") from None

    async def present(self) -> Collection[str]:
        if self._client is None:
            await self._connect()
        with suppress(Exception):
            async with asyncio.timeout(_SILENCE_S):
                asking = asyncio.ensure_future(self._client.nthreads())
                # The client would wait to reconnect, but a new scheduler knows nothing of our nodes.
                while self._client.status == "running" and not asking.done():
                    await asyncio.wait([asking], timeout=0.2)
                if self._client.status == "running":
                    return list(asking.result())
        raise TunerError(f"lost the scheduler at {self._address}. Finished trials are kept; the same command resumes")

    async def survey(self, host: str, interpret: bool) -> list[Card]:
        # Asked through the reference library, which a worker has whatever else it lacks.
        found = await asyncio.gather(*(self._run(host, version, package) for package in _PACKAGES))
        differences = [
            f"{'no ' + name if theirs is None else name + ' ' + theirs}, not {ours}"
            for (package, name), theirs in zip(_PACKAGES.items(), found, strict=True)
            if (ours := _own_release(package)) and ours != _release(theirs)
        ]
        if differences:
            raise TunerError(f"it has {'; '.join(differences)}")
        return cast(list[Card], await self._run(host, self._node.survey, interpret))

    async def _run(self, host: str, function: Any, *args: Any) -> Any:
        try:
            return (await self._client.run(function, *args, workers=[host]))[host]
        except PackageNotFoundError:
            return None
        except Exception as error:
            raise TunerError(summary(error)) from None

    def pack(self, targets: Iterable[str]) -> Upload:
        return pack(targets)

    async def start(self, host: str, setup: Setup) -> Node:
        try:
            return cast(Node, await self._client.submit(self._node, setup, actor=True, workers=[host], pure=False))
        except Exception as error:
            raise TunerError(summary(error)) from None

    async def close(self) -> None:
        if self._client is not None:
            with suppress(Exception):
                await asyncio.wait_for(self._client.close(), 2.0)


def _own_release(package: str) -> str | None:
    try:
        return _release(version(package))
    except PackageNotFoundError:
        return None


def _release(text: str | None) -> str | None:
    """The version without a suffix such as `+cpu`: the machine that searches needs no CUDA."""
    return text and text.partition("+")[0]
