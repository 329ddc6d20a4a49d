import csv
import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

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


SPREADSHEET = """kernel,gpu,dtype,dim.causal,dim.N,param.BLOCK,param.EVEN,param.SCALE,status,latency_us
k,g,FP32,TRUE,4 096,128.0,FALSE,1,ok,10.5
k,g,FP32,TRUE,4096.00,2.56E+02,TRUE,5E-01,ok,12.5
"""


@pytest.mark.parametrize("text", [SPREADSHEET, re.sub(r"(?<=\d)\.", ",", SPREADSHEET.replace(",", ";"))])
def test_a_spreadsheets_spellings_are_flags_and_numbers(tmp_path, text):
    trials = read(tmp_path, text)
    assert repr({trial.task for trial in trials}) == repr({Task("k", "g", "float32", {"causal": True, "N": 4096})})
    configs = [{"BLOCK": 128, "EVEN": False, "SCALE": 1}, {"BLOCK": 256, "EVEN": True, "SCALE": 0.5}]
    assert repr([trial.config for trial in trials]) == repr(configs)


@pytest.mark.parametrize(
    ("cell", "message"), [('"1,024"', "may be a fraction"), ("#N/A", "where a value"), ("NaN", "where a value")]
)
def test_a_doubtful_cell_is_refused_by_line(tmp_path, cell, message):
    with pytest.raises(TunerError, match=f"line 3: param.B .*{message}"):
        read(tmp_path, TEXT.replace("32,auto", f"{cell},auto"))


@pytest.mark.parametrize("count", [1001, 100_000])
def test_columns_are_limited(tmp_path, count):
    with pytest.raises(TunerError, match="line 1: more than the limit of 1,000 columns"):
        read(tmp_path, HEADER.strip() + "".join(f",param.P{i}" for i in range(count)))


@given(st.text("=+-@#'\" \t\n,;.1eE", max_size=4) | st.sampled_from(["TRUE", "None", "128.0", "=1+1", "#N/A", "1,024"]))
def test_text_is_never_a_formula_and_reads_back_unchanged(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "texts.csv"
    trial = Trial(Task(text or "k", "g", "int8", {"mode": text}), {"P": text}, Measurement("wrong", text or None))
    write_landscape(path, [trial])
    assert read_landscape(path) == [trial]
    with path.open(newline="") as file:
        assert not any(cell.startswith((*"=+-@\t",)) for row in csv.reader(file) for cell in row)
