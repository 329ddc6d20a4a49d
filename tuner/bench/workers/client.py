"""Worker processes, seen from the process that uses them. A worker that dies is replaced at its next call."""

import asyncio
import atexit
import itertools
import os
import pickle
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tuner.bench.cards import expects_card
from tuner.core.errors import TunerError

_LENGTH = struct.Struct("!i")  # the framing of multiprocessing.connection, which the worker uses
_CALLS_AHEAD = 4  # so that the card does not idle while a reply travels and the sampler holds the interpreter lock
# A fork server may be reused although variables with these prefixes have changed. Each worker gets the current values.
_NOT_READ_ON_IMPORT = ("TUNER_", "MLFLOW_", "PYTEST_")
WORKER_VARIABLE = "TUNER_IN_WORKER"  # set in every worker


class WorkerDied(Exception):
    def __init__(self, code: int, last_line: str) -> None:
        self.timed_out = code == -signal.SIGALRM
        self.killed = code == -signal.SIGKILL  # by a person, or for the machine's lack of memory
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        super().__init__(f"its process {how}" + (f": {last_line}" if last_line else ""))


def _new_log() -> int:
    """The descriptor of a file with no name."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _last_line(log: int) -> str:
    """The last line of a log that is no part of a stack listing."""
    tail = os.pread(log, 16384, max(0, os.fstat(log).st_size - 16384)).decode(errors="replace")
    listing = re.compile(r"\s|$|Current thread|Thread 0x|Extension modules|Traceback")
    return next((line[:400] for line in reversed(tail.splitlines()) if not listing.match(line)), "")


class ForkServer:
    """A handle on the process that forks workers; see `forkserver.py`.

    Importing torch there takes seconds. So a server may be started before a pool needs it, and kept for the next pool.
    """

    keep_idle: ClassVar[bool] = False  # whether a pool that closes leaves its server for the next one
    _idle: ClassVar[list["ForkServer"]] = []  # at most one

    def __init__(self, interpret: bool) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._worker_ids = itertools.count()
        self._log = _new_log()
        self.environment = _environment(interpret)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tuner.bench.workers.forkserver", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=self.environment,
                start_new_session=True,  # so that Ctrl-C does not reach the workers
            )

    @classmethod
    def prestart(cls, gpu: str) -> None:
        """Starts a server for the card that `--gpu` probably means. Finding the card takes up to a second."""
        cls._idle.append(cls.acquire(interpret=not expects_card(gpu)))

    @classmethod
    def acquire(cls, interpret: bool) -> "ForkServer":
        """The idle server, if it is alive and has imported torch under the same environment, or else a new one."""
        try:
            server = cls._idle.pop()
        except IndexError:
            return cls(interpret)
        before, now = server.environment, _environment(interpret)
        changed = {name for name, _ in before.items() ^ now.items() if not name.startswith(_NOT_READ_ON_IMPORT)}
        if changed or select.select([server._control], [], [], 0)[0]:  # only a closed socket is readable
            server.close()
            return cls(interpret)
        server.environment = now
        return server

    def release(self) -> None:
        """Ends every worker, and the server too unless it is kept for the next pool."""
        if self.keep_idle and not self._idle:
            with suppress(TunerError):
                self.end(None)
                self._process.wait()
                self._idle.append(self)
                return
        self.close()

    @classmethod
    def close_idle(cls) -> None:
        while cls._idle:
            cls._idle.pop().close()

    def fork(self, channel: int, log: int) -> int:
        """Starts a worker on that socket and log, and returns its id."""
        worker_id = next(self._worker_ids)
        try:
            socket.send_fds(self._control, [pickle.dumps(worker_id)], [channel, log])
        except OSError:
            raise self._lost() from None
        return worker_id

    def end(self, worker_id: int | None) -> int:
        """Ends that worker, or all for None. Returns its exit code, which is negative for a signal."""
        try:
            self._control.send(pickle.dumps(worker_id))
            return int(pickle.loads(self._control.recv(256)))
        except (OSError, EOFError):
            raise self._lost() from None

    def _lost(self) -> TunerError:
        return TunerError(f"cannot start workers: {_last_line(self._log) or 'their parent process was killed'}")

    def close(self) -> None:
        with suppress(OSError):
            if self._process.returncode is None:  # until it is waited for, no other process can have its id
                os.killpg(self._process.pid, signal.SIGKILL)
            else:
                self._control.shutdown(socket.SHUT_WR)
                self._control.recv(1)  # returns once the server has ended
        self._process.wait()
        self._control.close()
        os.close(self._log)


atexit.register(ForkServer.close_idle)
os.register_at_fork(after_in_child=ForkServer._idle.clear)  # the server belongs to the parent


def _environment(interpret: bool) -> dict[str, str]:
    # Dask sets the second one for its own processes, and it slows compilers.
    left_out = ("TRITON_INTERPRET", "MALLOC_TRIM_THRESHOLD_")
    inherited = {name: value for name, value in os.environ.items() if name not in left_out}
    own = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", WORKER_VARIABLE: "1"}
    return inherited | own | ({"TRITON_INTERPRET": "1"} if interpret else {})


class _Call(NamedTuple):
    method: str
    args: tuple[Any, ...]
    reply: asyncio.Future[Any]


class Worker:
    """One process that holds an instance of `role`, a `module:Class`. It runs calls in order, in `folder`."""

    def __init__(self, forkserver: ForkServer, folder: Path, role: str, *args: Any) -> None:
        self._forkserver = forkserver
        self._setup = folder, forkserver.environment, [os.path.abspath(entry) for entry in sys.path], role, args  # noqa: PTH100
        self._channel: socket.socket | None = None
        self._waiting: deque[_Call] = deque()
        self._sent: deque[_Call] = deque()
        self._serving: asyncio.Task[None] | None = None
        self.busy_s: defaultdict[str, float] = defaultdict(float)  # by method

    async def call(self, method: str, *args: Any) -> Any:
        call = _Call(method, args, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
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
        """Sends waiting calls until enough are queued in the worker, and reads one reply."""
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
            # It died in the oldest call. The others never began, and go to the process that replaces it.
            died = WorkerDied(self._forkserver.end(self._id), _last_line(self._log))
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
        self._log = _new_log()
        with theirs:
            self._id = self._forkserver.fork(theirs.fileno(), self._log)
        await _send(self._channel, self._setup)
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
