"""What earlier releases stored still opens whole: pickles, run folders and unfinished studies.

Commit f0c6da3 wrote the samples in formats/1, and e273f53 those in formats/2, by release.py. Never
write them again to make a test pass.
"""

import dataclasses
import json
import pickle
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import release
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning

import jaxerm as je
from jaxerm.cli import main

FORMATS = Path(__file__).parents[1] / "formats"
FIRST, SECOND = (json.loads((FORMATS / v / "pickles" / "values.json").read_text()) for v in "12")
X, Y, LABELS, LAMS = (np.array(FIRST[name]) for name in ("X", "y", "labels", "lams"))
DATA = {name: np.array(values) for name, values in SECOND["data"].items()}


def unpickle(name, version="1"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconsistentVersionWarning)
        return pickle.loads((FORMATS / version / "pickles" / f"{name}.pickle").read_bytes())


def assert_same(found, wanted, name):
    if np.asarray(wanted).dtype.kind == "f":
        assert_allclose(found, wanted, rtol=1e-9, atol=1e-12, err_msg=name)
    else:
        assert_array_equal(found, wanted, err_msg=name)


def assert_whole(result, wanted):
    """Compare every number of a result, and its table, with those that the release recorded."""
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(result)}
    for found, part in [(leaves, "fields"), (result.to_frame().to_dict("list"), "table")]:
        for name, values in wanted[part].items():
            assert_same(found[name], values, name)
    assert result.heading() in repr(result.replace())


def ridge(lam):
    centred = X - X.mean(0)
    return np.linalg.solve(centred.T @ centred / 24 + lam * np.eye(3), centred.T @ Y / 24)


@pytest.mark.parametrize("version", ["1", "2"])
def test_pickled_losses_regularizers_and_solvers_equal_new_ones(version):
    modules = je.losses, je.regularizers, je.solvers
    for name, old in unpickle("components", version).items():
        kind = next(getattr(module, name) for module in modules if name in module.__all__)
        given = release.numbers(len(vars(old))) if version == "1" else SECOND["components"][name]
        new = kind(*given)
        assert old == new
        assert jax.tree.flatten(old) == jax.tree.flatten(new)


def test_a_pickled_fit_predicts_and_starts_a_sweep():
    old = unpickle("fit").check()
    assert "2 of 2 converged" in repr(old)
    assert_allclose(old.scores(X), FIRST["fit"], atol=1e-12)
    assert_array_equal(old.member(1).replace(link="sign").predict(X), np.sign(FIRST["fit"][1]))
    assert_allclose(old.history[[0, 1], old.steps], old.objective)
    options = {"intercept": True, "history": True, "max_steps": 8, "init": old}
    new = jax.device_get(je.sweep(X, Y, "square", je.L2Penalty(LAMS), **options)).check()
    assert_allclose(new.history[:, 0], old.objective)
    assert_allclose(new.theta, [ridge(lam) for lam in LAMS], atol=1e-8)
    assert jax.tree.structure(new.replace(link=None)) == jax.tree.structure(old)


def test_a_pickled_cross_validation_predicts_and_reports():
    old = unpickle("cross_validation")
    assert isinstance(old, je.CrossValidation)
    assert old.regularizer == je.L2Penalty(LAMS[old.best])
    assert_allclose(old.fit.check().scores(X), FIRST["cross_validation"], atol=1e-12)
    assert_allclose(old.fit.theta, ridge(old.regularizer.lam), atol=1e-8)
    assert_allclose(old.to_frame()["loss"], old.fold_loss.mean(0))
    assert "3-fold" in repr(old)


@pytest.mark.parametrize(
    ("name", "method", "y"), [("classifier", "predict_proba", LABELS), ("regressor", "predict", Y)]
)
def test_a_pickled_estimator_predicts_and_refits(name, method, y):
    old = unpickle(name)
    assert_allclose(getattr(old, method)(X), FIRST[name], atol=1e-12)
    assert clone(old).get_params() == old.get_params()
    del old.coef_
    assert_allclose(getattr(old.fit(X, y), method)(X), FIRST[name], atol=1e-4)
    assert np.all(old.converged_)


