"""Sweeps of classes, counts and groups, and `jaxerm predict` on the runs that they store."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxerm as je
from jaxerm.cli import main

RELEASED = Path(__file__).parents[1] / "formats" / "1" / "predict"
FRAME = pd.read_csv(RELEASED / "shops.csv")
FEATURES = pd.get_dummies(FRAME[["size", "soil"]], dtype=float).assign(arm=FRAME.arm == "b")
FEATURES = FEATURES.to_numpy(float)
SCALED = (FEATURES - FEATURES.mean(0)) / FEATURES.std(0)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(frame, *options, command="sweep", **how):
    frame.to_csv("data.csv", index=False, **how)
    count = ["--count", "4"] * (command == "sweep")
    assert main([command, "data.csv", "--out", "run", *count, *options]) == 0
    return je.io.restore("run/results.json").results


def predict(frame, *options, run="run", status=0, **how):
    if frame is not None:
        frame.to_csv("new", index=False, **how)
    assert main(["predict", str(run), "new", "--out", "out.csv", "--overwrite", *options]) == status
    return None if status else pd.read_csv("out.csv")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert main(["sweep", str(RELEASED / "shops.csv"), "--count", "4", "--out", str(folder)]) == 0
    return folder


def test_new_rows_are_matched_by_name_with_or_without_labels(run, capsys):
    peer = LogisticRegression(C=1 / (60 * je.io.restore(run / "results.json").results["lam"]))
    peer.set_params(tol=1e-10).fit(SCALED, FRAME.cured)
    found = predict(FRAME, run=run)
    assert found.prediction.tolist() == peer.predict(SCALED).tolist()
    assert_allclose(
        found[["probability:no", "probability:yes"]], peer.predict_proba(SCALED), atol=1e-4
    )
    assert f"error {1 - peer.score(SCALED, FRAME.cured):.4g}" in capsys.readouterr().out
    for rows in (FRAME[:1], FRAME[FRAME.soil == "sand"]):
        other = rows[["arm", "soil", "size"]].assign(soil=rows.soil.str.upper(), who="007")
        part = predict(other, "--keep", "who", run=run, sep=";", decimal=",")
        assert_allclose(part.score, found.score[rows.index], rtol=1e-12)
        assert "1,007," in Path("out.csv").read_text() and "label" not in part


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.replace({"soil": {"sand": "peat"}}), "column 'soil': the run never saw 'peat'"),
        (FRAME.replace({"arm": {"a": "c"}}), "column 'arm': the run never saw 'c'"),
        (FRAME.drop(columns=["size", "arm"]), "no column 'size', 'arm'"),
        (FRAME.assign(size="$5"), "column 'size': '$5' looks like a quantity"),
        (FRAME.replace({"soil": {"sand": None}}), "column 'soil': the value is missing"),
    ],
)
def test_what_cannot_be_matched_is_named(run, frame, message, capsys):
    predict(frame, run=run, status=1)
    assert message in capsys.readouterr().err and not Path("out.csv").exists()


def test_rows_left_out_keep_their_numbers_and_inputs_are_safe(run, capsys):
    found = predict(FRAME.replace({"soil": {"sand": None}}), "--missing", "drop", run=run)
    assert found.row.tolist() == (FRAME.index[FRAME.soil != "sand"] + 1).tolist()
    assert main(["predict", str(run), "new", "--out", "new"]) == 1
    predict(FRAME, run=RELEASED.parent / "study.json", status=1)
    assert "holds a run of `jaxerm study`" in capsys.readouterr().err


@pytest.mark.filterwarnings("always::UserWarning")
def test_runs_of_the_first_release_serve_as_far_as_they_can(run, capsys):
    old = predict(FRAME, run=RELEASED / "sweep.json")
    assert "'a' is taken to be its other value" in capsys.readouterr().err
    assert_allclose(old.score, predict(FRAME, run=run).score, atol=1e-3)
    predict(FRAME.assign(arm=["a", "c"] * 30), run=RELEASED / "sweep.json", status=1)
    assert "format 1 lacks" in capsys.readouterr().err
    found = predict(FRAME, run=RELEASED / "certify.json")
    assert "no probabilities" in capsys.readouterr().err and "probability:no" not in found
    stored = je.io.restore(RELEASED / "certify.json").results
    wrong = (found.prediction != FRAME.cured)[stored["rows"]["holdout"]]
    assert wrong.mean() == pytest.approx(stored["holdout"].empirical_error)


def test_a_first_release_run_names_a_category_that_has_no_coefficient(capsys):
    document = json.loads((RELEASED / "certify.json").read_text())
    results = document["results"]
    results["coefficients"][results["data"]["features"].index("soil=sand")] = 0.0
    Path("old.json").write_text(json.dumps(document))
    predict(FRAME, run="old.json", status=1)
    assert "never saw 'sand'" in capsys.readouterr().err


def test_rows_of_words_alone_are_never_taken_for_titles():
    fit(FRAME[["soil", "arm", "cured"]])
    rows = pd.DataFrame({"soil": ["clay", "sand", "sand"], "arm": ["a", "b", "b"]})
    assert predict(rows, "--keep", "soil").soil.tolist() == rows.soil.tolist()


def test_after_decimal_commas_a_point_is_in_doubt(capsys):
    fit(FRAME, sep="\t", decimal=",")
    predict(FRAME[:1].assign(size="12.500"), sep="\t", status=1)
    assert "may be 12.5 or 12500" in capsys.readouterr().err


def test_a_certified_classifier_scores_rows_of_norm_one():
    results = fit(FRAME, "--lam", "0.01", command="certify")
    early = FEATURES[results["rows"]["prior"]]
    rows = np.column_stack([(FEATURES - early.mean(0)) / early.std(0), np.ones(60)])
    scores = rows @ results["fit"].theta / np.linalg.norm(rows, axis=1)
    assert_allclose(predict(FRAME)["probability:yes"], expit(scores), rtol=1e-9)


def test_a_file_without_a_header_may_leave_out_its_first_column_the_label(capsys):
    frame = FRAME[["cured", "size", "soil", "arm"]].replace({"cured": {"no": -1, "yes": 1}})
    fit(frame, "--target", "1", header=False)
    whole = predict(frame, header=False)
    assert set(whole.prediction) == {-1, 1} and whole.label.tolist() == frame.cured.tolist()
    assert_allclose(predict(frame.iloc[:, 1:], header=False).score, whole.score)
    predict(frame.iloc[:, 2:], header=False, status=1)
    assert "2 columns and no header" in capsys.readouterr().err


def test_libsvm_and_npz_rows_need_no_label(capsys):
    dump_svmlight_file(FEATURES, FRAME.cured == "yes", "data.svm", zero_based=False)
    np.savez("data.npz", X=FEATURES, y=FRAME.cured == "yes")
    for name in ("svm", "npz"):
        assert main(["sweep", f"data.{name}", "--count", "4", "--out", name]) == 0
    results = je.io.restore("svm/results.json").results
    Path("new").write_text("1:2 3:1\n2:1 9:4\n")
    wanted = np.array([[2, 0, 1, 0, 0], [0, 1, 0, 0, 0]])
    scores = wanted @ results["coefficients"] + results["intercept"]
    assert_allclose(predict(None, run="svm").score, scores)
    assert "Left out 1 features" in capsys.readouterr().out
    Path("new").write_text("0:2 2:1\n1:1\n")
    predict(None, run="svm", status=1)
    assert_allclose(predict(None, "--zero-based", run="svm").score, scores)
    np.savez("new.npz", X=wanted)
    shutil.copy("new.npz", "new")
    assert_allclose(predict(None, run="npz").score, scores, rtol=1e-6)


@pytest.mark.slow
def test_many_classes_match_scikit_learn():
    frame, kept = FRAME[["size", "arm", "soil"]], SCALED[:, [0, 4]]
    peer = LogisticRegression(C=1 / (60 * fit(frame, "--test", "data.csv")["lam"]), tol=1e-10)
    peer.fit(kept, frame.soil)
    found = predict(frame)
    assert_allclose(found.filter(like="probability"), peer.predict_proba(kept), atol=1e-4)
    assert found.prediction.tolist() == peer.predict(kept).tolist()
    assert main(["study", "data.csv", "--sizes", "32", "--replicates", "4", "--out", "study"]) == 0
    assert je.io.restore("study/results.json").results["proposition5"].G == 2**0.5


@pytest.mark.slow
def test_counts_with_an_exposure_and_groups_of_rows():
    random = np.random.default_rng(0)
    years = random.uniform(1, 9, 60)
    frame = FRAME.assign(cured=random.poisson(years * np.exp(SCALED[:, 0])), years=years)
    results = fit(frame.assign(town=np.arange(60) // 5), "--exposure", "years", "--groups", "town")
    assert np.ptp(results["cross_validation"].fold.reshape(12, 5), 1).max() == 0
    peer = PoissonRegressor(alpha=results["lam"] / years.mean(), tol=1e-12, max_iter=10_000)
    peer.fit(SCALED, frame.cured / years, years)
    assert_allclose(predict(frame).prediction, years * peer.predict(SCALED), rtol=1e-3)


@pytest.mark.slow
def test_the_group_penalty_keeps_or_drops_a_text_column_whole():
    kept = fit(FRAME, "--penalty", "group")["path"].theta[:, 1:4] != 0
    assert kept.all(1).tolist() == kept.any(1).tolist() and not kept[0].any() and kept[-1].all()
