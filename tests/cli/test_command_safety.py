"""The commands lose no file, void no certificate, and guess nothing that changes a number."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes

import jaxerm as je
from jaxerm.cli import _study, _sweep, main

RANDOM = np.random.default_rng(0)
QUICK = "--count 2 --folds 2 --range 0.0001 0.001"
MEANS = {"Ayr": 10, "Bath": 20, "Cork": 500}
TOWNS = pd.DataFrame({"town": [*MEANS] * 10, "gene": ["AA", "Aa"] * 15, "x": RANDOM.random(30)})
TOWNS["y"] = TOWNS.town.map(MEANS) + 5 * (TOWNS.gene == "Aa") + TOWNS.x
posix = pytest.mark.skipif(sys.platform == "win32", reason="uses links and modes")


def jaxerm(line):
    return main(line.split())


def write(frame, name="train.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    pd.DataFrame(frame).to_csv(name, index=False)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def mode(name):
    return Path(name).stat().st_mode & 0o777


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def _original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        for name in ("train.csv", "test.csv", "new.csv"):
            write(TOWNS, name)
        assert jaxerm(f"sweep train.csv --test test.csv --out run {QUICK}") == 0
    return folder


@pytest.fixture
def project(_original):
    """Copy a run and its data here, and give the folder in which the run was made."""
    shutil.copytree(_original, ".", dirs_exist_ok=True)
    return _original


@posix
def test_predict_replaces_no_input_under_any_name(project, capsys):
    os.symlink("train.csv", "soft.csv")
    os.link("new.csv", "hard.csv")
    before = contents()
    for out in [
        *("train.csv", "new.csv", "soft.csv", "hard.csv", "absent/../train.csv"),
        *(project / "train.csv", project / "test.csv", *Path("run").iterdir()),
    ]:
        assert jaxerm(f"predict run new.csv --out {out} --overwrite") == 1
        assert "is an input" in capsys.readouterr().err
    assert contents() == before


def test_a_run_that_moved_with_its_data_protects_them_from_another_folder(project, monkeypatch):
    monkeypatch.chdir("run")
    assert jaxerm("predict . ../new.csv --out ../train.csv --overwrite") == 1
    assert jaxerm("predict . ../new.csv --out predictions.csv") == 0


@posix
def test_an_existing_output_needs_overwrite_and_keeps_its_mode(project, capsys):
    Path("out.csv").write_text("mine")
    for name in ("out.csv", *Path("run").iterdir()):
        os.chmod(name, 0o640)
    assert jaxerm("predict run new.csv --out out.csv") == 1
    assert "--overwrite" in capsys.readouterr().err and Path("out.csv").read_text() == "mine"
    assert jaxerm("predict run new.csv --out out.csv --overwrite") == 0
    assert_allclose(pd.read_csv("out.csv").prediction, TOWNS.y, atol=0.5)
    assert jaxerm(f"sweep train.csv --out run {QUICK} --seed 1 --overwrite") == 0
    assert je.io.restore("run/results.json").seed == 1
    assert [mode(name) for name in ("out.csv", *Path("run").iterdir())] == [0o640] * 5


@posix
@pytest.mark.parametrize("wanted", [0o600, 0o666, 0o444])
def test_saving_keeps_the_mode_of_a_file(wanted):
    Path("r.json").touch()
    os.chmod("r.json", wanted)
    je.io.save("r.json", 1)
    assert je.io.restore("r.json").results == 1 and mode("r.json") == wanted


@posix
@pytest.mark.parametrize(
    "line",
    [
        "sweep own/table.csv --out own",
        "study link.csv --out own/../own",
        "sweep train.csv --test own/table.csv --out own",
        "sweep run/table.csv --target cv_loss --out run",
        "study run/coefficients.csv --out run",
    ],
)
def test_a_run_replaces_no_input(project, line, capsys):
    write(TOWNS, "own/table.csv")
    os.symlink("own/table.csv", "link.csv")
    if "coefficients" in line:  # A study does not write this file, but would discard it.
        write({"feature": ["a", "b"] * 3, "coefficient": RANDOM.random(6)}, "run/coefficients.csv")
    before = contents()
    assert jaxerm(f"{line} --overwrite") == 1
    assert "is an input" in capsys.readouterr().err and contents() == before


def test_overwrite_removes_only_the_files_of_a_run(project, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    mine = ["run/certify.png", "run/coefficients.csv", "run/parts/part-1.json", "own/table.csv"]
    for name in mine:
        write(TOWNS, name)
    assert jaxerm("study train.csv --out own --overwrite") == 1
    assert "no part of a run" in capsys.readouterr().err
    monkeypatch.setattr(_study, "measure", interrupt)
    assert jaxerm("study train.csv --out run --overwrite") == 130
    left = {path.as_posix(): text for path, text in contents().items() if path.parent.name}
    assert left == dict.fromkeys(mine, Path("train.csv").read_bytes())


def certify(X, y, options=""):
    np.savez("rows.npz", X=X, y=y)
    assert jaxerm(f"certify rows.npz --lam 0.001 --out run --overwrite {options}") == 0
    results = je.io.restore("run/results.json").results
    return results, min(results[name].value for name in ("margin", "pac_bayes", "holdout"))


@pytest.mark.parametrize("numbered", [False, True])
def test_copies_are_dealt_to_one_part_and_counted_once(numbered):
    X, coins = RANDOM.normal(size=(60, 80)), RANDOM.integers(0, 2, 60)
    source = np.repeat(np.arange(60), np.where(coins, 20, 3))
    zeros = RANDOM.choice([0.0, -0.0], (len(source), 1))
    zeros += np.arange(len(source))[:, None] if numbered else -0.0
    results, bound = certify(np.hstack([X[source], zeros]), coins[source], "--delta 0.01")
    assert sorted(source[np.concatenate([*results["rows"].values()])]) == list(range(60))
    assert results["repeated_rows"] == len(source) - 60 and bound > 0.5


def test_a_row_that_is_common_by_chance_keeps_its_weight():
    """Three rows in ten are one point with a coin's label, so no error is below 0.15."""
    X = RANDOM.normal(size=(1000, 2))
    X[:, 0] += np.sign(X[:, 0])
    X[:300], y = 0, np.append(np.arange(300) % 2, X[300:, 0] > 0)
    results, bound = certify(X, y)
    assert results["holdout"].empirical_error < 0.01 and 0.15 < bound < 0.2
    results, bound = certify(X, y, "--independent-rows")
    assert sum(map(len, results["rows"].values())) == 1000 and 0.15 < bound < 0.25


