"""`tuner doctor`."""

import typer

from tuner.cli import options

_STYLES = {"ok": "green", "note": "yellow", "missing": "red"}


def doctor(as_json: options.Json = False) -> None:
    """Say what this machine has, and what is missing.

    Exits 1 if no search can run here.
    """
    from tuner.api.doctor import examine_machine
    from tuner.cli.render.console import print_json, say
    from tuner.core.result import FORMAT

    findings = examine_machine()
    if as_json:
        print_json({"format": FORMAT, "findings": [finding._asdict() for finding in findings]})
    else:
        for name, status, detail in findings:
            say(f"{status:<8} {name:<11} {detail}", None if status == "ok" else _STYLES[status])
    raise typer.Exit(int(any(finding.status == "missing" for finding in findings)))
