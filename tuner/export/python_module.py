"""Writing one template's winners, on every GPU, to one Python module."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from tuner.bench.cards import Card
from tuner.bench.description import Description
from tuner.bench.pool import WorkerPool
from tuner.core.dtypes import ITEMSIZE
from tuner.core.errors import TunerError
from tuner.core.expression import Expression
from tuner.core.files import check_format, locked, read_text, write_atomically
from tuner.core.gpu import Gpu
from tuner.core.space import Space
from tuner.core.task import key_of
from tuner.export.configs import Export, back_up, merged, winners_of
from tuner.export.template import card_named, check_current
from tuner.formats.config_file import MAX_BYTES, ConfigFile, Entry
from tuner.tracking.run import DAMAGE
from tuner.tracking.selection import Standing

_FUNCTIONS = {
    "cdiv": "(-(-{0} // {1}))",
    "log2": "log2({0})",
    "next_power_of_2": "2 ** ceil(log2(max({0}, 1)))",
}
_EQUALITY: dict[type, ast.cmpop] = {ast.Is: ast.Eq(), ast.IsNot: ast.NotEq()}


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

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node.ops = [_EQUALITY.get(type(op), op) for op in node.ops]
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _parse(f"bool({ast.unparse(self.generic_visit(node))})")  # Python's own gives an operand


FORMAT = 1
_DOCSTRING = '"""Tuned configs of one kernel: see `config_for`. Written by `tuner export --format python`."""\n'
_LABELS = ("source", "triton", "arch", "template")


@dataclass(frozen=True)
class Tuned:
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
        return {name for entry in self.file.entries for name in entry.shape}


def module_path(output: Path, kernel: str) -> Path:
    if output.suffix == ".py":
        return output
    return output / (re.sub(r"^(?=\d)|\W", "_", kernel, flags=re.ASCII) + "_configs.py")


def module_text(kernel: str, gpus: Sequence[Tuned], space: Space, exact: Sequence[str]) -> str:
    """Every name and value goes in as a literal."""
    code = files("tuner.export").joinpath("standalone.py").read_text().split('"""\n', 1)[1].partition("EXACT: ")[0]
    lines = [f"FORMAT: int = {FORMAT}", f"KERNEL: str = {kernel!a}", f"EXACT: list[str] = {list(exact)!a}"]
    lines += ["RULES: dict[str, Any] = {"]
    for tuned in gpus:
        lines += [f"    {tuned.file.gpu!a}: [", *(f"        {python_rule(r)}," for r in tuned.rules(space)), "    ],"]
    lines += ["}", "GPUS: dict[str, Any] = {"]
    for tuned in gpus:
        # The lookup's stable sort leaves its last ties in this order, as the runtime's does.
        entries = sorted(tuned.file.entries, key=lambda entry: entry.order)
        sizes = {entry.dtype: ITEMSIZE.get(entry.dtype) for entry in entries}
        about = {label: getattr(tuned.file, label) for label in _LABELS} | {"card": tuned.card, "itemsize": sizes}
        rows = [
            {"dtype": entry.dtype, "shape": entry.shape, "config": entry.config, **entry.notes} for entry in entries
        ]
        lines += [f"    {tuned.file.gpu!a}: {{", *(f"        {key!a}: {value!a}," for key, value in about.items())]
        lines += ["        'entries': [", *(f"            {row!a}," for row in rows), "        ],", "    },"]
    return _DOCSTRING + code + "\n".join([*lines, "}", ""])


def read_module(path: Path) -> list[Tuned]:
    """Without running it. A formatter may have been over it."""
    text = read_text(path, MAX_BYTES)
    try:
        assigned = {
            ast.unparse(n.target): n.value for n in ast.parse(text).body if isinstance(n, ast.AnnAssign) and n.value
        }
        check_format(path, ast.literal_eval(assigned["FORMAT"]), FORMAT)
        kernel, gpus = ast.literal_eval(assigned["KERNEL"]), ast.literal_eval(assigned["GPUS"])
        return [_tuned(kernel, gpu, data) for gpu, data in gpus.items()]
    except (SyntaxError, *DAMAGE):
        raise TunerError(f"{path} is not a module that tuner export wrote") from None


