"""Writing one template's winners, on every GPU, to one Python module."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tuner.bench.cards import Card
from tuner.bench.description import Description
from tuner.bench.workshop import Workshop
from tuner.core.config_file import ConfigFile
from tuner.core.errors import TunerError
from tuner.core.files import locked, write_atomically
from tuner.core.gpu import Gpu
from tuner.core.task import key_of
from tuner.export.configs import Export, back_up
from tuner.export.merge import merged
from tuner.export.python_module import Tuned, module_text, read_module
from tuner.export.template import card_named, check_current
from tuner.export.winners import winners_of
from tuner.tracking.selection import Standing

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
    with Workshop(_NO_CARD) as shop:
        description: Description = shop.ask("describe", target, False)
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
