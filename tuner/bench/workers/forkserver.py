"""The process that workers are forked from. It imports torch once, so a worker starts in milliseconds.

It never touches CUDA or a user's code, which makes forking safe. When the process that started it ends, in any way,
the control socket closes and the server ends its whole process group.
"""

import ctypes
import faulthandler
import gc
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn

from tuner.bench.deadline import IDLE_LIMIT_S, deadline
from tuner.bench.interface import Unmeasurable
from tuner.core.errors import TunerError

_PR_SET_PDEATHSIG = 1


def _preload() -> None:
    gc.disable()  # imports make no garbage, and looking for it takes a tenth of their time
    from tuner.backends import interpreter, triton_key

    sys.setswitchinterval(1e-4)  # the hashing thread needs the interpreter lock after each megabyte
    hashing = threading.Thread(target=triton_key.hash_installation)  # it runs while torch is imported
    if not interpreter.mend_interpreter():
        hashing.start()
    from tuner.backends import cuda, meta_device

    import_module("tuner.bench.workers.compiler")
    import_module("tuner.bench.workers.measurer")
    cuda.compile_within(lambda: deadline(IDLE_LIMIT_S))  # nvcc has a limit of its own
    meta_device.set_aside()
    if hashing.ident:
        hashing.join()
    gc.freeze()  # or each worker's collector would copy every page
    gc.enable()


def _serve(channel: int, log: int) -> NoReturn:
    """Builds the object that the first message names, then calls its methods until the socket closes."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    try:
        connection = Connection(channel)
        folder, environment, import_path, role_name, args = connection.recv()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        role = pkgutil.resolve_name(role_name)(*args)
        while True:
            method, args = connection.recv()
            os.ftruncate(log, 0)  # only what the last call printed can explain a crash
            os.lseek(log, 0, os.SEEK_SET)
            start = time.perf_counter()
            try:
                with deadline(IDLE_LIMIT_S):
                    reply = getattr(role, method)(*args)
            except (TunerError, Unmeasurable) as error:
                reply = type(error)(str(error))
            connection.send((reply, time.perf_counter() - start))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _end_all(workers: dict[int, int]) -> int:
    """Ends the workers, and the compilers that they have started."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    while workers:
        _end(workers.popitem()[1])
    return 0


def main(control: socket.socket) -> None:
    """A message with a socket and a log starts a worker. One without them ends a worker, or all."""
    if os.fork():  # An idle server may outlive a search, and must not be a child that the user's program waits for.
        os._exit(0)
    _preload()
    workers: dict[int, int] = {}  # process ids, by the client's ids
    try:
        while (received := socket.recv_fds(control, 256, 2))[0]:
            worker_id, descriptors = pickle.loads(received[0]), received[1]
            if not descriptors:
                control.send(pickle.dumps(_end_all(workers) if worker_id is None else _end(workers.pop(worker_id))))
                continue
            workers[worker_id] = os.fork()
            if workers[worker_id] == 0:
                control.close()
                _serve(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
