"""The CUDA back end without a card: real compiles for sm_90a, and real calls of host code."""

import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tuner import CudaSource, TunerError
from tuner.backends import cuda
from tuner.backends.binary import CudaError
from tuner.backends.cuda_arguments import definitions
from tuner.backends.nvcc import LIBRARY, Tool
from tuner.bench.workers.loading import load
from tuner.cluster.upload import pack
from tuner.core.files import LOCK_FILE
from tuner.core.gpu import Gpu
from tuner.core.source_hash import source_hash

from ..tracking.samples import Store, result, run

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc on PATH")
HERE = Path(__file__).parent
EXAMPLE = f"{HERE.parents[1]}/examples/row_sums.py:row_sums"
H100 = Gpu("absent", 90, 132, 232448)
ON_HOST = """
#include <stdexcept>
#include "../parts/extra.h"
#define DYNAMIC_SHARED_BYTES 1000
void launch(cudaStream_t stream, double* out, const void* none, int small, int64_t large, float half, bool flag) {
  if (!out) throw std::invalid_argument(WORDS);
  double values[] = {double(size_t(stream)), double(!none), 1. * small, 1. * large, half, 1. * flag, EXTRA * RATE};
  for (double value : values) *out++ = value;
}
"""


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


@needs_nvcc
def test_the_example_compiles_in_a_worker_once_for_all_shapes(python):
    config = {"THREADS": 128, "UNROLL": 4}
    jobs = [(EXAMPLE, "bfloat16", {"M": 4, "N": n}, config, True) for n in (1003, 64)]
    jobs.append((EXAMPLE, "float32", {"M": 4, "N": 64}, config, False))
    first, second, other = json.loads(python(HERE / "compile_configs.py", 90, json.dumps(jobs)).stdout)
    (binary,) = first["built"]
    assert (binary["status"], binary["shared_bytes"], binary["spills"]) == ("ok", 16, 0) and binary["registers"] > 0
    assert first == second and other["names"] != first["names"]


@needs_nvcc
def test_arguments_and_constants_arrive_and_the_cache_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path / "a $(cache) 'here'"))
    source = CudaSource(written(tmp_path, {"my $code/host.cu": ON_HOST, "parts/extra.h": "#define EXTRA 3"}))
    constants = {"WORDS": 'a "quote", \\ é\n#error no', "RATE": 0.25}
    with ThreadPoolExecutor() as threads:
        (library, report), (_, again) = threads.map(source.load, [constants] * 2, [H100] * 2)
    recipe = source.recipe(constants, H100)
    assert report == again == recipe.cached()  # one compiled, and the other waited
    assert {path.name for path in recipe.folder.iterdir()} == {LIBRARY, "report.json"}

    out = torch.zeros(7, dtype=torch.float64)
    library.launch(-1, 2**40, [out, None, -5, 2**45, 0.5, True])
    assert out.tolist() == [2**40, 1, -5, 2**45, 0.5, 1, 0.75]
    with pytest.raises(CudaError) as raised:
        library.launch(-1, 0, [None, None, 0, 0, 0, False])
    assert (raised.value.status, str(raised.value)) == ("crashed", f"host.cu: {constants['WORDS']}")
    for arguments, message in [
        ([out], "takes 6 arguments"),
        ([3, None, 0, 0, 0, False], "argument 1 of host.cu is a pointer"),
        ([out.to(torch.complex128), None, 0, 0, 0, False], "8-byte values"),
        ([out.float(), None, 0, 0, 0, False], "8-byte values, and cannot take torch.float32"),
        ([out, None, 2**31, 0, 0, False], "argument 3 of host.cu cannot take 2147483648"),
        ([out, None, 0, 1.5, 0, False], "argument 4"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            library.launch(-1, 0, arguments)
    with pytest.raises(CudaError, match="needs 1000 bytes of shared memory") as raised:
        source.load(constants, replace(H100, shared_bytes=999))
    assert raised.value.status == "out_of_resources"

    changes = {"flags": ("-lineinfo",), "capability": 80, "definitions": "", "texts": {**recipe.texts, "x.h": ""}}
    changes |= {"nvcc": Tool(recipe.nvcc.path, "1.0"), "headers": Tool(tmp_path, "4.2")}
    assert not any(replace(recipe, **{name: value}).cached() for name, value in changes.items())
    whole = (recipe.folder / LIBRARY).read_bytes()
    (recipe.folder / LIBRARY).unlink()
    assert recipe.cached() is None
    (recipe.folder / LIBRARY).write_bytes(bytes(len(whole)))
    assert recipe.cached() is None
    (recipe.folder / "report.json").write_text("0")
    assert recipe.cached() is None


@needs_nvcc
@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("nonsense;", "compile_error", 'bad.cu(1): error: identifier "nonsense" is undefined'),
        (
            "__shared__ float big[90000]; int error; big[*x] = 1; *x = big[7];",
            "out_of_resources",
            "too much shared data",
        ),
    ],
)
def test_failures_are_told_apart(tmp_path, body, status, reason):
    text = f"__global__ void kernel(int* x) {{ {body} }}\nvoid launch(cudaStream_t) {{}}"
    source = CudaSource(written(tmp_path, {"bad.cu": text}))
    with cuda.offline(H100, [source.recipe({}, H100).key[:12]]) as met:
        source()
    (binary,) = met.values()
    assert binary.status == status and reason in binary.reason and not binary.doubtful


