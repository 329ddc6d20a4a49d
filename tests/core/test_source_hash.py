import linecache
import runpy
import sys
from importlib import import_module

import pytest
import torch

from tuner.core.source_hash import code_hash, same_source, source_hash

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


@pytest.fixture
def host_with(tmp_path_factory, monkeypatch):
    """Imports a module with a function `host`, beside a module `tables`."""

    def load(tables, text):
        folder = tmp_path_factory.mktemp("project")
        (folder / "tables.py").write_text(tables)
        (folder / "relay.py").write_text("from tables import *")
        (folder / "user.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        forget()
        return import_module("user").host

    def forget():
        for name in ("tables", "relay", "user"):
            sys.modules.pop(name, None)

    yield load
    forget()


USES = [
    "from tables import T\ndef host():\n    return T",
    "from tables import T as U\ndef host():\n    return U",
    "from relay import T\ndef host():\n    return T",
    "import tables\ndef host():\n    return tables.T",
    "import tables\nU = tables.T\ndef host():\n    return U",
    "def host():\n    from tables import T\n    return T",
    "def host():\n    import tables\n    return tables.T",
    "from tables import T\ndef host(T=T):\n    return T",
]
TABLES = [
    "T = {'a': @}",
    "T = [1, @]",
    "T = {1, @}",
    "T = ({'a': [@]}, 1)",
    "N = @\nT = {'a': N}",
    "T = {}\nT[@] = 1",
    "T = {}\nT.update(a=@)",
    "T = []\nfor i in range(@):\n    T.append(i)",
    "T = {}\ndef register(n):\n    T[n] = n\nregister(@)",
    "import types\nT = types.SimpleNamespace(a=@)",
    "import torch\nT = torch.tensor([@])",
    "class C:\n    def __init__(self, a):\n        self.a = a\nT = C(@)",
    "class C:\n    pass\nT = C()\nT.a = @",
    "class T:\n    sizes = {'a': @}",
    "class T:\n    sizes = []\nT.sizes.append(@)",
    "import enum\nclass T(enum.Enum):\n    A = [@]",
    "class T:\n    class Inner:\n        size = @",
    "def make(sizes):\n    return lambda: sizes\nT = make([@])",
    "import functools\nT = functools.partial(max, [@])",
]


@pytest.mark.parametrize("tables", TABLES)
def test_another_modules_data_counts_however_it_is_reached(host_with, tables):
    for use in USES:
        first, again, edited = (source_hash(host_with(tables.replace("@", n), use)) for n in "223")
        assert first == again, use
        assert not same_source(first, edited), use


@pytest.mark.parametrize("use", [USES[0], USES[3]])
@pytest.mark.parametrize("change", ["{}.update(a=@)", "{}[@] = 1"])
def test_a_change_that_the_importing_module_makes_counts(host_with, use, change):
    text = f"{use}\n{change.format(use.split()[-1])}"
    assert len({source_hash(host_with("T = {}", text.replace("@", n))) for n in "23"}) == 2


@pytest.mark.parametrize("tables", ["T = {}", "T = {0: 1}", "class C:\n    cache = {}\nT = C.cache"])
def test_a_cache_that_fills_does_not_count(host_with, tables):
    for use in USES:
        host = host_with(tables, use)
        before = source_hash(host)
        host()["filled"] = 1
        assert source_hash(host) == before, use


def test_a_closures_cache_does_not_count_and_its_table_does():
    class Counter:
        def __init__(self, step):
            self.step, self.total = step, 0

        def add(self):
            self.total += self.step

    def make(size, step=1):
        cache, table, counter = {}, {"sizes": {size}}, Counter(step)
        return lambda key: (cache.setdefault(key, table), counter.add())

    host = make(1)
    host("filled")
    assert source_hash(host) == source_hash(make(1))
    assert len({source_hash(each) for each in (host, make(2), make(1, step=2))}) == 3


def test_the_first_digits_are_those_that_stored_files_hold(host_with):
    host = host_with("T = {'a': 1}", USES[0])
    assert code_hash(host) == "97fd50c719d83684"
    assert source_hash(host) == "97fd50c719d836843cfd6627"
    assert same_source(code_hash(host), source_hash(host))


@pytest.mark.parametrize(
    ("line", "variable", "counts"),
    [
        ("T = tl.constexpr(int(os.environ['GROUP']))", "GROUP", True),
        ("RAW = os.getenv('GROUP')\nT = int(RAW)", "GROUP", True),
        ("def setting(name):\n    return os.environ.get(name)\nT = setting('GROUP')", "GROUP", True),
        ("def a(n):\n    return os.environ[n]\ndef b(n):\n    return int(a(n))\nT = b('GROUP')", "GROUP", True),
        ("def T(group=int(os.environ['GROUP'])): ...", "GROUP", True),
        ("def T():\n    return os.getenv('GROUP', 1)", "GROUP", True),
        ("T = int(os.environ['LORA_RANK'])", "LORA_RANK", True),
        ("T = int(os.environ['USE_FAST_PATH'])", "USE_FAST_PATH", True),
        ("T = os.environ['CACHE_DIR']", "CACHE_DIR", False),
        ("T = int(os.environ.get('LOCAL_RANK', 0))", "LOCAL_RANK", False),
        ("def T():\n    return os.environ['RANK']", "RANK", False),
    ],
)
def test_a_setting_from_the_environment_counts(host_with, monkeypatch, line, variable, counts):
    hashes = set()
    for value in ("64", "256"):
        monkeypatch.setenv(variable, value)
        hashes.add(source_hash(host_with("", f"import os, triton.language as tl\n{line}\ndef host():\n    return T")))
    assert len(hashes) == 1 + counts


@pytest.mark.parametrize(
    ("start", "statement", "counts"),
    [("4", "pass", True), ("tl.constexpr(4)", "pass", True), ("None", "pass", False), ("4", "global T", False)],
    ids=["number", "constexpr", "filled later", "counter"],
)
def test_a_constant_that_the_program_overrides_counts(host_with, start, statement, counts):
    host = host_with("", f"import triton.language as tl\nT = {start}\ndef host():\n    {statement}\n    return T")
    before = source_hash(host)
    host.__globals__["T"] = 8
    assert len(before) == 16 and (source_hash(host) != before) == counts


@pytest.mark.parametrize("keeps_text", [True, False], ids=["notebook", "prompt"])
def test_cells_hash_alike_in_every_run_and_see_each_other(monkeypatch, keeps_text):
    def run(*cells):
        scope = {"__name__": "__main__"}
        for cell in cells:
            name = f"<cell {len(linecache.cache)}>"
            lines = cell.splitlines(keepends=True) if keeps_text else []
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, lines, name))
            exec(compile(cell, name, "exec"), scope)
        return source_hash(scope["host"])

    cells = [
        "SIZES = [2]\nCACHE = {}\ndef helper():\n    return 3\n",
        "SCALE = 4\ndef host():\n    CACHE[0] = SIZES, SCALE, helper(), 5\n",
    ]
    assert run(*cells) == run(*cells, "host()")
    edits = [[cell.replace(digit, "9") for cell in cells] for digit in "2345"]
    assert len({run(*each) for each in [cells, *edits, [*cells, "SCALE = 7"], [*cells, "SIZES.append(1)"]]}) == 7
