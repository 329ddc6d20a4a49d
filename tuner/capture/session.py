"""A folder that hooks every Python started with it on `PYTHONPATH`, and that gathers what they report."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from tuner.capture import boot
from tuner.core.errors import TunerError

_LENT = ("tuner", "cloudpickle")  # to a program whose own environment lacks them


class Session:
    def __init__(self, **settings: Any) -> None:
        """`capture=` or `pins=` holds the arguments of whatever handles the launches."""
        origins = {name: spec.origin for name in _LENT if (spec := find_spec(name)) and spec.origin}
        packages = {name: str(Path(origin).parents[1]) for name, origin in origins.items()}
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="tuner-"))
            (self.folder / boot.SETTINGS).write_text(json.dumps({"packages": packages, **settings}))
            shutil.copyfile(boot.__file__, self.folder / "sitecustomize.py")
        except OSError as error:
            raise TunerError(f"cannot write in {tempfile.gettempdir()}: {error.strerror}") from None

    @property
    def python_path(self) -> str:
        return os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))

    def run(self, command: Sequence[str]) -> int:
        """The exit code as a shell gives it. The program has this process's streams, and gets its signals."""
        try:
            program = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": self.python_path}, close_fds=False)
        except OSError as error:
            advice = f"; try: python {command[0]}" if command[0].endswith(".py") else ""
            raise TunerError(f"cannot run {command[0]!r}: {error.strerror}{advice}") from None

        def forward(number: int, _: object) -> None:
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():  # a terminal tells both of us
                program.send_signal(number)

        passed = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
        handlers = {number: signal.signal(number, forward) for number in passed}
        try:
            code = program.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return code if code >= 0 else 128 - code

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def reporting() -> Iterator[None]:
    """A report that nobody reads any more must not change the program's exit code."""
    try:
        yield
    except (OSError, SystemExit):  # Rich exits at a broken pipe
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)  # or Python's last flush would fail too


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
