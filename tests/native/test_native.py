"""The native engine alone: against cvxpy, against exact arithmetic, and as a guest in a process."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import jax
import numpy as np
import oracles
import pytest
from hostile import cases
from hostile.trials import judge_fits, solved
from numpy.testing import assert_allclose, assert_array_equal
from oracles import CONVEX_LOSSES, LOG_LINKS, Reference, difference, sample
from sklearn.datasets import load_digits

import jaxerm as je
from jaxerm import _native
from jaxerm._native.library import INSTRUCTION_SETS
from jaxerm._runtime.machine import Machine

LOSSES, RIDGE = CONVEX_LOSSES | LOG_LINKS, je.L2Penalty(0.03)
X, Y, WEIGHTS = sample()
BEST = _native.kernels()
BUILDS = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(BEST.instruction_set) + 1] if BEST else []
pytestmark = pytest.mark.skipif(BEST is None, reason="the kernels were not built")


@pytest.fixture(autouse=True)
def _native_alone(monkeypatch):
    monkeypatch.setenv("JAXERM_ENGINE", "native")


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    monkeypatch.setenv("JAXERM_KERNELS", request.param)
    assert _native.kernels().instruction_set == request.param


def last(fits):
    return jax.device_get(fits).member(-1)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_in_each_layout_agrees_with_cvxpy(name, intercept, monkeypatch):
    X, y, weights = sample(name)
    offset, factors = np.linspace(-0.5, 0.5, 40), np.array([1, 2, 0.5, 1, 3])
    reference = Reference(X, y, name, je.L2Penalty(0.03 * factors), weights, intercept, offset)
    options = {"weights": weights, "offset": offset, "intercept": intercept}
    one, many = (je.L2Penalty(lam, weights=factors) for lam in (0.03, np.geomspace(3, 0.03, 11)))
    for build in BUILDS:
        monkeypatch.setenv("JAXERM_KERNELS", build)
        for dtype, rounding in (("f8", 1e-9), ("f4", 1e-6)):
            A, loss = X.astype(dtype), LOSSES[name]
            alone = je.fit(A, y, loss, one, **options).check()
            shared = last(je.sweep(A, y, loss, many, **options).check())
            own = last(je.fit_batch([2 * A] * 10 + [A], y, loss, many, **options).check())
            for fit in alone, shared, own:
                assert fit.theta.dtype == dtype
                reference.check(fit, rounding)
        for steps in range(3):  # The gap holds far from the optimum too.
            with pytest.warns(je.ConvergenceWarning):
                early = je.fit(X, y, loss, one, max_steps=steps * (not loss.quadratic), **options)
            assert early.status == je.Status.MAX_STEPS
            reference.check(early, 1e-9)


@pytest.mark.parametrize("d", [8, 60])
@pytest.mark.parametrize("name", [name for name, loss in LOSSES.items() if loss.smooth])
def test_an_l1_term_agrees_with_cvxpy_and_gives_exact_zeros(name, d, monkeypatch):
    X, y, weights = sample(name, d=d)
    options, path = {"weights": weights, "intercept": d == 8}, np.geomspace(3, 0.08, 11)
    for kind in je.L1Penalty, lambda l1: je.ElasticNetPenalty(l1, 0.05):
        reference = Reference(X, y, name, kind(0.08), **options)
        for build, dtype in itertools.product(BUILDS, ("f8", "f4")):
            monkeypatch.setenv("JAXERM_KERNELS", build)
            A, loss = X.astype(dtype), LOSSES[name]
            alone = je.fit(A, y, loss, kind(0.08), **options).check()
            shared = last(je.sweep(A, y, loss, kind(path), **options).check())
            own = last(je.fit_batch([2 * A] * 10 + [A], y, loss, kind(path), **options).check())
            for fit in alone, shared, own:
                reference.check(fit, 1e-9 if dtype == "f8" else 1e-6)
                assert_array_equal(fit.theta != 0, np.abs(reference.theta) > 1e-6)
        with pytest.warns(je.ConvergenceWarning):
            reference.check(je.fit(X, y, loss, kind(0.08), max_steps=0, **options), 1e-9)


OTHERS = {
    "none": (None, {}),
    "tight l2 ball": (je.L2Ball(0.4), {}),
    "slack l2 ball": (je.L2Ball(40.0), {}),
    "tight l1 ball": (je.L1Ball(0.5), {}),
    "slack l1 ball": (je.L1Ball(50.0), {}),
    "lasso": (je.L1Penalty(0.05), {}),
    "elastic net": (je.ElasticNetPenalty(0.05, 0.02), {}),
    "groups": (je.GroupL1Penalty(0.1, [0, 0, 1, 2, 1], [1.0, 2.0, 0.0]), {}),
    "positive groups": (je.GroupL1Penalty(0.05, [0, 0, 1, 2, 1]), {"lower": 0.0}),
    "boxed groups": (
        je.GroupL1Penalty(0.03, [0, 0, 1, 2, 1], [1.0, 2.0, 0.0]),
        {"lower": [-1, -0.02, 0.1, -0.05, -1], "upper": 0.2},
    ),
    "positive": (None, {"lower": 0.0}),
    "boxed lasso": (je.L1Penalty(0.02), {"lower": [-1, -1, 0.1, -0.05, -1], "upper": 0.3}),
}
KINKED = "hinge", "pinball", "epsilon_insensitive"
PAIRS = [
    (name, other)
    for name in ("logistic", "huber", "squared_hinge", "tweedie", "softmax", "targets", *KINKED)
    for other in OTHERS
    if name not in KINKED or not ("groups" in other or OTHERS[other][1])
]


def problem_of(name):
    """Return the loss's name, the loss, and a sample. "targets" is Huber's loss on a matrix y."""
    own = "huber" if name == "targets" else name
    return own, oracles.LOSSES[own], *sample(own, columns=3 if name == "targets" else None)


@pytest.mark.parametrize(("name", "other"), PAIRS)
def test_each_regularizer_agrees_with_cvxpy(name, other, monkeypatch):
    (name, loss, X, y, weights), (regularizer, bounds) = problem_of(name), OTHERS[other]
    reference = Reference(X, y, name, regularizer, weights, True, **bounds)
    options = {"intercept": True, **bounds}
    many = np.stack([weights + 1] * 10 + [weights])
    for build, dtype in itertools.product(BUILDS, ("f8", "f4")):
        monkeypatch.setenv("JAXERM_KERNELS", build)
        A, ys = X.astype(dtype), np.stack([y] * 11)
        alone = je.fit(A, y, loss, regularizer, weights=weights, **options)
        shared = je.sweep(A, y, loss, regularizer, weights=many, **options)
        own = je.fit_batch([A] * 11, ys, loss, regularizer, weights=many, **options)
        for fit in alone.check(), last(shared.check()), last(own.check()):
            reference.check(fit, 1e-8 if dtype == "f8" else 1e-6)
            if other in ("lasso", "elastic net", "groups", "tight l1 ball"):
                assert_array_equal(fit.theta != 0, np.abs(reference.theta) > 1e-6)
    for steps in 0, 1, 3:  # The gap holds far from the optimum too.
        with warnings.catch_warnings(action="ignore", category=je.ConvergenceWarning):
            early = je.fit(X, y, loss, regularizer, weights=weights, max_steps=steps, **options)
        reference.check(early, 1e-8)


@pytest.mark.parametrize("regularizer", [je.L2Penalty, lambda lam: je.L2Ball(0.1 / lam)])
@pytest.mark.parametrize("name", ["logistic", "softmax", "squared_hinge"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "one-hot"])
def test_a_large_path_meets_the_optimality_conditions(name, sparse, regularizer, build):
    X, y, weights = sample(name, n=1500, d=48)
    X = 1.0 * (X > 2) if sparse else X
    lams, loss = np.geomspace(1, 0.01, 19), oracles.LOSSES[name]
    path = je.sweep(X, y, loss, regularizer(lams), weights=weights, intercept=True).check()
    theta, b = np.asarray(path.theta[-1]), np.asarray(path.intercept[-1])
    slopes = np.asarray(loss.derivative(y, X @ theta + b)).T * weights / weights.sum()
    gradient = (slopes @ X).T
    lam = lams[-1] if regularizer is je.L2Penalty else -np.sum(gradient * theta) / np.sum(theta**2)
    assert_allclose(slopes.sum(-1), 0, atol=1e-5)
    assert_allclose(gradient, -lam * theta, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e4, 1e12])
@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson", "square", "huber", "hinge"])
def test_products_in_float32_leave_the_gaps_true_and_sharp(name, scale, build):
    """A long path takes most of its passes in float32, or for least squares none at all."""
    X, y, weights = sample(name, n=700, d=41)
    A, loss = np.float32(scale * (X + 3)), oracles.LOSSES[name]
    strengths = np.float32(np.geomspace(1, 1e-3, 80))
    kinds = [je.L2Penalty(scale**2 * strengths), je.L1Penalty(scale * strengths / 10)]
    for penalty, intercept in zip(kinds, (True, False), strict=True):
        options = {"weights": np.float32(weights), "intercept": intercept}
        path = je.sweep(A, y, loss, penalty, **options).check()
        close = je.sweep(np.float64(A), np.float32(y), loss, penalty, **options)
        reached = je.sweep(
            np.float64(A), np.float32(y), loss, penalty, init=path, tol=1, max_steps=0, **options
        )
        highest = np.maximum(reached.objective, path.objective)
        assert np.all(highest - close.objective <= path.gap + 1e-7 * highest)
        assert np.all(path.gap <= (2e-5 if loss.smooth else 2e-4) * path.objective)


@pytest.mark.slow
@pytest.mark.parametrize("other", ["elastic net", "tight l2 ball", "boxed groups", "none"])
@pytest.mark.parametrize("name", ["logistic", "softmax", "tweedie", "pinball"])
def test_the_xla_certificate_confirms_each_gap(name, other):
    (_, loss, X, y, weights), (regularizer, bounds) = problem_of(name), OTHERS[other]
    options = {"weights": weights, **(bounds if loss.smooth else {})}
    regularizer = je.L1Ball(0.5) if bounds and not loss.smooth else regularizer
    for steps in 1, 3, 100:
        with warnings.catch_warnings(action="ignore", category=je.ConvergenceWarning):
            fit = je.fit(X, y, loss, regularizer, intercept=True, max_steps=steps, **options)
        assert je.duality_gap(fit, X, y, loss, regularizer, **options) <= fit.gap + 1e-7


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_collinear_columns_give_the_shortest_minimiser(dtype, build):
    random = np.random.default_rng(13)
    features = np.maximum(random.normal(size=(40, 8)) @ random.normal(size=(8, 160)), 0)
    wide = np.c_[features - features.mean(0), np.zeros(40)]
    tall = np.c_[X, X[:, 0] + X[:, 1], np.eye(4)[np.arange(40) % 4], np.full(40, 0.3)]
    y = X[:, 0] + random.normal(size=40)
    for A, intercept in (wide, False), (wide, True), (tall, False), (tall, True):
        fit = je.fit(A.astype(dtype), y, "square", intercept=intercept).check()
        wanted = np.linalg.lstsq(A - intercept * A.mean(0), y, rcond=1e-10)[0]
        assert_allclose(fit.theta, wanted, atol=2e-5 if dtype == "f4" else 1e-10)


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.parametrize("code", [1e8, 1e12, 1e20, 1e30])
def test_codes_for_missing_values_do_not_hide_their_rows(code):
    """The other columns of a wide design fit every row, so the optimum is zero."""
    random = np.random.default_rng(0)
    A, y = random.normal(size=(24, 48)), random.normal(size=24)
    A[[3, 5, 9], :2] = -code
    for dtype in "f4", "f8":
        fit = je.fit(A.astype(dtype), y, "square")
        assert fit.objective <= fit.gap
        assert code > 1e12 or fit.converged
        if code < 1e12 and dtype == "f8":  # θ₀ + θ₁ is free to fit the mean of the three rows.
            B = np.where(-code == A, 0, A)
            B[[3, 5, 9]] -= B[[3, 5, 9]].mean(0)
            B[:, :2] -= B[:, :2].mean(1, keepdims=True)
            shortest = np.linalg.lstsq(
                B, y - np.isin(np.arange(24), [3, 5, 9]) * y[[3, 5, 9]].mean()
            )
            assert_allclose(fit.theta, shortest[0], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_raw_tables_do_not_stall(seed):
    """Rare categories, and columns whose scales differ by a factor of a billion."""
    random = np.random.default_rng(seed)
    levels = np.minimum(random.geometric(0.4, size=(400, 5)), 9) - 1
    numbers = random.lognormal(size=(400, 10)) * np.logspace(-2, 7, 10)
    A = np.c_[np.eye(9)[levels].reshape(400, -1), numbers].astype("f4")
    y = np.where(levels[:, 0] - levels[:, 1] + random.normal(size=400) > 0.5, 1, -1)
    partly_free = je.L1Penalty(1e-3 * random.random(55) * (random.random(55) > 0.3))
    regularizers = None, partly_free, je.L1Ball(1.0), je.L1Ball(100.0), je.L2Ball(100.0)
    pairs = [*itertools.product(["hinge", "squared_hinge", "square"], regularizers)]
    pairs += [(je.losses.SmoothedHinge(0.5), partly_free)]  # It has no curvature at the start.
    for (loss, regularizer), intercept in itertools.product(pairs, [False, True]):
        assert je.fit(A, y, loss, regularizer, intercept=intercept).converged


def test_nearly_collinear_columns_are_told_apart():
    """Wampler's polynomial, whose coefficients are all one."""
    powers = np.arange(21.0)[:, None] ** np.arange(1, 8)
    fit = je.fit(powers, 1 + powers.sum(1), "square", intercept=True).check()
    assert_allclose(np.append(fit.theta, fit.intercept), 1, rtol=1e-5)


