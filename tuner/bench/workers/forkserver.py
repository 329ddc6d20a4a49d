"""The process that workers are forked from. It imports torch once, so a worker starts in milliseconds.

It never touches CUDA or a user's code, which makes forking safe. When the command's process ends, in any way, the
control socket closes and the forkserver ends its whole process group.
"""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn

from tuner.bench.interface import Unmeasurable
from tuner.bench.workers.deadline import IDLE_LIMIT_S, deadline
from tuner.core.errors import TunerError

_PR_SET_PDEATHSIG = 1


def _preload() -> None:
    gc.disable()  # imports make no garbage, and looking for it takes a tenth of their time
    from tuner.backends import cuda, meta_kernels, triton_jit

    sys.setswitchinterval(1e-4)  # the hashing thread needs the interpreter lock after each megabyte
    hashing = threading.Thread(target=triton_jit.hash_installation)
    if os.environ.get("TRITON_INTERPRET"):
        import_module("tuner.backends.interpreter").keep_masks_boolean()
    else:
        hashing.start()
    import_module("tuner.bench.workers.compiler")
    import_module("tuner.bench.workers.measurer")
    cuda.compile_within(lambda: deadline(IDLE_LIMIT_S))  # nvcc has a limit of its own
    meta_kernels.set_aside()
    if hashing.ident:
        hashing.join()
    gc.freeze()  # or each worker's collector would copy every page
    gc.enable()


def _serve(channel: int, log: int) -> NoReturn:
    """Build the role that the first message names, then call its methods until the socket closes."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    try:
        connection = Connection(channel)
        module, name, args = connection.recv()
        role = getattr(import_module(module), name)(*args)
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


def main(control: socket.socket) -> None:
    _preload()
    children: dict[int, int] = {}
    try:
        while (received := socket.recv_fds(control, 256, 2))[0]:
            ticket, descriptors = pickle.loads(received[0]), received[1]
            if not descriptors:  # end that worker, and say how it ended
                os.kill(children[ticket], signal.SIGKILL)
                control.send(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(children.pop(ticket), 0)[1])))
                continue
            children[ticket] = os.fork()
            if children[ticket] == 0:
                control.close()
                _serve(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
