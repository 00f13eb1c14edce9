"""Wide problems are solved on a few columns, and certified on all of them."""

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracles import LOSSES, Reference, sample
from sklearn.linear_model import ElasticNet, Lasso, Ridge, enet_path

import jaxerm as je
from jaxerm._problem.linear_solvers import conjugate_gradients
from jaxerm._problem.nystrom import nystrom
from jaxerm._runtime.machine import CPU, GPU, assume
from jaxerm.solvers._working_set import WorkingSet

pytestmark = pytest.mark.xla
slow = pytest.mark.slow
N, D = 40, 600
X, Y, WEIGHTS = sample("square", N, D)
STRENGTHS = np.logspace(0, -1.5, 9)


def by_first_stage(fit):
    return bool(fit.converged.all() and fit.steps.max() < WorkingSet.default_steps)


def test_a_lasso_path_has_the_zeros_of_coordinate_descent():
    assert "WorkingSet" in je.explain(X, Y, "square", je.L1Penalty(STRENGTHS))
    order = np.array([3, 0, 8, 1, 5, 2, 7, 4, 6])
    path = je.sweep(X, Y, "square", je.L1Penalty(STRENGTHS[order]))
    expected = enet_path(X, Y, l1_ratio=1, alphas=STRENGTHS, tol=1e-13, max_iter=10**6)[1].T[order]
    assert by_first_stage(path)
    assert_allclose(path.theta, expected, atol=1e-7)
    assert_array_equal(path.theta == 0, expected == 0)


@slow
@pytest.mark.parametrize(
    ("name", "regularizer", "options"),
    [
        ("logistic", je.L1Ball(2.0), {}),
        ("softmax", je.L1Penalty(0.05), {}),
        ("poisson", je.L1Penalty(0.2 * (np.arange(D) % 100 > 0)), {"upper": 0.1}),
        ("huber", je.GroupL1Penalty(0.2, np.arange(D) % 200, np.linspace(0.5, 2, 200)), {}),
    ],
)
def test_pairs_agree_with_cvxpy(name, regularizer, options):
    X, y, weights = sample(name, N, D)
    options |= {"weights": weights, "intercept": True}
    fit = je.fit(X, y, LOSSES[name], regularizer, **options).check()
    Reference(X, y, name, regularizer, **options).check(fit, 1e-8)


@slow
@pytest.mark.parametrize("machine", [CPU, GPU])
def test_inside_jit_a_support_may_outgrow_every_set_and_a_member_may_be_bad(machine):
    l1 = np.array([0.3, np.nan, 1e-4, 0.03])
    with assume(machine):
        fits = jax.jit(jax.vmap(lambda a: je.fit(X, Y, "square", je.ElasticNetPenalty(a, 1.0))))(l1)
    assert_array_equal(fits.status, [0, je.Status.INVALID_INPUT, 0, 0])
    assert np.count_nonzero(fits.theta[2]) > D // 2
    for k in (0, 2, 3):
        reference = Reference(X, Y, "square", je.ElasticNetPenalty(l1[k], 1.0))
        assert_allclose(fits.theta[k], reference.theta, atol=1e-5)


@slow
def test_members_with_their_own_designs_and_sparse_columns_choose_their_own_sets():
    A = sp.random_array((N, 4 * D), density=0.1, rng=0).toarray()
    expected = Lasso(0.02, tol=1e-13, max_iter=10**6).fit(A, Y).coef_
    fit = je.fit(je.sparse(A), Y, "square", je.L1Penalty(0.02), intercept=True)
    assert by_first_stage(fit)
    assert_allclose(fit.theta, expected, atol=1e-6)
    fits = je.fit_batch([A, A[:, ::-1]], [Y, Y], "square", je.L1Penalty(0.02), intercept=True)
    assert by_first_stage(fits)
    assert_allclose(fits.theta, [expected, expected[::-1]], atol=1e-6)


@slow
@pytest.mark.parametrize("l1", [0.0, 0.3, 1e-3])
def test_leave_one_out_on_wide_data_is_the_formula_on_the_support(l1):
    """The weakest ℓ1 term keeps more than 2n features."""
    kept = 1 - 1 / N
    penalty = je.ElasticNetPenalty(l1, 0.5) if l1 else je.L2Penalty(0.5)
    model = ElasticNet(kept * (l1 + 0.5), l1_ratio=l1 / (l1 + 0.5)) if l1 else Ridge(0.5 * kept * N)
    theta = model.set_params(fit_intercept=False, tol=1e-13, max_iter=10**6).fit(X, Y).coef_
    A = X[:, theta != 0]
    hat = A @ np.linalg.solve(A.T @ A + 0.5 * kept * N * np.eye(A.shape[1]), A.T)
    expected = np.mean(((Y - X @ theta) / (1 - np.diag(hat))) ** 2) / 2
    assert_allclose(je.leave_one_out(X, Y, "square", penalty), expected, rtol=1e-7)


@slow
def test_nearly_equal_columns_are_finished_on_a_working_set():
    A = np.column_stack([X, X + 1e-8 * np.random.default_rng(2).normal(size=X.shape)])
    penalty = je.L1Penalty(0.3)
    assert "stage 2        WorkingSet" in je.explain(A, Y, "square", penalty)
    Reference(A, Y, "square", penalty).check(je.fit(A, Y, "square", penalty).check(), 1e-8)


def test_the_sketch_saves_most_steps_where_the_spectrum_falls():
    rng = np.random.default_rng(0)
    B = (
        rng.normal(size=(300, 200))
        / np.arange(1, 201)
        @ np.linalg.qr(rng.normal(size=(200, 200)))[0]
    )
    B *= np.sqrt(1 - 1e-3) / np.linalg.norm(B, axis=0)
    system, rhs = B.T @ B + 1e-3 * np.eye(200), rng.normal(size=200)

    @jax.jit
    def residuals(rhs):
        inverse = nystrom(lambda x: B @ x, lambda v: v @ B, rhs, 64, CPU)
        solved = (
            conjugate_gradients(lambda x: system @ x, rhs, 0, 20, m) for m in (inverse, lambda r: r)
        )
        return [abs(system @ x - rhs).max() for x in solved]

    with_sketch, without = residuals(rhs)
    assert with_sketch < without / 20
