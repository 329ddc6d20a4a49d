"""Which cards the hosts have, and which kinds of them `--gpu` means."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable

from tuner.bench.cards import Card, means_interpreter
from tuner.cluster.hosts import Hosts
from tuner.core.errors import TunerError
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
