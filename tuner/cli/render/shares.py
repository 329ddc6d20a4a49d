"""What `--max-configs` chose, and the speed that it gave up."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tuner.cli.render.columns import Column, lines_of
from tuner.cli.render.console import note, say
from tuner.core.errors import TunerError
from tuner.core.task import key_of, text_of
from tuner.core.text import reading_order
from tuner.export.max_configs import Share, count_configs, limit_configs
from tuner.formats.config_file import ConfigFile


class Limiter:
    """Limits each GPU's file, and remembers what that cost."""

    def __init__(self, limit: int, target: str, store: Path, allow_unwell: bool) -> None:
        self._limit, self._target, self._store, self._allow_unwell = limit, target, store, allow_unwell
        self._done: dict[str, tuple[int, int, list[Share]]] = {}

    def __call__(self, file: ConfigFile) -> ConfigFile:
        limited, shares = limit_configs(file, self._limit, self._target, self._store, note)
        complaint = next((share.warning for share in shares if share.warning), None)
        if complaint and not self._allow_unwell:
            raise TunerError(f"the card is unwell ({complaint}); try again, or pass --allow-unwell")
        self._done[file.gpu] = count_configs(file), count_configs(limited), shares
        return limited

    def warnings(self, gpu: str) -> list[str]:
        if not (slow := [share.task for share in self._done[gpu][2] if share.loses_to_default]):
            return []
        more = f" and {len(slow) - 1} more" if slow[1:] else ""
        return [f"the shared config loses to the default at {slow[0]}{more}, which tuner verify will fail"]

    def to_json(self, gpu: str) -> dict[str, Any]:
        before, after, shares = self._done[gpu]
        slowdowns = [share.slowdown for share in shares] or [1.0]
        shapes = [
            {"dtype": s.task.dtype, "shape": s.task.shape, "config": s.config}
            | {"latency_us": s.latency_us, "winner_us": s.winner_us, "slowdown": round(s.slowdown, 4)}
            for s in shares
        ]
        summary = {"slowdown": round(geometric_mean(slowdowns), 4), "worst_slowdown": round(max(slowdowns), 4)}
        return {"configs": after, "configs_before": before, **summary, "shapes": shapes}

    def print(self, gpu: str) -> None:
        before, after, shares = self._done[gpu]
        if not shares:
            say(f"The winners on {gpu} are only {after} config{'s' * (after != 1)}, so no speed is given up.")
            return
        _print_table(sorted(shares, key=lambda share: reading_order(share.task)))
        worst, mean = max(shares, key=lambda share: share.slowdown), geometric_mean(s.slowdown for s in shares)
        say(
            f"{after} config{'s' * (after != 1)} in place of {before} on {gpu}: {mean - 1:+.1%} time "
            f"(geometric mean), {worst.slowdown - 1:+.1%} at worst ({text_of(worst.task.shape)})",
            "bold",
        )


def _print_table(shares: Sequence[Share]) -> None:
    configs = {key_of(share.config): share.config for share in shares}
    used = Counter(key_of(share.config) for share in shares)
    numbers = {key: number for number, (key, _) in enumerate(used.most_common(), 1)}
    texts = {
        "shape": [f"{text_of(share.task.shape, ' ')} {share.task.dtype}" for share in shares],
        "config": [str(numbers[key_of(share.config)]) for share in shares],
        "us": [f"{share.latency_us:.1f}" for share in shares],
        "winner us": [f"{share.winner_us:.1f}" if share.winner_us else "" for share in shares],
        "time": [f"{share.slowdown - 1:+.1%}" for share in shares],
    }
    columns = [Column([name], [(text, "") for text in cells], left=name == "shape") for name, cells in texts.items()]
    for line in lines_of(columns, rule=None):
        say("".join(text for text, _ in line))
    for key, number in numbers.items():
        say(f"config {number}: {text_of(configs[key], ' ')}", "cyan")
