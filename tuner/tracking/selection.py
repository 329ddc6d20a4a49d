"""Which runs speak for a kernel today."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.gpu import name_matches
from tuner.formats.capture import read_capture, split_target
from tuner.tracking.owner import Owner, Stamp, find_owner, owners
from tuner.tracking.run import Run
from tuner.workload.kernel_target import user_path


@dataclass(frozen=True)
class Standing:
    """One template on one GPU: the newest run of each dtype and shape, for the source that was searched last."""

    owner: Owner
    gpu: str
    runs: list[Run]  # oldest first
    outdated: int  # shapes that were searched only for earlier source


def standings(runs: Sequence[Run], kernel: str | None, gpu: str | None) -> list[Standing]:
    """From runs that are oldest first. With no `kernel`, of all kernels; with a capture, of its own."""
    groups: dict[tuple[Owner, str], list[Run]] = {}
    for owner, run in _owned(runs, kernel):
        groups.setdefault((owner, run.result.task.gpu), []).append(run)
    gpus = matching_gpus(gpu, {name for _, name in groups})
    found = [_standing(owner, name, group) for (owner, name), group in groups.items() if name in gpus]
    return sorted(found, key=lambda standing: (standing.owner.kernel, standing.owner.target, standing.gpu))


def runs_of(runs: Sequence[Run], kernel: str | None) -> list[Run]:
    """Whatever their source, and however old."""
    return [run for _, run in _owned(runs, kernel)]


def _owned(runs: Sequence[Run], kernel: str | None) -> list[tuple[Owner, Run]]:
    stamps = [Stamp.of(run.origin, run.result.task) for run in runs]
    known = owners(stamps)
    owned = [(known[stamp], run) for stamp, run in zip(stamps, runs, strict=True)]
    if kernel is None:
        return owned
    if captured := split_target(kernel):
        capture = read_capture(user_path(captured[0], Path()))
        kernels = capture.kernels if captured[1] is None else [capture.kernel(captured[1])]
        own = {(each.identity, each.source) for each in kernels}
        return [(owner, run) for owner, run in owned if (run.origin.template, run.origin.source) in own]
    wanted = find_owner(kernel, known)
    return [(owner, run) for owner, run in owned if owner == wanted]


def namesake_sources(runs: Sequence[Run], owner: Owner) -> set[str]:
    """The source hashes that only other templates of this one's name have."""
    named = {(Stamp.of(run.origin, run.result.task), run.origin.source) for run in runs}
    known = owners(stamp for stamp, _ in named if stamp.kernel == owner.kernel)
    own = {source for stamp, source in named if known.get(stamp) == owner}
    return {source for stamp, source in named if stamp in known} - own


def matching_gpus(wanted: str | None, names: Collection[str]) -> set[str]:
    """`cpu` is a word of the interpreter's name, so it needs no case of its own."""
    if wanted is None or wanted.lower() in ("auto", "all"):
        return set(names)
    matches = {name for name in names if name == wanted} or {name for name in names if name_matches(wanted, name)}
    if names and not matches:
        raise TunerError(f"there are no results for --gpu {wanted}, only for: {', '.join(sorted(names))}")
    return matches


def _standing(owner: Owner, gpu: str, runs: list[Run]) -> Standing:
    newest = {run.result.task: run for run in runs if run.origin.source == runs[-1].origin.source}
    outdated = {run.result.task for run in runs} - newest.keys()
    return Standing(owner, gpu, sorted(newest.values(), key=lambda run: run.id), len(outdated))
