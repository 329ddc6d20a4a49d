import linecache
import runpy

import pytest

from tuner.capture.kernel_globals import KernelGlobals, _kernel_paths
from tuner.core import settings, syntax
from tuner.core.source_hash import CODE_DIGITS, code_hash, source_hash

SOURCE = """
import triton
import triton.language as tl
from math import pi

SCALE = tl.constexpr(2)
EPS = 0.5

@triton.jit
def helper(x):
    return x * SCALE * pi

@triton.jit
def kernel(x, eps: tl.constexpr = EPS):
    tl.store(x, helper(tl.load(x)) + eps)
"""


@pytest.fixture
def load(tmp_path):
    def load(text=SOURCE):
        (tmp_path / "kernels.py").write_text(text)
        linecache.clearcache()
        _kernel_paths.cache_clear()
        return runpy.run_path(str(tmp_path / "kernels.py"))["kernel"]

    return load


def test_a_kernel_that_was_seen_before_is_not_parsed_again(load, monkeypatch):
    first = code_hash(kernel := load()), KernelGlobals([kernel]).values
    assert first == (source_hash(kernel)[:CODE_DIGITS], ["2", "3.141592653589793", "(0.5)"])
    monkeypatch.setattr(syntax, "parse", lambda text: pytest.fail("it was parsed"))
    kernel = load()
    assert (code_hash(kernel), KernelGlobals([kernel]).values) == first


@pytest.mark.parametrize(("old", "new"), [("constexpr(2)", "constexpr(3)"), ("x * SCALE", "x + SCALE")])
def test_an_edit_of_the_same_length_changes_the_hash(load, old, new):
    before = code_hash(load())
    edited = load(SOURCE.replace(old, new))
    assert code_hash(edited) == source_hash(edited)[:CODE_DIGITS] != before


def test_the_values_of_imported_names_are_not_cached(load, monkeypatch):
    before = code_hash(load())
    monkeypatch.setattr("math.pi", 3.0)
    kernel = load()
    assert code_hash(kernel) != before
    assert "3.0" in KernelGlobals([kernel]).values


def test_damaged_files_are_replaced(load):
    before = code_hash(load())
    files = list((settings.cache_dir() / "parsed").iterdir())
    for file in files:
        file.write_bytes(b"\x80")
    assert code_hash(load()) == before
    assert files and all(file.stat().st_size > 1 for file in files)


@pytest.mark.parametrize("folder", ["{}/kernels.py/cache", "~no-such-user/cache"])
def test_a_cache_that_cannot_be_made_is_done_without(load, monkeypatch, tmp_path, folder):
    before = code_hash(load())
    monkeypatch.setenv("TUNER_CACHE_DIR", folder.format(tmp_path))
    assert code_hash(load()) == before
