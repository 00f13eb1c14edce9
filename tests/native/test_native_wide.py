"""The native engine's solvers for wide and sparse data."""

import itertools
import warnings

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from hostile import cases
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Reference, difference, sample
from sklearn.linear_model import LogisticRegression, lasso_path
from test_native import (
    BEST,
    BUILDS,
    KINKED,
    LOSSES,
    SETTINGS,
    check_in_exact_arithmetic,
    judge,
    last,
    problem_of,
    run_ridge,
)

import jaxerm as je
from jaxerm import _native
from jaxerm._fitting import native
from jaxerm._runtime.machine import Machine

pytestmark = pytest.mark.skipif(BEST is None, reason="the kernels were not built")


@pytest.fixture(autouse=True)
def _native_alone(monkeypatch):
    monkeypatch.setenv("JAXERM_ENGINE", "native")


@pytest.fixture
def all_wide(monkeypatch):
    """Send even the smallest dense X to these solvers. Only eager calls may use it."""
    monkeypatch.setattr(native, "MOST_UNKNOWNS", 0)
    monkeypatch.setattr(native, "_MOST_FEATURES", 0)


def thinned(X):
    """Leave a third of the entries, with an empty row and column, and a full column off zero."""
    kept = np.random.default_rng(1).random(X.shape) < 0.33
    kept[4], kept[:, 1], kept[:, 3] = False, True, False
    return np.where(kept, X + 5 * (np.arange(X.shape[1]) == 1), 0)


def text(n=1500, d=4000, words=20, seed=0):
    random = np.random.default_rng(seed)
    columns = (d * random.random(n * words) ** 3).astype(int)
    X = sp.csr_array((random.random(n * words), (np.arange(n).repeat(words), columns)), (n, d))
    return X, np.sign(X @ random.normal(size=d) + random.normal(size=n))


@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_agrees_with_cvxpy(name, intercept, monkeypatch):
    X, y, weights = sample(name, 30, 45)
    X, offset, loss = thinned(X), np.linspace(-0.5, 0.5, 30), LOSSES[name]
    options = {"weights": weights, "offset": offset, "intercept": intercept}
    for kind in je.L2Penalty, lambda l1: je.ElasticNetPenalty(l1, 0.01):
        reference = Reference(X, y, name, kind(0.03), weights, intercept, offset)
        for build, dtype in itertools.product(BUILDS, ("f8", "f4")):
            monkeypatch.setenv("JAXERM_KERNELS", build)
            A = X.astype(dtype)
            alone = je.fit(je.sparse(A), y, loss, kind(0.03), **options).check()
            path = je.sweep(A, y, loss, kind(np.geomspace(3, 0.03, 6)), **options).check()
            for fit in alone, last(path):
                assert fit.theta.dtype == dtype
                reference.check(fit, 1e-8 if dtype == "f8" else 1e-6)
        for steps in range(3):  # The gap holds far from the optimum too.
            with warnings.catch_warnings(action="ignore", category=je.ConvergenceWarning):
                early = je.fit(je.sparse(X), y, loss, kind(0.03), max_steps=steps, **options)
            assert early.steps <= steps and (steps or early.status == je.Status.MAX_STEPS)
            reference.check(early, 1e-8)


OTHERS = {
    "lasso": (je.L1Penalty(0.02), {}),
    "uneven ridge": (je.L2Penalty(np.array([0.1, 0.01, 1, 0.3, 0.02])), {}),
    "tight l2 ball": (je.L2Ball(0.4), {}),
    "slack l2 ball": (je.L2Ball(40.0), {}),
    "tight l1 ball": (je.L1Ball(0.5), {}),
    "slack l1 ball": (je.L1Ball(50.0), {}),
    "groups": (je.GroupL1Penalty(0.04, [2, 0, 1, 2, 0], [1.0, 2.0, 0.5]), {}),
    "positive ridge": (je.L2Penalty(0.02), {"lower": 0.0}),
    "boxed lasso": (je.L1Penalty(0.02), {"lower": [-1, -1, 0.1, 0.05, -1], "upper": 0.3}),
}
SMOOTH = "logistic", "huber", "squared_hinge", "tweedie", "softmax", "targets"
PAIRS = [*itertools.product(SMOOTH, OTHERS), *itertools.product(KINKED, list(OTHERS)[:4])]


