"""Every card that one search is given. Watches the hosts, and opens a node wherever there is a card that it wants."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Self

from tuner.bench.cards import Card
from tuner.bench.crew import Crew
from tuner.bench.loop_thread import LoopThread
from tuner.cluster.bench import ClusterCrew
from tuner.cluster.hosts import Hosts
from tuner.cluster.kinds import Kinds
from tuner.cluster.link import Link
from tuner.cluster.orders import NodeLost, Setup
from tuner.cluster.shipping import Parcel
from tuner.cluster.team import Team
from tuner.core.errors import TunerError, summary

_ROLL_CALL_S = 0.25
_PATIENCE_S = 600.0  # with no worker; a queue such as Slurm's may be slow to give one
_MAX_FAULTS = 4  # of a node that stays reachable; a config that breaks it costs two
# A report costs this process about a millisecond, so with many nodes each reports less often.
_LINGER_S, _LINGER_PER_NODE_S = 0.01, 0.005


class Fleet:
    def __init__(self, hosts: Hosts, wanted: str, tell: Callable[[str], None]) -> None:
        self._hosts, self._tell = hosts, tell
        self._kinds = Kinds(hosts, wanted, tell)
        self._teams: dict[str, Team] = {}
        self._links: set[Link] = set()
        self._present: Collection[str] = ()
        self._serving: Counter[str] = Counter()  # hosts, by kind
        self._refusals: dict[tuple[str, str], str] = {}  # by kind and host
        self._watching: Future[None] | None = None
        self._loop = LoopThread()

    def kinds(self) -> list[Card]:
        """One card of each kind to tune for. Kinds that arrive later are left alone."""
        return self._loop.submit(self._kinds.choose(_PATIENCE_S)).result()

    def crews(self, timeouts: dict[Card, float], seed: int, targets: Iterable[str]) -> list[Crew]:
        """Starts to open nodes for those kinds, each with its deadline for one run of one config."""
        parcel = self._hosts.pack(targets)
        self._teams = {card.gpu.name: Team(card.gpu, limit, self._loop) for card, limit in timeouts.items()}
        self._watching = self._loop.submit(self._watch(seed, parcel))
        return [ClusterCrew(team) for team in self._teams.values()]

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

    def _go_without(self, team: Team, waited_s: float) -> None:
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
                stays.append(self._stay(host, team, Setup(own, len(cards), team.timeout_s, seed, parcel)))
        await asyncio.gather(*stays)

    async def _stay(self, host: str, team: Team, setup: Setup) -> None:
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

    async def _use(self, link: Link, team: Team) -> None:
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
