import gzip

import pytest

from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.task import Task
from tuner.formats import landscape
from tuner.formats.landscape import read_landscape, write_landscape

HEADER = "kernel,gpu,dtype,dim.N,param.B,param.mode,status,latency_us\n"
TEXT = HEADER + "k,card,float32,8,16,1,ok,2.5\nk,card,float32,8,32,auto,wrong,\n"
TASK = Task("k", "card", "float32", {"N": 8})
TRIALS = [
    Trial(TASK, {"B": 16, "mode": "1"}, Measurement("ok", latency_us=2.5)),
    Trial(TASK, {"B": 32, "mode": "auto"}, Measurement("wrong")),
]


def read(tmp_path, data):
    (tmp_path / "l.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_landscape(tmp_path / "l.csv")


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.replace(",", "\t").encode("utf-16"),
        TEXT.replace(",", ";").replace("2.5", "2,5"),
        "Recorded on Monday\n,,,\n" + TEXT.replace(",", ", ").replace("status", "Status") + HEADER,
    ],
    ids=["plain", "gzip", "windows", "tabs", "semicolons", "edited"],
)
def test_reads_files_as_people_save_them(tmp_path, data):
    assert read(tmp_path, data) == TRIALS


@pytest.mark.parametrize("name", ["l.csv", "l.csv.gz"])
def test_round_trip(tmp_path, name):
    other = Task("j", "card, revised", "int8", {"causal": True, "layout": "nt"})
    full = Measurement("ok", latency_us=1 / 3, samples=5, binary="ab", compile_s=0.25, registers=32, spills=0)
    trials = [
        *TRIALS,
        Trial(other, {"B": 0.5, "cap": None, "flag": False}, full),
        Trial(other, {"B": 2, "cap": 64, "flag": True}, Measurement("crashed", 'said "no",\ntwice')),
    ]
    write_landscape(tmp_path / name, trials)
    assert read_landscape(tmp_path / name) == trials
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b" if name.endswith(".gz") else b"kernel,")


def test_another_tuners_word_for_a_failure_is_kept_as_the_reason(tmp_path):
    assert read(tmp_path, TEXT.replace("wrong", "invalid"))[1].measurement == Measurement(
        "crashed", "recorded as invalid"
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1.*needs the columns"),
        (HEADER, "no rows"),
        (TEXT.replace("param.", ""), "param.BLOCK"),
        (TEXT.replace("param.mode", "param.B"), "appears twice"),
        (TEXT.replace("2.5", "nan"), "line 2: latency_us"),
        (TEXT.replace("2.5", "0"), "line 2: latency_us"),
        (TEXT.replace("2.5", "2,5"), "line 2: 9 cells"),
        (TEXT.replace("ok", "okay"), "line 2: unknown status"),
        (TEXT.replace("32,auto", "16,1"), "line 3: .* as line 2"),
        (gzip.compress(TEXT.encode())[:-9], "damaged"),
        (b"\0\1", "not a text file"),
    ],
    ids=range(11),
)
def test_errors_name_the_file_and_line(tmp_path, data, message):
    with pytest.raises(TunerError, match=rf"l\.csv.*{message}"):
        read(tmp_path, data)


def test_the_size_limit_holds_after_unzipping(tmp_path, monkeypatch):
    monkeypatch.setattr(landscape, "MAX_BYTES", 2**20)
    with pytest.raises(TunerError, match="limit of 1 MiB"):
        read(tmp_path, gzip.compress(b"\n" * 2**21))