@pytest.mark.parametrize("name", SECOND["fits"])
def test_a_fit_of_the_second_release_predicts_as_it_did(name):
    old, wanted = unpickle("fits", "2")[name].check(), SECOND["fits"][name]
    assert_whole(old, wanted)
    rows, _, options = release.arguments(name, DATA)
    rows = rows.iloc[:, ::-1] if "named" in name else rows
    if name in ("ridge", "hinge"):  # Neither recorded what its scores stand for.
        with pytest.raises(ValueError, match=r"link='identity'.*link='sign'"):
            old.predict(rows)
        assert_same(old.replace(link="identity").predict(rows), wanted["scores"], "values")
        old = old.replace(link="sign")
    for method in wanted.keys() - {"fields", "table"}:
        assert_same(getattr(old, method)(rows, **options), wanted[method], method)


@pytest.mark.parametrize("name", SECOND["results"])
def test_a_result_of_the_second_release_opens_whole(name):
    assert_whole(unpickle("results", "2")[name], SECOND["results"][name])


@pytest.mark.parametrize("name", SECOND["estimators"])
def test_an_estimator_of_the_second_release_predicts_as_it_did(name):
    old, (rows, _, _) = unpickle("estimators", "2")[name], release.arguments(name, DATA)
    for method, wanted in SECOND["estimators"][name].items():
        assert_same(getattr(old, method)(rows), wanted, method)
    assert repr(clone(old)) == repr(old)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in SECOND["estimators"] if "cv" not in n])
def test_an_estimator_of_the_second_release_refits_to_the_same_model(name):
    old, (rows, y, _) = unpickle("estimators", "2")[name], release.arguments(name, DATA)
    assert_allclose(clone(old).fit(rows, y).coef_, old.coef_, atol=1e-4)


@pytest.mark.parametrize("name", release.RUNS)
def test_a_stored_run_predicts_as_it_did(name, tmp_path):
    runs, out = FORMATS / "2" / "runs", tmp_path / "predictions.csv"
    assert main(["predict", str(runs / name), str(runs / "new.csv"), "--out", str(out)]) == 0
    wanted = pd.read_csv(runs / name / "predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv(out), wanted, rtol=1e-9)


@pytest.mark.parametrize("version", ["1", "2"])
def test_an_unfinished_study_resumes_to_the_released_numbers(
    version, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    stored = FORMATS / version / "resume"
    shutil.copy(stored / "trial.csv", tmp_path)
    (run,) = shutil.copytree(stored / "unfinished", tmp_path / "results").iterdir()
    je.io.save("here.json", None)
    here = json.loads(Path("here.json").read_text())
    for path in run.glob("parts/*.json"):
        # Parts from other versions or devices are redone by design, so these claim to be local.
        part = json.loads(path.read_text()) | {key: here[key] for key in ("versions", "device")}
        part["results"]["train_risk"][0] += 100  # A mark that computing the part again would erase.
        path.write_text(json.dumps(part))

    assert main(release.STUDY) == 0
    assert "Resuming: 3 of 4" in capsys.readouterr().out
    new, old = map(je.io.restore, (run / "results.json", stored / "finished.json"))
    assert new.settings == old.settings
    for name, value in old.results["data"].items():  # The schema may have gained entries.
        found = new.results["data"][name]
        assert found.items() >= value.items() if name == "schema" else found == value
    for name, marks in [("proposition4", [100, 100]), ("proposition5", [100, 0])]:
        found, wanted = new.results[name], old.results[name]
        assert np.isfinite(found.predicted).all() and np.all(found.fast_bound > 0)
        if version == "1" and found.replicate_risk is not None:  # Its parts hold no replicates.
            assert np.isnan(found.quantile(0.5)[0])
        found = found.replace(train_risk=found.train_risk - marks)
        for field in (field.name for field in dataclasses.fields(wanted)):
            if field != "notes" and (value := getattr(wanted, field)) is not None:
                # A relative gap of 1e-10 under lam = 0.02 fixes θ, and so each risk, to about 1e-4.
                assert_allclose(getattr(found, field), value, atol=1e-4, err_msg=field)
