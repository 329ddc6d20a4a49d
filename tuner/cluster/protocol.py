"""The messages between a search and a node. Calls and replies travel in batches, so a fast card needs no more."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.bench.cards import Card
from tuner.bench.device_group import Usage
from tuner.bench.interface import Capacity
from tuner.cluster.upload import Upload


@dataclass(frozen=True)
class Setup:
    """What a node is created with."""

    cards: list[Card]  # of one kind
    cards_on_host: int  # those of other kinds need cores too
    timeout_s: float
    seed: int
    upload: Upload | None
    jobs: int | None = None  # compiling processes on the host; None leaves it to the host's cores


class Call(NamedTuple):
    number: int
    card: int | None  # whose bench to call; None calls the node itself
    method: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Report:
    replies: list[tuple[int, Any]]  # by the call's number; each is a result or an exception
    received: int  # the number of the last call that `capacities` takes into account
    capacities: list[Capacity]  # by card; the cards share their compilers, so `new_configs` is the same in each
    usage: Usage | None


class NodeLost(Exception):
    """The node died, or can no longer measure. Its unanswered calls may be given to another."""