def test_separable_data_are_flagged(build):
    level = np.eye(3)[np.arange(40) % 3]
    A, zeros = np.c_[X, level[:, :2]], level[:, 2] == 1
    for loss, y in [
        ("logistic", X[:, 0] > 0),
        ("logistic", (Y > 0) | zeros),
        ("poisson", np.where(zeros, 0, 1.0 + (Y > 0))),
        ("softmax", np.where(zeros, 0, np.arange(40) // 3 % 3)),
    ]:
        with pytest.warns(je.ConvergenceWarning, match="no minimiser"):
            assert je.fit(A, y, loss, intercept=True).status == je.Status.NO_MINIMIZER
    assert je.fit(A, (Y > 0) | zeros, "squared_hinge", intercept=True).converged
    assert je.fit(X, X[:, 0] > 0, "hinge").check().objective == 0


def test_each_target_meets_tol_by_itself():
    X, y, _ = sample("square", columns=2)
    y, penalty = (y * [1e4, 1e-2]).astype("f4"), je.L1Penalty(2e-3)
    both = je.fit(X.astype("f4"), y, "square", penalty).check()
    assert_allclose(both.theta[:, 1], Reference(X, y[:, 1], "square", penalty).theta, atol=1e-7)


def test_the_gap_is_true_for_float64_arrays_without_x64():
    random = np.random.default_rng(0)
    start, seconds = 1.7e9 + random.uniform(0, 3e7, 500), random.uniform(0, 60, 500)
    X, y = np.c_[start, start + seconds], seconds / 60 + 0.01 * random.normal(size=500)
    X = (X - X.mean(0)) / X.std()
    least = np.linalg.lstsq(np.c_[X, np.ones(500)], y, rcond=1e-14)[1][0] / 1000
    with jax.enable_x64(False), warnings.catch_warnings(action="ignore"):
        fit = jax.device_get(je.fit(X, y, "square", intercept=True))
    reached = np.mean((X @ fit.theta.astype(float) + fit.intercept - y) ** 2) / 2
    assert fit.theta.dtype == np.float32 and reached - least <= fit.gap * (1 + 1e-6)
    assert reached < 1.01 * least or not fit.converged


def exact_ridge_excess(X, y, lam, theta, intercept):
    """Return F(θ, b) - min F for two features, in rational arithmetic."""
    rational = np.vectorize(lambda a: Fraction(float(a)), otypes=[object])
    X, y, lam, theta, b, n = *map(rational, (X, y, lam, theta, intercept)), len(y)
    Z, t = X - X.sum(0) / n, y - y.sum() / n
    (p, q), (_, r) = Z.T @ Z / n + lam * np.eye(2, dtype=int)
    g = Z.T @ t / n
    best = np.array([r * g[0] - q * g[1], p * g[1] - q * g[0]]) / (p * r - q * q)
    residual = X @ theta + b - y
    return residual @ residual / n / 2 + lam * (theta @ theta) / 2 - (t @ t / n - g @ best) / 2


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_gap_is_true_in_exact_arithmetic(dtype, build):
    check_in_exact_arithmetic(dtype, 60)


def check_in_exact_arithmetic(dtype, trials):
    random, converged = np.random.default_rng(0), 0
    for _ in range(trials):
        Z = random.normal(size=(12, 2)) @ [[1, 1], [0, 10.0 ** -random.integers(9)]]
        X = (Z * 10.0 ** random.integers(-6, 7, 2) + 10.0 ** random.integers(-3, 9)).astype(dtype)
        y = Z[:, 0] + 10.0 ** -random.integers(9) * random.normal(size=12)
        y = (y + 10.0 ** random.integers(-3, 6)).astype(dtype)
        lam = np.dtype(dtype).type(10.0 ** -random.integers(16))
        fit = je.fit(X, y, "square", je.L2Penalty(lam), intercept=True)
        excess = exact_ridge_excess(X, y, lam, fit.theta, fit.intercept)
        assert np.isinf(fit.gap) or 0 <= excess <= Fraction(float(fit.gap))
        converged += bool(fit.converged)
        assert not fit.converged or fit.gap <= 1.01e-3 * fit.objective
    assert converged > 10  # Float32 cannot hold most of these answers.


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.parametrize("loss", cases.LOSSES)
@pytest.mark.parametrize(
    "setting",
    [(cases.TALL, True, "sweep", "float32"), ((12, 16), False, "fit_batch", "float64")],
    ids=["tall", "wide"],
)
def test_hostile_data_get_no_false_gap(loss, setting):
    others = {"groups", "positive lasso"} if loss in ("hinge", "absolute") else set()
    others |= {"none"} if setting[2] == "sweep" else set()
    for regularizer in sorted(cases.REGULARIZERS.keys() - others):
        judge(cases.Case(loss, regularizer, *setting))


def judge(case):
    families, given = cases.draw(case, 72, seed=0)
    # Any point bounds the optimum from above, once its objective is summed exactly.
    points = [jax.device_get(case.fit(*each.astype("f8"))) for each in (given, given.tamed())]
    inside = ((cases.into_domain(case, given.astype("f8"), a.theta), a.intercept) for a in points)
    least = np.min([cases.objectives(case, given, *point) for point in inside], 0)
    verdicts = judge_fits(case, given, solved(case, given), least)
    assert not (verdicts["false gap"] | verdicts["false convergence"]).any()
    assert not verdicts["failed"][families == "ordinary"].any()


@pytest.mark.parametrize("loss", ["squared_hinge", je.losses.SmoothedHinge(0.1), "hinge"], ids=str)
def test_a_weak_penalty_on_separable_digits(loss):
    images, digits = load_digits(n_class=2, return_X_y=True)
    je.sweep(images, digits, loss, je.L2Penalty(np.logspace(1, -6, 8)), intercept=True).check()


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_memory_order_gives_the_answer_of_a_plain_fit(seed, build):
    random = np.random.default_rng(seed)
    B, n, d = (
        random.integers(1, 20),
        int(2 ** random.uniform(1, 10)),
        int(2 ** random.uniform(0, 6)),
    )
    loss = ["square", "logistic", "hinge", "poisson"][seed % 4]
    X = random.normal(size=(d, 2 * n, B)).T[:, ::-2] / np.sqrt(d)
    X, y = X if seed % 3 else X[0], np.resize([0.0, 1.0], (B, n))
    y = y if n % 2 == 0 else random.permuted(y, axis=1)
    lams = 10 ** random.uniform(-3, 0, B)
    fits = jax.device_get(je.fit_batch(X, y, loss, je.L2Penalty(lams), intercept=True).check())
    for k in range(0, B, 3):
        own = np.ascontiguousarray(X[k] if X.ndim == 3 else X)
        alone = je.fit(own, y[k], loss, je.L2Penalty(lams[k]), intercept=True).check()
        assert abs(alone.objective - fits.objective[k]) <= max(alone.gap, fits.gap[k])


def large(loss="logistic", lams=(0.1, 0.01), **options):
    X, y, _ = sample("logistic", n=6000, d=50)
    return jax.device_get(je.sweep(X, y, loss, je.L2Penalty(lams), intercept=True, **options))


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize("members", [1, 19])
def test_the_bits_do_not_depend_on_the_threads(loss, members, monkeypatch):
    found = []
    for threads in 1, 2, 7:
        monkeypatch.setattr(Machine, "workers", lambda *_, threads=threads: threads)
        found.append(large(loss, np.geomspace(1e-3, 1, members)).check())
    for other in found[1:]:
        jax.tree.map(assert_array_equal, found[0], other)


def test_a_loss_that_is_flat_in_the_intercept():
    X, y, _ = sample("huber")
    reference = Reference(X, 1e3 * y, "huber", RIDGE, None, True)
    reference.check(je.fit(X, 1e3 * y, LOSSES["huber"], RIDGE, intercept=True).check(), 1e-7)


def test_a_column_whose_norm_overflows_is_not_invalid():
    with pytest.warns(je.ConvergenceWarning, match="stalled"):
        assert je.fit(1e155 * X, Y, "square", RIDGE, intercept=True).gap > 0


def test_a_member_does_not_depend_on_its_neighbours():
    designs = np.random.default_rng(0).normal(size=(9, *X.shape))
    spoiled = designs * np.where(np.arange(9) == 4, 1, 1e3)[:, None, None]
    spoiled[3, 0, 0] = np.nan

    def theta(designs):
        return je.fit_batch(designs, Y, "logistic", RIDGE).theta

    with pytest.warns(je.ConvergenceWarning, match=r"\(3\) had invalid input"):
        found = jax.vjp(lambda designs: theta(designs)[4], spoiled)[0]
    assert_allclose(found, theta(designs)[4], atol=1e-5)
    assert_array_equal(theta(np.nan_to_num(spoiled))[4], theta(designs)[4])


def test_a_nearby_start_takes_a_step_and_a_wild_one_is_dropped():
    X, y, _ = sample("poisson")
    whole = je.fit(X, y, "poisson", RIDGE, intercept=True)
    nudged = je.fit(X, y + 1e-7, "poisson", RIDGE, intercept=True, init=whole)
    assert nudged.steps == 1 and nudged.intercept > whole.intercept
    wild = je.fit(X, y, "poisson", RIDGE, intercept=True, init=np.full(5, 1e4)).check()
    assert_allclose(wild.theta, whole.theta, atol=1e-5)


def test_a_missing_class_and_a_bad_entry_are_named():
    with pytest.warns(je.ConvergenceWarning, match="a class has no rows"):
        fit = je.fit(X, Y, "logistic", RIDGE, weights=Y > 0, intercept=True)
    assert fit.status == je.Status.NO_MINIMIZER and fit.objective <= fit.gap
    with pytest.raises(ValueError, match=r"X\[0, 0\] is inf"):
        je.fit(np.where(X[0, 0] == X, np.inf, X), Y, "hinge", RIDGE, weights=np.arange(40))


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("logistic", "none"),
        ("logistic", "tight l1 ball"),
        ("huber", "boxed lasso"),
        ("tweedie", "groups"),
        ("logistic", "boxed groups"),
        ("softmax", "none"),
        ("softmax", "tight l2 ball"),
        ("targets", "elastic net"),
        ("hinge", "tight l2 ball"),
        ("pinball", "elastic net"),
        ("epsilon_insensitive", "tight l1 ball"),
    ],
)
def test_derivatives_agree_with_differences(name, other):
    (_, loss, X, y, weights), (regularizer, bounds) = problem_of(name), OTHERS[other]
    change = np.random.default_rng(0).normal(size=X.shape)

    def result(t):
        moved = jax.tree.map(lambda a: a * (1 + t), (loss, regularizer))
        options = {k: np.asarray(bound, float) * (1 + t) for k, bound in bounds.items()}
        options |= {"weights": weights * (1 + t * X[:, 0]), "tol": 1e-13, "intercept": True}
        fit = je.fit(X + t * change, y, *moved, **options)
        return (fit.theta**3).sum() + (fit.intercept**2).sum() + fit.objective

    with warnings.catch_warnings(action="ignore", category=je.ConvergenceWarning):
        wanted = difference(result, 0.0, 1e-4)
    assert jax.jit(jax.grad(result))(0.0) == pytest.approx(wanted, rel=1e-4)