def _tuned(kernel: str, gpu: str, data: Any) -> Tuned:
    entries = [Entry(row.pop("dtype"), dict(row.pop("shape")), dict(row.pop("config")), row) for row in data["entries"]]
    return Tuned(ConfigFile(kernel, gpu, entries, **{label: data[label] for label in _LABELS}), dict(data["card"]))


# No space has a table for this architecture, so the template is described as it was declared.
_NO_CARD = Card(Gpu("no card", capability=1, sms=0, shared_bytes=0), memory_bytes=0)


def export_python(
    standings: Sequence[Standing],
    path: Path,
    target: str,
    *,
    replace: bool,
    allow_unwell: bool,
    limit: Callable[[ConfigFile], ConfigFile] | None,
) -> list[Export]:
    """Loads the template for its rules, which takes torch but no card."""
    with WorkerPool(_NO_CARD) as pool:
        description: Description = pool.ask("describe", target, False)
    with locked(path.parent):
        old, obstacle = _existing(path, description)
        if obstacle and not replace:
            raise TunerError(f"{obstacle}. It was left alone; export elsewhere with -o, or over it with --replace")
        gpus = {} if replace else {t.file.gpu: t for t in old if t.file.source == description.origin.source}
        exports = []
        for standing in standings:
            winners, before = winners_of(standing, allow_unwell), gpus.get(standing.gpu)
            check_current(description, winners.head)
            file = merged(winners.head, before.file if before else None, winners.runs, winners.failed)
            export = Export(file.gpu, None, len(file.entries), len(winners.runs), warnings=winners.warnings)
            exports.append(export)
            if file.entries or before:
                gpus[file.gpu] = tuned = Tuned(limit(file) if limit else file, _card(file, before))
                export.path = path
                export.warnings += _unjudged(tuned, description)
        if written := [export for export in exports if export.path]:
            lost = 0 if replace else len(_tasks(old) - _tasks(list(gpus.values())))
            if obstacle or lost:
                backup = written[0].backup = back_up(path)
                loss = obstacle or f"dropped {lost} of the entries of {path}, which have failed or are for other source"
                written[0].warnings.append(f"{loss}; the old file is kept as {backup.name}")
            ordered = [gpus[name] for name in sorted(gpus)]
            write_atomically(
                path, module_text(description.name, ordered, description.space, description.exact).encode()
            )
    return exports


def _existing(path: Path, description: Description) -> tuple[list[Tuned], str | None]:
    """What the module holds, or else why it cannot be merged into."""
    try:
        old = read_module(path) if path.exists() else []
    except TunerError as error:
        return [], str(error)
    origin = description.origin
    for tuned in old:
        if tuned.file.kernel != description.name or tuned.file.is_foreign(origin.template, origin.source):
            return [], f"{path} holds configs of {tuned.file.template}"
    return old, None


def _card(file: ConfigFile, before: Tuned | None) -> dict[str, int]:
    """The store knows only a card's architecture."""
    if card := card_named(file.gpu):
        return {name: getattr(card.gpu, name) for name in ("capability", "sms", "shared_bytes")}
    return before.card if before else {"capability": int((file.arch or "").partition("_")[2] or 0)}


def _unjudged(tuned: Tuned, description: Description) -> list[str]:
    if not (names := sorted({name for rule in tuned.rules(description.space) for name in tuned.unknown(rule)})):
        return []
    return [
        f"a rule needs {' and '.join(names)} of {tuned.file.gpu}, which is not here, so configs that depend on it "
        "serve only their own shapes. Export on that card to lift this"
    ]


def _tasks(gpus: Sequence[Tuned]) -> set[object]:
    return {(tuned.file.gpu, entry.dtype, key_of(entry.shape)) for tuned in gpus for entry in tuned.file.entries}
