"""Running a kernel once for each binary that its calls may need, so that no later call has to compile."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tuner.core.errors import NoValidConfig, TunerError, summary
from tuner.core.ranges import alignment_of, draw_shapes, ranges_in
from tuner.core.task import Config, Shape, key_of, text_of
from tuner.core.template import Template

_MAX_SHAPES = 16384  # of one range; a larger range is sampled

Choose = Callable[[Shape, torch.dtype], Config]


def precompile(
    template: Template, choose: Choose, wanted: Iterable[tuple[Shape, str]], device: torch.device
) -> list[Config]:
    """`wanted` holds shapes, perhaps with ranges, and their dtypes. Returns the configs that ran."""
    ran: dict[object, Config] = {}
    seen: set[object] = set()
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for asked, name in wanted:
            dtype = getattr(torch, name)
            for given, shape, config in _choices(template, choose, asked, dtype, device):
                if traits := {(name, key_of(config), trait) for trait in _traits(shape)} - seen:
                    args, kwargs = template.make_inputs(given, dtype, device)
                    template.function(*args, **kwargs, config=config.copy())
                    seen |= traits
                    ran.setdefault(key_of(config), config.copy())
    return list(ran.values())


def _choices(
    template: Template, choose: Choose, asked: Shape, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Shape, Shape, Config]]:
    """Each shape as `inputs` takes it and as `shape` reads it, with its config. A range may have sizes with none."""
    error: Exception | None = None
    served = False
    for given, _ in draw_shapes(asked, _MAX_SHAPES):
        try:
            shape = _complete(template, given, dtype, device)
            config = choose(shape, dtype)
        except (NoValidConfig, ValueError, AssertionError) as raised:
            error = raised
            continue
        for name in ranges_in(asked).keys() - shape.keys():
            raise TunerError(f"{template.name} has no dimension {name}")
        served = True
        yield given, shape, config
    if error and not served:
        raise TunerError(f"cannot compile {template.name} for {text_of(asked)}: {summary(error)}")


def _complete(template: Template, given: Shape, dtype: torch.dtype, device: torch.device) -> Shape:
    try:
        return template.shape_of(template.make_inputs(given, dtype, torch.device("meta")))
    except (RuntimeError, TypeError):  # they need data, or a real device
        return template.shape_of(template.make_inputs(given, dtype, device))


def _traits(shape: Shape) -> list[Any]:
    """Triton compiles apart for 1 and for multiples of 16. Host code may test other powers of 2, or round up to one."""
    sizes = {name: value for name, value in shape.items() if type(value) is int}
    kinds = tuple((v == 1, int(v) % 16 == 0) if name in sizes else v for name, v in shape.items())
    return [(kinds, name, alignment_of(size, 256), (size - 1).bit_length()) for name, size in sizes.items()] or [kinds]
