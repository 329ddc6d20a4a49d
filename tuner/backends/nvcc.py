"""Finding nvcc, and compiling CUDA C++ with it into a disk cache that many processes may fill at once."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

from tuner.backends.binary import CudaError
from tuner.core import settings
from tuner.core.errors import TunerError
from tuner.core.files import locked, write_atomically

FORMAT = 1  # of the cache
LIMIT_S = 300.0  # CUTLASS takes a minute or so
LIBRARY = "kernel.so"

# Hidden symbols keep two builds of one file apart in a process.
_FLAGS = (
    *("-std=c++17", "-shared", "--expt-relaxed-constexpr", "-DNDEBUG", "-Xptxas=-v"),
    "-Xcompiler=-O1,-fPIC,-fvisibility=hidden",
)
_ENTRY = Path(__file__).with_name("entry.cuh")
# A warning that comes first may quote a variable called `error`.
_ERROR = re.compile(r"\b(error|fatal)( #[\w-]+)? ?:(?!:)", re.IGNORECASE)
_MACHINES_FAULT = re.compile(r"Killed|signal 9|out of memory|No space left", re.IGNORECASE)
# Its input closes when we are done, or dead. It then ends nvcc and nvcc's own children, and removes their files.
_WATCHER = """
import os, shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.read()
os.killpg(0, signal.SIGTERM)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@dataclass(frozen=True)
class Tool:
    path: Path
    version: str


@cache
def find_nvcc() -> Tool:
    home = settings.cuda_home()
    found = (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc")
    if not found:
        raise TunerError(
            "CUDA C++ needs nvcc, and there is none on PATH or in $CUDA_HOME/bin; install the CUDA Toolkit"
        )
    try:
        output = subprocess.run([found, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError as error:
        raise TunerError(f"cannot run {found}: {error.strerror}") from None
    if not (version := re.search(r"\bV(\d+(\.\d+)+)", output)):
        raise TunerError(f"{found} --version names no version; reinstall the CUDA Toolkit")
    return Tool(Path(found).absolute(), version[1])


@cache
def find_cutlass() -> Tool:
    """The folder of its headers. The package is not imported, since that needs several others."""
    spec = find_spec("cutlass_library")
    for package in (spec and spec.submodule_search_locations) or ():
        folder = Path(package, "source/include")
        if (header := folder / "cutlass/version.h").is_file():
            return Tool(
                folder, ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", header.read_text()))
            )
    raise TunerError("CUTLASS's headers are not installed; run: pip install 'triton-tuner[cutlass]'")


@dataclass(frozen=True)
class Report:
    """What a compile took, and the most that any of its kernels uses."""

    seconds: float
    registers: int
    spills: int  # in registers, as Triton counts them
    static_shared_bytes: int


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a binary."""

    texts: Mapping[str, str]  # by relative path; the first is the source, and the others its headers
    definitions: str
    flags: tuple[str, ...]
    capability: int
    nvcc: Tool
    headers: Tool | None

    @cached_property
    def key(self) -> str:
        versions = self.nvcc.version, self.headers and self.headers.version
        whole = self._files(), self._flags(), versions, settings.nvcc_variables()
        return hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:32]

    @property
    def folder(self) -> Path:
        return cache_folder() / self.key

    def cached(self) -> Report | None:
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads((self.folder / "report.json").read_bytes())
            if stored.pop("checksum", None) == zlib.crc32((self.folder / LIBRARY).read_bytes()):
                return Report(**stored)
        return None

    def build(self) -> Report:
        """Puts the library in `folder`, unless another process has. The report is written last, and marks it whole."""
        with locked(self.folder):
            if report := self.cached():
                return report
            scratch = Path(tempfile.mkdtemp(dir=self.folder))
            with _watched(scratch) as group:
                report = self._compile(scratch, group)
                library = (scratch / LIBRARY).read_bytes()
            write_atomically(self.folder / LIBRARY, library)
            stored = asdict(report) | {"checksum": zlib.crc32(library)}
            write_atomically(self.folder / "report.json", json.dumps(stored).encode())
            return report

    def _files(self) -> dict[str, str]:
        main = f'{self.definitions}#include "source/{next(iter(self.texts))}"\n#include "entry.cuh"\n'
        own = {f"source/{name}": text for name, text in self.texts.items()}
        return {"main.cu": main, "entry.cuh": _ENTRY.read_text(), **own}

    def _flags(self) -> list[str]:
        arch = f"{self.capability}{'a' * (self.capability >= 90)}"
        return [*_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}", *self.flags]

    def _compile(self, scratch: Path, group: int) -> Report:
        # nvcc hands its paths to a shell, so it sees only fixed, relative ones.
        for name, text in self._files().items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(text, encoding="utf-8")
        if self.headers:
            (scratch / "include").symlink_to(self.headers.path)
        start = time.perf_counter()
        with (scratch / "log").open("w+", errors="replace") as log:
            try:
                code = subprocess.run(
                    [self.nvcc.path, *self._flags(), "-Iinclude", "main.cu", "-o", LIBRARY],
                    cwd=scratch,
                    env=os.environ | {"TMPDIR": "."},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=group,
                    timeout=LIMIT_S,
                ).returncode
            except subprocess.TimeoutExpired:
                raise CudaError("compile_error", f"compiling took over {LIMIT_S:g} s") from None
            log.seek(0)
            output = log.read()
        if code:
            raise _failure(code, output)
        return Report(
            round(time.perf_counter() - start, 3),
            _most(r"Used (\d+) registers", output),
            _most(r"(\d+) bytes spill stores", output) // 4,
            _most(r"(\d+) bytes smem", output),
        )


def cache_folder() -> Path:
    return settings.cache_dir() / f"cuda-{FORMAT}"


@contextmanager
def _watched(scratch: Path) -> Iterator[int]:
    """A process group that ends with this context or this process, even one that is killed."""
    command = [sys.executable, "-I", "-S", "-c", _WATCHER, str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as watcher:
        yield watcher.pid


def _most(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)


def _failure(code: int, output: str) -> CudaError:
    """C++ compilers put the cause first."""
    lines = [" ".join(line.split()).removeprefix("source/") for line in output.splitlines() if line.strip()]
    errors = (line for line in lines if _ERROR.search(line))
    cause = next(errors, lines[-1] if lines else f"nvcc ended with code {code}")
    too_large = re.search(r"uses too much|Insufficient registers|Register allocation failed", cause)
    # A kernel's mangled name can take pages.
    reason = re.sub(r"(\w{60})\w+", r"\1...", cause)[:400]
    doubtful = code < 0 or bool(_MACHINES_FAULT.search(output))
    return CudaError("out_of_resources" if too_large else "compile_error", reason, doubtful)
