"""Every card that one search is given. Watches the hosts, and opens a node wherever there is a card that it wants."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Self

from tuner.bench.cards import Card, means_interpreter
from tuner.bench.device_group import DeviceGroup
from tuner.bench.loop_thread import LoopThread
from tuner.cluster.bench import ClusterDeviceGroup
from tuner.cluster.hosts import Hosts
from tuner.cluster.link import Link
from tuner.cluster.node_group import NodeGroup
from tuner.cluster.protocol import NodeLost, Setup
from tuner.cluster.upload import Parcel
from tuner.core.errors import TunerError, summary
from tuner.core.gpu import name_matches

_SURVEY_S = 120.0
_GLANCE_S = 0.25


class Kinds:
    def __init__(self, hosts: Hosts, wanted: str, tell: Callable[[str], None]) -> None:
        self._hosts, self._wanted, self._tell = hosts, wanted, tell
        self._interpret = means_interpreter(wanted)
        self._surveys: dict[str, list[Card] | TunerError] = {}

    async def choose(self, patience_s: float) -> list[Card]:
        hosts = await self._first_hosts(patience_s)
        cards = await self._all_cards(hosts)
        if not cards and self._wanted.lower() in ("auto", "all") and not self._refusals():
            self._interpret, self._surveys = True, {}
            cards = await self._all_cards(hosts)
        refusals = self._refusals()
        if not cards and refusals:
            raise TunerError(refusals[0] + f" ({len(refusals) - 1} more were refused)" * (len(refusals) > 1))
        for refusal in refusals:
            self._tell(refusal)
        names = [name for name, _ in Counter(card.gpu.name for card in cards).most_common()]
        if self._wanted.lower() == "auto":
            chosen = names[:1]
            if names[1:]:
                self._tell(f"{', '.join(names[1:])} will not be used; --gpu all tunes for every kind of card")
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
                self._tell(self._refusal(host, found))
        found = self._surveys[host]
        return found if isinstance(found, list) else []

    def knows(self, hosts: Iterable[str]) -> bool:
        return all(host in self._surveys for host in hosts)

    def forget(self, host: str) -> None:
        """Another worker may come to have its name."""
        self._surveys.pop(host, None)

    async def _first_hosts(self, patience_s: float) -> list[str]:
        give_up = time.monotonic() + patience_s
        if not (hosts := await self._hosts.present()):
            self._tell(f"{self._hosts.name} has no worker yet; waiting for one")
        while not hosts:
            if time.monotonic() > give_up:
                raise TunerError(f"no worker joined {self._hosts.name} in {patience_s:.0f} s")
            await asyncio.sleep(_GLANCE_S)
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


_ROLL_CALL_S = 0.25
_PATIENCE_S = 600.0  # with no worker; a queue such as Slurm's may be slow to give one
_MAX_FAULTS = 4  # of a node that stays reachable; a config that breaks it costs two
# A report costs this process about a millisecond, so with many nodes each reports less often.
_LINGER_S, _LINGER_PER_NODE_S = 0.01, 0.005


class ClusterManager:
    def __init__(self, hosts: Hosts, wanted: str, tell: Callable[[str], None], jobs: int | None = None) -> None:
        self._hosts, self._tell, self._jobs = hosts, tell, jobs
        self._kinds = Kinds(hosts, wanted, tell)
        self._teams: dict[str, NodeGroup] = {}
        self._links: set[Link] = set()
        self._present: Collection[str] = ()
        self._serving: Counter[str] = Counter()  # hosts, by kind
        self._refusals: dict[tuple[str, str], str] = {}  # by kind and host
        self._watching: Future[None] | None = None
        self._loop = LoopThread()

    def kinds(self) -> list[Card]:
        """One card of each kind to tune for. Kinds that arrive later are left alone."""
        return self._loop.submit(self._kinds.choose(_PATIENCE_S)).result()

    def groups(self, timeouts: dict[Card, float], seed: int, targets: Iterable[str]) -> list[DeviceGroup]:
        """Starts to open nodes for those kinds, each with its deadline for one run of one config."""
        parcel = self._hosts.pack(targets)
        self._teams = {card.gpu.name: NodeGroup(card.gpu, limit, self._loop) for card, limit in timeouts.items()}
        self._watching = self._loop.submit(self._watch(seed, parcel))
        return [ClusterDeviceGroup(team) for team in self._teams.values()]

    async def _watch(self, seed: int, parcel: Parcel | None) -> None:
        visits: dict[str, asyncio.Task[None]] = {}
        served_at = dict.fromkeys(self._teams, time.monotonic())
        try:
            while True:
                self._present = set(await self._hosts.present())
                for host in visits.keys() - self._present:
                    self._see_off(host)
                    visits.pop(host).cancel()
                for host in self._present - visits.keys():
                    visits[host] = asyncio.create_task(self._visit(host, seed, parcel))
                for visit in visits.values():
                    if visit.done():
                        visit.result()
                for kind, team in self._teams.items():
                    team.roll_calls += 1
                    if self._serving[kind] or not self._kinds.knows(self._present):
                        served_at[kind] = time.monotonic()
                    else:
                        self._go_without(team, time.monotonic() - served_at[kind])
                await asyncio.sleep(_ROLL_CALL_S)
        except Exception as error:
            for team in self._teams.values():
                team.failure = str(error) if isinstance(error, TunerError) else summary(error)
            for link in self._links:
                link.lose(str(error))

    def _see_off(self, host: str) -> None:
        self._kinds.forget(host)
        self._refusals = {key: reason for key, reason in self._refusals.items() if key[1] != host}
        if links := [link for link in self._links if link.host == host]:
            others = any(link.host != host and not link.lost.done() for link in self._links)
            after = "its work goes to the others" if others else f"waiting up to {_PATIENCE_S:.0f} s for another"
            self._tell(f"worker {host} has left; {after}")
        for link in links:
            link.lose("it left the cluster")

    def _go_without(self, team: NodeGroup, waited_s: float) -> None:
        refusals = [f"{host}: {reason}" for (kind, host), reason in self._refusals.items() if kind == team.gpu.name]
        if refusals:
            team.failure = f"no {team.gpu.name} can be used; {refusals[0]}"
        elif waited_s > _PATIENCE_S:
            lack = f"{self._hosts.name} has had no {team.gpu.name} for {_PATIENCE_S:.0f} s"
            team.failure = f"{lack}. Finished trials are kept; the same command resumes"

    async def _visit(self, host: str, seed: int, parcel: Parcel | None) -> None:
        cards = [card for card in await self._kinds.cards_of(host) if card.gpu.name in self._teams]
        stays = []
        for kind, team in self._teams.items():
            if own := [card for card in cards if card.gpu.name == kind]:
                stays.append(self._stay(host, team, Setup(own, len(cards), team.timeout_s, seed, parcel, self._jobs)))
        await asyncio.gather(*stays)

    async def _stay(self, host: str, team: NodeGroup, setup: Setup) -> None:
        """Keeps a node open on the host, until that leaves or is refused."""
        self._serving[team.gpu.name] += 1
        try:
            for _ in range(_MAX_FAULTS):
                link = Link(host, await self._hosts.start(host, setup), self._linger_s)
                self._links.add(link)
                try:
                    await self._use(link, team)
                    await team.confirm()  # a host that has died gets no further than this
                finally:
                    if host in self._present:
                        await link.close()
                    self._links.discard(link)
                self._tell(f"{host} failed, and is started again: {link.lost.result()}")
            raise TunerError(link.lost.result())
        except TunerError as error:
            self._refusals[team.gpu.name, host] = str(error)
            if self._serving[team.gpu.name] > 1 and not team.failure:  # else the search ends, and says why
                self._tell(f"{host} is left out: {error}")
        finally:
            self._serving[team.gpu.name] -= 1

    async def _use(self, link: Link, team: NodeGroup) -> None:
        try:
            link.cards, faults = await link.call(None, "open")
            if not link.cards:
                raise TunerError("; ".join(faults))
            for fault in faults:
                self._tell(f"{link.host} works without {fault}")
            await team.serve(link)
        except NodeLost:
            pass

    def _linger_s(self) -> float:
        return max(_LINGER_S, _LINGER_PER_NODE_S * len(self._links))

    async def _close(self) -> None:
        for team in self._teams.values():
            team.failure = team.failure or "the search is over"
        await asyncio.gather(*(link.close() for link in self._links))
        self._present = ()
        await self._hosts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._watching:
            self._watching.cancel()
        self._loop.submit(self._close()).result()
        self._loop.close()
