import runpy
import sys
from importlib import import_module

import pytest
import torch

from tuner.core.source_hash import source_hash

SOURCE = """
import os
import triton
import triton.language as tl

SCALE = tl.constexpr(2)
WORKERS = os.getpid()

@triton.jit
def helper(x):
    return x * SCALE

@triton.jit
def kernel(x):
    tl.store(x, helper(tl.load(x)))

@triton.jit
def unreached(x):
    return x + 5

KERNELS = {"one": kernel}

def host(x, *, config):
    assert x.numel(), f"{x.shape!r:>{WORKERS}} is empty"
    KERNELS["one"][(1,)](x)
"""


def hash_of(text, path):
    path.write_text(text)
    return source_hash(runpy.run_path(str(path))["host"])


def test_the_hash_is_the_same_on_every_python_and_triton(tmp_path):
    assert hash_of(SOURCE, tmp_path / "a.py") == "bfc9b5ef59384773"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("import os", "# a comment\n\n\nimport os", True),
        ("return x * SCALE", '"""Words."""\n    return (x\n  *  SCALE)  # more', True),
        ("x + 5", "x + 6", True),
        ("x * SCALE", "x + SCALE", False),
        ("constexpr(2)", "constexpr(3)", False),
        ("[(1,)]", "[(2,)]", False),
        ("@triton.jit\ndef kernel", "@triton.jit(do_not_specialize=['x'])\ndef kernel", False),
    ],
)
def test_only_reachable_code_counts(tmp_path, old, new, same):
    assert (hash_of(SOURCE, tmp_path / "a.py") == hash_of(SOURCE.replace(old, new), tmp_path / "b.py")) is same


def test_closures_count_by_value():
    def make(scale):
        return lambda x: x * scale

    assert source_hash(make(2)) == source_hash(make(2)) != source_hash(make(3))


def test_defaults_dtypes_and_class_attributes_count():
    def make(default=1, dtype=torch.float16, size=1):
        class Settings:
            SIZE = size

        return lambda x, scale=default: x.to(dtype) * scale * Settings.SIZE

    variants = [make(), make(), make(default=2), make(dtype=torch.float32), make(size=2)]
    assert len(set(map(source_hash, variants))) == 4


@pytest.mark.parametrize("body", ["from lazy_impl import run; run()", "import lazy_impl; lazy_impl.run()"])
def test_imports_inside_the_function_are_followed(tmp_path, monkeypatch, body):
    hashes = set()
    for number in (1, 2):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "lazy_impl.py").write_text(f"def run():\n    return {number}\n")
        monkeypatch.syspath_prepend(folder)
        hashes.add(hash_of(f"def host():\n    {body}\n", folder / "a.py"))
        del sys.modules["lazy_impl"]
    assert len(hashes) == 2


CLASSES = """
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

class Sizes(NamedTuple):
    rows: int = 3

    @property
    def wide(self):
        return self.rows > 8

@dataclass(frozen=True)
class Tile:
    cols: int = 16

class Mode(Enum):
    FAST = 1

def host():
    return Sizes().wide, Tile().cols, Mode.FAST
"""


def test_of_a_class_only_what_its_author_wrote_counts(tmp_path, monkeypatch):
    def hashed(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return source_hash(import_module(name).host)

    assert hashed("classes", CLASSES) == "9bb95259f63b35f2"  # on Python 3.11, 3.12 and 3.13
    edits = [("= 3", "= 4"), ("> 8", "> 9"), ("= 16", "= 32"), ("FAST = 1", "FAST = 2")]
    assert "9bb95259f63b35f2" not in {hashed(f"classes{i}", CLASSES.replace(*edit)) for i, edit in enumerate(edits)}


@pytest.mark.parametrize(("options", "old", "new"), [("", "torch.float32", "torch.float16"), ("slots=True", "1", "2")])
def test_every_default_of_a_dataclass_counts(tmp_path, monkeypatch, options, old, new):
    text = "import dataclasses, torch\n@dataclasses.dataclass({})\nclass C:\n    x: object = {}\ndef host():\n    C()\n"
    names = [f"default_{value.replace('.', '_')}" for value in (old, new)]
    for name, value in zip(names, (old, new), strict=True):
        (tmp_path / f"{name}.py").write_text(text.format(options, value))
    monkeypatch.syspath_prepend(tmp_path)
    assert len({source_hash(import_module(name).host) for name in names}) == 2


@pytest.mark.parametrize("holder", ["(CudaFiles(PATH), 1)", "Holder()"])
def test_cuda_files_count_wherever_they_are_kept(tmp_path, holder):
    text = f"""
from pathlib import Path
from tuner.core.cuda_files import CudaFiles
PATH = Path(__file__).with_name("k.cu")
class Holder:
    def __init__(self):
        self.source = CudaFiles(PATH)
HELD = {holder}
def host():
    return HELD
"""
    hashes = set()
    for number in (1, 2):
        (tmp_path / "k.cu").write_text(f"int x = {number};")
        hashes.add(hash_of(text, tmp_path / "a.py"))
    assert len(hashes) == 2
