"""The text of a lookup module with no dependencies, and the entries that such a text holds."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from tuner.core.config_file import MAX_BYTES, ConfigFile, Entry
from tuner.core.dtypes import ITEMSIZE
from tuner.core.errors import TunerError
from tuner.core.expression import Expression
from tuner.core.files import check_format, read_text
from tuner.core.space import Space
from tuner.export.python_rules import python_rule
from tuner.tracking.run import DAMAGE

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
