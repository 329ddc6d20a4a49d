"""Reading files as people save them, and writing them so that a crash leaves the old one whole."""

import errno
import fcntl
import gzip
import math
import os
import re
import tomllib
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from tuner.core.errors import TunerError, choices

MAX_TOML_BYTES = 2**20
MAX_TOML_DEPTH = 16
LOCK_FILE = ".tuner.lock"
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # the last has the five bytes that Windows-1252 leaves out

# The parser takes quadratic time in the parts of a dotted key, so those are counted first.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{MAX_TOML_DEPTH}}}")


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252 as text, without a byte order mark."""
    # The first encoding that fits is taken, never the likeliest, since a guess from a short file is often wrong.
    fitting = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return str(min(fitting, key=lambda match: _ENCODINGS.index(match.encoding)))


def read_text(path: Path, max_bytes: int, unzip: bool = False) -> str:
    """A file's text, with plain newlines. With `unzip` the file may be gzipped, and the limit is on its contents."""
    try:
        with path.open("rb") as file:
            is_zipped = unzip and file.peek(2)[:2] == b"\x1f\x8b"
            data = (gzip.GzipFile(fileobj=file) if is_zipped else file).read(max_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise TunerError(f"{path} is a damaged or incomplete gzip file") from None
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
    """Creates the folder and holds it against other processes, on other NFS clients too, until the block or they end.

    NFS shares only locks on files, so there is a lock file for as long as the block runs. The folder itself is locked
    as well, which is all that can be done where no file can be made.
    """
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.callback(os.close, directory := os.open(folder, os.O_RDONLY))
        except OSError as error:
            raise TunerError(f"cannot write in {folder}: {error.strerror}") from None
        with suppress(OSError):  # some network file systems refuse to lock a folder
            fcntl.flock(directory, fcntl.LOCK_EX)
        try:
            while not _lock_file(directory, held):
                pass
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
                raise TunerError(f"cannot lock {folder}: {error.strerror}") from None
        yield


def _lock_file(directory: int, held: ExitStack) -> bool:
    """Waits for the lock file. False if its last holder removed it meanwhile, so that it locks nothing."""

    def remove() -> None:
        with suppress(OSError):
            os.unlink(LOCK_FILE, dir_fd=directory)

    with ExitStack() as attempt:
        flags = os.O_RDWR | os.O_NOFOLLOW
        attempt.callback(os.close, file := os.open(LOCK_FILE, flags | os.O_CREAT, 0o666, dir_fd=directory))
        with suppress(OSError):  # the other users of a shared folder must be able to open it
            os.fchmod(file, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            # Opening makes an NFS client ask the server, where `stat` might answer from its cache.
            attempt.callback(os.close, current := os.open(LOCK_FILE, flags, dir_fd=directory))
            if not os.path.sameopenfile(file, current):
                return False
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            remove()
            raise
        attempt.callback(remove)
        held.push(attempt.pop_all())
    return True


def keep_copy(path: Path) -> Path:
    """Copies the file to the first free name of NAME.bak, NAME.2.bak and so on."""
    names = (path.with_name(f"{path.name}{f'.{number}' if number > 1 else ''}.bak") for number in count(1))
    backup = next(name for name in names if not name.exists())
    try:
        write_atomically(backup, path.read_bytes())
    except OSError as error:
        raise TunerError(f"cannot keep a copy of {path}: {error.strerror}") from None
    return backup
