"""Parquet, Excel and ARFF read as CSV does, and pandas' parser loses or shifts no cell."""

import csv
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxerm as je
from jaxerm.cli import main
from jaxerm.io import _frames

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "dose": RANDOM.normal(size=30).round(6),
        "soil": ["sand", "clay", "loam"] * 10,
        "lift": RANDOM.random(30) < 0.5,
        "y": RANDOM.normal(size=30).round(6),
    }
)
FEATURES = ("dose", "soil=clay", "soil=loam", "soil=sand", "lift=True")
X = pd.get_dummies(FRAME, columns=["soil", "lift"], prefix_sep="=")[list(FEATURES)].to_numpy(float)
HOURS = pd.date_range("2024-01-01", periods=30, freq="h", name="time")
QUICK = ["--count", "2", "--folds", "2", "--range", "0.001", "0.01", "--out", "run"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(**sheets):
    with pd.ExcelWriter("book.xlsx") as book:
        for name, (frame, options) in sheets.items():
            frame.to_excel(book, sheet_name=name, **{"index": False} | options)
    Path("book.xlsx").replace("data")


def titled_sheet():
    with pd.ExcelWriter("book.xlsx") as book:
        FRAME.to_excel(book, sheet_name="s", index=False, startrow=3, startcol=2)
        book.sheets["s"]["A2"] = "Trial of spring"
    Path("book.xlsx").replace("data")


WRITERS = {
    "parquet": lambda: FRAME.to_parquet("data"),
    "parquet of polars": lambda: pl.from_pandas(FRAME).write_parquet("data"),
    "parquet with an index": lambda: FRAME.set_axis(np.arange(30) ** 2).to_parquet("data"),
    "parquet with timestamps": lambda: FRAME.set_axis(HOURS).to_parquet("data"),
    "parquet of categories": lambda: FRAME.astype({"soil": "category"}).to_parquet("data"),
    "parquet of nullable types": lambda: FRAME.convert_dtypes().to_parquet("data"),
    "sheet": lambda: workbook(s=(FRAME, {}), empty=(pd.DataFrame(), {})),
    "sheet with an index": lambda: workbook(s=(FRAME, {"index": True})),
    "sheet with timestamps": lambda: workbook(s=(FRAME.set_axis(HOURS), {"index": True})),
    "sheet with a title and margins": titled_sheet,
    "sheet of numbers as text": lambda: workbook(s=(FRAME.astype({"dose": str}), {})),
    "timestamps": lambda: FRAME.set_axis(HOURS).to_csv("data"),
    "timestamps and tabs": lambda: FRAME.set_axis(HOURS).to_csv("data", sep="\t"),
    "row counter": lambda: FRAME.assign(n=range(1, 31)).iloc[:, [0, 4, 1, 2, 3]].to_csv("data"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_same_data(form):
    WRITERS[form]()
    data = je.io.read("data")
    assert data.features == FEATURES and data.label == "y"
    assert_array_equal(np.column_stack([data.X, data.y]), np.column_stack([X, FRAME.y]))


def test_what_a_file_declares_is_kept():
    frame = pd.DataFrame({"zone": ["1", "2", "3"] * 10, "x": np.float32(FRAME.dose)})
    frame.assign(y=1.7e9 + FRAME.y).to_parquet("data")
    np.savez("data.npz", X=frame[["x"]], y=1.7e9 + FRAME.y)
    for data in map(je.io.read, ["data.npz", "data"]):
        assert data.X.dtype == np.float32
        assert_array_equal(data.y, 1.7e9 + FRAME.y)
    head = "@relation r\n@attribute zone {1,2,3}\n@attribute 'x' real\n@attribute y real\n@data\n"
    Path("arff").write_text(head + frame.assign(y=FRAME.y).to_csv(index=False, header=False))
    assert je.io.read("arff").features == data.features == ("zone=1", "zone=2", "zone=3", "x")


def test_a_workbook_of_several_sheets_needs_a_choice():
    workbook(notes=(FRAME[:3], {}), rows=(FRAME.replace({"soil": {"loam": None}}), {}))
    with pytest.raises(ValueError, match=r"'notes', 'rows'\. Choose one with sheet="):
        je.io.read("data")
    with pytest.raises(ValueError, match="row 4, column 'soil': the value is missing"):
        je.io.read("data", sheet="rows")
    assert len(je.io.read("data", sheet=1, missing="drop").y) == 20


@pytest.mark.parametrize(
    ("form", "library", "extra"),
    [("parquet", "pyarrow.parquet", "parquet"), ("sheet", "openpyxl", "excel")],
)
def test_an_absent_library_damage_and_size_are_named(form, library, extra, monkeypatch):
    WRITERS[form]()
    with pytest.raises(ValueError, match="above the limit"):
        je.io.read("data", limit=100)
    with pytest.raises(ValueError, match="encoding= does not apply"):
        je.io.read("data", encoding="utf-8")
    Path("cut").write_bytes(Path("data").read_bytes()[:200])
    with pytest.raises(ValueError, match="cut is a damaged"):
        je.io.read("cut")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match=rf"\.\[{extra}\]"):
        je.io.read("data")


def test_a_column_of_surnames_is_pointed_out():
    names = [f"Name{k}" for k in range(60)] + ["Smith"] * 140
    pd.DataFrame({"x": RANDOM.random(200), "surname": names, "y": [0, 1] * 100}).to_csv("data")
    with pytest.warns(UserWarning, match="'surname' gives 61 features.*drop='surname'"):
        je.io.load("data")


CELLS = st.sampled_from(["ok", "a,b,c", 'say "no"', "Dear Sir,\nred, green, blue\nBye", "\n\n", ""])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(CELLS, min_size=20, max_size=20), st.sampled_from(",;\t"), st.integers(14, 19))
def test_quoted_cells_are_read_and_a_ragged_row_is_found_by_its_line(notes, delimiter, bad):
    """The sample and the chunks are made short, so that pandas alone sees the later rows."""

    def read(rows):
        with open("data", "w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["x", "y", "note"], *rows])
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"SAMPLE_ROWS": 0, "_CHUNK_CELLS": 0, "_CHUNK_ROWS": 2}.items():
                patch.setattr(_frames, name, value)
            return je.io.read("data", drop="note")

    rows = [[k + 0.5, k / 8, note] for k, note in enumerate(notes)]
    assert_array_equal(read([*rows[:bad], [], ["# a remark"], *rows[bad:]]).y, np.arange(20) / 8)
    line = 2 + bad + "".join(notes[:bad]).count("\n")
    for row in ([1, 2], [1, 2, "ok", "NA"], [1, 2, "ok", 3, 4, 5]):
        with pytest.raises(ValueError, match=f"line {line}: the row has {len(row)} fields"):
            read([*rows[:bad], row, *rows[bad:]])


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ('1,"a,0\n2,b,1\n3,"a,0\n', "line 402.*quote"),
        ("1\0002,a,0\n", "binary|line 402 has a NUL"),
        ("NA,NA,NA\n", "line 402, column 'x'.*missing"),
        ('"1,234",a,0\n', "line 402, column 'x'.*decimal="),
        ("lots,a,0\n", "line 402, column 'x': 'lots'"),
    ],
)
def test_a_fault_far_down_is_named(late, message):
    Path("data").write_text("x,c,y\n" + "5,a,0\n7,b,1\n" * 200 + late)
    with pytest.raises(ValueError, match=message):
        je.io.read("data")


