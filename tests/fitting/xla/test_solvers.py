"""Each algorithm of the XLA engine alone, with no later stage that could hide its faults."""

import numpy as np
import optax
import pytest
from oracles import LOSSES, Reference, sample

import jaxerm as je
from jaxerm._fitting import Traits, read_call
from jaxerm._fitting.xla import engine
from jaxerm._fitting.xla.plan import plan
from jaxerm.solvers import Newton, Optax, ProjectedGradient, Solver, Spectral
from jaxerm.solvers._first_order import PlainGradient
from jaxerm.solvers._metric import DiagonalMetric
from jaxerm.solvers._multipliers import Multipliers
from jaxerm.solvers._nonlinear_cg import NonlinearCG
from jaxerm.solvers._semismooth_newton import SemismoothNewton
from jaxerm.solvers._working_set import WorkingSet

pytestmark = pytest.mark.xla
RIDGE, LASSO, TALL, WIDE = je.L2Penalty(0.02), je.L1Penalty(0.3), (200, 5), (30, 120)
CASES = {
    "Newton": (Newton(), "logistic", RIDGE, TALL),
    "Newton with barriers": (Newton(), "hinge", je.L2Ball(0.5), TALL),
    "Newton with crossover": (Newton(), "huber", je.L1Penalty(0.05), TALL),
    "Spectral": (Spectral(), "logistic", je.L1Penalty(0.02), TALL),
    "NonlinearCG": (NonlinearCG(), "softmax", RIDGE, TALL),
    "NonlinearCG on a diagonal": (NonlinearCG(DiagonalMetric), "logistic", RIDGE, TALL),
    "ProjectedGradient": (ProjectedGradient(), "logistic", je.L1Ball(0.5), TALL),
    "WorkingSet": (WorkingSet(PlainGradient(), (16, 64)), "square", LASSO, WIDE),
    "WorkingSet of Newton": (WorkingSet(Newton(), (64,)), "square", LASSO, WIDE),
    "Multipliers": (Multipliers(NonlinearCG(DiagonalMetric)), "hinge", RIDGE, TALL),
    "SemismoothNewton": (SemismoothNewton(), "pinball", RIDGE, (600, 5)),
    "Optax": (Optax(optax.lbfgs()), "logistic", RIDGE, TALL),
}


def alone(solver, X, y, name, regularizer, max_steps):
    """Fit by a plan of one stage, which has this solver and none of the last stage's checks."""
    options = {"intercept": True, "max_steps": max_steps, "solver": Newton()}
    task = read_call("fit", X, y, LOSSES[name], regularizer, **options).task
    stage = plan(Traits.of(task), None, task.machine).stages[0]._replace(solver=None)
    stage = stage._replace(most_steps=None)
    return engine._one_stage(stage, None, task.replace(solver=solver), None, None).fit


@pytest.mark.parametrize(("solver", "name", "regularizer", "shape"), CASES.values(), ids=CASES)
def test_it_reaches_the_optimum_and_its_gap_covers_each_early_stop(
    solver, name, regularizer, shape
):
    X, y, _ = sample(name, *shape)
    X, reference = X.astype("f4"), Reference(X.astype("f4"), y, name, regularizer, intercept=True)
    fits = [alone(solver, X, y, name, regularizer, steps) for steps in (0, 1, 2, 200)]
    first, *_, last = (reference.check(fit, 1e-6) for fit in fits)
    assert first > 1e-3 and not fits[0].converged  # So a gap of zero would be caught.
    assert fits[-1].converged and last < (2e-6 if LOSSES[name].smooth else 1e-4)
    assert [fit.steps <= most for fit, most in zip(fits, (0, 1, 2, 200), strict=True)] == [1] * 4
    if isinstance(regularizer, je.L1Penalty):
        np.testing.assert_array_equal(fits[-1].theta == 0, np.abs(reference.theta) < 1e-6)


class Boastful(Solver):
    """It claims an optimum of zero, and offers dual variables that have nothing to do with x."""

    default_steps = 5

    def solve(self, problem, progress, stop):
        duals = problem.loss.phi_prime(0 * problem.loss_inputs(progress.x) + 3)
        return progress._replace(objective=0 * problem.baseline, gap=0 * stop.tol, duals=duals)


@pytest.mark.parametrize("name", ["logistic", "hinge"])
def test_no_solver_can_make_a_gap_false(name):
    X, y, _ = sample(name)
    fit = alone(Boastful(), X, y, name, RIDGE, 5)
    assert Reference(X, y, name, RIDGE, intercept=True).check(fit, 1e-9) > 0.01
    assert fit.status == je.Status.STALLED
