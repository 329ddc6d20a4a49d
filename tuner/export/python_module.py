"""Writing one template's winners, on every GPU, to one Python module."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from tuner.bench.description import Description
from tuner.core.dtypes import ITEMSIZE
from tuner.core.errors import TunerError
from tuner.core.expression import Expression
from tuner.core.files import check_format, locked, read_text, write_atomically
from tuner.core.goal import Goal
from tuner.core.space import Space
from tuner.export.configs import (
    Options,
    WrittenFile,
    back_up,
    card_named,
    check_goal,
    entry_key,
    file_to_write,
    read_existing,
    winners,
    written_file,
)
from tuner.formats.config_file import MAX_BYTES, ConfigFile, Entry, RangeEntry, read_range
from tuner.tracking.run import DAMAGE
from tuner.tracking.selection import LatestRuns
from tuner.tracking.templates import describe, same_hash

FORMAT = 1
_DOCSTRING = '"""Tuned configs of one kernel: see `config_for`. Written by `tuner export --format python`."""\n'
_LABELS = ("source", "triton", "arch", "template", "notes")
_FUNCTIONS = {
    "cdiv": "(-(-{0} // {1}))",
    "log2": "log2({0})",
    "next_power_of_2": "2 ** ceil(log2(max({0}, 1)))",
}
# A rule's operands may be floats, which Python's own operators refuse.
_BIT_OPERATORS: dict[type, str] = {
    ast.LShift: "{0} * 2 ** {1}",
    ast.RShift: "{0} // 2 ** {1}",
    ast.BitAnd: "int({0}) & int({1})",
    ast.BitOr: "int({0}) | int({1})",
}
_EQUALITY: dict[type, ast.cmpop] = {ast.Is: ast.Eq(), ast.IsNot: ast.NotEq()}


@dataclass(frozen=True)
class GpuConfigs:
    """One GPU's part of a module."""

    file: ConfigFile
    card: dict[str, int]  # those of `capability`, `sms` and `shared_bytes` that are known

    def unknown(self, rule: Expression) -> frozenset[str]:
        """The facts of the card that a rule needs, and that are not known."""
        return (rule.names & {"sms", "shared_bytes"}) - self.card.keys() - self._dimensions()

    def rules(self, space: Space) -> list[Expression]:
        """A rule that names no dimension held when the entry was tuned, so one that cannot be judged is left out."""
        rules, dimensions = space.for_arch(self.file.arch or "").rules, self._dimensions()
        return [rule for rule in rules if rule.names & dimensions or not self.unknown(rule)]

    def _dimensions(self) -> set[str]:
        return {name for entry in self.file.tuned for name in entry.shape}


def export_python(found: Sequence[LatestRuns], path: Path, target: str, options: Options) -> list[WrittenFile]:
    """Returns one item for each GPU that was written. Loads the template, for its rules."""
    description, goal = describe(target), found[0].origin.goal
    with locked(path.parent):
        existing, problem = read_existing(path, lambda: _read_own(path, description, goal), options)
        old = [] if options.replace else existing or []
        parts = {part.file.gpu: part for part in old if _is_current(part.file, description)}
        written = []
        for latest in found:
            latest.check_current(description.origin)
            new, before = winners(latest, options), parts.get(latest.gpu)
            if new or before:
                file, details = file_to_write(before.file if before else None, latest, new, options)
                parts[file.gpu] = GpuConfigs(file, _card(file, before))
                _warn_of_unknown_facts(parts[file.gpu], description.space, options)
                written.append(written_file(path, file, new, None, details))
        ordered = [parts[name] for name in sorted(parts)]
        if lost := len(_tasks(old) - _tasks(ordered)):
            problem = f"dropped {lost} of the entries of {path}, which have failed or are outdated"
            # The module does not notice a corrected reference, so it is rewritten even with no winner to add.
            if not written and any(same_hash(part.file.source, description.origin.source) for part in old):
                written = [WrittenFile(path, found[0].gpu, 0, 0, None)]
        if written:
            written[0] = replace(written[0], backup=back_up(path, problem, options))
            dimensions = sorted({name for part in ordered for entry in part.file.entries for name in entry.shape})
            exact = dimensions if goal.bitwise else description.exact
            text = module_text(description.name, ordered, description.space, exact)
            write_atomically(path, text.encode())
    return written


def _read_own(path: Path, description: Description, goal: Goal) -> list[GpuConfigs]:
    parts, origin = read_module(path), description.origin
    for part in parts:
        if part.file.kernel != description.name or part.file.is_foreign(origin.template, origin.source):
            raise TunerError(f"{path} holds configs of {part.file.template}")
        check_goal(path, part.file.goal, goal)
    return parts


def _is_current(file: ConfigFile, description: Description) -> bool:
    origin = description.origin
    reference = file.notes.get("reference", origin.reference)
    return same_hash(file.source, origin.source) and same_hash(reference, origin.reference)


def _card(file: ConfigFile, before: GpuConfigs | None) -> dict[str, int]:
    """The store knows only a card's architecture."""
    if card := card_named(file.gpu):
        return {name: getattr(card.gpu, name) for name in ("capability", "sms", "shared_bytes")}
    return before.card if before else {"capability": int((file.arch or "").partition("_")[2] or 0)}


