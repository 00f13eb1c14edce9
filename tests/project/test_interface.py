"""The names, call forms and flags that the manual of the last release shows still work."""

import functools
import inspect
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import sample

import jaxerm as je
from jaxerm.cli import main

FORMATS = Path(__file__).parents[1] / "formats"
READING = "--target --positive --drop --categorical --missing --delimiter --decimal --encoding"
FLAGS = {
    "study": f"{READING} --loss --sizes --replicates --raw --out --overwrite --no-cache "
    "--coordinator --processes --process-id --distributed",
    "sweep": f"{READING} --loss --test --exposure --groups --penalty --out --overwrite",
    "certify": f"{READING} --prior-share --holdout --test --delta --out --overwrite",
    "predict": "--out --keep --zero-based --no-zero-based",
}


def documented_calls():
    """Yield the dotted name and the parameters of each line of the list."""
    for line in (FORMATS / "manual.txt").read_text().splitlines():
        name, _, parameters = line.removesuffix(")").partition("(")
        if not line.startswith((" ", "#")):
            owner, name = name, ""
        if not line.startswith("#"):
            yield owner + name.strip(), parameters.split(", ") if parameters else []


def accepts(function, parameters):
    """Tell whether the shortest call, the longest and the one by keywords all bind as they did."""
    signature = inspect.signature(function)
    this = ["self"] * ("self" in signature.parameters)
    star = next((k for k, p in enumerate(parameters) if p[0] == "*"), len(parameters))
    places = this + [p.rstrip("=") for p in parameters[:star]]
    named = this + [p for p in parameters if p[0] != "*"]
    try:
        signature.bind(**{p: None for p in named if not p.endswith("=")})
        signature.bind(**{p.rstrip("="): None for p in named})
        return list(signature.bind_partial(*places).arguments) == places
    except TypeError:
        return False


def test_the_documented_names_take_the_documented_calls():
    calls = dict(documented_calls())
    assert calls["Fit.predict"] == ["X", "*", "offset="]
    found = {name: functools.reduce(getattr, name.split("."), je) for name in calls}
    assert [name for name, old in calls.items() if old and not accepts(found[name], old)] == []


def test_a_call_may_only_gain_optional_parameters():
    old = ["a", "b=", "*", "c="]
    assert accepts(lambda a, b=1, e=0, *, f=0, c=2: None, old)
    assert not accepts(lambda a, e=0, b=1, *, c=2: None, old)
    assert not accepts(lambda a, *, b=1, c=2: None, old)
    assert not accepts(lambda a, b, *, c=2: None, old)
    assert not accepts(lambda a, b=1: None, old)


@pytest.mark.parametrize("command", FLAGS)
def test_the_commands_take_the_documented_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize(
    "name", ["sweep", "fit_batch", "cross_validate", "bootstrap", "leave_one_out", "diagnose"]
)
def test_each_option_of_fit_is_passed_on(name):
    """An option that arrives has its bad value refused by name, and nothing need be compiled."""
    X, y, weights = sample("square")
    bad = {
        "weights": {"weights": -weights},
        "intercept": {"intercept": "yes"},
        "solver": {"solver": "newton"},
        "tol": {"tol": -1.0},
        "max_steps": {"max_steps": -1},
        "init": {"init": np.full(X.shape[1], np.nan)},
        "history": {"history": True, "max_steps": np.array(8.0)},
        "memory": {"memory": -1},
    }
    key = [jax.random.key(0)] if name in ("cross_validate", "bootstrap") else []
    data = (X[None], y[None]) if name == "fit_batch" else (X, y)
    penalty = je.L2Penalty(np.array([1.0, 0.1]) if name in ("sweep", "cross_validate") else 0.1)
    for option, given in bad.items():
        with pytest.raises(ValueError, match=option):
            getattr(je, name)(*key, *data, "square", penalty, **given)


@pytest.mark.parametrize("name", ["load", "read", "read_together"])
def test_each_option_of_read_is_taken(name):
    unset = "target positive task header row_names delimiter decimal encoding zero_based limit"
    options = dict.fromkeys(unset.split()) | {"drop": (), "categorical": (), "skip": 0}
    path = FORMATS / "1" / "resume" / "trial.csv"
    given = [path] if name == "read_together" else path
    found = getattr(je.io, name)(given, missing="error", **options)
    found = found if name == "read" else found[0]
    expected = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1))
    assert_array_equal(found if name == "load" else found.X, expected)
