import errno
import fcntl
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tuner.core.errors import TunerError
from tuner.core.files import decode, locked


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "€", "é", "M\n4\xa0096\n", "Größe;N\n1;2\n", "# coding: koi8-r µs"])
def test_short_files_are_decoded_as_they_were_encoded(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("folders_lock", [True, False], ids=["local", "as between NFS clients"])
def test_a_lock_excludes_others_and_leaves_nothing(tmp_path, monkeypatch, folders_lock):
    flock, count = fcntl.flock, [0]
    if not folders_lock:
        monkeypatch.setattr(fcntl, "flock", lambda file, how: stat.S_ISDIR(os.fstat(file).st_mode) or flock(file, how))

    def increment(_):
        with locked(tmp_path / "new"):
            before = count[0]
            time.sleep(0.001)
            count[0] = before + 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment, range(120)))
    assert count == [120]
    assert not list((tmp_path / "new").iterdir())


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def refuse(file, how):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(TunerError, match=r"cannot lock .*No locks available"), locked(tmp_path):
        pass
    assert not list(tmp_path.iterdir())
