"""`--max-configs`: rewrites a config file so that its shapes share a few configs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tuner.bench.interface import Unmeasurable
from tuner.bench.local import LocalBench
from tuner.bench.problems import load_workload
from tuner.bench.workshop import Workshop
from tuner.core.config_file import ConfigFile, Entry
from tuner.core.errors import TunerError
from tuner.core.space import serves
from tuner.core.task import Config, Task, key_of
from tuner.export.sharing import Share, Sharing
from tuner.export.shortlist import shortlist
from tuner.export.template import card_named, check_current
from tuner.search.journal import Journal, comparable
from tuner.workload.plan import Job, Request

# Pairs of a shape and a config to time, on a card and on the interpreter: under a minute on either.
_PAIRS = {True: 4000, False: 60}
_CHOICE = 4  # however many shapes there are, this many candidates for each place


def count_configs(file: ConfigFile) -> int:
    return len({key_of(entry.config) for entry in file.entries})


def limit_configs(
    file: ConfigFile, limit: int, target: str, store: Path, note: Callable[[str], None]
) -> tuple[ConfigFile, list[Share]]:
    """A file that is within the limit comes back as it is, with no shares, and needs no card."""
    if count_configs(file) <= limit:
        return file, []
    if (card := card_named(file.gpu)) is None:
        raise TunerError(
            f"--max-configs {limit} must gate and time configs on shapes that they did not win, and there is no "
            f"{file.gpu} here. Run it on that card, pick other results with --gpu, or export all {count_configs(file)}"
        )
    with Workshop(card) as shop:
        description = shop.ask("describe", target)
        check_current(description, file)
        requests = [Request(entry.shape, entry.dtype, entry.config) for entry in file.entries]
        workload = load_workload(shop, Job(target, requests))
        for task, reason in workload.refused.items():
            raise TunerError(f"cannot measure {task}: {reason}")
        winners = {problem.task: problem.first[0] for problem in workload.problems}
        if len(winners) != len(file.entries):
            raise TunerError(f"two entries of {file.kernel} mean one shape; start afresh with --replace")

        def allowed(task: Task, config: Config) -> bool:
            whole = description.space.values.keys() <= config.keys()
            return whole and serves(description.space, config, task.dtype, card.gpu, task.shape)

        origin = description.origin
        stored = [(o, t) for o, t in Journal(store).read(origin.template) if t.task in winners]
        trials = [trial for other, trial in stored if comparable(other) == comparable(origin)]
        size = max(_CHOICE * limit, _PAIRS[shop.on_card] // len(winners))
        candidates = shortlist(workload.problems, winners, trials, allowed, size)
        note(f"Timing {len(candidates)} configs on {len(winners)} shapes on {file.gpu}, to choose {limit}")
        sharing = Sharing(LocalBench(shop, description), workload.problems, winners)
        sharing.recall(trials)
        try:
            shares = sharing.choose(candidates, allowed, limit)
        except Unmeasurable as error:
            raise TunerError(f"cannot measure {file.kernel}: {error}") from None
    triton = {} if origin.triton == file.triton else {"triton": origin.triton}
    entries = [_shared(entry, share, triton) for entry, share in zip(file.entries, shares, strict=True)]
    return replace(file, entries=entries), shares


def _shared(entry: Entry, share: Share, triton: dict[str, str]) -> Entry:
    if share.config == entry.config:
        return entry
    kept = {key: value for key, value in entry.notes.items() if key not in ("triton", "warning", "interval_us")}
    measured = {"latency_us": share.latency_us, "winner_us": share.winner_us, "warning": share.warning}
    notes = kept | {key: value for key, value in measured.items() if value is not None} | triton
    return replace(entry, config=share.config, notes=notes)