@pytest.mark.parametrize(("name", "other"), PAIRS)
def test_each_regularizer_agrees_with_cvxpy(name, other):
    (name, loss, X, y, weights), (regularizer, bounds) = problem_of(name), OTHERS[other]
    X, options = thinned(X), {"weights": weights, "intercept": True, **bounds}
    reference = Reference(X, y, name, regularizer, weights, True, **bounds)
    for dtype in "f8", "f4":
        fit = je.fit(je.sparse(X.astype(dtype)), y, loss, regularizer, **options).check()
        reference.check(fit, 1e-8 if dtype == "f8" else 1e-6)
        if other in ("lasso", "groups", "tight l1 ball") and (loss.smooth or dtype == "f8"):
            assert_array_equal(fit.theta != 0, np.abs(reference.theta) > 1e-6)
    for steps in 0, 1, 3:
        with warnings.catch_warnings(action="ignore", category=je.ConvergenceWarning):
            early = je.fit(je.sparse(X), y, loss, regularizer, max_steps=steps, **options)
        reference.check(early, 1e-8)


def test_a_lasso_path_that_fills_the_rows_has_the_zeros_of_coordinate_descent():
    X, y, _ = sample("square", 40, 600)
    strengths = np.geomspace(1, 0.003, 25)
    wanted = lasso_path(X, y, alphas=strengths, tol=1e-13, max_iter=10**6)[1].T
    order = np.random.default_rng(0).permutation(25)
    path = je.sweep(X, y, "square", je.L1Penalty(strengths[order])).check()
    cold = je.fit(X, y, "square", je.L1Penalty(strengths[-1])).check()
    assert_allclose(path.theta, wanted[order], atol=1e-7)
    assert_array_equal(path.theta != 0, wanted[order] != 0)
    assert_array_equal(cold.theta != 0, wanted[-1] != 0)


@pytest.mark.parametrize("seed", range(6))
def test_groups_of_columns_on_unlike_scales(seed):
    random = np.random.default_rng(seed)
    X, y, _ = sample("square", 60, 200, seed)
    X, penalty = X * 10 ** random.uniform(-2, 2, 200), je.GroupL1Penalty(0.05, np.arange(200) % 50)
    dense = je.fit(X, y, "square", penalty, intercept=True).check()
    fit = je.fit(je.sparse(X), y, "square", penalty, intercept=True).check()
    assert abs(fit.objective - dense.objective) <= max(fit.gap, dense.gap)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_ridge_paths_and_repeated_strengths_do_not_drift(dtype):
    X, y, _ = sample("logistic", 50, 700)
    X = thinned(X).astype(dtype)
    for strengths in np.logspace(1, -5, 100), np.array([2, 1, 0.5, 0.25, 0.25, 0.25, 0.125]):
        for loss in "logistic", "square":
            path = je.sweep(X, y, loss, je.L2Penalty(strengths), intercept=True).check()
            alone = je.fit(X, y, loss, je.L2Penalty(strengths[-1]), intercept=True).check()
            assert abs(path.objective[-1] - alone.objective) <= max(path.gap[-1], alone.gap)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_a_weak_ridge_on_separable_wide_data(loss):
    X = np.random.default_rng(0).normal(size=(60, 2000))
    y = np.sign(X[:, 0])
    rotated = je.fit(np.linalg.qr(X.T).R.T, y, loss, je.L2Penalty(1e-3), intercept=True).check()
    fit = je.fit(X.astype("f4"), y, loss, je.L2Penalty(1e-3), intercept=True).check()
    assert float(fit.objective) == pytest.approx(float(rotated.objective), rel=1e-3)


