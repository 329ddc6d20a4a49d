"""Rejected configs, by cause."""

from dataclasses import dataclass, field

from tuner.analysis.report import Section, spread
from tuner.core.result import Rejection
from tuner.core.task import text_of
from tuner.search.culprits import shared_values

from .labels import Labels

_EXAMPLES = 3


@dataclass(frozen=True)
class Cause:
    status: str
    count: int
    pattern: str | None = None  # what the configs have in common
    examples: list[tuple[str, str, str]] = field(default_factory=list)  # shape, config and reason


def causes(section: Section, labels: Labels) -> list[Cause]:
    """Commonest first. A result keeps only a sample of its rejections, so the journal's are taken where it has them."""
    found: dict[str, list[tuple[str, Rejection]]] = {}
    passing, unknown = {}, 0
    for result in section.results:
        label, rejected = labels.of(result.task), result.rejected
        if trials := section.trials.get(result.task):
            rejected = [Rejection(t.config, m.status, m.reason or "") for t in trials if not (m := t.measurement).ok]
            passing[label] = [trial.config for trial in trials if trial.measurement.ok]
        else:
            unknown += section.omitted.get(result.task, 0)
        for rejection in rejected:
            found.setdefault(rejection.status, []).append((label, rejection))
    listed = []
    for status, own in sorted(found.items(), key=lambda item: -len(item[1])):
        shapes = {label for label, _ in own}
        rivals = [config for label in shapes for config in passing[label]] if shapes <= passing.keys() else []
        examples = [(label, text_of(each.config, " "), each.reason) for label, each in spread(own, _EXAMPLES)]
        listed.append(Cause(status, len(own), shared_values([each.config for _, each in own], rivals), examples))
    return listed + ([Cause("cause not read", unknown)] if unknown else [])
