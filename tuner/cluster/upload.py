"""A user's files, carried to machines that do not share this one's file system.

This process never runs a user's code, so it finds them by reading: what a module imports, and what its strings name.
"""

import ast
import os
import pickletools
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core import cuda_files
from tuner.core.errors import TunerError
from tuner.core.template import module_name

_MAX_FILE_BYTES = 16 * 2**20  # a larger one is a checkpoint or a data set
_MAX_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Upload:
    folder: Path  # where the command runs
    files: dict[Path, bytes]


def pack(targets: Iterable[str]) -> Upload:
    """The files behind these templates. Installed packages are left out: the workers have their own."""
    folder, files = Path.cwd(), dict[Path, bytes]()
    for target in targets:
        place = target.rpartition(":")[0]
        if place.endswith(".py"):
            root, name = module_name(Path(place))
            _follow([Path(place), *_module_files(name, [root])], [root, root.parent, folder], files)
        elif place.endswith(".pickle"):  # a template from a notebook or a script, which this process has pickled
            files[Path(place)] = pickled = Path(place).read_bytes()
            # It refers to imported modules by name, and holds those names as strings.
            names = sys.modules.keys() & {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
            _follow([file for name in names for file in _module_files(name, [folder])], [folder], files)
        elif not all(part.isidentifier() for part in place.split(".")):
            raise TunerError(f"{place} cannot be sent to a cluster; tune it on this machine's cards, with --devices")
        else:
            _follow(list(_module_files(place, [folder])), [folder], files)
    return Upload(folder, files)


def _follow(waiting: list[Path], roots: Sequence[Path], files: dict[Path, bytes]) -> None:
    while waiting:
        # Symbolic links stay unresolved, since the code will ask for a file by the name that it has here.
        path = Path(os.path.normpath(waiting.pop()))
        try:
            if path in files or not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
                continue
            files[path] = path.read_bytes()
        except (OSError, ValueError):  # most strings are no paths
            continue
        if sum(map(len, files.values())) > _MAX_BYTES:
            largest = max(files, key=lambda file: len(files[file]))
            raise TunerError(f"the template's files take over {_MAX_BYTES >> 20} MiB to send; the largest is {largest}")
        with suppress(SyntaxError, ValueError, RecursionError):  # the worker will say what is wrong with it
            if path.suffix == ".py":
                waiting += _needed_by_module(path, ast.parse(files[path]), roots)
            elif path.suffix in cuda_files.SUFFIXES:
                waiting += cuda_files.included(path, files[path].decode("utf-8-sig", errors="replace"))
            elif path.suffix == ".toml":  # a study names templates and files of shapes
                names = _strings(tomllib.loads(files[path].decode("utf-8-sig")))
                waiting += [path.parent / name for text in names for name in _relative(text, text.rpartition(":")[0])]


def _needed_by_module(path: Path, tree: ast.Module, roots: Sequence[Path]) -> Iterator[Path]:
    yield from path.parent.glob("*.toml")  # a space's name may be computed
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, places = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            places = path.parents[node.level - 1 : node.level] if node.level else roots
        else:
            for name in _relative(_spelled(node)):
                yield from (path.parent / name, roots[-1] / name)
            continue
        for name in names:
            yield from _module_files(name, places, relative=places is not roots)


def _module_files(name: str, roots: Sequence[Path], relative: bool = False) -> Iterator[Path]:
    """Every file that importing the dotted name might run. Nodes have their own copy of this package."""
    for root in roots if relative or name.partition(".")[0] != "tuner" else ():
        for part in name.split("."):
            yield from (root / f"{part}.py", root / part / "__init__.py")
            root /= part


def _spelled(node: ast.AST) -> str:
    """The path in `"a/b"`, `HERE / "a" / "b"` or `join(HERE, "a", "b")`."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    parts = [node.left, node.right] if isinstance(node, ast.BinOp) else node.args if isinstance(node, ast.Call) else []
    return "/".join(filter(None, map(_spelled, parts)))


def _relative(*names: str) -> list[str]:
    return [name for name in names if name and not name.startswith("/")]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class UnpackedUpload:
    """An upload in a private folder, laid out as on the sender's machine. With no upload, paths stay as they are."""

    def __init__(self, upload: Upload | None) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="tuner-", ignore_cleanup_errors=True) if upload else None
        self._root = str(Path(self._temporary.name).resolve()) if self._temporary else ""
        self.folder = None
        if upload:
            self.folder = Path(self.on_node(str(upload.folder)))
            self.folder.mkdir(parents=True, exist_ok=True)
            for path, content in upload.files.items():
                copy = Path(self.on_node(str(path)))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)

    def on_node(self, name: str) -> str:
        """The sender's path or target, on this machine."""
        return self._root + name if name.startswith("/") else name

    def on_sender(self, text: str) -> str:
        """With its paths as the sender knows them."""
        return text.replace(self._root, "")

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()
