"""The process behind a `MlflowProxy`. It reads one byte for each order, and reports in lines of JSON."""

import gc
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from tuner.core.errors import TunerError, summary


def main(store: Path) -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # MLflow prints links to stdout
    orders: SimpleQueue[bytes] = SimpleQueue()
    asked = threading.Event()
    threading.Thread(target=_listen, args=(orders, asked), daemon=True).start()

    def report(**fields: object) -> None:
        print(json.dumps(fields), file=reports, flush=True)

    def progress() -> None:
        if asked.is_set():  # nobody reads before then, and a full pipe would block
            report()

    try:
        _serve(store, orders, report, progress)
    except Exception as error:
        report(error=summary(error))


def _serve(store: Path, orders: SimpleQueue[bytes], report: Callable[..., None], progress: Callable[[], None]) -> None:
    gc.disable()  # the import makes no garbage worth the passes over it
    from tuner.tracking.connection import Connection

    connection = Connection(store, progress)
    gc.freeze()
    gc.enable()
    answers: dict[bytes, Callable[[], object]] = {
        b"d": connection.deliver,
        b"f": lambda: connection.fetch(superseded=False),
        b"a": lambda: connection.fetch(superseded=True),
        b"v": connection.share_view,
    }
    report()  # from here on, silence is the server's
    while True:
        if (order := orders.get()) == b"n":
            with suppress(Exception):  # tried again, and reported, when the command asks
                connection.deliver()
            continue
        try:
            report(answer=answers[order]())
        except Exception as error:
            report(error=_cause(error))


def _listen(orders: SimpleQueue[bytes], asked: threading.Event) -> None:
    while order := os.read(0, 1):
        if order != b"n":
            asked.set()
        if order != b"n" or orders.empty():
            orders.put(order)
    os._exit(0)  # the command is gone, however it ended


def _cause(error: BaseException) -> str:
    """A failed connection arrives inside four layers of retry errors; the innermost says what happened."""
    inner: BaseException | None = error
    while inner is not None and not isinstance(error, TunerError):
        if isinstance(inner, OSError) and inner.strerror:
            return inner.strerror
        inner = inner.__cause__ or inner.__context__
    return str(error) if isinstance(error, TunerError) else summary(error, limit=10**6)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
