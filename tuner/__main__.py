"""Starts the `tuner` command. It imports little, so that Ctrl-C is handled from the first moments."""

import os
import signal
import sys

_interrupted = False


def _interrupt(*_: object) -> None:
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def _unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Python would print Ctrl-C and carry on if it arrived in a finalizer, as it may during an import."""
    if failure.exc_type is KeyboardInterrupt:
        os._exit(130)  # the workers end when their sockets close, and the store survives a kill
    sys.__unraisablehook__(failure)


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _unraisable
    try:
        from tuner.cli import main as cli

        cli.main()
    except (KeyboardInterrupt, Exception):
        if not _interrupted:  # a library that is being imported may turn Ctrl-C into another exception
            raise
        sys.exit(130)


if __name__ == "__main__":
    main()