def test_too_few_distinct_rows_name_the_option(capsys):
    write(RANDOM.integers(0, 2, (200, 3)) + np.array([0.5, 0.5, 0]))
    assert jaxerm("certify train.csv --header") == 1
    assert "Only 4 rows are distinct" in (err := capsys.readouterr().err)
    assert "--independent-rows" in err


@pytest.mark.parametrize("command", ["study", "sweep"])
@pytest.mark.parametrize(
    ("labels", "refused"),
    [
        (RANDOM.integers(0, 40, 800), True),
        (RANDOM.choice(RANDOM.integers(10**4, 10**5, 150), 800), True),
        (np.arange(800) // 2 + 1, True),
        (RANDOM.zipf(1.3, 800) % 200, True),
        (RANDOM.normal(size=800).round(1), False),
        (RANDOM.normal(3000, 700, 800).round(), False),
        (load_diabetes().target, False),
    ],
)
def test_whole_numbers_that_may_be_classes_need_a_loss(
    command, labels, refused, monkeypatch, capsys
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"jaxerm.cli._{command}.Folder", interrupt)
    write({"x": RANDOM.random(len(labels)), "y": labels})
    assert jaxerm(f"{command} train.csv") == (1 if refused else 130)
    assert ("--loss softmax" in capsys.readouterr().err) == refused
    assert jaxerm(f"{command} train.csv --loss square") == 130


@pytest.mark.parametrize("listed", [True, False], ids=["now", "format 2"])
@pytest.mark.parametrize(
    ("column", "level", "cause"),
    [
        ("town", "Cork", "--missing drop"),
        ("town", "Cork", "--test new.csv --sparse"),
        ("gene", "AA", "--missing drop"),
        ("gene", "Aa", "--test new.csv"),
    ],
)
def test_a_category_without_training_rows_is_named(column, level, cause, listed, capsys):
    has_it = TOWNS[column] == level
    write(TOWNS.assign(x=TOWNS.x.mask(has_it)) if "drop" in cause else TOWNS[~has_it])
    write(TOWNS[has_it], "new.csv")
    write(TOWNS[~has_it], "seen.csv")
    assert jaxerm(f"sweep train.csv --out run {QUICK} {cause}") == 0
    if not listed:
        document = json.loads(Path("run/results.json").read_text())
        del document["results"]["data"]["untrained"]
        Path("run/results.json").write_text(json.dumps(document))
    assert jaxerm("predict run new.csv --out out.csv") == 1
    assert f"column {column!r}: the run never saw {level!r}" in capsys.readouterr().err
    assert jaxerm("predict run seen.csv --out out.csv") == 0


def test_a_category_that_certify_only_held_out_is_named(capsys):
    frame = TOWNS.assign(y=TOWNS.x > 0.5)
    write(frame)
    assert jaxerm("certify train.csv --lam 0.01 --out first") == 0
    rows = je.io.restore("first/results.json").results["rows"]
    frame.loc[[rows["bound"][0], rows["holdout"][0]], "town"] = ["Ely", "Hull"]
    write(frame)
    assert jaxerm("certify train.csv --lam 0.01 --out run") == 0
    assert jaxerm("predict run train.csv --out out.csv") == 1
    assert "never saw 'Hull', only 'Ayr', 'Bath', 'Cork', 'Ely'" in capsys.readouterr().err


def test_a_class_that_only_the_test_file_has_is_named(capsys):
    write(TOWNS[TOWNS.town != "Cork"])
    write(TOWNS, "test.csv")
    assert jaxerm("sweep train.csv --target town --test test.csv") == 1
    assert "'Cork' has no row in train.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        ("AA,Aa,aa", 3),
        ("A,a,B,b", 4),
        ("Pro/Pro,Pro/pro,pro/pro", 3),
        ("AABB,AaBb,aabb", 3),
        ("AAA,Aaa,aaa", 3),
        ("Co,CO,Fe", 3),
        ("x1y,X1Y,z", 3),
        ("Type A,Type a,Type B", 3),
        ("AA,AA.,aa,Unknown,unknown", 3),
        ("Yes,yes,YES,No,no,Maybe", 3),
        ("Y,y,N,n", 2),
        ("New York,new york,NEW YORK,Cork,Ayr", 3),
    ],
)
def test_codes_stay_apart_and_words_merge_in_features_and_labels(cells, count):
    column = cells.split(",") * 3
    write({"x": RANDOM.random(len(column)), "feature": column, "label": column})
    data = je.io.read("train.csv", task="multiclass")
    assert len(data.classes) == len(np.unique(data.X[:, 1:], axis=0)) == count
    assert "In column 'feature'" in str(data) and "In column 'label'" in str(data)
    verbatim = je.io.read("train.csv", task="multiclass", categorical="label")
    assert set(verbatim.classes) == set(column)