def test_a_solution_that_is_locally_constant_has_no_derivative_in_the_weights():
    """With a rare class the best classifier is a constant, and many rows lie on the kink."""
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 3))
    y = X[:, 0] / 2 + random.logistic(size=200) > 1.5

    def coefficients(weight):
        weights = jax.numpy.where(y, weight, 1)
        fit = je.fit(X, y, "hinge", je.L2Penalty(0.01), weights=weights, intercept=True)
        return jax.numpy.append(fit.theta, fit.intercept)

    value, rate = jax.jit(lambda weight: jax.jvp(coefficients, (weight,), (1.0,)))(1.0)
    assert_allclose(value, [0, 0, 0, -1], atol=1e-9)
    assert_allclose(rate, 0, atol=1e-9)


def test_derivatives_of_the_objective_at_zero_and_between_bounds_that_meet():
    def separable(offset):
        return je.fit(X, X[:, 0] > 0.3, "hinge", offset=offset, intercept=True).objective

    def capped(upper):
        return je.fit(X, Y, "square", lower=0.0, upper=upper).objective

    assert_array_equal(jax.jit(jax.grad(separable))(np.zeros(40)), 0)
    assert jax.jit(jax.grad(capped))(0.0) == pytest.approx(-np.maximum(X.T @ Y / 40, 0).sum())


