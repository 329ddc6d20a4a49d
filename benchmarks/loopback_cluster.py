"""A real Dask scheduler and real workers on 127.0.0.1, started with the commands of docs/cluster.md."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

QUIET = "--no-dashboard --dashboard-address 127.0.0.1:0"
SCHEDULER = "dask scheduler --host 127.0.0.1 --port {port} " + QUIET
WORKER = "dask worker {address} --host 127.0.0.1 " + QUIET
SETTINGS = {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}


class LoopbackCluster:
    def __init__(self, env: Mapping[str, str], protocol: str = "tcp") -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.address = f"{protocol}://127.0.0.1:{port}"
        self.processes: list[subprocess.Popen[bytes]] = []
        self._env, self._temporary = {**env, **SETTINGS}, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self.scheduler = self._start(SCHEDULER.format(port=port) + " --protocol tls" * (protocol == "tls"), {})

    def add_worker(self, flags: str = "", **variables: str) -> subprocess.Popen[bytes]:
        return self._start(f"{WORKER.format(address=self.address)} {flags}", variables)

    def _start(self, command: str, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *shlex.split(command)],
                cwd=self.folder,
                env={**self._env, "TMPDIR": str(self.folder), **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that a nanny's worker ends with it
            )
        self.processes.append(process)
        return process

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def wait_for(self, workers: int) -> None:
        """Until that many have ever joined."""
        for _ in range(1200):
            if self.log().count("Registered to:") >= workers:
                return
            with suppress(subprocess.TimeoutExpired):
                self.scheduler.wait(0.1)
                break
        raise RuntimeError(f"the cluster did not start:\n{self.log()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            if process.returncode is None:  # else its id may be another's by now
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self._temporary.cleanup()
