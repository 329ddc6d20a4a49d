"""What `--max-configs` chose, and the speed that it gave up."""

from collections import Counter
from typing import Any

from tuner.cli.render.columns import Column, lines_of
from tuner.cli.render.console import say
from tuner.core.task import Task, key_of, text_of
from tuner.core.text import reading_order


def print_shares(gpu: str, details: dict[str, Any]) -> None:
    """`details` are those of a written file."""
    configs = f"{details['configs']} config{'s' * (details['configs'] != 1)}"
    shares = sorted(details["shapes"], key=lambda share: reading_order(Task("", gpu, share["dtype"], share["shape"])))
    if not shares:
        say(f"The winners on {gpu} are only {configs}, so no speed is given up.")
        return
    _print_table(shares)
    worst = max(shares, key=lambda share: share["slowdown"])
    say(
        f"{configs} in place of {details['configs_before']} on {gpu}: {details['slowdown'] - 1:+.1%} time "
        f"(geometric mean), {worst['slowdown'] - 1:+.1%} at worst ({text_of(worst['shape'])})",
        "bold",
    )


def _print_table(shares: list[dict[str, Any]]) -> None:
    configs = {key_of(share["config"]): share["config"] for share in shares}
    used = Counter(key_of(share["config"]) for share in shares)
    numbers = {key: number for number, (key, _) in enumerate(used.most_common(), 1)}
    texts = {
        "shape": [f"{text_of(share['shape'], ' ')} {share['dtype']}" for share in shares],
        "config": [str(numbers[key_of(share["config"])]) for share in shares],
        "us": [f"{share['latency_us']:.1f}" for share in shares],
        "winner us": [f"{share['winner_us']:.1f}" if share["winner_us"] else "" for share in shares],
        "time": [f"{share['slowdown'] - 1:+.1%}" for share in shares],
    }
    columns = [Column([name], [(text, "") for text in cells], left=name == "shape") for name, cells in texts.items()]
    for line in lines_of(columns, rule=None):
        say("".join(text for text, _ in line))
    for key, number in numbers.items():
        say(f"config {number}: {text_of(configs[key], ' ')}", "cyan")
