"""A session is a temporary folder. It hooks every Python that has it on `PYTHONPATH`, and holds their event logs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from tuner.capture import boot, watchdog
from tuner.capture.interrupt import Interrupter
from tuner.core.errors import TunerError

HOOK_ADVICE = "The hook misses a Python that is started with -E, -I or -S, or with PYTHONPATH replaced."
_PROVIDED = ("tuner", "cloudpickle")  # to a program whose own environment lacks them
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Session:
    def __init__(
        self, seconds: float | None = None, variables: Mapping[str, str] | None = None, /, **settings: Any
    ) -> None:
        """`capture=` holds the recorder's arguments, or `pins=` the pinner's.

        A program that still runs `seconds` after its first launch is interrupted, and its exit code is then 0,
        or 1 if it had crashed and only its other threads were left.
        The `variables` are added to its environment.
        """
        self._seconds, self._variables = seconds, variables or {}
        origins = {name: spec.origin for name in _PROVIDED if (spec := find_spec(name)) and spec.origin}
        packages = {name: str(Path(origin).parents[1]) for name, origin in origins.items()}
        self._watchdog: subprocess.Popen[bytes] | None = None
        self.signals: list[int] = []  # that this process received while the program ran, and does not ignore
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="tuner-"))
            (self.folder / boot.SETTINGS).write_text(json.dumps({"packages": packages, **settings}))
            shutil.copyfile(boot.__file__, self.folder / "sitecustomize.py")
        except OSError as error:
            raise TunerError(f"cannot write in {tempfile.gettempdir()}: {error.strerror}") from None

    @property
    def python_path(self) -> str:
        return os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))

    def run(self, command: Sequence[str], scratch: Sequence[Path] = ()) -> int:
        """Runs the program with this process's streams and signals, and returns its exit code as a shell gives it.

        If this process is killed, the program and its children are too, and the `scratch` folders are removed.
        """
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, self.folder, *scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # so that it outlives a signal to the whole process group
        )
        environment = {**os.environ, **self._variables, "PYTHONPATH": self.python_path}
        try:
            program = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise TunerError(f"cannot run {command[0]!r}: {error.strerror}{_advice(command[0])}") from None
        with _forwarding_signals(program, self.signals):
            self._tell_watchdog(program.pid)
            code = program.wait() if self._seconds is None else self._wait_or_interrupt(program, self._seconds)
            self._tell_watchdog(watchdog.ENDED)
        return code if code >= 0 else 128 - code

    def _wait_or_interrupt(self, program: subprocess.Popen[bytes], seconds: float) -> int:
        interrupter = Interrupter(self.folder, program.pid, seconds)
        interrupter.start()
        code = program.wait()
        interrupter.finish()
        return int(interrupter.found_crash) if interrupter.fired else code

    @property
    def stopped_by(self) -> int | None:
        """The signal by which the user asked this command to end, if there was one."""
        return next((number for number in self.signals if number not in (signal.SIGUSR1, signal.SIGUSR2)), None)

    def _tell_watchdog(self, message: object) -> None:
        if self._watchdog and self._watchdog.stdin:
            with suppress(BrokenPipeError):
                self._watchdog.stdin.write(f"{message}\n".encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._watchdog:
            self._watchdog.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


def _advice(program: str) -> str:
    if " " in program and not os.path.exists(program):  # noqa: PTH110 (never raises)
        return "; give the program and its arguments as separate words, with no quotes around them"
    return f"; try: python {program}" if program.endswith(".py") else ""


def _forwarding_signals(program: subprocess.Popen[bytes], received: list[int]) -> AbstractContextManager[None]:
    def forward(number: int, _: object) -> None:
        if number not in ignored:
            received.append(number)
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():  # a terminal sends those to both
            program.send_signal(number)

    ignored = {each for each in _FORWARDED if signal.getsignal(each) is signal.SIG_IGN}  # as SIGHUP is under nohup
    return handling_signals(_FORWARDED, forward)


@contextmanager
def handling_signals(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Puts the earlier handlers back afterwards. Only the main thread can set any, so in another it does nothing."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in handlers.items():
            signal.signal(number, earlier)


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
