"""Runs in a worker: answers the command's questions about a template."""

import inspect
import os
import re
import warnings
from collections.abc import Mapping

import numpy as np
import torch
import triton

from tuner.backends.cuda import toolchain_of
from tuner.backends.meta_device import bytes_in, shaped_inputs
from tuner.bench.cards import Card
from tuner.bench.description import Description, Resolved
from tuner.bench.timing.health import driver_version
from tuner.bench.workers.loading import load, users_code
from tuner.core.domain import RuleDomain
from tuner.core.dtypes import dtype_name
from tuner.core.errors import NoValidConfig, TunerError, choices
from tuner.core.goal import USUAL_GOAL, Goal
from tuner.core.result import Origin
from tuner.core.source_hash import CODE_DIGITS, source_hash
from tuner.core.space import facts_of
from tuner.core.task import Config, Shape, Task, text_of
from tuner.core.template import Template, call_with
from tuner.runtime.calls import leading_tensor
from tuner.runtime.device import set_meta_gpu
from tuner.runtime.lookup import ExportedConfigs

_MAX_PRUNED = 20_000  # configs of one shape that are offered to a pruner
_MISTYPED_RANGE = re.compile(r"\d+ *([-:\u2013\u2026]|to|\.{3}) *\d+")
# Triton's C++ passes read these, so they have no knob.
_COMPILER_VARIABLES = ("DISABLE_LLVM_OPT", "DISABLE_MMA_V3", "DISABLE_MMA_V5", "DISABLE_FAST_REDUCTION")


class Describer:
    def __init__(self, card: Card) -> None:
        self._gpu = card.gpu
        set_meta_gpu(card.gpu)

    def describe(self, target: str, to_run: bool = True, goal: Goal = USUAL_GOAL) -> Description:
        """Only a template that is `to_run` needs its compiler, whose version then counts in its `harness`."""
        template, on_card = load(target).template, bool(self._gpu.capability)
        if not on_card:
            goal.check_on_interpreter()
        toolchain = toolchain_of(template.reach.cuda_files, self._gpu) if to_run else ()
        short = template.harness[:CODE_DIGITS]
        with_tools = source_hash(short, toolchain) if toolchain else short
        origin = Origin(
            template=template.identity,
            file=str(template.file),
            source=template.source,
            harness=with_tools + template.harness[CODE_DIGITS:],
            arch=self._gpu.arch,
            timing=goal.timing if on_card else "interpreter",
            triton=triton.__version__,
            torch=str(torch.__version__),
            driver=driver_version() if on_card else "none",
            compiler_options=compiler_options(),
            reference=template.harness,
            older_hashes=(template.source[:CODE_DIGITS], short, with_tools),
            objective=goal.objective,
            bitwise=goal.bitwise,
        )
        space = template.space.for_arch(self._gpu.arch)
        declared = template.shapes, template.dtypes, template.exact, template.settable
        return Description(
            target,
            template.name,
            origin,
            space,
            *declared,
            first_are_authors=template.first_are_authors,
            has_backward=template.backward is not None and template.backward.in_search,
        )

    def resolve(self, target: str, asked: Shape, dtype: str) -> Resolved:
        """Fills in the dimensions left out, and checks that the template's inputs have the shape asked for."""
        template = load(target).template
        with users_code(f"{template.name} at {text_of(asked)}" if asked else f"{template.name} with no --shape"):
            asked = _respelled(asked, inspect.signature(template.inputs).parameters)
            mistyped = any(_MISTYPED_RANGE.fullmatch(str(value)) for value in asked.values())
            with users_code("`inputs` failed" + " (write a range as 1..8192)" * mistyped):
                arguments = shaped_inputs(template, asked, getattr(torch, dtype))
            with users_code("`shape` failed"):
                shape = template.shape_of(arguments)
            for name, value in asked.items():
                if name not in shape:
                    raise TunerError(f"unknown dimension {name}; {choices(name, shape)}")
                if shape[name] != value:
                    raise TunerError(f"`inputs` was given {name}={value}, but `shape` reads {name}={shape[name]}")
            for name in template.exact:
                if name not in shape:
                    raise TunerError(f"`exact` names unknown dimension {name}; {choices(name, shape)}")
            actual = leading_tensor(arguments).dtype
            with users_code("`default` failed"):
                default = template.default_for(shape, actual, self._gpu)
            flops = template.flops and float(call_with(template.flops, shape, "flops"))
            task = Task(template.name, self._gpu.name, dtype_name(actual), shape)
            first = call_with(template.first, shape, "first") if template.first else ()
            return Resolved(task, default, flops, bytes_in(arguments), first, self._allowed(template, task, default))

    def complete(self, target: str, shapes: list[Shape], dtype: str) -> list[Shape | None]:
        """Each shape with all its dimensions, or None where the template refuses it."""
        completed: list[Shape | None] = []
        for shape in shapes:
            try:
                completed.append(self.resolve(target, shape, dtype).task.shape)
            except TunerError:
                completed.append(None)
        return completed

    def _allowed(self, template: Template, task: Task, default: Config) -> list[Config] | None:
        """The configs that the template's pruner keeps, or None without one. If it keeps none, only the default."""
        if template.prune is None:
            return None
        domain = RuleDomain(template.space.for_arch(self._gpu.arch), facts_of(task.shape, task.dtype, self._gpu))
        rows, _ = domain.candidates(_MAX_PRUNED, np.random.default_rng(0))
        kept = call_with(template.prune, {**task.shape, "configs": map(domain.decode, rows)}, "prune")
        return None if kept is None else kept or [default]

    def chosen(self, target: str, task: Task) -> tuple[Config | str, list[str]]:
        """The config that a call would use, or why there is none; and the runtime's warnings."""
        with warnings.catch_warnings(record=True) as caught:
            try:
                config: Config | str = load(target).choose(task.shape, getattr(torch, task.dtype), self._gpu)
            except NoValidConfig as error:
                config = str(error)
        return config, [str(warning.message) for warning in caught]

    def reads_bitwise_file(self, target: str) -> bool:
        """Whether calls get their configs from a file that promises the default's bits."""
        with warnings.catch_warnings(action="ignore"):  # `chosen` reports them
            return ExportedConfigs(load(target).template, self._gpu).is_bitwise