def _warn_of_unknown_facts(part: GpuConfigs, space: Space, options: Options) -> None:
    if names := sorted({name for rule in part.rules(space) for name in part.unknown(rule)}):
        options.warn(
            f"a rule needs {' and '.join(names)} of {part.file.gpu}, which is not here, so configs that depend on it "
            "serve only their own shapes. Export on that card to lift this"
        )


def _tasks(parts: Sequence[GpuConfigs]) -> set[object]:
    return {(part.file.gpu, entry_key(entry)) for part in parts for entry in part.file.tuned}


def module_path(output: Path, kernel: str) -> Path:
    if output.suffix == ".py":
        return output
    return output / (re.sub(r"^(?=\d)|\W", "_", kernel, flags=re.ASCII) + "_configs.py")


def module_text(kernel: str, gpus: Sequence[GpuConfigs], space: Space, exact: Sequence[str]) -> str:
    """Every name and value goes in as a literal."""
    lines = [f"FORMAT: int = {FORMAT}", f"KERNEL: str = {kernel!a}", f"EXACT: list[str] = {list(exact)!a}"]
    lines += ["RULES: dict[str, Any] = {"]
    for part in gpus:
        lines += [f"    {part.file.gpu!a}: [", *(f"        {python_rule(r)}," for r in part.rules(space)), "    ],"]
    inputs = dict.fromkeys(text for part in gpus for entry in part.file.ranges for text in entry.choice.inputs)
    lines += ["}", "INPUTS: dict[str, Any] = {", *(f"    {t!a}: {python_rule(Expression(t))}," for t in inputs)]
    lines += ["}", "GPUS: dict[str, Any] = {"]
    for part in gpus:
        # The lookup's stable sort leaves its last ties in this order, as the runtime's does.
        entries = sorted(part.file.entries, key=lambda entry: entry.order)
        sizes = {dtype: ITEMSIZE.get(dtype) for dtype in sorted({entry.dtype for entry in part.file.tuned})}
        about = {label: getattr(part.file, label) for label in _LABELS} | {"card": part.card, "itemsize": sizes}
        ranges = sorted(part.file.ranges, key=lambda entry: entry.precedence)
        lines += [f"    {part.file.gpu!a}: {{", *(f"        {key!a}: {value!a}," for key, value in about.items())]
        lines += [*_listed("entries", entries), *_listed("ranges", ranges), "    },"]
    return _DOCSTRING + _lookup_code() + "\n".join([*lines, "}", ""])


def _listed(key: str, entries: Sequence[Entry | RangeEntry]) -> list[str]:
    return [f"        {key!a}: [", *(f"            {entry.to_json()!a}," for entry in entries), "        ],"]


def _lookup_code() -> str:
    """The text of two files without their docstrings, with their imports merged, and without the empty data."""
    texts = [files("tuner").joinpath(name).read_text() for name in ("runtime/nearest.py", "export/standalone.py")]
    lines = [line for text in texts for line in text.split('"""\n', 1)[1].partition("EXACT: ")[0].splitlines(True)]
    imports = sorted({line for line in lines if line.startswith("from ") and not line.startswith("from tuner")})
    code = "".join(line for line in lines if not line.startswith("from "))
    return re.sub(r"\n{4,}", "\n\n\n", "\n" + "".join(imports) + code)


def read_module(path: Path) -> list[GpuConfigs]:
    """Without running it, and also if a formatter has rewritten it."""
    text = read_text(path, MAX_BYTES)
    try:
        assigned = {
            ast.unparse(n.target): n.value for n in ast.parse(text).body if isinstance(n, ast.AnnAssign) and n.value
        }
        check_format(path, ast.literal_eval(assigned["FORMAT"]), FORMAT)
        kernel, gpus = ast.literal_eval(assigned["KERNEL"]), ast.literal_eval(assigned["GPUS"])
        return [_gpu_configs(kernel, gpu, data) for gpu, data in gpus.items()]
    except (SyntaxError, *DAMAGE):
        raise TunerError(f"{path} is not a module that tuner export wrote") from None


def _gpu_configs(kernel: str, gpu: str, data: Any) -> GpuConfigs:
    entries = [Entry(row.pop("dtype"), dict(row.pop("shape")), dict(row.pop("config")), row) for row in data["entries"]]
    labels = {label: data[label] for label in _LABELS[:-1]}
    ranges = [read_range(number, row) for number, row in enumerate(data.get("ranges", ()), 1)]
    file = ConfigFile(kernel, gpu, entries, **labels, notes=dict(data.get("notes", {})), ranges=ranges)
    return GpuConfigs(file, dict(data["card"]))


def python_rule(rule: Expression) -> str:
    """A lambda of one dict, which holds the parameters, the dimensions and the card's facts."""
    return f"lambda v: {ast.unparse(_Translator().visit(_parse(rule.text)))}"


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Translator(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _parse(f"v[{node.id!r}]")

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name, arguments = ast.unparse(node.func), [f"({ast.unparse(self.visit(each))})" for each in node.args]
        return _parse(_FUNCTIONS[name].format(*arguments) if name in _FUNCTIONS else f"{name}({', '.join(arguments)})")

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if (form := _BIT_OPERATORS.get(type(node.op))) is None:
            return self.generic_visit(node)
        return _parse(form.format(*(f"({ast.unparse(self.visit(each))})" for each in (node.left, node.right))))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node.ops = [_EQUALITY.get(type(op), op) for op in node.ops]
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _parse(f"bool({ast.unparse(self.generic_visit(node))})")  # Python's own gives an operand