def test_the_positive_class_is_found_in_its_own_case():
    write({"x": RANDOM.random(6), "label": ["AA", "Aa", "aa"] * 2})
    assert je.io.load("train.csv", positive="aa")[1].tolist() == [-1, -1, 1] * 2
    with pytest.raises(ValueError, match="no such class"):
        je.io.load("train.csv", positive="aA")


def test_columns_whose_names_differ_in_case_are_not_swapped():
    frame = pd.DataFrame(RANDOM.random((4, 3)), columns=["a", "A", "y"])
    write(frame)
    write(frame[["A", "y", "a"]], "test.csv")
    train, _, test, _ = je.io.load("train.csv", "test.csv")
    np.testing.assert_array_equal(test, train)


def test_predict_reads_names_and_words_in_any_case_but_not_codes(project, capsys):
    write(TOWNS.assign(town=TOWNS.town.str.upper()).rename(columns=str.upper), "new.csv")
    assert jaxerm("predict run new.csv --out out.csv --keep TOWN") == 0
    assert_allclose(pd.read_csv("out.csv").prediction, TOWNS.y, atol=0.5)
    write(TOWNS.replace({"gene": {"Aa": "aa"}}), "new.csv")
    assert jaxerm("predict run new.csv --out other.csv") == 1
    assert "never saw 'aa'" in capsys.readouterr().err


def test_labels_that_are_codes_are_scored_apart(capsys):
    write({"x": TOWNS.x + 2 * (TOWNS.gene == "Aa"), "gene": TOWNS.gene})
    assert jaxerm(f"sweep train.csv --out run {QUICK}") == 0
    assert jaxerm("predict run train.csv --out out.csv") == 0
    assert "label: error 0." in capsys.readouterr().out
    assert pd.read_csv("out.csv").prediction.tolist() == TOWNS.gene.tolist()


def test_a_label_that_is_in_doubt_is_refused():
    write(TOWNS[["y", "town", "x"]])
    with pytest.raises(ValueError, match="target='y' or target='x'"):
        je.io.load("train.csv")


def test_a_sweep_whose_best_fit_is_unsolved_stores_nothing(monkeypatch, capsys):
    def stopped(*arguments, **options):
        path = sweep(*arguments, **options)
        return path.replace(status=0 * path.status + je.Status.MAX_STEPS, gap=path.objective)

    sweep = je.sweep
    monkeypatch.setattr(_sweep.je, "sweep", stopped)
    write(TOWNS)
    assert jaxerm(f"sweep train.csv --out run {QUICK}") == 1
    assert "did not converge" in capsys.readouterr().err and not os.listdir("run")


def test_a_warning_is_one_line_in_each_run_and_the_filters_stay(monkeypatch, capsys):
    def run(_):
        for text in ("First.\nSecond.", "First.\nSecond.", "Glyph 1 missing from font"):
            warnings.warn(text, je.ConvergenceWarning, stacklevel=1)

    monkeypatch.setattr(_study, "run", run)
    before = list(warnings.filters), warnings.showwarning
    for _ in range(2):
        assert jaxerm("study") == 0
        assert capsys.readouterr().err == "warning: First. Second.\n"
        assert (warnings.filters, warnings.showwarning) == before


def test_the_imports_of_a_command_leave_no_filter():
    script = """
import warnings
from jaxerm.cli import main
before = list(warnings.filters)
assert main(["sweep", "absent.csv"]) == 1 and warnings.filters == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
