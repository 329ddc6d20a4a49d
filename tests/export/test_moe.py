import json
from dataclasses import replace

import pytest

from tuner.core.errors import TunerError
from tuner.core.result import Result
from tuner.core.task import Task
from tuner.export.configs import Options
from tuner.export.engines import export_engine

from ..tracking.samples import H100, Store, latest, result, run

NAME = "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json"


def config(rows):
    tiles = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
    return tiles | {"num_warps": 4, "num_stages": 3}


def winner(M, rows=16, gpu=H100, dtype="bfloat16", **changes):
    shape = {"M": M, "E": 8, "N": 7168, "K": 4096, "top_k": 2, "backend": "builtin"} | changes
    return run(replace(result(), task=Task("moe", gpu, dtype, shape), config=config(rows)), template="mine:moe")


def export(folder, *runs, engine="vllm", replace=False):
    (found,), warnings = latest(runs), []
    return export_engine(found, engine, folder, Options(replace, warn=warnings.append)), warnings


@pytest.mark.parametrize(
    ("engine", "changes", "place"),
    [
        ("vllm", {}, NAME),
        ("vllm", {"dtype": "float16"}, NAME),
        ("vllm", {"dtype": "float32"}, "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3,dtype=float32.json"),
        ("vllm", {"gpu": "NVIDIA H200 NVL"}, "E=8,N=7168,device_name=NVIDIA_H200.json"),
        ("vllm", {"gpu": "NVIDIA GH200 480GB"}, "E=8,N=7168,device_name=NVIDIA_GH200_480GB.json"),
        ("sglang", {}, f"configs/triton_3_6_0/{NAME}"),
        ("sglang", {"gpu": "NVIDIA H200 NVL"}, "configs/triton_3_6_0/E=8,N=7168,device_name=NVIDIA_H200_NVL.json"),
    ],
)
def test_names_and_keys_are_those_that_the_loaders_read(tmp_path, engine, changes, place):
    export(tmp_path, winner(128, 64, **changes), winner(16, **changes), engine=engine)
    assert list(json.loads((tmp_path / place).read_text()).items()) == [("16", config(16)), ("128", config(64))]


def test_layers_that_share_a_name_are_never_mixed(tmp_path):
    (file,), warnings = export(tmp_path, winner(1), winner(2, K=2048))
    assert json.loads(file.path.read_text()).keys() == {"2"} and "left out E=8,N=7168,K=4096" in warnings[0]
    (file,), _ = export(tmp_path, winner(4, backend="vllm"), winner(8), replace=True)
    assert json.loads(file.path.read_text()).keys() == {"4"} and file.details["backend"] == "vllm"


def test_an_existing_file_is_merged_into_or_kept(tmp_path):
    path = tmp_path / NAME
    path.write_text(json.dumps({"triton_version": "3.5.0", "1": config(32), "64": config(32)}))
    (file,), _ = export(tmp_path, winner(1))
    assert json.loads(path.read_text()) == {"1": config(16), "64": config(32)} and (file.entries, file.exported) == (
        2,
        1,
    )
    for damaged in ("{", "[]", '{"format": 1}'):
        path.write_text(damaged)
        with pytest.raises(TunerError, match="left alone"):
            export(tmp_path, winner(1))
        (file,), _ = export(tmp_path, winner(1), replace=True)
        assert file.backup.read_text() == damaged


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_shape_that_has_failed_since_is_withdrawn(tmp_path, engine):
    def failed(M, **origin):
        return run(Result(winner(M).result.task, "failed"), template="mine:moe", **origin)

    runs = [winner(1), winner(2)]
    export(tmp_path, *runs, engine=engine)
    (file,), warnings = export(tmp_path, *runs, failed(2), engine=engine)
    assert list(json.loads(file.path.read_text())) == ["1"] and list(json.loads(file.backup.read_text())) == ["1", "2"]
    assert "dropped 1 of the entries" in warnings[1]
    (file,), _ = export(tmp_path, failed(1, triton="3.7.0"), engine=engine)
    assert json.loads(file.path.read_text()) == {}
    assert export(tmp_path, failed(1), engine=engine)[0] == []


@pytest.mark.parametrize("change", [{"source": "edited"}, {"harness": "corrected"}])
def test_an_outdated_winner_is_withdrawn_but_not_an_entry_of_someone_else(tmp_path, change):
    runs = [winner(1), winner(2), winner(4)]
    (file,), _ = export(tmp_path, *runs)
    file.path.write_text(json.dumps(json.loads(file.path.read_text()) | {"4": config(128)}))
    export(tmp_path, *runs, run(winner(1).result, template="mine:moe", **change))
    assert json.loads(file.path.read_text()) == {"1": config(16), "4": config(128)}


def test_other_kernels_are_refused(tmp_path):
    with pytest.raises(TunerError, match="scale is not one"):
        export(tmp_path, run())


def test_the_command_says_which_kernel_was_measured(cli, tmp_path):
    Store(tmp_path / "store").add(winner(1), winner(1, N=14336, backend="vllm"))
    done = cli("export", "moe", "--format", "sglang")
    assert "Measured on vLLM's own kernel" in done.stdout and "not on sglang's" in done.stdout
    assert f"SGLANG_MOE_CONFIG_DIR={tmp_path}/moe-configs" in done.stderr
    assert (tmp_path / "moe-configs/configs/triton_3_6_0" / NAME).exists()
