"""Worker processes, seen from the process that uses them. A worker that dies is replaced at its next call."""

import asyncio
import itertools
import os
import pickle
import re
import signal
import socket
import struct
import subprocess
import sys
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple, Self

from tuner.bench.cards import expects_card
from tuner.core.errors import TunerError

_LENGTH = struct.Struct("!i")  # the framing of multiprocessing.connection, which the worker uses
_CALLS_AHEAD = 4  # so that the card does not idle while a reply travels and the sampler holds the interpreter lock


class WorkerDied(Exception):
    def __init__(self, code: int, last_words: str) -> None:
        self.timed_out = code == -signal.SIGALRM
        self.killed = code == -signal.SIGKILL  # by a person, or for the machine's lack of memory
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        super().__init__(f"its process {how}" + (f": {last_words}" if last_words else ""))


def _last_words(log: int) -> str:
    """The last line of a log that is no part of a stack listing."""
    tail = os.pread(log, 16384, max(0, os.fstat(log).st_size - 16384)).decode(errors="replace")
    listing = re.compile(r"\s|$|Current thread|Thread 0x|Extension modules|Traceback")
    return next((line[:400] for line in reversed(tail.splitlines()) if not listing.match(line)), "")


class ForkServer:
    """Starts the process that forks workers; see `forkserver.py`."""

    def __init__(self, interpret: bool) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._tickets = itertools.count()
        self._log = os.memfd_create("forkserver")
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | ({"TRITON_INTERPRET": "1"} if interpret else {})
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tuner.bench.workers.forkserver", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=env,
                start_new_session=True,  # Ctrl-C goes to the command alone
            )

    def fork(self, channel: int, log: int) -> int:
        ticket = next(self._tickets)
        try:
            socket.send_fds(self._control, [pickle.dumps(ticket)], [channel, log])
        except OSError:
            raise self._lost() from None
        return ticket

    def end(self, ticket: int) -> int:
        """The worker's exit code, negative for a signal."""
        try:
            self._control.send(pickle.dumps(ticket))
            return int(pickle.loads(self._control.recv(256)))
        except (OSError, EOFError):
            raise self._lost() from None

    def _lost(self) -> TunerError:
        return TunerError(f"cannot start workers: {_last_words(self._log) or 'their parent process was killed'}")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control.close()
        os.close(self._log)


class _Call(NamedTuple):
    method: str
    args: tuple[Any, ...]
    reply: asyncio.Future[Any]


class Worker:
    """One process that holds an instance of `role`, a `module:Class`. It runs calls one at a time, in order."""

    def __init__(self, forkserver: ForkServer, role: str, *args: Any) -> None:
        self._forkserver = forkserver
        self._greeting = (*role.split(":"), args)
        self._channel: socket.socket | None = None
        self._waiting: deque[_Call] = deque()
        self._sent: deque[_Call] = deque()
        self._pump: asyncio.Task[None] | None = None
        self.busy_s: defaultdict[str, float] = defaultdict(float)  # by method

    async def call(self, method: str, *args: Any) -> Any:
        call = _Call(method, args, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        reply = await call.reply
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def _serve(self) -> None:
        while self._waiting or self._sent:
            try:
                await self._exchange()
            except Exception as error:  # no worker can be had, and no caller may be left waiting
                self._waiting += self._sent
                self._sent.clear()
                while self._waiting:
                    _answer(self._waiting.pop(), error)

    async def _exchange(self) -> None:
        """Tops up the calls that are sent ahead, and reads one reply."""
        channel = self._channel or await self._start()
        while self._waiting and len(self._sent) < _CALLS_AHEAD:
            if not (call := self._waiting.popleft()).reply.cancelled():
                self._sent.append(call)
                await _send(channel, (call.method, call.args))
        if not self._sent:
            return
        try:
            (length,) = _LENGTH.unpack(await _receive(channel, _LENGTH.size))
            reply, seconds = pickle.loads(await _receive(channel, length))
        except ConnectionError:
            # It died in the oldest call. The others never began, and go to its successor.
            died = WorkerDied(self._forkserver.end(self._ticket), _last_words(self._log))
            self.close()
            _answer(self._sent.popleft(), died)
            self._waiting.extendleft(reversed(self._sent))
            self._sent.clear()
        else:
            self.busy_s[self._sent[0].method] += seconds
            _answer(self._sent.popleft(), reply)

    async def _start(self) -> socket.socket:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        self._log = os.memfd_create("worker")
        with theirs:
            self._ticket = self._forkserver.fork(theirs.fileno(), self._log)
        await _send(self._channel, self._greeting)
        return self._channel

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            os.close(self._log)
            self._channel = None


def _answer(call: _Call, reply: object) -> None:
    if not call.reply.done():
        call.reply.set_result(reply)


async def _send(channel: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    with suppress(ConnectionError):  # replies may still be unread; reading finds out which call it died in
        await asyncio.get_running_loop().sock_sendall(channel, _LENGTH.pack(len(data)) + data)


async def _receive(channel: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        piece = await asyncio.get_running_loop().sock_recv(channel, length - len(data))
        if not piece:
            raise ConnectionResetError
        data += piece
    return data


class EarlyForkServer:
    """Finding the card takes up to a second, so this guesses whether there will be one."""

    def __init__(self, wanted: str) -> None:
        self._interpret = not expects_card(wanted)
        self._forkserver: ForkServer | None = ForkServer(self._interpret)

    def take(self, interpret: bool) -> ForkServer | None:
        """The forkserver, if the guess was right. The caller closes it."""
        if interpret != self._interpret:
            self.__exit__()
        forkserver, self._forkserver = self._forkserver, None
        return forkserver

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._forkserver:
            self._forkserver.close()
            self._forkserver = None
