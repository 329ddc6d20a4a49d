"""Keeps a range from choosing a config that a later search has found wrong inside it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tuner.core.choice import held_out_loss
from tuner.core.measurement import NOT_RUN
from tuner.core.ranges import overlaps
from tuner.core.task import Config, Shape, key_of, text_of
from tuner.formats.config_file import ConfigFile, RangeEntry
from tuner.tracking.selection import LatestRuns


def without_wrong_configs(file: ConfigFile, latest: LatestRuns, warn: Callable[[str], None]) -> ConfigFile:
    """A range's other configs were gated across it, and serve where their rules allow. Elsewhere the nearest entry
    does, so the entries in the range that have a wrong config are left out too.
    """
    ranges, entries = [], list(file.entries)
    for entry in file.ranges:
        if found := list(_found_wrong(entry, latest)):
            wrong, (config, shape) = [config for config, _ in found], found[0]
            choice, total = entry.choice.without(wrong), len(entry.choice.configs)
            inside = [each for each in entries if each.dtype == entry.dtype and overlaps(entry.shape, each.shape)]
            entries = [each for each in entries if each.config not in wrong or each not in inside]
            warn(
                f"{file.kernel} on {file.gpu}: the range {text_of(entry.shape)} {entry.dtype} leaves out "
                f"{total - len(choice.configs)} of its {total} configs, and the entries in it with those, since "
                f"a search of {text_of(shape)} found {text_of(config)} wrong. Search the range again"
            )
            entry = replace(entry, choice=choice, notes=entry.notes | held_out_loss(()))
        ranges += [entry] if entry.choice.configs else []
    return replace(file, entries=entries, ranges=ranges)


def _found_wrong(entry: RangeEntry, latest: LatestRuns) -> Iterator[tuple[Config, Shape]]:
    """The range's own search has allowed for itself and for the earlier ones of its store."""
    own = next((run for run in latest.ranges if run.result.task.key[2:] == (entry.dtype, key_of(entry.shape))), None)
    for run in (*latest.runs, *latest.ranges):
        is_known = own is not None and (run.id < own.id or run.search_id == own.search_id)
        if not is_known and run.result.dtype == entry.dtype and overlaps(entry.shape, run.result.shape):
            wrong = (each.config for each in run.result.rejected if each.status not in NOT_RUN)
            yield from ((config, run.result.shape) for config in wrong if config in entry.choice.configs)
