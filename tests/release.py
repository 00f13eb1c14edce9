"""Describes the public interface, and writes the samples that test_release.py holds later code to.

`python tests/release.py FOLDER` writes them with the jaxerm that is installed. Samples of a release
are never written again: a later release gets a folder of its own.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxerm as je
from jaxerm.cli import main

STUDY = ["study", "trial.csv", "--sizes", "8,16", "--replicates", "4"]
READ_DEFAULTS = {
    **dict.fromkeys(["target", "positive", "task", "header", "row_names", "delimiter"]),
    **dict.fromkeys(["decimal", "encoding", "zero_based", "limit"]),
    **{"drop": (), "categorical": (), "missing": "error", "skip": 0},
}
"""The options of `io.read`, which no public signature shows."""


def public_objects():
    """Map each public name to its object. One with two names appears under both."""
    found = {name: getattr(je, name) for name in je.__all__}
    for prefix, module in list(found.items()):
        if inspect.ismodule(module):
            found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return found | {"cli.main": main}


def interface():
    """Describe every public name, member, command and flag, in plain JSON."""
    objects, found = public_objects(), {}
    homes = {value: name for name, value in objects.items() if inspect.isclass(value)}
    for name, value in objects.items():
        if not inspect.isclass(value):
            found[name] = _describe(value)
        elif homes[value] != name:
            found[name] = {"same as": homes[value]}
        else:
            found[name] = _describe_class(value, homes)
            found |= {f"{name}.{key}": entry for key, entry in _members(value)}
        if isinstance(value, dict):
            found |= {f"{name}[{key}]": {"value": _spell(item)} for key, item in value.items()}
    return found | dict(_command_line())


def _spell(value):
    """Write a value without its address, or the private module that it comes from."""
    return getattr(value, "__name__", None) or repr(value)


def _parameters(function):
    """List the parameters as `def` would, with "/" and "*" among them but no annotations."""
    listed, kinds = [], inspect.Parameter
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind == kinds.KEYWORD_ONLY and not any(p[0] == "*" for p in listed):
            listed.append("*")
        stars = {kinds.VAR_POSITIONAL: "*", kinds.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is kinds.empty else f"={_spell(parameter.default)}"
        listed.append(f"{stars}{parameter.name}{default}")
        if parameter.kind == kinds.POSITIONAL_ONLY:
            listed = [*(p for p in listed if p != "/"), "/"]
    return listed


def _describe(value):
    if inspect.ismodule(value) or isinstance(value, dict):
        return {"kind": type(value).__name__}
    return {"parameters": _parameters(value)} if callable(value) else {"value": _spell(value)}


def _describe_class(cls, homes):
    bases = [
        homes.get(base, base.__name__)
        for base in cls.__mro__[1:-1]
        if base in homes or base.__module__ == "builtins" or base.__module__ == "sklearn.base"
    ]
    entry = {"kind": "class", "bases": bases}
    if dataclasses.is_dataclass(cls):
        entry["fields"] = [field.name for field in dataclasses.fields(cls)]
    if not issubclass(cls, BaseException | enum.Enum):
        entry["parameters"] = _parameters(cls)
    return entry


def _members(cls):
    """Describe what jaxerm defines on a class or its bases, among which a member may move."""
    if issubclass(cls, enum.Enum):
        yield from ((member.name, {"value": repr(member.value)}) for member in cls)
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxerm")]
    names = {name for base in ours for name in vars(base)}
    names -= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted(names):
        if name.startswith("_") and name not in ("__call__", "__len__", "__iter__", "__getitem__"):
            continue
        if name.startswith("set_") and name.endswith("_request"):  # scikit-learn plants these.
            continue
        value = getattr(cls, name)
        if inspect.isdatadescriptor(value) or (hasattr(value, "__get__") and not callable(value)):
            yield name, {"kind": "property"}
        elif isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod):
            yield name, {"kind": "class method", **_describe(value)}
        else:
            yield name, _describe(value)


def _command_line():
    """Describe the parser that `main` builds, caught as it is about to parse."""

    class Caught(Exception):
        pass

    def catch(parser, *_):
        raise Caught(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
        try:
            main([])
        except Caught as caught:
            return list(_flags("jaxerm", caught.args[0]))


def _flags(command, parser):
    places = [action for action in parser._actions if not action.option_strings]
    required = [a.option_strings[0] for a in parser._actions if a.option_strings and a.required]
    optional = {a.dest: "=None" if a.nargs in ("?", "*") else "" for a in places}
    yield command, {"parameters": [*map("".join, optional.items()), *required]}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
            continue
        entry = {"action": type(action).__name__.strip("_"), "nargs": action.nargs}
        entry |= {"default": repr(action.default)}
        entry |= {"choices": list(action.choices)} if action.choices else {}
        yield from ((f"{command} {flag}", entry) for flag in action.option_strings or [action.dest])


def numbers(count):
    """Give valid and distinct values for a loss or regularizer with so many fields."""
    return (1.5, 0.75) if count == 2 else (0.25,) * count


def _components():
    """Build one of each loss, regularizer and solver, but Optax, which holds closures."""
    found = {}
    for module in (je.losses, je.regularizers, je.solvers):
        for name in module.__all__:
            kind = getattr(module, name)
            if inspect.isclass(kind) and name != "Optax":
                found[name] = kind(*numbers(len(dataclasses.fields(kind))))
    return found


def _forwarded_options():
    """Name the options, with their defaults, of each function that takes `**options`."""
    fitting = _parameters(je.fit)
    fitting = fitting[fitting.index("*") + 1 :]
    reading = [f"{name}={value!r}" for name, value in READ_DEFAULTS.items()]
    fits = ["sweep", "fit_batch", "cross_validate", "bootstrap", "leave_one_out", "diagnose"]
    reads = ["io.load", "io.read", "io.read_together"]
    return dict.fromkeys(fits, fitting) | dict.fromkeys(reads, reading)


def _write_interface(folder):
    entries = interface()
    for name, options in _forwarded_options().items():
        entries[name]["options"] = options
    for name, value in public_objects().items():
        if inspect.isclass(value) and "same as" not in entries[name]:
            entries[name]["pickled as"] = f"{value.__module__}:{value.__qualname__}"
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _write_pickles(folder):
    random = np.random.default_rng(0)
    X = random.normal(size=(24, 3)).round(3)
    y = (X @ [1.0, -2.0, 0.0] + 0.5 + random.normal(size=24)).round(3)
    penalties, loss, solver = je.L2Penalty(np.array([1.0, 0.1])), je.losses, je.solvers.Newton()
    fit = je.sweep(X, y, "square", penalties, intercept=True, history=True, max_steps=8).check()
    folds = je.cross_validate(jax.random.key(0), X, y, "square", penalties, folds=3, intercept=True)
    classifier = je.estimators.ERMClassifier(loss.Logistic(), je.L2Penalty(0.1), solver=solver)
    regressor = je.estimators.ERMRegressor(loss.Huber(0.7), je.L2Penalty(0.1), solver=solver)
    labels = np.where(y > 0, "yes", "no")
    samples = {
        "components": _components(),
        "fit": fit,
        "cross_validation": folds,
        "classifier": classifier.fit(X, labels),
        "regressor": regressor.fit(X, y),
    }
    (folder / "pickles").mkdir()
    for name, value in samples.items():
        # A pickle of a JAX array names JAX's private modules, so NumPy arrays take their place.
        value = jax.device_get(value) if name in ("fit", "cross_validation") else value
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
    values = {"X": X, "y": y, "labels": labels, "lams": penalties.lam}
    values |= {"fit": fit.scores(X), "cross_validation": folds.fit.scores(X)}
    values |= {"classifier": classifier.predict_proba(X), "regressor": regressor.predict(X)}
    lines = (f'"{name}": {json.dumps(value.tolist())}' for name, value in values.items())
    (folder / "pickles" / "values.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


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
    _write_pickles(destination)  # It refuses a folder that has samples already.
    _write_study(destination / "resume")
    _write_interface(destination)
