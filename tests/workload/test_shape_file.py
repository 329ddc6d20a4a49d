import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import TunerError
from tuner.workload.plan import Request
from tuner.workload.shape_file import read_shape_file

TWO = [Request({"M": 1, "N": 4096}), Request({"M": 16, "N": 768})]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "shapes.txt"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_shape_file(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "M,N\n1,4096\n16,768\n1,4096",
        "sep=;\r\nM;N;\r\n1,0;4096,0;\r\n;;\r\n16;768,00;\r\n",
        'Llama shapes,\nExported,2026\n\n"M", "N"\n# decode\n1, 4096.0\n\nM,N\n16, 768\n',
        ",M,N\n0,1,4096\n1,16,768\n",
        "```\n| M | N |\n|---|---|\n| 1 | 4096 |\n| 16 | 768 |\n```",
        "M\tN\tdtype\n1\t4096\n16\t768\t\n",
        '[{"M": 1, "N": 4096.0}, {"M": "16", "N": 768, "dtype": null}]',
        '{"format": 1, "shapes": [{"M": [1], "N": 4096}, {"M": 16, "N": 768}]}',
        '{"M": 1, "N": 4096}\n{"M": 16, "N": 768}\n',
    ],
)
def test_files_as_people_save_them(read, text):
    assert repr(read(text)) == repr(TWO)


def test_one_column_under_a_title(read):
    assert read("Widths\nn\n4096,0\n768\n") == [Request({"n": 4096}), Request({"n": 768})]


def test_an_empty_flag_or_dtype_is_left_to_the_template(read):
    assert read("S,causal,Dtype\n8,TRUE,FP32\n16,,\n") == [
        Request({"S": 8, "causal": True}, "float32"),
        Request({"S": 16}),
    ]


@given(
    rows=st.lists(st.tuples(st.integers(0, 10**12), st.booleans(), st.sampled_from(["nt", "nn"])), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Größen", "Shapes, as of March; draft 2"]),
    cell=st.sampled_from(["{}", '"{}"', " {} "]),
)
def test_the_way_of_saving_changes_nothing(read, rows, delimiter, newline, encoding, title, cell):
    header = ("M", "causal", "layout")
    shapes = [dict(zip(header, row, strict=True)) for row in dict.fromkeys(rows)]
    lines = [title, *(delimiter.join(map(cell.format, row)) for row in [header, *rows])]
    expected = repr([Request(shape) for shape in shapes])
    assert repr(read(newline.join(lines), encoding)) == expected
    assert repr(read(json.dumps(shapes, indent=1).replace("\n", newline), encoding)) == expected


@given(st.lists(st.sampled_from([*'MN,;\t\n\n"{}[]:-.# 01', '"M"', '"shapes"', '{"M":1}', "null", "dtype"])))
def test_any_text_gives_shapes_or_one_line(read, pieces):
    try:
        assert read("".join(pieces))
    except TunerError as error:
        assert "shapes.txt" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no shapes"),
        ("M,N\n", "holds no shapes"),
        ("1,4096\n16,768\n", "no header"),
        ("1,4096\nM,N\n16,768\n", "line 1: these numbers come before the header"),
        ("M,M\n1,2\n", "line 1: M is given twice"),
        ("M,N\n\n1,-2\n", "line 3: N is -2; a size cannot be negative"),
        ("M;N\n1;2,5\n", "line 2: N is 2,5; a size is a whole number"),
        ("M;N\n1;4.096\n", "line 2: N is 4.096, which may be a fraction or 4096"),
        ("M,N\n1,4096,0\n", "line 2: column 3 holds '0'"),
        ("M,N\n1,2\n3\n", "line 3: the row ends before column N"),
        ("M,N\n1,\n3,4\n", "line 2: N is empty, but on line 3"),
        ("M,N\nl6,2\n3,4\n", "line 2: M is 'l6', but on line 3"),
        ("N\nNaN\n4\n", "line 2: N is NaN"),
        ("M,N\n#N/A,2\n", "line 2: M is #N/A"),
        ("M,dtype\n1,bf17\n", "line 2: unknown dtype"),
        ('[{"M": "{"},\n\n {"M": 1, "M": 2}]', "line 3: M is given twice"),
        ('{"shapes": [\n{"M": 1},\n{"M": 0.5}]}', "line 3: M is 0.5"),
        ('[{"M": {"a": 1}}]', "line 1: M is an object"),
        ('[{"M": null}]', "line 1: M is None"),
        ('[{"M": 1},]', "not valid JSON.*line 1"),
        ('{"format": 2, "shapes": []}', "format 2"),
        pytest.param('{"M": ' + "[" * 200_000, "nests too deeply", id="deep"),
        pytest.param(json.dumps({name: list(range(100)) for name in "ABCDEFGHI"}), "limit is 10,000", id="product"),
        pytest.param("M\n" + "1\n" * 10_001, "more than 10,000", id="rows"),
        pytest.param("M\n" + "1\n" * 2**20, "larger than the limit", id="bytes"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, text, message):
    with pytest.raises(TunerError, match=rf"shapes\.txt.*{message}"):
        read(text)
