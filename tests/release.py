"""Writes the samples that test_release.py opens: pickles, run folders and an unfinished study.

`python tests/release.py FOLDER` writes them with the jaxerm that is installed. Samples of a release
are never written again: a later release gets a folder of its own.
"""

import contextlib
import dataclasses
import inspect
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxerm as je
from jaxerm.cli import main

STUDY = ["study", "trial.csv", "--sizes", "8,16", "--replicates", "4"]
RUNS = {
    "sweep": ["sweep", "shops.csv", "--count", "4"],
    "groups": ["sweep", "shops.csv", "--count", "4", "--target", "size", "--penalty", "group"],
    "classes": ["sweep", "shops.csv", "--count", "4", "--target", "soil", "--loss", "softmax"],
    "certify": ["certify", "shops.csv"],
}
HELPERS = ["Groups", "NoPenalty", "Terms", "Requirement", "Pieces", "Schema", "Guess"]
HELPERS += ["_Function", "_Projection", "_ConvergenceWarning"]
SHOPS = Path(__file__).parent / "formats" / "1" / "predict" / "shops.csv"


def numbers(count):
    """Give valid and distinct values for a loss or regularizer with so many fields."""
    return (1.5, 0.75) if count == 2 else (0.25,) * count


def _data():
    random = np.random.default_rng(0)
    X = random.normal(size=(24, 3)).round(3)
    y = (X @ [1.0, -2.0, 0.0] + 0.5 + random.normal(size=24)).round(3)
    offset = np.log(random.uniform(1, 5, 24)).round(3)
    return {
        "X": X,
        "y": y,
        "targets": np.c_[y, y**2].round(3),
        "binary": (y + 2 * random.normal(size=24) > 0).astype(int),
        "classes": (X + random.normal(size=X.shape)).argmax(1),
        "counts": random.poisson(np.exp(0.3 * X[:, 0] + offset)),
        "offset": offset,
    }


def arguments(name, data):
    """Return the X and y of a sample, and the options that its predictions need."""
    X = pd.DataFrame(data["X"], columns=list("abc")) if "named" in name else data["X"]
    kinds = {
        "logistic hinge": data["binary"],
        "softmax": data["classes"],
        "poisson": data["counts"],
        "targets": pd.DataFrame(data["targets"], columns=["u", "v"]),
    }
    y = next((y for k, y in kinds.items() if set(k.split()) & set(name.split("_"))), data["y"])
    if name.startswith("classifier"):
        y = np.array(["low", "mid", "top"])[data["binary" if "binary" in name else "classes"]]
    return X, y, {"offset": data["offset"]} if name.endswith("offset") else {}


def _fits(data):
    ridge, grid = je.L2Penalty(0.1), je.L2Penalty(np.array([1.0, 0.1]))
    settings = {
        "ridge": (je.fit, "square", ridge),
        "logistic": (je.fit, "logistic", ridge),
        "hinge": (je.fit, "hinge", ridge),
        "softmax": (je.fit, "softmax", ridge),
        "poisson_offset": (je.fit, "poisson", ridge),
        "named_targets": (je.fit, "square", ridge),
        "named_logistic_batch": (je.sweep, "logistic", grid),
    }
    for name, (call, loss, penalty) in settings.items():
        X, y, options = arguments(name, data)
        yield name, call(X, y, loss, penalty, intercept=True, **options).check()


def _results(data):
    key, X, y, labels = jax.random.key(0), data["X"], data["y"], data["binary"]
    ridge, grid = je.L2Penalty(0.1), np.array([1.0, 0.1])
    frame, groups = arguments("named", data)[0], je.GroupL1Penalty(grid, ["a", "a", "b"])
    fit, law = je.fit(X, labels, "logistic", ridge), je.distributions.Empirical(X, labels)
    return {
        "cross_validation": je.cross_validate(key, X, labels, "logistic", je.L2Penalty(grid)),
        "grouped_cross_validation": je.cross_validate(key, X, y, "square", groups, folds=3),
        "standard_errors": je.standard_errors(frame, y, "square", intercept=True),
        "robust_errors": je.standard_errors(X, labels, "logistic", robust=True),
        "study": je.excess_risk(key, law, "logistic", ridge, [8, 16], replicates=4),
        "prediction": je.predict_excess_risk(law, "logistic", ridge, [8, 16]),
        "holdout": je.certify.holdout(fit, X, labels),
        "margin": je.certify.margin(fit, X, labels),
        "pac_bayes": je.certify.pac_bayes(fit, X, labels),
        "compression": je.certify.compression(X, labels, "logistic", ridge, batch=4),
    }


