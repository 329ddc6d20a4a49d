"""Reads the text of one of Inductor's templates, and rewrites it so that its tiles are `constexpr` parameters."""

import ast
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import triton.language as tl

from tuner.backends.inductor_templates import TILINGS
from tuner.capture.kernel_text import KernelText

# What Inductor writes in a size that it derives from dynamic ones.
_ARITHMETIC = {
    "triton_helpers": SimpleNamespace(div_floor_integer=operator.floordiv, remainder_integer=operator.mod),
    "tl": SimpleNamespace(maximum=max, minimum=min),
}


class TemplateText:
    def __init__(self, kernel: KernelText) -> None:
        self.options: dict[str, int] = {}  # the constants that Inductor wrote at its top
        self._variables: dict[str, str] = {}  # the expression that each is first given
        function = _function(kernel)
        for statement in function.body:
            match statement:
                case ast.AnnAssign(ast.Name(name), _, ast.Constant(int() as value)):
                    self.options.setdefault(name, value)
                case ast.Assign([ast.Name(name)], expression):
                    self._variables.setdefault(name, ast.unparse(expression))
        # A program's `kernel_options` are written into both passes, so a tile counts only where it is read.
        read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        self.tiling = next(
            each
            for each in TILINGS
            if each.options <= self.options.keys() and {*each.sizes} <= self._variables.keys() and {*each.tiles} <= read
        )
        # Its tiles are its last parameters. Its helpers, which repeated them, get them as their first.
        self.with_parameters = _rewritten(kernel, list(self.tiling.tiles), is_helper=False)

    def sizes(self, integers: Mapping[str, int]) -> dict[str, int]:
        """The tiling's sizes at a launch with these integer arguments, as far as they follow from them."""
        found = {}
        for name in self.tiling.sizes:
            with suppress(Exception):
                found[name] = operator.index(eval(self._variables[name], {**_ARITHMETIC, **integers}))
        return found


def texts_in(kernel: KernelText) -> Iterator[str]:
    """Of a rewritten kernel and its helpers, which hold a program's `score_mod` and `mask_mod`."""
    yield kernel.text
    for helper in kernel.scope.values():
        if isinstance(helper, KernelText):
            yield from texts_in(helper)


def _rewritten(kernel: KernelText, tiles: Sequence[str], is_helper: bool) -> KernelText:
    function, helpers = _function(kernel), _helpers(kernel)
    given = {name for name, helper in helpers.items() if _assignments(_function(helper), tiles)}
    for call in ast.walk(function):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in given:
            call.args[:0] = map(ast.Name, tiles)
    annotations = kernel.annotations
    if assignments := _assignments(function, tiles):
        function.body = [statement for statement in function.body if statement not in assignments]
        place = 0 if is_helper else len(function.args.args)  # a helper's last parameters may have defaults
        function.args.args[place:place] = [ast.arg(name, assignments[0].annotation) for name in tiles]
        annotations = annotations | dict.fromkeys(tiles, tl.constexpr)
    scope = kernel.scope | {name: _rewritten(helper, tiles, is_helper=True) for name, helper in helpers.items()}
    return replace(kernel, text=ast.unparse(function) + "\n", scope=scope, annotations=annotations)


def _function(kernel: KernelText) -> Any:
    return ast.parse(kernel.text).body[0]


def _helpers(kernel: KernelText) -> dict[str, KernelText]:
    """The Triton functions that it names, and that Inductor generated with it."""
    functions = {name: value for name, value in kernel.scope.items() if hasattr(value, "arg_names")}
    return {name: KernelText.of(each) for name, each in functions.items() if each.fn.__module__ == kernel.module}


def _assignments(function: ast.FunctionDef, names: Sequence[str]) -> list[ast.AnnAssign]:
    return [each for each in function.body if isinstance(each, ast.AnnAssign) and ast.unparse(each.target) in names]
