"""A file as people save it reads like a clean one, or is refused with its place and a remedy."""

import bz2
import gzip
import io
import lzma
import os
import re
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxerm as je

HEADER = ["dose", "colour", "cost", "cured"]
ROWS = [
    ["0.5", "red", "1200", "yes"],
    ["-1.25", "green", "30", "no"],
    ["2.75", "bleu foncé", "4500.5", "no"],
    ["0.125", "red", "7", "yes"],
    ["3", "green", "88", "yes"],
    ["-0.5", "bleu foncé", "19", "no"],
    ["1.5", "red", "600", "no"],
]
X = np.array(
    [[float(d), c == "bleu foncé", c == "green", c == "red", float(cost)] for d, c, cost, _ in ROWS]
)
Y = np.array([1, -1, -1, 1, 1, -1, -1])


def table(rows=(HEADER, *ROWS), separator=",", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + "\n" for row in rows)


CLEAN, BARE = table(), table(ROWS)
NUMBERED = [[str(i + 1), *row] for i, row in enumerate(ROWS)]


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def archive(**arrays):
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    return content.getvalue()


SAME = {
    "clean": CLEAN,
    "no header": BARE,
    "title": "Trial 3, spring\n\n" + CLEAN,
    "padded title": "Trial,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "title without header": "Results of the trial\n" + BARE,
    "title as wide as the table": "Trial, spring, ward A, draft\n" + CLEAN,
    "units in brackets": table([HEADER, ["(mg)", "(name)", "(EUR)", "(flag)"], *ROWS]),
    "labels +/-": BARE.replace("yes", "+").replace("no", "-"),
    "comments": "# 1 2 3\n# " + CLEAN + "# the end\n",
    "units row": table([HEADER, ["mg", "", "EUR", ""], *ROWS]),
    "units row with dashes": table([HEADER, ["mg", "name", "EUR", "-"], *ROWS]),
    "group row": table([["in", "in", "in", "out"], HEADER, *ROWS]),
    "code fence": f"```csv\n{CLEAN}```\n",
    "separator line": "sep=|\n" + table(separator="|"),
    "tabs": table(separator="\t"),
    "spaces": table(separator="   ", cell='"{}"'),
    "semicolons": table(separator=";"),
    "decimal commas": table(separator=";").replace(".", ","),
    "decimal commas without header": table(ROWS, ";").replace(".", ","),
    "quoted decimal commas": table(cell='"{}"').replace(".", ","),
    "thousands points": table(separator=";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("4500.5", '"4,500.5"'),
    "thousands spaces": CLEAN.replace("4500.5", "4\u00a0500.5"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "full-width digits": CLEAN.replace("88", "\uff18\uff18"),
    "byte-order mark": "\ufeff" + BARE,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator on rows only": table([HEADER]) + BARE.replace("\n", ",\n"),
    "line break in a cell": CLEAN.replace("bleu foncé", '"bleu\nfoncé"'),
    "stray spaces": table(cell=" {} "),
    "single quotes": CLEAN.replace("yes", "'yes'"),
    "letter case": CLEAN.replace("yes", "YES", 1).replace("red", "Red.", 1),
    "labels 1/2": CLEAN.replace("yes", "2").replace("no", "1"),
    "labels 0/1": CLEAN.replace("yes", "1.0").replace("no", "0"),
    "quoted labels": BARE.replace("yes", "'1'").replace("no", "'-1'"),
    "boolean labels": CLEAN.replace("yes", "True").replace("no", "False"),
    "pandas index": pd.DataFrame(ROWS, columns=HEADER).to_csv(),
    "pandas index and numbered columns": pd.DataFrame(ROWS).to_csv(),
    "R row names": table([HEADER, *NUMBERED]),
    "id column": table([["Patient ID", *HEADER], *NUMBERED]),
    "camel-case id column": table([["PassengerId", *HEADER], *NUMBERED]),
    "sample column": table([["sample", *HEADER], *NUMBERED]),
    "row numbers without header": table(NUMBERED),
    "row names": table([["who", *HEADER], *([f"p{i}", *row] for i, row in enumerate(ROWS))]),
    "arff": "% Trial\n@RELATION t\n@attribute d real\n@attribute c string\n@attribute k real\n"
    + "@attribute cured {no,yes}\n@data\n"
    + BARE
    + "%\n% 1,2,3,4\n",
    "late windows-1252": ("\n" * 70_000 + CLEAN).encode("cp1252"),
    "character across two blocks": "\n" * (2**16 - 1 - CLEAN.index("é")) + CLEAN,
    "long first line": "# µ" + " x" * 40_000 + "\n" + CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "npz": archive(X=X, y=Y),
    "npz with words": gzip.compress(archive(a=X, b=np.array(ROWS)[:, 3:])),
    "libsvm": "# a comment\r\n"
    + "\r\n".join(
        f"{row[3]} qid:7 " + " ".join(f"{j + 1}:{v}" for j, v in enumerate(x) if v) + " # note"
        for row, x in zip(ROWS, X, strict=True)
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_arrays(write, form):
    data = je.io.read(write(SAME[form]))
    np.testing.assert_array_equal(data.X, X)
    np.testing.assert_array_equal(data.y, Y)
    if isinstance(SAME[form], str) and "cured" in SAME[form]:
        assert data.label == "cured"


YEARS = "2019,2020,2021\n" + "".join(f"{i % 3}.5,{9 - i},{i}.25\n" for i in range(6))
THREE = CLEAN.replace("7,yes", "7,maybe")
REFUSED = {
    "empty": (" \n", "is empty"),
    "header only": (table([HEADER]), "no rows of data"),
    "one column": ("1\n2\n3\n", "delimiter="),
    "gap": (CLEAN.replace("88", ""), "line 6, column 'cost'.*missing.*missing='drop'"),
    "gap in the first row": (BARE.replace("0.5", "?", 1), "line 1, column '1'.*missing"),
    "gap in text": (
        CLEAN.replace("green", "NA", 1),
        "line 3, column 'colour'.*missing.*drop='colour'",
    ),
    "gap in the label": (CLEAN.replace("7,yes", "7,"), "line 5, column 'cured'.*missing"),
    "sparse first row": (table([HEADER, ["", "red", "", ""], *ROWS]), "line 2, column 'dose'"),
    "infinity": (CLEAN.replace("88", "1e999"), "line 6, column 'cost'.*infinite"),
    "word among numbers": (CLEAN.replace("88", "lots"), "line 6, column 'cost'.*categorical="),
    "underscore": (CLEAN.replace("88", "8_8"), "line 6, column 'cost'"),
    "superscript": (CLEAN.replace("88", "10²"), "line 6, column 'cost'"),
    "word in the first row": (BARE.replace("0.5", "abc", 1), "line 1, column 1.*header=False"),
    "short row": (CLEAN.replace("green,88,", "green,"), "line 6.*3 fields.*column 4"),
    "short first row": ("0.5,red\n" + BARE, "line 1.*2 fields"),
    "long row": (CLEAN.replace("88", "8,8"), "line 6.*5 fields.*column 5"),
    "open quote": (CLEAN.replace("7,yes", '7,"yes'), "line 5.*quote"),
    "total": (table([["id", *HEADER], *NUMBERED, ["Total", *ROWS[0]]]), "line 9.*Total"),
    "three classes": (THREE, "line 5, column 'cured'.*'maybe'.*positive="),
    "three numbers": (
        "x,y\n" + "0.5,1\n0.7,2\n0.2,3\n" * 2,
        "column 'y'.*positive=.*task='regression'",
    ),
    "header of numbers": (YEARS, "line 1.*column 1.*header=True.*header=False"),
    "header partly of numbers": (table([["5", "a", "b", "y"], *ROWS]), "line 1.*header=True"),
    "header of two numbers": ("0,1\n" + "0.5,1\n0.7,0\n" * 5, "line 1.*header=True"),
    "header made of values": (
        "male,smokes,ill\n" + "male,no,ill\nfemale,yes,fit\n" * 5,
        "header=True",
    ),
    "stray fraction": ("x,y\n" + "0.5,1\n0.7,0\n" * 9 + "2,0.5\n", "line 20.*'0.5'"),
    "header of wavelengths": ("400,550,1\n" + "0.5,2,1\n0.7,3,0\n" * 4, "line 1.*header=True"),
    "split decimal commas": ("x,y\n7,5,1\n2,5,0\n3,1,1\n", "line 1.*2 fields"),
    "prices first": ("p,x,y\n" + "".join(f"${i},1,{i % 2}\n" for i in range(8)), "column 'p'"),
    "1,234": ("x\ty\n1,234\ta\n5,678\tb\n", "line 2, column 'x'.*decimal="),
    "1.234": ("x;y\n1.234;a\n5.678;b\n", "line 2, column 'x'.*decimal="),
    "both marks": ("x;y\n1,5;a\n2,5;b\n3.5;a\n", "line 4, column 'x'"),
    "percentages": ("x,y\n5%,a\n7%,b\n5%,a\n", "line 2, column 'x'.*quantity"),
    "dates": ("x,t,y\n1.5,2024-01-02,a\n2,2024-01-03,b\n", "line 2, column 't'.*drop="),
    "libsvm word": ("1 1:2\n\n-1 1:x\n", "line 3.*'1:x'"),
    "libsvm order": ("1 1:2\n-1 2:1 2:3\n", "line 2.*must rise"),
    "libsvm nan": ("1 1:2\n-1 2:nan\n", "line 2, column '2'.*missing"),
    "libsvm no label": ("1 1:2\n1:1 2:3\n", "line 2.*label"),
    "libsvm two labels": ("1 1:2\n1,2 2:3\n", "line 2.*one label"),
    "libsvm wide": ("1 1:2\n-1 2000000000:1\n", "GiB.*JAXERM_DENSE_LIMIT"),
    "libsvm wider": ("1 1:2\n-1 99999999999999:1\n", "line 2.*too large"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:40], "damaged"),
    "cut npz": (archive(X=X, y=Y)[:90], "damaged"),
    "pickle": (archive(X=X, y=Y.astype(object)), "Pickles are never loaded"),
    "npz lengths": (archive(X=X, y=Y[1:]), "a row for each entry"),
    "npz two labels": (archive(X=X, a=Y, b=Y), "target="),
    "currency": (
        'a,b,c,y\n"$1,250.50",2,€3,$7\n$5,3,€4,$8\n$6,3,€4,$9\n',
        r"column 'a'.*column 'c'.*column 'y': '\$7' looks like a quantity.*currency",
    ),
    "currency in labels": ("x,y\n1.5,$7\n2,$8\n4,$9\n", "column 'y'.*quantity.*currency"),
    "sparse arff": ("@relation a\n@attribute x real\n@data\n{0 1, 1 2}\n", "ARFF"),
    "precomputed kernel": ("1 0:1 1:4 2:6\n-1 0:2 1:6 2:18\n", "precomputed kernel"),
    "shift-jis": (CLEAN.replace("bleu foncé", "青、").encode("shift_jis"), "encoding="),
    "binary": (bytes(range(256)), "binary"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_broken_or_ambiguous_file_is_refused(write, fault):
    content, message = REFUSED[fault]
    with pytest.raises(ValueError, match=message) as error:
        je.io.load(write(content))
    assert " --" not in str(error.value)


def test_a_spreadsheet_is_named_as_such(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    with pytest.raises(ValueError, match="spreadsheet"):
        je.io.load(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("content", "options", "features", "labels"),
    [
        (CLEAN, {"positive": " NO"}, X, -Y),
        (THREE, {"positive": ["yes", "maybe"]}, X, Y),
        (THREE, {"task": "multiclass"}, X, [2, 1, 1, 0, 2, 1, 1]),
        (CLEAN, {"drop": "Colour,1"}, X[:, 4:], Y),
        (CLEAN, {"target": 0, "drop": ["colour", -1]}, X[:, 4:], X[:, 0]),
        (CLEAN, {"target": "3", "drop": "cured"}, X[:, :4], X[:, 4]),
        (CLEAN.replace("1200", "n/a"), {"missing": "drop"}, X[1:], Y[1:]),
        ("1 2 3\n4\n" + CLEAN, {"skip": 2}, X, Y),
        (table(separator="^"), {"delimiter": "^"}, X, Y),
        (CLEAN.encode("cp500"), {"encoding": "cp500"}, X, Y),
        (table(NUMBERED), {"row_names": False}, np.c_[1:8, X], Y),
        (table([[f"{9 - i}", *row] for i, row in enumerate(ROWS)]), {"row_names": True}, X, Y),
        (table([["1", "2", "3", "4"], *ROWS]), {"header": True}, X, Y),
        ("1,2,3\n5,1,2.5\n4,0,7\n", {"header": False}, [[1, 2], [5, 1], [4, 0]], [3, 2.5, 7]),
        ("x\ty\n1,234\t1\n5,678\t2\n", {"decimal": ","}, [[1.234], [5.678]], [-1, 1]),
        ("x;y\n1.234;1\n5;2\n", {"decimal": ",", "task": "regression"}, [[1234], [5]], [1, 2]),
        ("x,y\n2,a\nNA,b\n5+,a\n", {"categorical": "x"}, np.eye(3)[[0, 2, 1]], [-1, 1, -1]),
        ("id,x,y\n1.234.567,1.250,1\n2.345.678,2,0\n", {}, [[1.25], [2]], [1, -1]),
        ("1 1:2\n-1 2:3\n", {"zero_based": True}, [[0, 2, 0], [0, 0, 3]], [1, -1]),
        ("1 1:2\n-1 2:3\n0\n", {"drop": "1"}, [[0], [3], [0]], [1, -1, 0]),
        (archive(X=X, a=Y, b=-Y), {"target": "b", "drop": 0}, X[:, 1:], -Y),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Left out column")
def test_each_option_settles_its_question(write, content, options, features, labels):
    found = je.io.load(write(content), **options)
    np.testing.assert_array_equal(found[0], features)
    np.testing.assert_array_equal(found[1], labels)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "age"}, "no such column.*'dose'"),
        (CLEAN, {"target": "0"}, "from 1 to 4"),
        (CLEAN, {"target": "cost", "drop": "cost"}, "not dropped"),
        (CLEAN.replace("cost", "dose"), {"drop": "dose"}, "1, 3 all have that name"),
        (CLEAN, {"drop": "dose,colour,cost"}, "no feature columns"),
        (CLEAN, {"positive": "ill"}, "no such class"),
        (CLEAN, {"task": "regression"}, "line 2, column 'cured'.*not a number"),
        (CLEAN, {"target": "cost", "task": "classification"}, "two values are 'cured'"),
        (CLEAN, {"missing": "mean"}, "missing must be one of"),
        (CLEAN, {"limit": 100}, "above the limit"),
        (archive(X=X, y=Y), {"limit": 100}, "above the limit"),
        (archive(X=X, y=Y), {"skip": 1}, "does not apply"),
        ("1 1:2\n", {"target": "1"}, "does not apply"),
        ("1 1:2\n1 0:2\n", {"zero_based": False}, "line 2.*index 0"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused(write, content, options, message):
    with pytest.raises(ValueError, match=message):
        je.io.load(write(content), **options)


def test_a_small_archive_of_a_huge_file_is_not_unpacked(write):
    with pytest.raises(ValueError, match="first part"):
        je.io.load(write(gzip.compress(b"0,0\n" * 2**20) * 500), limit=1000)


def test_the_account_says_what_was_read(write):
    data = je.io.read(write("A title\n" + SAME["id column"]))
    assert data.features == ("dose", "colour=bleu foncé", "colour=green", "colour=red", "cost")
    for fact in ("7 rows", "5 feature", "'cured'", "'yes' as +1 (3 rows)", "line 1", "Patient ID"):
        assert fact in str(data)


def test_a_long_count_is_a_header_and_a_toy_table_is_not(write):
    data = je.io.read(write("1,2,3,4,5,6,7\n" + "0.5,0,0,1,0,3,1\n0,2,0,1,0,3,0\n"))
    assert data.X.shape == (2, 6)
    assert "header=False" in str(data)
    assert je.io.load(write("1,2,3\n4,5,6\n7,8,9\n"))[1].tolist() == [3, 6, 9]


def test_libsvm_files_share_their_index_base_and_width(write):
    train, _, test, labels = je.io.load(write("1 0:2 2:5\n", "a"), write("1 1:7\n", "b"))
    assert (train.tolist(), test.tolist(), labels.tolist()) == ([[2, 0, 5]], [[0, 7, 0]], [1])


def test_tables_share_their_columns_categories_and_label_coding(write):
    order = [2, 3, 0, 1]
    other = write(table([[row[j] for j in order] for row in (HEADER, ROWS[0], ROWS[3])]), "b")
    *_, features, labels = je.io.load(write(CLEAN), other)
    np.testing.assert_array_equal(features, X[[0, 3]])
    assert labels.tolist() == [1, 1]
    with pytest.raises(ValueError, match="only one of them has 'cost', 'price'"):
        je.io.load(write(CLEAN), write(CLEAN.replace("cost", "price"), "b"))


def test_floats_keep_every_digit_and_their_dtype(write):
    numbers = np.random.default_rng(0).normal(size=(50, 3)) * 10.0 ** np.array([-200, 0, 200])
    for separator in ",;":
        text = table(numbers.tolist(), separator, "{!r}")
        np.testing.assert_array_equal(np.column_stack(je.io.load(write(text))), numbers)
    assert je.io.load(write(archive(X=X.astype("f4"), y=Y)))[0].dtype == np.float32


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([CLEAN, BARE, SAME["libsvm"], SAME["decimal commas"], SAME["spaces"]]),
    st.lists(
        st.tuples(st.integers(0, 200), st.integers(0, 9), st.text('\n\t ,;:"#-.1e', max_size=3))
    ),
)
def test_damage_gives_finite_arrays_or_a_message_about_the_file(tmp_path_factory, text, edits):
    for start, length, insert in edits:
        text = text[:start] + insert + text[start + length :]
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(text.encode())
    try:
        features, labels = (data := je.io.read(path)).X, data.y
    except ValueError as error:
        assert re.search("damaged", str(error))
    else:
        assert np.isfinite(features).all() and labels.shape == features.shape[:1]


def test_load_warns_once_of_what_it_left_out_by_a_guess(write):
    path = write("A title\n" + SAME["id column"])
    with pytest.warns(UserWarning, match="line 1.*'Patient ID'") as caught:
        je.io.load(path)
    assert len(caught) == 1 and caught[0].filename == __file__
    np.testing.assert_array_equal(je.io.load(path, skip=1, drop="Patient ID")[0], X)


@pytest.mark.parametrize(("name", "last"), [("ID_Number", 77), ("ID", 11), ("customerIdx", 77)])
def test_a_likely_identifier_that_is_kept_gets_a_note(write, name, last):
    rows = [[str(i), *row] for i, row in zip([11, 52, 33, 94, 25, 66, last], ROWS, strict=True)]
    data = je.io.read(write(table([[name, *HEADER], *rows])))
    assert data.features[0] == name and f"drop={name!r}" in str(data)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    st.text("éß€µ°½ÃÅœ–“", min_size=1, max_size=6),
    st.integers(1, 4),
)
def test_every_documented_encoding_gives_the_same_names(tmp_path_factory, encoding, name, count):
    path, name = tmp_path_factory.getbasetemp() / "encoded", "éx" + name
    path.write_bytes((f"dose,{name},y\n" + "0.5,1,a\n2,3,b\n" * count).encode(encoding))
    assert je.io.read(path).features == ("dose", name)


def test_a_pipe_and_a_misleading_name_are_read_by_their_content(write):
    np.testing.assert_array_equal(je.io.load(write(CLEAN, "plain.gz"))[0], X)
    if os.path.isdir("/dev/fd"):
        out, into = os.pipe()
        os.write(into, SAME["gzip"])
        os.close(into)
        np.testing.assert_array_equal(je.io.load(f"/dev/fd/{out}")[0], X)
        os.close(out)


@pytest.mark.slow
def test_a_large_table_is_never_in_memory_as_text(tmp_path):
    numbers = np.random.default_rng(0).normal(size=(1000, 40))
    (path := tmp_path / "large.csv").write_text(table(numbers.tolist(), cell="{!r}") * 50)
    tracemalloc.start()
    found = je.io.load(path)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found[-1000:], numbers[:, :-1])
    assert peak < 3 * found.nbytes
