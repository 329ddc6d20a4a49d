import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import TunerError
from tuner.core.task import text_of
from tuner.workload.plan import Request, parse_duration
from tuner.workload.shapes import MAX_SIZE, parse_dimension, parse_shape

NAMES = st.from_regex(r"[A-Za-z][A-Za-z0-9_]{0,3}", fullmatch=True)
SIZES = st.integers(0, MAX_SIZE)
VALUES = SIZES | st.booleans() | st.sampled_from(["nt", "2d", "row_major"])
SHAPES = st.dictionaries(NAMES, VALUES, min_size=1, max_size=32)  # more dimensions are refused


def test_a_shape_holds_sizes_flags_and_words():
    request = parse_shape("m = 16, causal=TRUE;layout=nt DType=BF16,")
    assert repr(request) == repr(Request({"m": 16, "causal": True, "layout": "nt"}, "bfloat16"))


@given(SHAPES)
def test_a_printed_shape_reads_back(shape):
    assert repr(parse_shape(text_of(shape)).shape) == repr(shape)


@given(st.text("Mn=,;. -+eE019_'k\t\0é٣"))
def test_any_text_is_a_shape_or_one_line(text):
    try:
        assert all(not isinstance(value, int) or value >= 0 for value in parse_shape(text).shape.values())
    except TunerError as error:
        assert str(error).startswith("--shape") and "\n" not in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("16x16", "NAME=VALUE"),
        ("M=4,096", "'096' is not NAME=VALUE"),
        ("M=", "no value"),
        ("=3", "cannot name"),
        ("M=1,M=2", "M is given twice"),
        ("M=-1", "negative"),
        ("M=1.5", "whole number"),
        ("M=4k", "write the number out"),
        ("M=nan", "where a value should be"),
        ("M=1e99", "larger than the limit"),
        ("device=3", "reserved"),
        ("dtype=bf17", "unknown dtype"),
        (",".join(f"d{i}=1" for i in range(33)), "32 dimensions"),
    ],
)
def test_a_bad_shape_names_the_cause(text, cause):
    with pytest.raises(TunerError, match=cause):
        parse_shape(text)


@pytest.mark.parametrize(
    "written",
    ["4096.0", "4096,0", "4096.000", "+4096", "4 096", "4\xa0096", "4'096", "4_096", "4,096.00", "4.096E+03", 4096.0],
)
def test_a_size_as_spreadsheets_write_it(written):
    assert repr(parse_dimension("N", written)) == "4096"


@pytest.mark.parametrize("written", ["4,096", "4.096", "4.000", "1.05E+06", "1,2,3", "16 32", "\u22124096", "#REF!"])
def test_a_doubtful_size_is_refused(written):
    with pytest.raises(TunerError, match=r"^N is"):
        parse_dimension("N", written)


@given(st.integers(10**6, MAX_SIZE), st.sampled_from(",. '_"))
def test_two_separators_leave_no_doubt(size, mark):
    assert parse_dimension("N", f"{size:,}".replace(",", mark)) == size


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("90", 90), ("2.5m", 150), ("1h 30m", 5400), (" 2 MIN", 120), ("500ms", 0.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "0s", "-3s", "nan", "inf", "1,5m", "1m30", "3 fortnights", "9" * 400])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(TunerError, match="the time"):
        parse_duration(text)