def test_free_features_beside_dependent_columns_and_bounds():
    A = np.c_[X, np.eye(4)[np.arange(40) % 4]]
    groups = je.GroupL1Penalty(0.01, [0, 1, 2, 3, 4, 5, 5, 5, 5], [0.0, 1, 1, 1, 1, 1])
    reference = Reference(A, Y, "logistic", groups, None, True)
    reference.check(je.fit(A, Y, "logistic", groups, intercept=True).check(), 1e-9)
    penalty, lower = je.L1Penalty(0.1, weights=[0, 1.0]), [-np.inf, 0.25]
    with pytest.warns(je.ConvergenceWarning, match="no minimiser"):
        je.fit(X[:, :2], X[:, 0] > 0, "logistic", penalty, lower=lower)


def test_second_derivatives_and_nested_batches_make_one_kind_of_call():
    def size(lam, y):
        return (je.fit(X, y, "square", je.L2Penalty(lam)).theta ** 2).sum()

    def closed(lam, y):
        return (jax.numpy.linalg.solve(X.T @ X / 40 + lam * np.eye(5), X.T @ y / 40) ** 2).sum()

    def table(function):
        each = jax.vmap(jax.hessian(function, (0, 1)), (0, None))
        return jax.jit(jax.vmap(each, (None, 0)))(np.array([0.1, 1.0, 3.0]), np.stack([Y, X[:, 0]]))

    jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-10), table(size), table(closed))