def predicted(name):
    assert main(["predict", "run", name, "--out", "out.csv", "--overwrite"]) == 0
    return pd.read_csv("out.csv").prediction


def test_a_run_remembers_how_it_was_read_and_takes_any_table():
    frame = pd.DataFrame({"城市": ["北京", "上海"] * 15, "区": [1, 2, 3] * 10, "x": FRAME.dose})
    frame["y"] = 10 * frame["区"] ** 2 + 5 * (frame["城市"] == "上海") + frame.x
    frame.to_csv("data", index=False, sep="^", encoding="gbk")
    given = ["--encoding", "gbk", "--delimiter", "^", "--categorical", "区"]
    assert main(["sweep", "data", *given, *QUICK]) == 0
    assert_allclose(predicted("data"), frame.y, atol=0.2)
    frame = frame.astype({"区": float})
    frame.to_csv("utf-8.csv", index=False)
    frame.to_parquet("new.parquet")
    workbook(s=(frame, {}))
    for name in ("utf-8.csv", "new.parquet", "data"):
        assert_allclose(predicted(name), frame.y, atol=0.2)


def test_a_test_file_may_write_a_code_as_a_float():
    Path("a").write_text("zone,y\n" + "1,0.5\n2,1.5\n3,2\n1,7\n")
    Path("b").write_text("zone,y\n2.0,0.25\n")
    assert je.io.load("a", "b", categorical="zone")[2].tolist() == [[0, 1, 0]]


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize("stored", ["1/predict/sweep.json", "2/runs/sweep/results.json"])
def test_no_prediction_depends_on_the_notes_of_a_run(stored):
    formats = Path(__file__).parents[1] / "formats"
    rows, text = str(formats / "1/predict/shops.csv"), (formats / stored).read_text()
    Path("run").write_text(text)
    wanted = predicted(rows)
    Path("run").write_text(text.replace("One-hot encoded", "LIBSVM format, decimal comma"))
    assert_array_equal(predicted(rows), wanted)


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("note,a,y,z\r,1,2.5,3\r,4,5.5,6\r,7,8.5,9\r", {"drop": "note,z"}, [[1], [4], [7]]),
        ("id,a,y\n#1,1,2.5\n#2,4,5.5\nW3,7,8.5\n", {}, [[1], [4], [7]]),
        ("id,a,y\n#1,1,2.5\n#2,4,5.5\n#3,7,8.5\n", {}, [[1], [4], [7]]),
        (
            "@relation r\n@attribute id string\n@attribute a real\n@attribute y real\n@data\n"
            "B,1,2.5\n#1,4,5.5\n%,0,0\nC,7,8.5\n",
            {},
            [[1], [4], [7]],
        ),
    ],
)
def test_no_row_is_lost_or_shifted(content, options, rows):
    Path("data").write_bytes(content.encode())
    data = je.io.read("data", **options)
    assert (data.X.tolist(), data.y.tolist()) == (rows, [2.5, 5.5, 8.5])