def test_empty_columns_in_groups_and_far_columns_in_a_ball():
    X, y, _ = sample("gamma", 50, 600)
    holed, penalty = X * (np.arange(600) % 3 > 0), je.GroupL1Penalty(0.02, np.arange(600) // 3)
    wanted = Reference(holed, y, "square", penalty)
    wanted.check(je.fit(holed, y, "square", penalty).check(), 1e-8)
    near = je.fit(X, y, "gamma", je.L1Ball(0.4), intercept=True).check()
    X[:, np.argmax(np.abs(near.theta))] += 1e4
    far = je.fit(X, y, "gamma", je.L1Ball(0.4), intercept=True, tol=1e-8).check()
    assert abs(far.objective - near.objective) <= max(far.gap, near.gap)


@pytest.mark.slow
def test_groups_beyond_the_integers_of_float32_stay_apart():
    d = 2**24 + 2
    X = sp.csr_array((np.ones(2), [d - 2, d - 1], [0, 1, 2]), (2, d))
    fit = je.fit(X, [3.0, 5.0], "square", je.GroupL1Penalty(0.5)).check()
    assert_allclose(np.asarray(fit.theta)[-2:], [2, 4])


def test_scipy_matrices_are_read_as_they_are_and_left_alone(monkeypatch):
    X, y = text()
    wanted = LogisticRegression(C=1e3 / len(y), tol=1e-12, max_iter=1000).fit(X, y).coef_[0]
    wide = X.copy()
    wide.indices, wide.indptr = X.indices.astype("i8"), X.indptr.astype("i8")
    halves = (X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr)
    forms = [X, X.tocsc(), wide, sp.csr_matrix(X), X.tocoo(), sp.csr_array(halves, X.shape)]
    laid_out = je.sparse(X)
    monkeypatch.setattr("jaxerm._designs.pieces.Pieces.of", None)
    for form in [*forms, laid_out]:
        fit = je.fit(form, y, "logistic", je.L2Penalty(1e-3), intercept=True).check()
        assert_allclose(fit.theta, wanted, atol=1e-5)
    assert forms[-1].nnz == 2 * X.nnz


def test_the_gap_is_for_the_float64_entries_of_a_scipy_matrix():
    (X, y), lam = text(), np.float32(1e-3)
    with jax.enable_x64(False):
        fit = jax.device_get(je.fit(X, y, "square", je.L2Penalty(lam)).check())
    dual = np.linalg.solve((X @ X.T).toarray() / len(y) + float(lam) * np.eye(len(y)), y)
    theta = fit.theta.astype(float)
    reached = np.mean((X @ theta - y) ** 2) / 2 + float(lam) * (theta @ theta) / 2
    assert fit.theta.dtype == np.float32
    assert 0 < reached - float(lam) * (dual @ y) / len(y) / 2 <= fit.gap


@pytest.mark.parametrize("intercept", [False, True])
def test_dual_ascent_settles_a_support_vector_machine_on_text(intercept):
    (X, y), penalty = text(), je.L2Penalty(np.array([1e-2, 1e-3, 1e-4]))
    fits = je.sweep(X.astype("f4"), y, "hinge", penalty, intercept=intercept).check()
    # Strengths by feature leave the work to the method of multipliers.
    uneven = je.L2Penalty(1e-4, weights=np.ones(X.shape[1]))
    other = je.fit(X.astype("f4"), y, "hinge", uneven, intercept=intercept).check()
    assert fits.steps.max() <= 4 < other.steps
    assert abs(fits.objective[-1] - other.objective) <= max(fits.gap[-1], other.gap)


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_gap_is_true_in_exact_arithmetic(dtype):
    check_in_exact_arithmetic(dtype, 100)


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize("loss", cases.LOSSES)
@pytest.mark.parametrize(("intercept", "dtype"), [(True, "float32"), (False, "float64")])
def test_hostile_data_get_no_false_gap(loss, intercept, dtype):
    others = {"groups", "positive lasso", "l1 ball"} if loss in ("hinge", "absolute") else set()
    for regularizer in sorted(cases.REGULARIZERS.keys() - others - {"none"}):
        judge(cases.Case(loss, regularizer, (12, 16), intercept, "fit_batch", dtype))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_gives_the_answer_of_the_dense_solvers(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setenv("JAXERM_KERNELS", BUILDS[seed % len(BUILDS)])
    B, n, d = random.integers(1, 6), *(int(2 ** random.uniform(low, 7)) for low in (1, 0))
    X = random.normal(size=(n, d)) * (random.random((n, d)) < [0, 0.1, 0.5, 1][seed // 3])
    loss = ["square", "logistic", "hinge", "poisson"][seed % 4]
    penalty = [je.L2Penalty, je.L1Penalty, je.L2Ball][seed % 3](10 ** random.uniform(-2, 0, B))
    y = random.integers(2, size=(B, n)).astype(float)
    y[:, :2] = 0, 1
    dense = je.fit_batch(X, y, loss, penalty, intercept=True).check()
    found = [je.fit_batch(je.sparse(X), y, loss, penalty, intercept=True).check()]
    monkeypatch.setattr(native, "MOST_UNKNOWNS", 0)
    monkeypatch.setattr(native, "_MOST_FEATURES", 0)
    found.append(je.fit_batch([X] * B, y, loss, penalty, intercept=True).check())
    for fits in found:
        assert np.all(abs(fits.objective - dense.objective) <= np.maximum(fits.gap, dense.gap))


@pytest.mark.parametrize(
    ("loss", "kind"),
    [("logistic", je.L2Penalty), ("hinge", je.L2Penalty), ("square", je.L1Penalty)],
)
def test_the_bits_do_not_depend_on_the_threads(loss, kind, monkeypatch):
    (X, y), found = text(words=60), []
    for threads in 1, 2, 7:
        monkeypatch.setattr(Machine, "workers", lambda *_, threads=threads: threads)
        path = je.sweep(X, y, loss, kind(np.geomspace(1e-2, 2e-3, 4)), intercept=True)
        own = je.fit_batch(X, [y, -y, y], loss, kind(1e-2), intercept=True)
        found.append(jax.device_get((path.check(), own.check())))
    for other in found[1:]:
        jax.tree.map(assert_array_equal, found[0], other)


def test_statuses_starts_and_held_features():
    X, y, _ = sample("logistic", 30, 300)
    penalty = je.L1Penalty(0.05, weights=np.where(np.arange(300) < 3, np.inf, 1))
    fit = je.fit(X, y, "logistic", penalty, intercept=True).check()
    rest = je.fit(X[:, 3:], y, "logistic", je.L1Penalty(0.05), intercept=True)
    assert_allclose(fit.theta, np.append(np.zeros(3), rest.theta), atol=1e-9)
    assert je.fit(X, y, "logistic", penalty, intercept=True, init=fit).check().steps <= 1
    wild = je.fit(X, y, "logistic", penalty, intercept=True, init=np.full(300, 1e30)).check()
    assert_allclose(wild.theta, fit.theta, atol=1e-9)
    assert not je.fit(X, y, "logistic", je.L2Ball(0.0)).check().theta.any()
    assert je.fit(X, np.full(30, 0.1), "square", penalty, intercept=True).check().intercept == 0.1
    with pytest.warns(je.ConvergenceWarning):
        lacking = je.fit(X, np.ones(30), "logistic", penalty, intercept=True)
    assert lacking.status == je.Status.NO_MINIMIZER
    X[7, 200] = np.inf
    with pytest.raises(ValueError, match=r"X\[7, 200\] is inf"):
        je.fit(X, y, "logistic", penalty)
    S, labels = text()
    S.data[S.indptr[5]] = np.nan
    with pytest.raises(ValueError, match=rf"X\[5, {S.indices[S.indptr[5]]}\] is nan"):
        je.fit(S.tocsc(), labels, "logistic", je.L2Penalty(0.1))


@pytest.mark.slow
@pytest.mark.parametrize("members", [None, 3])
def test_xla_settles_what_the_kernels_leave_open(members, monkeypatch):
    X, y, _ = sample("logistic", 24, 300)
    X[3, 0] = 1e18 * y[3]
    lam = np.array([0.1, 0.01, 0.03]) if members else 0.01
    call = je.sweep if members else je.fit
    with pytest.warns(je.ConvergenceWarning):
        alone = call(X, y, "logistic", je.L1Penalty(lam))
    monkeypatch.delenv("JAXERM_ENGINE")
    fit = call(X, y, "logistic", je.L1Penalty(lam)).check()
    kept = np.arange(24) != 3  # That row costs nothing, for a tiny coefficient.
    rest = call(
        X[kept],
        y[kept],
        "logistic",
        je.L1Penalty(lam * 24 / 23),
        lower=-1e9 * np.sign(np.arange(300)),
    )
    assert_allclose(fit.objective, rest.check().objective * 23 / 24, rtol=1e-8)
    assert np.all(alone.objective - fit.objective <= alone.gap)


def test_jit_takes_a_sparse_matrix_and_marks_bad_members():
    X, y, _ = sample("logistic", 40, 30)
    X, strengths = je.sparse(thinned(X)), np.array([0.1, -1, 0.01, 0])
    fits = jax.jit(jax.vmap(lambda X, lam: je.fit(X, y, "hinge", je.L2Penalty(lam)), (None, 0)))
    found = fits(X, strengths)
    assert found.status[1] == je.Status.INVALID_INPUT and np.isnan(found.theta[1]).all()
    assert found.converged[3] == (found.objective[3] == 0) and found.gap[3] >= found.objective[3]
    wanted = je.sweep(X, y, "hinge", je.L2Penalty(strengths[::2])).check()
    assert_array_equal(found.theta[::2], wanted.theta)


def test_fitting_compiles_nothing(compiled):
    (X, y), (A, b, _) = text(), sample("square", 20, 700)
    compiled()
    je.sweep(X, y, "logistic", je.L1Penalty([0.01, 0.003]), intercept=True).check()
    je.fit(je.sparse(X), y, "hinge", je.L2Penalty(0.01)).check()
    je.fit(A, b, "square", je.ElasticNetPenalty(0.1, 0.1)).check()
    assert compiled() == []


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("logistic", "lasso"),
        ("huber", "boxed lasso"),
        ("tweedie", "positive ridge"),
        ("softmax", "groups"),
        ("targets", "uneven ridge"),
    ],
)
def test_derivatives_on_the_support_agree_with_differences(name, other):
    (_, loss, X, y, weights), (regularizer, bounds) = problem_of(name), OTHERS[other]
    A = je.sparse(thinned(X))

    def result(t):
        moved = jax.tree.map(lambda a: a * (1 + t), (loss, regularizer))
        options = {k: np.asarray(bound, float) * (1 + t) for k, bound in bounds.items()}
        options |= {"weights": weights * (1 + t * X[:, 0]), "tol": 1e-13, "intercept": True}
        fit = je.fit(A, y, *moved, **options)
        return (fit.theta**3).sum() + (fit.intercept**2).sum() + fit.objective

    with warnings.catch_warnings(action="ignore", category=je.ConvergenceWarning):
        wanted = difference(result, 0.0, 1e-4)
    assert jax.jit(jax.grad(result))(0.0) == pytest.approx(wanted, rel=1e-4)


def test_the_derivative_of_a_wide_lasso_is_that_of_its_support_or_nan():
    X, y, _ = sample("square", 30, 400)

    def moved(X):
        return jax.jvp(lambda lam: je.fit(X, y, "square", je.L1Penalty(lam)), (0.05,), (1.0,))

    fit, change = moved(X)
    S, wanted = np.flatnonzero(fit.theta), np.zeros(400)
    wanted[S] = -np.linalg.solve(X[:, S].T @ X[:, S] / 30, np.sign(fit.theta[S]))
    assert_allclose(change.theta, wanted, rtol=1e-6)
    X[:, np.argmin(np.abs(fit.theta))] = X[:, S[0]]  # Now the minimiser is not unique.
    with pytest.warns(je.ConvergenceWarning):
        fit, change = moved(X)
    assert fit.status == je.Status.NO_DERIVATIVE and np.isnan(change.theta).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"indices": [0, 1, 4]},
        {"indices": [0, -1, 2]},
        {"indices": [0, 1]},
        {"starts": [0, 1, 2, 3, 3, 4]},
        {"starts": [-1, 1, 2, 3, 3, 3]},
        {"starts": [0, 1, 2, 3]},
        {"places": [4]},
        {"places": [0, 3]},
    ],
)
def test_the_boundary_refuses_bad_indices(changes):
    def run(**changes):
        parts = {"indices": [0, 1, 2], "starts": [0, 1, 2, 3, 3, 3], "places": [3]} | changes
        arrays = {name: np.array([[part]]) for name, part in parts.items()}
        arrays |= {"X": np.zeros((1, 5, 1)), "entries": np.ones((1, 1, 3))}
        return run_ridge(settings=SETTINGS._replace(input=_native.Input.SPARSE_ROWS), **arrays)

    assert run()["coefficients"].ravel() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 0, 0])
    with pytest.raises(RuntimeError):
        run(**changes)
