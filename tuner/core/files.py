"""Reading files as people save them, and writing them so that a crash leaves the old one whole."""

import codecs
import fcntl
import os
import re
import tomllib
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, choices

MAX_TOML_BYTES = 2**20
MAX_TOML_DEPTH = 16

# The parser takes quadratic time in the parts of a dotted key, so those are counted first.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{MAX_TOML_DEPTH}}}")


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252 as text, without a byte order mark."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, without a byte order mark and with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TunerError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise TunerError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB")
    text = decode(data)
    if "\0" in text:
        raise TunerError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, newest_format: int) -> dict[str, Any]:
    """A TOML file's contents, less its optional `format` key."""
    # Text that is pasted from a web page has no-break spaces, which look like any others.
    text = read_text(path, MAX_TOML_BYTES).replace("\xa0", " ")
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        data = tomllib.loads(text)
        _check_toml(data, 0)
    except ValueError as error:
        raise TunerError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise TunerError(f"{path} nests deeper than the limit of {MAX_TOML_DEPTH} levels") from None
    check_format(path, data.pop("format", 1), newest_format)
    return data


def _check_toml(value: object, depth: int) -> None:
    if depth > MAX_TOML_DEPTH:
        raise RecursionError
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("an integer has more than 64 bits")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_toml(inner, depth + 1)


def check_format(path: Path | str, found: object, newest: int) -> None:
    number = re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(found))
    if not number:
        raise TunerError(f"{path} needs a format number, such as {newest}, not {found!r:.60}")
    if int(number[1]) > newest:
        raise TunerError(f"{path} has format {found}, and this version reads up to {newest}; upgrade triton-tuner")


def check_keys(table: object, known: Collection[str], where: str) -> None:
    if not isinstance(table, Mapping):
        raise TunerError(f"{where} must be a table, not {table!r:.60}")
    for key in table:
        if key not in known:
            raise TunerError(f"unknown key {key!r:.60} in {where}; {choices(key[:60], known)}")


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
