"""Gating and timing exported configs again."""

from dataclasses import replace
from pathlib import Path

from tuner.analysis.verify import Verified, files_in_use, verify_file, verify_ranges, with_trends
from tuner.api.observer import Observer
from tuner.api.options import check_positive, tolerance_of
from tuner.api.records import SILENT
from tuner.bench.cards import choose_card
from tuner.bench.pool import WorkerPool


def verify_configs(
    target: str | None,
    gpu: str = "auto",
    *,
    seed: int = 0,
    timeout: float | None = None,
    jobs: int | None = None,
    fail_on_regression: bool = False,
    tolerance: str | float | None = None,
    observer: Observer = SILENT,
) -> list[tuple[Path, Verified]]:
    """Each entry's file and verdict, as in `all(v.verdict == "ok" for _, v in verify_configs("configs"))`."""
    check_positive("--timeout", timeout)
    check_positive("--jobs", jobs, whole=True)
    share = tolerance_of(tolerance)
    card, found = choose_card(gpu), list[tuple[Path, Verified]]()
    with WorkerPool(card, timeout, seed, jobs) as pool:
        for path, file, template, left_out in files_in_use(pool, target):
            observer.note(f"Verifying {path} on {card.gpu.name}")
            if left_out:
                observer.warn(f"{left_out} of its pins are not verified, since their launches are in another capture")
            verified = with_trends(verify_file(pool, template, file), file, share, fail_on_regression)
            verified += verify_ranges(pool, template, file, seed)
            found += [(path, replace(each, result=each.result.for_goal(file.goal))) for each in verified]
    return found
