"""Stored results come back as they were, and a failed write loses nothing."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxerm as je
from jaxerm.io._records import FORMAT_VERSION

SAMPLES = Path(__file__).parents[1] / "formats"


def test_objects_arrays_and_infinities_survive_strict_json(tmp_path):
    numbers = np.array([[0.1, np.nan], [np.inf, -np.inf]], np.float32)
    fit = je.Fit(numbers, numbers[0], numbers[0], numbers[1], np.int32([1, 2]), np.int32([0, 4]))
    results = {"a/b": fit, "a": {"b": (je.LpBall(np.inf, 2.0), ["inf", None, True, np.float64(3)])}}
    je.io.save(tmp_path / "new/r.json", results, seed=np.int64(7), settings={"sizes": [1, 2]})
    document = json.loads((tmp_path / "new/r.json").read_text(), parse_constant=pytest.fail)
    assert document["results"]["a/b"]["steps"] == [1, 2]
    record = je.io.restore(tmp_path / "new/r.json")
    assert (record.seed, record.settings) == (7, {"sizes": [1, 2]})
    assert record.device["platform"] == jax.default_backend()
    assert record.versions["jaxerm"] == je.__version__
    assert record.results["a"] == results["a"]
    for found, wanted in zip(*map(jax.tree.leaves, (record.results["a/b"], fit)), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    je.io.save(tmp_path / "r.json", 1)
    with pytest.raises(TypeError, match="/results/f"):
        je.io.save(tmp_path / "r.json", {"f": print})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="space"):
        je.io.save(tmp_path / "r.json", 2)
    assert je.io.restore(tmp_path / "r.json").results == 1
    assert os.listdir(tmp_path) == ["r.json"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'"format_version": {FORMAT_VERSION}', '"format_version": 99', "version 99.*upgrade"),
        ("format_version", "other", "not a jaxerm results file"),
        ("L2Ball", "Popen", "holds a Popen"),
        ("radius", "size", "cannot be read"),
        ("}", "", "cannot be read"),
    ],
)
def test_an_unreadable_file_is_refused(tmp_path, old, new, message):
    path = tmp_path / "r.json"
    je.io.save(path, je.L2Ball(1.0))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        je.io.restore(path)


def test_names_in_a_table_cannot_run_as_formulas(tmp_path):
    names = ["=1+1", " @x", "+a", "-a", 'a,"b"\n', "体重"]
    je.io.save_table(tmp_path / "t.csv", {"=name": names, "value": -1.5})
    table = pd.read_csv(tmp_path / "t.csv")
    assert table["'=name"].tolist() == [f"'{name}" for name in names[:4]] + names[4:]
    assert table["value"].tolist() == [-1.5] * 6


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_kept_sample_of_each_format_version_loads(version):
    """The commands wrote these files. Never write them again: add a version instead."""
    study, sweep, certify = (
        je.io.restore(SAMPLES / str(version) / f"{name}.json").results
        for name in ("study", "sweep", "certify")
    )
    table = study["proposition4"].to_frame()
    np.testing.assert_allclose(
        table["bound"], 2 * study["proposition4"].G * (4, 1, 1)[version - 1] / np.sqrt(table["n"])
    )
    assert "Proposition 5" in str(study["proposition5"])
    assert sweep["path"].check().theta.shape == (len(sweep["regularizer"].lam), 2)
    assert sweep["cross_validation"].best == sweep["cross_validation"].loss.argmin()
    assert certify["holdout"].empirical_error < certify["holdout"].value


@pytest.mark.parametrize("version", ["1", "2"])
def test_the_fits_of_an_earlier_run_learn_their_loss_from_its_settings(version, tmp_path):
    rows, document = np.eye(2), json.loads((SAMPLES / version / "sweep.json").read_text())

    def restored(**settings):
        changed = document | {"settings": document["settings"] | settings}
        (tmp_path / "r.json").write_text(json.dumps(changed))
        results = je.io.restore(tmp_path / "r.json").results
        return results["path"], results["cross_validation"].fit

    for fit in restored(loss="huber:1.5"):
        np.testing.assert_allclose(fit.predict(rows), fit.theta + fit.intercept[..., None])
    for fit in restored(loss="hinge"):
        np.testing.assert_array_equal(fit.predict(rows), np.sign(fit.scores(rows)))
    for fit in restored(loss="poisson", exposure="years"):
        with pytest.raises(ValueError, match="offset="):
            fit.predict(rows)
    certified = je.io.restore(SAMPLES / version / "certify.json").results["fit"]
    np.testing.assert_allclose(certified.predict_proba(np.eye(3)).sum(1), 1)


@pytest.mark.parametrize("classes", [("no", "yes"), (False, True), (3, 7)])
def test_a_restored_classifier_predicts_its_own_labels(classes, tmp_path):
    X, y = np.array([[-2.0], [-1], [1], [2]]), np.repeat(classes, 2)
    penalty = je.L2Penalty(0.1, weights=np.ones(1))
    je.io.save(tmp_path / "r.json", (je.fit(X, y, "logistic", penalty), penalty))
    fit, found = je.io.restore(tmp_path / "r.json").results
    np.testing.assert_array_equal(fit.predict(X), y, strict=True)
    np.testing.assert_array_equal(found.weights, [1])