def test_jit_gives_the_bits_of_an_eager_call_and_marks_bad_members():
    def path(lams):
        return je.sweep(X, Y, "hinge", je.L1Penalty(lams), intercept=True)

    lams = np.geomspace(1, 0.01, 11)
    jax.tree.map(assert_array_equal, jax.jit(path)(lams), path(lams))
    spoiled = jax.jit(path)(np.append(lams, [-1, np.nan]))
    assert_array_equal(spoiled.theta[:11], path(lams).theta)
    assert spoiled.status[11:].tolist() == [je.Status.INVALID_INPUT] * 2
    assert np.isnan(spoiled.theta[11:]).all()


@pytest.mark.slow
def test_a_program_for_another_platform_or_for_export_takes_the_xla_engine(monkeypatch):
    monkeypatch.delenv("JAXERM_ENGINE")
    slope = jax.jit(jax.grad(lambda lam: je.fit(X, Y, "logistic", je.L2Penalty(lam)).theta[0]))
    traced = slope.trace(0.1)
    assert "@jaxerm_" in traced.lower().as_text()
    assert "@jaxerm_" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert jax.export.export(slope)(0.1).call(0.1) == pytest.approx(float(slope(0.1)), rel=1e-6)


def test_fitting_compiles_nothing(compiled):
    X, y, _ = sample(n=43, d=7)
    je.fit(X, y, "logistic", RIDGE, intercept=True).check()
    je.sweep(X, y, "hinge", je.L2Penalty([1.0, 0.1])).check()
    je.estimators.ERMClassifier().fit(X, y).predict(X)
    assert compiled() == []


