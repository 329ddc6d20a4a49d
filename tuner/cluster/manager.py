"""Manages the cards of one search: watches the hosts, and opens a node on each that has a wanted card."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

from tuner.bench.cards import Card, means_interpreter
from tuner.bench.device_group import DeviceGroup
from tuner.bench.loop_thread import LoopThread
from tuner.cluster.bench import ClusterDeviceGroup
from tuner.cluster.hosts import Hosts
from tuner.cluster.node_client import NodeClient
from tuner.cluster.node_group import NodeGroup
from tuner.cluster.protocol import NodeLost, Setup
from tuner.cluster.upload import Upload
from tuner.core.errors import TunerError, summary
from tuner.core.gpu import name_matches

_SURVEY_S = 120.0
_POLL_S = 0.25  # between questions to the scheduler
_WORKER_WAIT_S = 600.0  # with no worker; a queue such as Slurm's may be slow to give one
_MAX_FAULTS = 4  # of a node that stays reachable; a config that breaks it costs two
# A report costs this process about a millisecond, so with many nodes each reports less often.
_REPORT_INTERVAL_S, _REPORT_INTERVAL_PER_NODE_S = 0.01, 0.005


class CardSurvey:
    """Asks each host which cards it has, and chooses the kinds that `--gpu` means."""

    def __init__(self, hosts: Hosts, wanted: str, warn: Callable[[str], None]) -> None:
        self._hosts, self._wanted, self._warn = hosts, wanted, warn
        self._interpret = means_interpreter(wanted)
        self._surveys: dict[str, list[Card] | TunerError] = {}

    async def choose(self) -> list[Card]:
        hosts = await self._first_hosts()
        cards = await self._all_cards(hosts)
        if not cards and self._wanted.lower() in ("auto", "all") and not self._refusals():
            self._interpret, self._surveys = True, {}
            cards = await self._all_cards(hosts)
        refusals = self._refusals()
        if not cards and refusals:
            raise TunerError(refusals[0] + f" ({len(refusals) - 1} more were refused)" * (len(refusals) > 1))
        for refusal in refusals:
            self._warn(refusal)
        names = [name for name, _ in Counter(card.gpu.name for card in cards).most_common()]
        if self._wanted.lower() == "auto":
            chosen = names[:1]
            if names[1:]:
                self._warn(f"{', '.join(names[1:])} will not be used; --gpu all tunes for every kind of card")
        elif self._interpret or self._wanted.lower() == "all":
            chosen = names
        elif not (chosen := [name for name in names if name_matches(self._wanted, name)]):
            found = f"found {', '.join(names)}. Try --gpu all, or" if names else "no GPU was found. Try"
            raise TunerError(f"--gpu {self._wanted} matches no card of {self._hosts.name}; {found} --gpu cpu")
        return [next(card for card in cards if card.gpu.name == name) for name in chosen]

    async def cards_of(self, host: str) -> list[Card]:
        if host not in self._surveys:
            found = await self._survey(host)
            if isinstance(found, TunerError):
                self._warn(self._refusal(host, found))
        found = self._surveys[host]
        return found if isinstance(found, list) else []

    def knows(self, hosts: Iterable[str]) -> bool:
        return all(host in self._surveys for host in hosts)

    def forget(self, host: str) -> None:
        """For a host that has left: a new one may get the same name."""
        self._surveys.pop(host, None)

    async def _first_hosts(self) -> list[str]:
        give_up = time.monotonic() + _WORKER_WAIT_S
        if not (hosts := await self._hosts.present()):
            self._warn(f"{self._hosts.name} has no worker yet; waiting for one")
        while not hosts:
            if time.monotonic() > give_up:
                raise TunerError(f"no worker joined {self._hosts.name} in {_WORKER_WAIT_S:.0f} s")
            await asyncio.sleep(_POLL_S)
            hosts = await self._hosts.present()
        return list(hosts)

    async def _all_cards(self, hosts: Iterable[str]) -> list[Card]:
        surveys = await asyncio.gather(*map(self._survey, hosts))
        return [card for found in surveys if isinstance(found, list) for card in found]

    async def _survey(self, host: str) -> list[Card] | TunerError:
        try:
            self._surveys[host] = await asyncio.wait_for(self._hosts.survey(host, self._interpret), _SURVEY_S)
        except TimeoutError:
            self._surveys[host] = TunerError(f"it did not list its cards in {_SURVEY_S:.0f} s")
        except TunerError as error:
            self._surveys[host] = error
        return self._surveys[host]

    def _refusals(self) -> list[str]:
        return [self._refusal(host, found) for host, found in self._surveys.items() if isinstance(found, TunerError)]

    def _refusal(self, host: str, error: TunerError) -> str:
        return str(error) if host == self._hosts.name else f"worker {host} is refused: {error}"


class ClusterManager:
    """Call `kinds`, then `groups`. `wanted` is the value of `--gpu`, and `jobs` that of `--jobs`."""

    def __init__(self, hosts: Hosts, wanted: str, warn: Callable[[str], None], jobs: int | None = None) -> None:
        self._hosts, self._warn, self._jobs = hosts, warn, jobs
        self._survey = CardSurvey(hosts, wanted, warn)
        self._groups: dict[str, NodeGroup] = {}
        self._nodes: set[NodeClient] = set()
        self._present: Collection[str] = ()
        self._serving: Counter[str] = Counter()  # hosts, by kind
        self._refusals: dict[tuple[str, str], str] = {}  # by kind and host
        self._watching: Future[None] | None = None
        self._loop = LoopThread()
        self._exits = ExitStack()
        self._exits.enter_context(hosts.quiet())
        self._exits.callback(self._loop.close)

    def kinds(self) -> list[Card]:
        """One card of each kind to tune for. Kinds that join later are not used."""
        return self._loop.submit(self._survey.choose()).result()

    def groups(self, timeouts: dict[Card, float], seed: int, targets: Iterable[str]) -> list[DeviceGroup]:
        """Starts to open nodes for those kinds, each with its deadline for one run of one config."""
        upload = self._hosts.pack(targets)
        self._groups = {card.gpu.name: NodeGroup(card.gpu, limit, self._loop) for card, limit in timeouts.items()}
        self._watching = self._loop.submit(self._watch(seed, upload))
        return [ClusterDeviceGroup(group) for group in self._groups.values()]

    async def _watch(self, seed: int, upload: Upload | None) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        served_at = dict.fromkeys(self._groups, time.monotonic())
        try:
            while True:
                self._present = set(await self._hosts.present())
                for host in tasks.keys() - self._present:
                    self._remove_host(host)
                    tasks.pop(host).cancel()
                for host in self._present - tasks.keys():
                    tasks[host] = asyncio.create_task(self._serve_host(host, seed, upload))
                for task in tasks.values():
                    if task.done():
                        task.result()
                for kind, group in self._groups.items():
                    group.polls += 1
                    if self._serving[kind] or not self._survey.knows(self._present):
                        served_at[kind] = time.monotonic()
                    else:
                        self._fail_if_unserved(group, time.monotonic() - served_at[kind])
                await asyncio.sleep(_POLL_S)
        except Exception as error:
            for group in self._groups.values():
                group.failure = str(error) if isinstance(error, TunerError) else summary(error)
            for node in self._nodes:
                node.mark_lost(str(error))

    def _remove_host(self, host: str) -> None:
        self._survey.forget(host)
        self._refusals = {key: reason for key, reason in self._refusals.items() if key[1] != host}
        if nodes := [node for node in self._nodes if node.host == host]:
            others = any(node.host != host and not node.lost.done() for node in self._nodes)
            after = "its work goes to the others" if others else f"waiting up to {_WORKER_WAIT_S:.0f} s for another"
            self._warn(f"worker {host} has left; {after}")
        for node in nodes:
            node.mark_lost("it left the cluster")

    def _fail_if_unserved(self, group: NodeGroup, waited_s: float) -> None:
        refusals = [f"{host}: {reason}" for (kind, host), reason in self._refusals.items() if kind == group.gpu.name]
        if refusals:
            group.failure = f"no {group.gpu.name} can be used; {refusals[0]}"
        elif waited_s > _WORKER_WAIT_S:
            lack = f"{self._hosts.name} has had no {group.gpu.name} for {_WORKER_WAIT_S:.0f} s"
            group.failure = f"{lack}. Finished trials are kept; the same command resumes"

    async def _serve_host(self, host: str, seed: int, upload: Upload | None) -> None:
        cards = [card for card in await self._survey.cards_of(host) if card.gpu.name in self._groups]
        nodes = []
        for kind, group in self._groups.items():
            if own := [card for card in cards if card.gpu.name == kind]:
                setup = Setup(own, len(cards), group.timeout_s, seed, upload, self._jobs)
                nodes.append(self._keep_node_open(host, group, setup))
        await asyncio.gather(*nodes)

    async def _keep_node_open(self, host: str, group: NodeGroup, setup: Setup) -> None:
        """Opens a node on the host, and again after each failure, until the host leaves or is refused."""
        self._serving[group.gpu.name] += 1
        try:
            for _ in range(_MAX_FAULTS):
                node = NodeClient(host, await self._hosts.start(host, setup), self._report_interval_s)
                self._nodes.add(node)
                try:
                    await self._open_and_serve(node, group)
                    await group.wait_for_scheduler()  # a host that has died gets no further than this
                finally:
                    if host in self._present:
                        await node.close()
                    self._nodes.discard(node)
                self._warn(f"{host} failed, and is started again: {node.lost.result()}")
            raise TunerError(node.lost.result())
        except TunerError as error:
            self._refusals[group.gpu.name, host] = str(error)
            if self._serving[group.gpu.name] > 1 and not group.failure:  # else the search ends, and says why
                self._warn(f"{host} is left out: {error}")
        finally:
            self._serving[group.gpu.name] -= 1

    async def _open_and_serve(self, node: NodeClient, group: NodeGroup) -> None:
        try:
            node.cards, faults = await node.call(None, "open")
            if not node.cards:
                raise TunerError("; ".join(faults))
            for fault in faults:
                self._warn(f"{node.host} works without {fault}")
            await group.serve(node)
        except NodeLost:
            pass

    def _report_interval_s(self) -> float:
        return max(_REPORT_INTERVAL_S, _REPORT_INTERVAL_PER_NODE_S * len(self._nodes))

    async def _close(self) -> None:
        for group in self._groups.values():
            group.failure = group.failure or "the search is over"
        await asyncio.gather(*(node.close() for node in self._nodes))
        self._present = ()
        await self._hosts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._watching:
            self._watching.cancel()
        with self._exits:
            self._loop.submit(self._close()).result()
