"""Tunes the launches of a captured host function that turns out not to run again outside its program."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.api.observer import Observer
from tuner.api.scheduling import SearchOutcome
from tuner.bench.device_group import DeviceGroup
from tuner.search.loop import Budget
from tuner.workload.capture_target import launch_jobs
from tuner.workload.plan import Job

Search = Callable[[dict[DeviceGroup, list[Job]], Budget], SearchOutcome]


def with_launches_instead(
    outcome: SearchOutcome,
    groups: Sequence[DeviceGroup],
    search: Search,
    budget: Budget,
    seconds: float | None,
    observer: Observer,
) -> SearchOutcome:
    """Replaces the results of failed calls with those of their launches, which get the calls' share of the time."""
    failed = [
        (result, launches)
        for kernel in outcome.kernels
        for result in kernel.results
        if kernel.description.captured and result.status != "ok" and not outcome.error
        if (launches := launch_jobs(Path(kernel.description.origin.file), result.kernel, result.shape["id"]))
    ]
    if not failed:
        return outcome
    for name, reason in dict.fromkeys((result.kernel, result.reason) for result, _ in failed):
        observer.warn(f"launches only: {name}: {reason}")
    done = {(r.gpu, r.kernel, r.shape.get("id")) for r in outcome.results}
    jobs: dict[DeviceGroup, list[Job]] = {group: [] for group in groups}
    for group in groups:
        for job in (job for result, own in failed if result.gpu == group.gpu.name for job in own):
            if (key := (group.gpu.name, job.target.rpartition(":")[2], job.requests[0].shape["id"])) not in done:
                done.add(key)
                jobs[group].append(job)
    if budget.deadline and seconds:
        share = seconds * len(failed) / len(outcome.results)
        budget = replace(budget, deadline=max(budget.deadline, time.monotonic() + share))
    more, dropped = search(jobs, budget), [result for result, _ in failed]
    kernels = [replace(each, results=[r for r in each.results if r not in dropped]) for each in outcome.kernels]
    trials, first = outcome.new_trials + more.new_trials, outcome.first_trial_at or more.first_trial_at
    return replace(more, kernels=[*kernels, *more.kernels], new_trials=trials, first_trial_at=first)
