"""What a search and a node say to each other. It goes in batches, so a fast card costs no more calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.bench.cards import Card
from tuner.bench.device_group import Usage
from tuner.bench.interface import Capacity
from tuner.cluster.upload import Parcel


@dataclass(frozen=True)
class Setup:
    """What a node of one search is opened with."""

    cards: list[Card]  # of one kind
    cards_on_host: int  # those of other kinds need cores too
    timeout_s: float
    seed: int
    parcel: Parcel | None
    jobs: int | None = None  # compiling processes on the host; None leaves it to the host's cores


class Order(NamedTuple):
    number: int
    card: int | None  # whose bench to call; None calls the node itself
    method: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Delivery:
    orders: list[Order]
    cancelled: list[int]


@dataclass(frozen=True)
class Report:
    answers: list[tuple[int, Any]]  # by order; each is a result or an exception
    accepted: int  # the last order that `rooms` allows for
    rooms: list[Capacity]  # by card; the room for compiles is the node's, and so the same in each
    usage: Usage | None


class NodeLost(Exception):
    """The node died, or can no longer measure. Its unanswered orders may be given to another."""