def _estimators(data):
    made, by_feature = je.estimators, np.array([0.01, 0.1, 1.0])
    estimators = {
        "classifier_binary": made.ERMClassifier(lam=0.1),
        "classifier_against_the_rest": made.ERMClassifier(),
        "classifier_softmax": made.ERMClassifier("softmax"),
        "classifier_by_feature": made.ERMClassifier("softmax", lam=by_feature),
        "classifier_cv_against_the_rest": made.ERMClassifierCV(lams=[1.0, 0.1], cv=2),
        "classifier_cv_softmax": made.ERMClassifierCV("softmax", lams=[1.0, 0.1], cv=2),
        "regressor_named": made.ERMRegressor(),
        "regressor_poisson": made.ERMRegressor("poisson"),
        "regressor_by_feature": made.ERMRegressor(lam=by_feature),
        "regressor_targets_by_feature": made.ERMRegressor(lam=by_feature),
        "regressor_cv": made.ERMRegressorCV(lams=[1.0, 0.1], cv=2),
        "regressor_cv_targets": made.ERMRegressorCV(lams=[1.0, 0.1], cv=2),
    }
    return {name: model.fit(*arguments(name, data)[:2]) for name, model in estimators.items()}


def _components():
    """Build one of each loss, regularizer and solver, but Optax, which holds closures."""
    special = {"Softmax": (3,), "Tweedie": (1.5,), "GroupL1Penalty": (0.25, [0, 0, 1], [1.0, 2.0])}
    for module in (je.losses, je.regularizers, je.solvers):
        for name in module.__all__:
            kind = getattr(module, name)
            if inspect.isclass(kind) and name != "Optax":
                given = special.get(name) or numbers(len(dataclasses.fields(kind)))
                yield name, kind(*given), given


def _outputs(name, model, data):
    """Record what a fit or an estimator makes of the rows."""
    X, _, options = arguments(name, data)
    found = {}
    for method in ("scores", "decision_function", "predict", "predict_proba"):
        with contextlib.suppress(AttributeError, ValueError):  # Not every model has each.
            found[method] = getattr(model, method)(X, **options)
    return found


def _contents(result):
    """Record the numbers of a result by their paths, and its table."""
    leaves = jax.tree.leaves_with_path(result)
    fields = {jax.tree_util.keystr(path): leaf for path, leaf in leaves}
    return {"fields": fields, "table": result.to_frame().to_dict("list")}


def _write_pickles(folder):
    data, components = _data(), list(_components())
    # A pickle of a JAX array names JAX's private modules, so NumPy arrays take their place.
    fits, results = jax.device_get((dict(_fits(data)), _results(data)))
    estimators = _estimators(data)
    samples = {"fits": fits, "results": results, "estimators": estimators}
    samples["components"] = {name: component for name, component, _ in components}
    values = {
        "data": data,
        "fits": {name: _outputs(name, fit, data) | _contents(fit) for name, fit in fits.items()},
        "results": {name: _contents(result) for name, result in results.items()},
        "estimators": {name: _outputs(name, model, data) for name, model in estimators.items()},
        "components": {name: given for name, _, given in components},
    }
    folder.mkdir()
    for name, sample in samples.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample, protocol=4))
    text = json.dumps(values, default=lambda array: array.tolist())
    (folder / "values.json").write_text(text + "\n")


def public_classes():
    """Map each public name of a class, such as "losses.Hinge", to the class."""
    found = {name: getattr(je, name) for name in je.__all__}
    for prefix, module in list(found.items()):
        if inspect.ismodule(module):
            found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if inspect.isclass(value)}


def _write_classes(path):
    """Pickle every public class, and the private ones that public objects hold or return."""
    public = public_classes()
    modules = [vars(module) for name, module in sys.modules.items() if name.startswith("jaxerm")]
    private = {name: module[name] for module in modules for name in HELPERS if name in module}
    path.write_bytes(pickle.dumps({"public": public, "private": private}, protocol=4))


def _write_runs(folder):
    """Keep the results of each command, with its predictions for the first rows."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copy(SHOPS, scratch)
        pd.read_csv(SHOPS).head(12).to_csv("new.csv", index=False)
        for name, command in RUNS.items():
            assert main([*command, "--out", name]) == 0
            assert main(["predict", name, "new.csv", "--out", f"{name}/predictions.csv"]) == 0
            shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns("*.png", ".*"))
        shutil.copy("new.csv", folder)


def _write_study(folder):
    """Keep the results of a study, and its folder as it was before the last part was done."""
    random = np.random.default_rng(1)
    X = random.normal(size=(30, 2))
    cured = np.where(X[:, 0] + random.normal(size=30) > 0, "yes", "no")
    rows = (f"{dose:.3f},{age:.3f},{label}\n" for (dose, age), label in zip(X, cured, strict=True))
    folder.mkdir()
    (folder / "trial.csv").write_text("dose,age,cured\n" + "".join(rows))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copy(folder / "trial.csv", scratch)
        assert main(STUDY) == 0
        (run,) = Path("results").iterdir()
        shutil.copy(run / "results.json", folder / "finished.json")
        (run / "parts" / "part-proposition-5-n-16.json").unlink()
        shutil.copytree(run / "parts", folder / "unfinished" / run.name / "parts")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    destination = Path(sys.argv[1]).resolve()
    destination.mkdir(parents=True, exist_ok=True)
    _write_pickles(destination / "pickles")  # It refuses a folder that has samples already.
    _write_classes(destination / "pickles" / "classes.pickle")
    _write_runs(destination / "runs")
    _write_study(destination / "resume")
