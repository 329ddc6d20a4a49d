import io
import sys

from tuner.cli.render import progress
from tuner.cli.render.console import note


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_note_goes_above_the_live_display_and_is_not_erased_with_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_REDRAW_S", 0)
    with progress.Progress() as shown:
        shown.progress([], 0)
        note("3 rejected")
    before, after = terminal.getvalue().split("3 rejected")
    assert before.endswith("\x1b[2K") and "0 trials" in after  # the display is erased first, and drawn again below