@pytest.mark.parametrize(
    ("shape", "draws", "memory"),
    [((3001, 5), 100, 2**15), ((2500, 37), 512, None), ((900, 1), 64, None), ((40, 3), 500, None)],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_any_shape_gives_the_rademacher_draws_of_xla(shape, draws, memory, dtype, monkeypatch):
    X, key = np.random.default_rng(0).uniform(size=shape).astype(dtype), jax.random.key(3)
    ball = je.L1Ball(2.0) if shape[1] == 37 else je.LpBall(1.5, 2.0)

    def estimate():
        return je.rademacher(key, je.classes.Linear(ball), X, draws=draws, memory=memory)

    with monkeypatch.context() as patch:
        patch.setenv("JAXERM_ENGINE", "xla")
        wanted = estimate()
    assert wanted.signs == ("hadamard" if len(X) > 40 else "independent")
    monkeypatch.setattr("jaxerm._complexity._empirical._estimate_at_once", None)
    for build in BUILDS:
        monkeypatch.setenv("JAXERM_KERNELS", build)
        found = estimate()
        assert found.value.dtype == dtype
        rtol = 1e-4 if dtype == "f4" else 1e-10
        jax.tree.map(lambda a, b, rtol=rtol: assert_allclose(a, b, rtol=rtol), found, wanted)


def test_a_ridge_that_is_lost_to_rounding():
    found = je.sweep(X, Y, "square", je.L2Penalty([1.0, 1e-60, 0.1])).check()
    assert_allclose(found.theta[1], np.linalg.lstsq(X, Y)[0])
    assert_allclose(found.theta[2], np.linalg.solve(X.T @ X + 4 * np.eye(5), X.T @ Y))


class Tilted(je.losses.Square):
    def phi(self, u):
        return super().phi(u - 1)


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ((X, Y, Tilted(), RIDGE), {}, "no kernel for Tilted"),
        ((X, Y, "square", je.LpBall(3, 1.0)), {}, "no kernel for LpBall"),
        ((je.sparse(X), Y, "square", None), {}, "X is sparse, and a feature may have no penalty"),
        ((np.ones((40, 300)), Y, "square", je.L2Penalty(0.0)), {}, "many coefficients, and a"),
        ((je.sparse(X), Y, "hinge", je.L1Ball(1.0)), {}, "a loss with kinks is in an L1Ball"),
        ((je.sparse(X), Y, "square", je.GroupL1Penalty(1.0)), {"lower": 0}, "groups have bounds"),
        ((X, Y, "square", RIDGE), {"history": True}, "no history"),
    ],
)
def test_what_it_cannot_serve_is_explained(arguments, options, reason, monkeypatch):
    with pytest.raises(ValueError, match=f"cannot serve this call, because .*{reason}"):
        je.fit(*arguments, **options)
    monkeypatch.delenv("JAXERM_ENGINE")
    assert reason in je.explain(*arguments, **options)
    assert "engine         native" in je.explain(X, Y, "square", RIDGE)
    assert "engine         xla" in je.explain(X, Y, "square", RIDGE, engine="xla")


