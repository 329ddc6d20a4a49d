"""The verdict of `tuner optimize`, for a person."""

import shlex
from collections.abc import Sequence

from tuner.analysis.verdict import HEADINGS, Verdict
from tuner.cli.render.columns import Column, lines_of
from tuner.cli.render.console import note
from tuner.core.errors import ignoring_broken_stderr
from tuner.core.gpu import INTERPRETER


def note_verdict(verdict: Verdict, command: Sequence[str]) -> None:
    with ignoring_broken_stderr():
        note("")
        for number, text in enumerate(verdict.findings):
            note(text, None if number else "yellow" if verdict.exit_code else "bold")
        if rows := verdict.rows:
            cells = zip(HEADINGS, zip(*rows, strict=True), strict=True)
            columns = [Column([k], [(text, "") for text in v], left=i > 3) for i, (k, v) in enumerate(cells)]
            note("")
            for line in lines_of(columns, rule=None):
                note("".join(text for text, _ in line))
            if more := len(verdict.proof.pins) - len(rows):
                note(f"and {more} more, which --summary lists")
        note(
            f"Took {', '.join(f'{seconds:.0f} s for the {stage}' for stage, seconds in verdict.seconds.items())}.",
            "dim",
        )
        if verdict.status in ("faster", "unproven") or verdict.autotuners_pinned:
            variable = "TRITON_INTERPRET=1 " if verdict.gpu == INTERPRETER.name else ""
            note(f"Next: {variable}tuner run -- {shlex.join(command)}", "bold")
