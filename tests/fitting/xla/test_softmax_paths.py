"""Conjugate gradients, and the softmax under transformations."""

import jax
import numpy as np
import pytest
from hostile.cases import TALL, Case, Problems, draw, objectives
from hostile.trials import solved
from numpy.testing import assert_allclose
from oracles import Reference, difference, sample

import jaxerm as je
from jaxerm._runtime.fusion import folded
from jaxerm._runtime.machine import GPU, TPU, assume

pytestmark = [pytest.mark.slow, pytest.mark.xla]

X, Y, WEIGHTS = sample("softmax")
LOSS, OPTIONS = je.losses.Softmax(3), {"weights": WEIGHTS, "intercept": True}
LAMS = np.array([1e-3, 1.0, 0.0, 0.1, 0.1, 3.0, 0.01])


def check(path, members, accuracy=1e-9):
    for k in members:
        Reference(X, Y, "softmax", je.L2Penalty(LAMS[k]), **OPTIONS).check(path.member(k), accuracy)


def test_a_sweep_takes_strengths_in_any_order():
    text = je.explain(X, Y, LOSS, je.L2Penalty(LAMS), **OPTIONS)
    assert "NonlinearCG" in text
    path = je.sweep(X, Y, LOSS, je.L2Penalty(LAMS), history=True, **OPTIONS).check()
    check(path, range(7))
    last = np.take_along_axis(path.history, path.steps[:, None], 1)[:, 0]
    assert_allclose(last, path.objective, rtol=1e-6)


def test_a_bad_member_does_not_break_the_sweep_or_its_derivative():
    def total(lams):
        path = je.sweep(X, Y, LOSS, je.L2Penalty(lams), **OPTIONS)
        return path.theta[3, 0, 0], path

    both, lams = jax.jit(jax.grad(total, has_aux=True)), np.where(LAMS == 1, np.inf, LAMS)
    slopes, path = both(lams)
    assert path.status.tolist() == [0, je.Status.INVALID_INPUT, *[0] * 5]
    check(path, [0, 3])
    wanted = difference(lambda t: both(lams + t)[1].theta[3, 0, 0], 0.0, 1e-5)
    assert_allclose(slopes, wanted * np.eye(7)[3], rtol=1e-6)


@pytest.mark.parametrize("profile", [GPU, TPU], ids=["gpu", "tpu"])
def test_accelerators_take_all_members_at_once(profile):
    arguments = X.astype("f4"), Y, LOSS, je.L2Penalty(LAMS[[0, 1, 3, 4]])
    with assume(profile):
        assert "up to 4 at a time" in je.explain(*arguments, **OPTIONS)
        check(je.sweep(*arguments, **OPTIONS).check(), [0, 1], 1e-6)


def test_counts_with_several_columns():
    X, Y, _ = sample("poisson", columns=3)
    path = je.sweep(X, Y, "poisson", je.L2Penalty(LAMS[:4] + 1e-3), intercept=True).check()
    Reference(X, Y, "poisson", je.L2Penalty(2e-3), intercept=True).check(path.member(0), 1e-9)


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
def test_the_numbers_that_are_certified_are_those_returned():
    """Under offsets of 1e5, one bit of θ is worth more than the gap."""
    case = Case("softmax", "ridge", TALL, True, "sweep")
    problems = Problems(*(part[240:] for part in draw(case, 248, seed=0)[1]))
    fit = solved(case, problems, float64=False)
    error = abs(fit.objective - objectives(case, problems, fit.theta, fit.intercept))
    # A first stage that suffices charges the last bit to its gap. Later ones sum from θ itself.
    assert not fit.converged.all() and (error <= np.where(fit.converged, fit.gap, 2e-7)).all()


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 7, 26])
def test_reducing_by_halves_takes_each_class_once(classes):
    values = np.random.default_rng(classes).integers(-99, 99, (classes, 5)).astype("f4")
    assert (folded(jax.numpy.add, values) == values.sum(0)).all()
    assert (folded(jax.numpy.maximum, values) == values.max(0)).all()