def working_in(folder):
    """The processes whose working folder is under this one."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [link] * str(link.readlink()).startswith(str(folder))
        except OSError:
            continue
    return found


def wait_until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


@needs_nvcc
def test_a_killed_process_leaves_no_compiler_and_only_its_lock_file(tmp_path):
    os.mkfifo(tmp_path / "never.h")  # the preprocessor waits on it for ever
    script = f"""
from tuner.backends.nvcc import Recipe
from tuner.backends.nvcc import find_nvcc
Recipe({{"slow.cu": '#include <{tmp_path}/never.h>'}}, "", (), 90, find_nvcc(), None).build()
"""
    cache = tmp_path / "compiled"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            wait_until(lambda: len(working_in(cache)) >= 3)
        finally:
            process.kill()
    wait_until(lambda: not working_in(cache) and [path.name for path in cache.glob("*/*/*")] == [LOCK_FILE])


@pytest.mark.parametrize("constants", [{"A B": 1}, {"A": None}, {"A": float("inf")}, {"A": 2**63}, {"A": [1]}])
def test_bad_constants(constants):
    with pytest.raises(TunerError, match="C\\+\\+"):
        definitions(constants)


def test_the_source_hash_follows_the_code_and_its_headers_and_they_ship(tmp_path):
    def hashed(name, code, header):
        host = 'import tuner\nk = tuner.CudaSource("k.cu")\ndef f(x):\n    k(x)\n'
        file = written(tmp_path / name, {"f.py": host, "k.cu": f'#include "inc/h.cuh"\n{code}', "inc/h.cuh": header})
        scope = {"__file__": str(file)}
        exec(compile(host, file, "exec"), scope)
        return source_hash(scope["f"])

    first = hashed("a", 'f("// x");', "int b;")
    assert hashed("b", '  f("// x");  // why\n', "/* what */\nint  b;") == first
    assert len({first, hashed("c", 'f("// y");', "int b;"), hashed("d", 'f("// x");', "int c;")}) == 3
    assert {path.name for path in pack([f"{tmp_path}/a/f.py:f"]).files} == {"f.py", "k.cu", "h.cuh"}


def test_what_is_missing_is_named(cli, tmp_path):
    assert "it has no interpreter" in cli("search", EXAMPLE, "--gpu", "cpu", code=2).stderr
    with pytest.raises(TunerError, match="needs tensors on a GPU"):
        load(EXAMPLE)(torch.ones(2, 2))
    findings = json.loads(cli("doctor", "--json", PATH=str(tmp_path), CUDA_HOME="").stdout)["findings"]
    assert "install the CUDA Toolkit" in next(found["detail"] for found in findings if found["name"] == "nvcc")


@pytest.mark.skipif(not torch.version.cuda, reason="torch has it only in its CUDA builds")
def test_torch_still_gives_the_raw_stream():
    assert callable(torch._C._cuda_getCurrentRawStream)


def test_a_python_module_is_exported_where_there_is_no_nvcc(cli, tmp_path):
    template = load(EXAMPLE).template
    won = result(kernel="row_sums", config={"THREADS": 64, "UNROLL": 4})
    Store(tmp_path / "store").add(run(won, template=template.identity, file=str(template.file), source=template.source))
    cli("export", "row_sums", "--format", "python", "-o", "tuned.py", PATH=str(tmp_path), CUDA_HOME="")
    assert runpy.run_path(str(tmp_path / "tuned.py"))["config_for"](won.task.gpu, "float16", M=4, N=9) == won.config


def test_a_constant_that_cannot_be_a_key_is_named():
    with pytest.raises(TunerError, match="the constant TILE is"):
        CudaSource("any.cu")(torch.ones(1), TILE=[64, 64])


def test_an_include_may_leave_its_folder_and_come_back(tmp_path):
    source = CudaSource(written(tmp_path, {"csrc/k.cu": '#include "../csrc/h.cuh"', "csrc/h.cuh": ""}))
    assert list(source.texts) == ["csrc/k.cu", "csrc/h.cuh"]  # as nvcc finds them, in a copy


def test_a_source_that_has_run_pickles_with_its_text(tmp_path):
    (tmp_path / "k.cu").write_text("// k")
    source = cuda.CudaSource(tmp_path / "k.cu")
    source._loaded[0,] = lambda: "as unpicklable as a loaded library"
    pickled = pickle.dumps(source)
    (tmp_path / "k.cu").unlink()
    assert pickle.loads(pickled).texts == {"k.cu": "// k"}
    assert source._loaded
