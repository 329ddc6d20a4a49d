"""From a shape with ranges to the shapes that stand for it: many to choose among, and a few to search in full."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.bench.description import Description, Resolved
from tuner.bench.interface import RangeProblem
from tuner.bench.pool import WorkerPool
from tuner.core.domain import RuleDomain
from tuner.core.errors import TunerError
from tuner.core.ranges import draw_shapes, ranges_in
from tuner.core.space import facts_of
from tuner.core.task import Config, Shape, Task, text_of

_DRAWS = 2048  # for each ranged dimension
_DERIVED_DRAWS = 1024  # where each costs a call of `inputs`
_PROBED = 256  # draws that show whether any dimension follows from the ranged ones
_STAND_INS = 64  # draws that are tried beside one whose space is empty; as many again are spread over the others
_SEARCHED = 3  # shapes for each ranged dimension, on a card, besides the two ends
_SEARCHED_ON_INTERPRETER = 3
_IN_USE = 128  # shapes at which the config that a call gets today is looked up
_MAX_RANGED = 4  # dimensions that add to these counts


def load_range(
    pool: WorkerPool, description: Description, asked: Shape, dtype: str, weight: float | None
) -> tuple[RangeProblem, list[Resolved]]:
    """The range, and the shapes in it that get a search of their own."""
    target, ranges = description.target, ranges_in(asked)
    if description.captured:
        raise TunerError(f"{description.name} was captured, so it has inputs only for its own shapes, not for a range")
    scale = min(len(ranges), _MAX_RANGED)
    drawn = draw_shapes(asked, _DRAWS * scale)
    count = 2 + _SEARCHED * scale if pool.on_card else _SEARCHED_ON_INTERPRETER
    searched = [_searchable(pool, description, asked, dtype, drawn, at) for at in _spread(drawn, count, text_of(asked))]
    task = searched[0].task
    spellings = {name.lower(): name for name in task.shape}
    names = {name if name in task.shape else spellings[name.lower()]: name for name in ranges}
    for name in names.keys() & {*description.exact}:
        raise TunerError(f"{name} is an `exact` dimension of {task.kernel}, so list its values in place of a range")
    for name in (name for name in names if type(task.shape[name]) is not int):
        raise TunerError(f"{name} of {task.kernel} is not a size, so it cannot be a range")
    shapes = [(task.shape | {name: shape[given] for name, given in names.items()}, times) for shape, times in drawn]
    probed = pool.ask("complete", target, [shape for shape, _ in draw_shapes(asked, _PROBED)], dtype)
    if _derived([*(each.task.shape for each in searched), *filter(None, probed)], names):
        drawn = draw_shapes(asked, _DERIVED_DRAWS)
        completed = pool.ask("complete", target, [shape for shape, _ in drawn], dtype)
        shapes = [(shape, times) for shape, (_, times) in zip(completed, drawn, strict=True) if shape]
        shapes += [(each.task.shape, 1) for each in searched if each.task.shape not in completed]
    whole = [shape for shape, _ in shapes]
    derived = _derived(whole, names)
    own = {name: asked[names[name]] if name in names else v for name, v in task.shape.items() if name not in derived}
    gated = {name: [] if type(v[0]) is int and name not in description.exact else v for name, v in derived.items()}
    facts, draws = facts_of({}, task.dtype, pool.card.gpu), [times for _, times in shapes]
    problem = RangeProblem(replace(task, shape=own), description.space, facts, whole, draws, gated, weight)
    spread = whole[:: len(whole) // _IN_USE + 1] if pool.on_card else ()
    return replace(problem, in_use=configs_in_use(pool, target, [replace(task, shape=s) for s in spread])), searched


def configs_in_use(pool: WorkerPool, target: str, tasks: Iterable[Task]) -> list[Config]:
    """What calls get today: exported or shipped configs, or the default."""
    chosen = (pool.ask("chosen", target, task)[0] for task in tasks)
    return [config for config in chosen if isinstance(config, dict)]


def _searchable(
    pool: WorkerPool, description: Description, asked: Shape, dtype: str, drawn: list[tuple[Shape, int]], at: int
) -> Resolved:
    """The draw at this position, or a near one at which the rules allow some config."""
    nearest = sorted(range(len(drawn)), key=lambda other: abs(other - at))
    for position in [*nearest[:_STAND_INS], *nearest[_STAND_INS :: len(drawn) // _STAND_INS + 1], at]:
        found = _resolve(pool, description.target, drawn[position][0], dtype, asked)
        space, facts = description.space, facts_of(found.task.shape, found.task.dtype, pool.card.gpu)
        if not space.broken_rule(found.default, facts):
            break
        if len(RuleDomain(space, facts).candidates(1, np.random.default_rng(0))[0]):
            break
    return found


def _resolve(pool: WorkerPool, target: str, shape: Shape, dtype: str, asked: Shape) -> Resolved:
    try:
        return pool.ask("resolve", target, shape, dtype)  # type: ignore[no-any-return]
    except TunerError as error:
        is_of_size = "`inputs`" in str(error) and not re.search("unknown dimension|the shape lacks", str(error))
        hint = ". If only some sizes are valid, give the range a step, as in 64..4096:64"
        raise TunerError(f"in the range {text_of(asked)}: {error}{hint * is_of_size}") from None


def _spread(drawn: list[tuple[Shape, int]], count: int, seed: str) -> list[int]:
    """The positions of both ends, and of one draw from each equal share. Each range gets others, by its `seed`."""
    inner = count - 2
    shares = (np.arange(inner) + np.random.default_rng(zlib.crc32(seed.encode())).uniform(0.1, 0.9, inner)) / inner
    total = np.cumsum([times for _, times in drawn])
    return sorted({0, *np.searchsorted(total, shares * total[-1]).tolist(), len(drawn) - 1})


def _derived(shapes: list[Shape], ranged: dict[str, str]) -> dict[str, list[Any]]:
    """The values of each dimension that changes with the ranged ones."""
    if any(shape.keys() != shapes[0].keys() for shape in shapes):
        raise TunerError("the template has other dimensions at some sizes of the range; split the range there")
    seen = {name: list(dict.fromkeys(shape[name] for shape in shapes)) for name in shapes[0] if name not in ranged}
    return {name: values for name, values in seen.items() if len(values) > 1}
