"""Finding nvcc and CUTLASS's headers."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tuner.core import settings
from tuner.core.errors import TunerError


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
        said = subprocess.run([found, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError as error:
        raise TunerError(f"cannot run {found}: {error.strerror}") from None
    if not (version := re.search(r"\bV(\d+(\.\d+)+)", said)):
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
