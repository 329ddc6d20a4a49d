"""Finding the template and the card behind recorded results, for exports that need more than the store."""

from pathlib import Path

from tuner.bench.cards import Card, choose_card, find_cards
from tuner.bench.description import Description
from tuner.core.errors import TunerError
from tuner.core.gpu import INTERPRETER
from tuner.formats.capture import CAPTURED
from tuner.formats.config_file import ConfigFile
from tuner.tracking.owner import Owner
from tuner.workload.kernel_target import builtin_kernels, resolve_kernel


def template_target(owner: Owner, typed: str) -> str:
    """What a worker loads. `typed` is how the user named the kernel."""
    if owner.template.startswith(CAPTURED):
        raise TunerError(f"{owner.kernel} was captured from a program, and exports only as plain config files")
    if owner.is_builtin:
        return builtin_kernels()[owner.kernel]
    return resolve_kernel(typed, Path()) if ":" in typed else owner.target


def card_named(name: str) -> Card | None:
    """This machine's card of exactly that name. Every machine has the interpreter."""
    if name == INTERPRETER.name:
        return choose_card(name)
    return next((card for card in find_cards() if card.gpu.name == name), None)


def check_current(description: Description, file: ConfigFile) -> None:
    if description.origin.source != file.source:
        raise TunerError(f"{file.kernel} was edited after its last search on {file.gpu}; search again first")