def test_without_kernels_the_first_fit_says_so_once(monkeypatch, caplog):
    wanted = je.fit(X, Y, "square", RIDGE).theta
    monkeypatch.delenv("JAXERM_ENGINE")
    monkeypatch.setattr(_native, "kernels", lambda: None)
    for _ in range(2):
        assert_allclose(je.fit(X, Y, "square", RIDGE).theta, wanted)
    assert ["install a C++20 compiler" in record.message for record in caplog.records] == [True]


SETTINGS = _native.Settings(
    loss=0, ball=0, input=0, features=4, outputs=1, has_intercept=0, threads=2, memory=2**40
)


def run_ridge(rows=5, members=1, settings=SETTINGS, width=5, **changes):
    """Solve a ridge regression on a design of ones, through the binding itself."""
    one = np.ones((1, 1, 1))
    inputs = {"X": np.ones((1, rows, 4)), "y": one, "l2": one, "tol": 1e-6 * one, "max_steps": one}
    shapes = {"coefficients": (members, 1, width), "summary": (members, 1, 4)}
    results = {name: jax.ShapeDtypeStruct(shape, "f8") for name, shape in shapes.items()}
    return _native.run(BEST, settings, inputs | changes, results)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"rows": 0}, RuntimeError),
        ({"width": 4}, RuntimeError),
        ({"settings": SETTINGS._replace(loss=len(_native.LOSSES))}, RuntimeError),
        ({"settings": SETTINGS._replace(threads=0)}, RuntimeError),
        ({"settings": SETTINGS._replace(outputs=2)}, RuntimeError),
        ({"settings": SETTINGS._replace(features=5), "width": 6}, RuntimeError),
        ({"y": np.ones((1, 1, 4))}, RuntimeError),
        ({"y": np.ones((2, 1, 5))}, RuntimeError),
        ({"y": np.ones((1, 5))}, RuntimeError),
        ({"groups": np.full((1, 1, 4), 4)}, RuntimeError),
        ({"groups": np.zeros((1, 1, 4))}, TypeError),
        ({"y": np.ones((1, 1, 5), int)}, TypeError),
    ],
)
def test_the_boundary_refuses_bad_sizes(changes, error):
    assert run_ridge()["coefficients"].ravel() == pytest.approx([0.2, 0.2, 0.2, 0.2, 0])
    assert run_ridge(members=0)["summary"].size == 0
    with pytest.raises(error):
        run_ridge(**changes)