def test_codes_and_long_identifiers_are_not_taken_for_floats():
    groups = 2**60 + np.arange(30) % 5
    frame = pd.DataFrame({"g": groups, "k": pd.Categorical([10, 20] * 15), "c": ["NA", "ZA"] * 15})
    frame.assign(y=FRAME.y).to_parquet("data")
    frame.assign(y=FRAME.y).drop(columns="c").to_csv("text", index=False)
    assert je.io.read("data", drop="g").features == ("k=20", "c=ZA")
    assert [len(set(je.io.read(name, aside="g").aside["g"])) for name in ("data", "text")] == [5, 5]


def test_predict_neither_shifts_columns_nor_drops_a_broken_row(capsys):
    frame = pd.DataFrame({"a": FRAME.dose, "s": ["+", "-"] * 15, "y": 2 * FRAME.dose})
    frame.to_csv("data", index=False, header=False)
    assert main(["sweep", "data", *QUICK]) == 0
    frame.set_axis(range(3), axis=1)[1::2].to_parquet("new")
    assert_allclose(predicted("new"), frame.y[1::2], atol=0.02)
    frame[["a", "y"]].to_csv("data", index=False)
    assert main(["sweep", "data", *QUICK, "--overwrite"]) == 0
    Path("new").write_text("a\n<1\n1\n4\n")
    assert main(["predict", "run", "new", "--out", "other.csv"]) == 1
    assert "line 2, column 'a': '<1'" in capsys.readouterr().err
