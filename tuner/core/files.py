"""Reading files as people save them, and writing them so that a crash leaves the old one whole."""

import codecs
import fcntl
import os
import tomllib
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, choices

MAX_TOML_BYTES = 2**20


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, without a byte order mark and with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TunerError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise TunerError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise TunerError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, newest_format: int) -> dict[str, Any]:
    """A TOML file's contents, less its optional `format` key."""
    try:
        data = tomllib.loads(read_text(path, MAX_TOML_BYTES))
    except ValueError as error:
        raise TunerError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise TunerError(f"{path} nests too deeply") from None
    check_format(path, data.pop("format", 1), newest_format)
    return data


def check_format(path: Path | str, found: object, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise TunerError(f"{path} needs a format number, such as {newest}, not {found!r}")
    if found > newest:
        raise TunerError(f"{path} has format {found}, and this version reads up to {newest}; upgrade triton-tuner")


def check_keys(table: object, known: Collection[str], where: str) -> None:
    if not isinstance(table, Mapping):
        raise TunerError(f"{where} must be a table, not {table!r}")
    for key in table:
        if key not in known:
            raise TunerError(f"unknown key {key!r} in {where}; {choices(key, known)}")


def write_atomically(path: Path, data: bytes) -> None:
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder and holds it against other processes. The lock is no file, and ends with its process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise TunerError(f"cannot write in {folder}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise TunerError(f"cannot lock {folder}: {error.strerror}") from None
        yield
    finally:
        os.close(descriptor)