def test_a_failed_allocation_is_a_python_error():
    script = """import resource, numpy as np, jaxerm as je
X = np.ones((2**24, 1), "f4")
fit = lambda X: je.fit(X, X[:, 0], "absolute", je.L2Penalty(1.0), memory=2**40)
fit(X[:9])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, -1))
fit(X)"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MemoryError: There is no memory left to fit" in found.stderr


def solved_objective(rows=10**5):
    return run_ridge(rows)["summary"][0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_from_many_threads_and_after_a_fork():
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(solved_objective, [10**5] * 8)), 1 / 10)
    script = "import atexit, test_native as t; atexit.register(lambda: print(t.solved_objective()))"
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    at_exit = subprocess.check_output([sys.executable, "-c", script], env=settings)
    assert float(at_exit) == pytest.approx(1 / 10)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(solved_objective) == pytest.approx(1 / 10)


def test_an_interrupt_stops_a_batch_that_would_take_hours(request):
    # A process that was started in the background ignores the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    offsets = np.linspace(0, 1, 10**6)[:, None, None]
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run_ridge(10**6, 10**6, offset=offsets)


@pytest.mark.parametrize("loss", ["square", "poisson"])
@pytest.mark.parametrize(("n", "d", "levels"), [(30, 50, 0), (60, 120, 0), (2000, 30, 30)])
def test_a_slack_ball_does_not_fill_with_rounding_errors(loss, n, d, levels):
    """No row sees some directions of θ, and single precision's errors could push θ along them."""
    random = np.random.default_rng(2)
    X = np.c_[random.normal(size=(n, d)), random.integers(0, 30, (n, 1)) == np.arange(levels)]
    X, y = X.astype("f4"), (1 + random.poisson(np.exp(random.normal(size=n) + 2))).astype("f4")
    shortest = je.fit(X, y, loss, intercept=levels > 0).check().theta
    length = np.linalg.norm(shortest)
    balls = je.L2Ball(np.float32(length * np.geomspace(0.3, 30, 16)))
    fits = je.sweep(X, y, loss, balls, intercept=levels > 0).check()
    assert np.linalg.norm(fits.theta[5:] - shortest[None], axis=1).max() < 0.01 * length


def test_a_squared_hinge_that_can_vanish_in_a_slack_ball_does():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(100, 30, 60)), random.normal(size=(100, 30)) > 0
    fits = [
        je.fit(*one, "squared_hinge", je.L2Ball(30.0)).check() for one in zip(X, y, strict=True)
    ]
    assert max(float(fit.objective) for fit in fits) < 1e-25