def compiler_options() -> str:
    """The settings of Triton that change a binary though the source and the config are the same."""
    knobs = triton.knobs
    unusual = {
        "fp32_default": knobs.language.fp32_default,
        "debug": knobs.runtime.debug,
        "override_arch": knobs.runtime.override_arch,
        "kernel_override": knobs.compilation.override,
        "instrumentation_mode": knobs.compilation.instrumentation_mode,
        "disable_ptxas_opt": knobs.nvidia.disable_ptxas_opt,
        "ptxas_options": knobs.nvidia.ptxas_options,
        "libdevice_path": knobs.nvidia.libdevice_path,
        **{name: os.environ.get(name) for name in _COMPILER_VARIABLES},
    }
    chosen = {name: value for name, value in unusual.items() if value and value != "0"}
    return text_of({"enable_fp_fusion": bool(knobs.language.default_fp_fusion), **chosen})


def _respelled(shape: Shape, known: Mapping[str, inspect.Parameter]) -> Shape:
    """With `m` read as `M` where only one dimension can be meant, and `1` as `true` where the default is a boolean."""
    spelled: Shape = {}
    for name, value in shape.items():
        alike = [other for other in known if other.lower() == name.lower()]
        name = alike[0] if len(alike) == 1 else name
        if name in spelled:
            raise TunerError(f"dimension {name} is given twice")
        kind = type(known[name].default) if name in known else None
        if (kind is bool and value in (0, 1)) or (kind is str and type(value) is int):
            value = kind(value)
        spelled[name] = value
    return spelled
