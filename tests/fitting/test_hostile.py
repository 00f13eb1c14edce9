"""A quick share of scripts/hostile_check.py, at XLA's default optimisation, as users have it."""

import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pytest
from hostile.cases import LOSSES, REGULARIZERS, TALL, WIDE, Case, draw, objectives
from hostile.trials import judge_fits

import jaxerm as je

pytestmark = pytest.mark.slow

QUICK = """
import itertools, os, warnings
import numpy as np
from hostile.cases import TALL, Case, draw
from hostile.trials import judge_fits, solved, try_derivatives
from hostile.witnesses import least_objectives

warnings.simplefilter("ignore")
case = Case("logistic", "ridge", TALL, True)
families, problems = draw(case, 144, seed=0)
least = least_objectives(case, problems)
for call, engine in itertools.product(("fit_batch", "jit"), (None, "xla")):
    fit = solved(case._replace(call=call), problems, engine=engine)
    verdicts = judge_fits(case, problems, fit, least)
    assert not (verdicts["false gap"] | verdicts["false convergence"]).any(), call
    assert not verdicts["failed"][families == "ordinary"].any(), call
    assert verdicts["failed"].mean() < 0.1, call

for os.environ["JAXERM_ENGINE"] in "", "xla":
    verdicts = try_derivatives(case, 72, seed=1)
    assert not (verdicts["wrong"] | verdicts["unflagged NaN"]).any()
    assert verdicts["with differences"].mean() > 0.8
"""


def test_no_false_gap_and_no_wrong_derivative():
    flags = os.environ.get("XLA_FLAGS", "").split()
    settings = {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "XLA_FLAGS": " ".join(flag for flag in flags if not flag.startswith("--xla_cpu_")),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process may hold most of a GPU.
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2] / "scripts"), *sys.path]),
    }
    done = subprocess.run(
        [sys.executable, "-c", QUICK], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_objectives_are_exact_where_scores_cancel():
    case = Case("absolute", "none", TALL, True, dtype="float64")
    problems = draw(case, 1, seed=0)[1]
    problems = problems._replace(X=problems.X + 1e13)
    theta = np.random.default_rng(0).normal(size=8)
    intercept = -1e13 * theta.sum()
    residuals = (
        sum(map(lambda a, b: Fraction(a) * Fraction(b), row, theta))
        + Fraction(intercept)
        - Fraction(y)
        for row, y in zip(problems.X[0], problems.y[0], strict=True)
    )
    found = objectives(case, problems, [theta], [intercept])[0]
    assert found == pytest.approx(float(sum(map(abs, residuals)) / 64), rel=1e-15)


def test_the_judge_sees_a_false_gap_and_a_loose_one():
    case = Case("square", "ridge", TALL, False)
    problems = draw(case, 3, seed=0)[1]
    theta, zeros = np.zeros((3, 8)), np.zeros(3)
    reached = objectives(case, problems, theta, zeros)
    least = reached * [1, 0.999, 0.9]
    fit = je.Fit(theta, zeros, reached, reached * [0, 1e-4, 0.2], zeros, zeros)
    verdicts = judge_fits(case, problems, fit, least)
    assert verdicts["false gap"].tolist() == [False, True, False]
    assert verdicts["false convergence"].tolist() == [False, True, True]


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("case", "seed", "member", "known"),
    [
        (Case("squared hinge", "ridge", WIDE, True), 22, 290, False),
        (Case("hinge", "ridge", WIDE, True), 23, 316, True),
        (Case("absolute", "elastic net", TALL, True), 26, 19, True),
    ],
    ids=["a slope below rounding", "a code in a support vector", "codes at a vertex"],
)
def test_derivatives_where_huge_entries_lie_on_kinks(case, seed, member, known):
    X, y, weights, strength = (part[member] for part in draw(case, 360, seed)[1].astype("f8"))
    change, loss = np.random.default_rng(0).normal(size=X.shape), LOSSES[case.loss][0]
    regularizer = REGULARIZERS[case.regularizer](strength)

    def theta(step):
        return je.fit(
            X + step * change, y, loss, regularizer, weights=weights, intercept=True
        ).theta

    at = jax.jit(lambda step: jax.jvp(theta, (step,), (1.0,)))
    found, wanted = at(0.0)[1], (at(1e-4)[0] - at(-1e-4)[0]) / 2e-4
    if known or not np.isnan(found).all():
        assert np.linalg.norm(found - wanted) <= 1e-3 * np.linalg.norm(wanted)


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore")
def test_traced_weights_cost_no_derivatives_where_members_have_their_own_data():
    case = Case("huber", "l2 ball", TALL, False)
    _, (X, y, weights, radii) = draw(case, 72, seed=1)

    def total(radii, weights):
        return case.fit(X, y, weights, radii).theta.sum()

    with jax.enable_x64(False):
        assert np.isnan(jax.jit(jax.grad(total))(radii, weights)).mean() < 0.15
