"""Why a winner wins, as the table and the sentences that the terminal, MLflow and the report share."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tuner.core.explanation import Contender, Edge, Launch, heaviest
from tuner.core.result import Result
from tuner.core.stats import TIE
from tuner.core.task import text_of
from tuner.core.text import time_text, value_text

HEADINGS = ("time", "ceiling", "registers", "spills", "shared", "occupancy", "limited by", "waves")
_BUSIER = 1.15  # a smaller difference in the use of the multiprocessors is not mentioned
_FULLER = 1.5  # likewise in occupancy
_NOTABLE = 0.05  # the share of a call's time above which an empty kernel's is mentioned


class Entrant(NamedTuple):
    """A contender as text."""

    name: str  # winner, default, rival 1, ...
    config: str  # the winner's whole config, or where another differs from it
    rows: list[tuple[str, list[str]]]  # for each launch, its kernel and a cell under each of `HEADINGS`


def named_contenders(result: Result) -> dict[str, Contender]:
    """A result of an earlier version, which has no contenders, gives the winner and its time."""
    if not result.contenders and result.config is not None and result.latency_us:
        return {"winner": Contender("winner", result.config, result.latency_us, ceiling_share=result.ceiling_share)}
    rivals = [each for each in result.contenders if each.role == "rival"]
    others: dict[str, Contender] = {each.role: each for each in result.contenders if each.role != "rival"}
    return others | {f"rival {number}": rival for number, rival in enumerate(rivals, 1)}


def entrants(result: Result) -> list[Entrant]:
    found, winner = [], result.config or {}
    for name, each in named_contenders(result).items():
        own = {key: value for key, value in each.config.items() if name == "winner" or value != winner.get(key)}
        timed = [time_text(each.latency_us), percent(each.ceiling_share)]
        rows = [
            (launch.kernel or "", [*(["", ""] if number else timed), *_cells(launch)])
            for number, launch in enumerate(each.launches or [Launch()])
        ]
        found.append(Entrant(name, text_of(own, " "), rows))
    return found


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _cells(launch: Launch) -> list[str]:
    counts = ["" if count is None else str(count) for count in (launch.registers, launch.spills)]
    shared = "" if (size := launch.shared_bytes) is None else f"{size} B" if size < 1024 else f"{size / 1024:.0f} KB"
    waves = "" if (n := launch.waves) is None else "<0.01" if n < 0.005 else f"{n:.{2 if n < 100 else 0}f}"
    return [*counts, shared, percent(launch.occupancy), launch.limited_by or "", waves]


def findings(result: Result) -> list[str]:
    """What the recorded figures show. They are differences between configs, which need not be causes."""
    if result.status != "ok" or not result.latency_us:
        return []
    return [*_against_ceiling(result), *_against_default(result), *_against_rivals(result), *_on_edges(result)]


def unknowns(result: Result) -> str | None:
    """What the explanation of a winner lacks, and why."""
    if result.status != "ok":
        return None
    if not result.contenders:
        return "Resources, rivals and edges are unknown, since an earlier version recorded this. Search again for them."
    if not (launches := result.contenders[0].launches):
        why = "nothing is compiled for the interpreter" if result.timing == "interpreter" else "no launch was seen"
        return f"Registers, spills, shared memory, occupancy and waves are unknown: {why}."
    if heaviest(launches).waves is None:
        return "Occupancy and waves are unknown: only a Triton launch shows its grid."
    return None


def _against_ceiling(result: Result) -> Iterator[str]:
    if result.ceiling_share is None:
        return
    reach = f"reaches {percent(result.ceiling_share)} of the card's {result.bound} ceiling"
    if (empty := result.probes_us.get("empty", 0.0)) > _NOTABLE * (result.latency_us or 0):
        reach += f", and even an empty kernel takes {time_text(empty)}"
    yield f"It is at the card's limit, so more tuning is pointless: it {reach}." if result.at_limit else f"It {reach}."


def _against_default(result: Result) -> Iterator[str]:
    named = named_contenders(result)
    if "default" not in named:
        if result.default_us == result.latency_us:
            yield "The default won: no other config was faster beyond noise."
        return
    ours, theirs = (heaviest(named[name].launches) for name in ("winner", "default"))
    if theirs.spills and ours.spills is not None and theirs.spills > ours.spills:
        yield f"The default spills {theirs.spills} registers of each thread, and the winner {ours.spills or 'none'}."
    if (busy := _busy(ours)) and (idle := _busy(theirs)) and busy > _BUSIER * idle:
        yield (
            f"The default's {theirs.blocks:,} blocks keep the multiprocessors {idle:.0%} busy, "
            f"and the winner's {ours.blocks:,} keep them {busy:.0%} busy."
        )
    # Room for more blocks helps only a grid that has more.
    if ours.occupancy and theirs.occupancy and ours.occupancy >= _FULLER * theirs.occupancy and (theirs.waves or 0) > 1:
        yield (
            f"The default's occupancy is {theirs.occupancy:.0%}, limited by {theirs.limited_by}, "
            f"and the winner's is {ours.occupancy:.0%}."
        )


def _busy(launch: Launch) -> float | None:
    """The mean number of blocks that a multiprocessor runs, over the most that one runs."""
    if not (launch.waves and launch.blocks_per_sm):
        return None
    mean = round(launch.waves * launch.blocks_per_sm, 2)
    return mean / math.ceil(mean) if mean else launch.waves * launch.blocks_per_sm


def _against_rivals(result: Result) -> Iterator[str]:
    if rivals := [each.latency_us for each in result.contenders if each.role == "rival"]:
        behind = min(rivals) / (result.latency_us or 1)
        yield f"The closest rival takes {behind - 1:.0%} longer." if behind > TIE else "The closest rival is as fast."


def matters(edge: Edge) -> bool:
    """Whether the trials leave room for a gain beyond this edge."""
    return edge.gain is None or edge.gain > TIE


def _on_edges(result: Result) -> Iterator[str]:
    config = result.config or {}
    clauses = [
        f"{edge.parameter}={config[edge.parameter]} is the {edge.side}"
        + ("" if result.at_limit else f", so add {' and '.join(map(value_text, edge.add))}")
        for edge in filter(matters, result.edges)
    ]
    if clauses:
        yield f"It lies on the edge of its space: {'; '.join(clauses)}."
    if level := {edge.parameter: config[edge.parameter] for edge in result.edges if not matters(edge)}:
        yield f"It lies on the edge at {text_of(level, ' and ')}, but other values did as well."
