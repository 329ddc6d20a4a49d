"""While FENCE_LOG is set, any socket that leaves loopback is stopped and logged. So is reading under FENCE_HIDDEN."""

import os
import socket
import sys

_HIDDEN = os.environ.get("FENCE_HIDDEN")
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def _watch(event, args):
    if event == "open":
        if _HIDDEN and str(args[0]).startswith(_HIDDEN):
            _stop(f"open {args[0]}")
    elif event in ("socket.connect", "socket.bind", "socket.sendto"):
        if args[0].family != socket.AF_UNIX and args[1][0] not in _LOOPBACK:
            _stop(f"{event} {args[1]}")
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and args[0] not in _LOOPBACK:
        _stop(f"{event} {args[0]}")


def _stop(what):
    if log := os.environ.get("FENCE_LOG"):
        with open(log, "a") as file:  # noqa: PTH123 (importing pathlib would slow every process's start)
            print(what, file=file)
        raise PermissionError(f"fenced off: {what}")


sys.addaudithook(_watch)
