"""A CUDA C++ file, and the headers of its own that it includes."""

import os
import re
from functools import cached_property
from pathlib import Path

from tuner.core.files import read_text

SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".inl")
_MAX_BYTES = 16 * 2**20
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_LITERAL_OR_GAP = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|(?:\s|//[^\n]*|/\*.*?\*/)+""", re.DOTALL)


class CudaFiles:
    """They are read once, so that what is hashed is what is compiled."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.normpath(path))

    @cached_property
    def texts(self) -> dict[str, str]:
        """By their paths from the folder that holds them all. The file itself comes first."""
        found, waiting = dict[Path, str](), [self.path]
        while waiting:
            if (path := waiting.pop()) not in found:
                found[path] = read_text(path, _MAX_BYTES)
                waiting += included(path, found[path])
        # An include may climb out of that folder and come back, as "../csrc/tiles.cuh" does from csrc.
        tops = (path.parent / ("../" * name.count("../")) for path in found for name in _local(path, found[path]))
        root = os.path.commonpath([self.path.parent, *map(os.path.normpath, tops)])
        return {str(path.relative_to(root)): text for path, text in found.items()}

    @property
    def code(self) -> tuple[str, ...]:
        """The texts less comments, blank lines and indentation."""
        return tuple(_LITERAL_OR_GAP.sub(_kept, text).strip() for text in self.texts.values())


def included(path: Path, text: str) -> list[Path]:
    """The files that `#include "name"` finds from the file's own folder."""
    return [Path(os.path.normpath(path.parent / name)) for name in _local(path, text)]


def _local(path: Path, text: str) -> list[str]:
    return [name for name in _INCLUDE.findall(text) if not name.startswith("/") and (path.parent / name).is_file()]


def _kept(match: re.Match[str]) -> str:
    return match[1] or ("\n" if "\n" in match[0] else " ")  # a directive ends with its line
