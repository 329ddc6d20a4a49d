import pytest

from tuner.core.errors import TunerError
from tuner.core.ranges import draw_shapes
from tuner.workload.shape_file import read_shape_file
from tuner.workload.shapes import parse_mapping, parse_shape
from tuner.workload.study import read_study


@pytest.mark.parametrize(
    ("written", "read"),
    [("1..8192", "1..8192"), (" 01 .. 8_192", "1..8192"), ("0..64:16", "0..64:16"), ("1..9:1", "1..9"), ("7..7", 7)],
)
def test_a_range_has_one_spelling(written, read):
    assert parse_mapping({"M": written})[0].shape == {"M": read}


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("9..1", "smaller end first"),
        ("1..", "write a range as"),
        ("..8", "write a range as"),
        ("1...8", "write a range as"),
        ("1..4..8", "write a range as"),
        ("-1..8", "negative"),
        ("1..2.5", "whole number"),
        ("1..8k", "write the number out"),
        ("1..max", "whole numbers"),
        ("1..8:0", "do not reach"),
        ("1..8192:128", "do not reach"),
        (f"1..{2**63}", "limit"),
    ],
)
def test_a_bad_range_is_refused_with_its_cause(written, cause):
    with pytest.raises(TunerError, match=cause):
        parse_shape(f"M={written}")


def test_files_and_studies_hold_ranges_and_weights(tmp_path):
    (table := tmp_path / "shapes.csv").write_text("M;N;Weight\n16..64:16;8;0,5\n4;8;1200\n4;8;3\n5;1..9;0\n")
    expected = [("16..64:16", 0.5), (4, 1200), (4, 3), (5, 0)]
    assert [(each.shape["M"], each.weight) for each in read_shape_file(table)] == expected
    (study := tmp_path / "study.toml").write_text(
        '[[kernels]]\ntarget = "matmul"\nshapes = [{M = ["1..64", 100], N = 8, weight = 2}]'
    )
    requests = read_study(study, "cpu").jobs[0].requests
    assert [(each.shape, each.weight) for each in requests] == [({"M": "1..64", "N": 8}, 2), ({"M": 100, "N": 8}, 2)]


def test_a_weight_may_be_spelled_as_a_spreadsheet_shows_it(tmp_path):
    (table := tmp_path / "shapes.csv").write_text("M;weight\n1..4;45%\n5;12,5 %\n6;0%\n7;1,05E+06\n")
    assert [each.weight for each in read_shape_file(table)] == [0.45, 0.125, 0, 1_050_000]


def test_a_weight_is_a_number_that_is_not_negative():
    assert parse_shape("M=1,weight=true,path=../x").shape == {"M": 1, "weight": True, "path": "../x"}
    with pytest.raises(TunerError, match="weight is -1"):
        parse_shape("M=1,weight=-1")


def test_draws_keep_to_the_range_and_hold_its_corners():
    drawn = [shape for shape, _ in draw_shapes({"M": f"0..{2**62}", "N": "3..303:10", "D": 8}, 200)]
    assert all(0 <= shape["M"] <= 2**62 and shape["N"] in range(3, 304, 10) and shape["D"] == 8 for shape in drawn)
    assert all({"M": m, "N": n, "D": 8} in drawn for m in (0, 2**62) for n in (3, 303))
