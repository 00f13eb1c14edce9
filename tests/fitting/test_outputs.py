"""Vector scores, log links, groups and bounds, against cvxpy and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import LOSSES, Reference, difference, sample
from scipy.special import softmax
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression, MultiTaskLasso

import jaxerm as je

pytestmark = pytest.mark.both_engines

L = je.losses
TALL, WIDE = (40, 6), (12, 18)
REGULARIZERS = {
    "none": lambda d: (None, {}),
    "l2": lambda d: (je.L2Penalty(0.03), {}),
    "l1": lambda d: (je.L1Penalty(0.05), {}),
    "elastic": lambda d: (je.ElasticNetPenalty(0.05, 0.02), {}),
    "ball": lambda d: (je.L2Ball(0.4), {}),
    "features": lambda d: (je.GroupL1Penalty(0.1), {}),
    "groups": lambda d: (je.GroupL1Penalty(0.1, np.arange(d) // 2, np.arange(d // 2) ** 0.5), {}),
    "positive": lambda d: (je.L1Penalty(0.02), {"lower": 0.0}),
    "box": lambda d: (None, {"lower": np.resize([-0.1, -np.inf, 0.2], d), "upper": 0.2}),
    "boxed groups": lambda d: (
        je.GroupL1Penalty(0.05, np.arange(d) // 2),
        {"lower": 0.0, "upper": 0.3},
    ),
}
CASES = [
    ("softmax", "none", TALL, "f4"),
    ("softmax", "l2", WIDE, "f4"),
    ("softmax", "l1", TALL, "f8"),
    ("softmax", "ball", TALL, "f4"),
    ("softmax", "features", WIDE, "f4"),
    ("softmax", "box", TALL, "f8"),
    ("square", "elastic", WIDE, "f4"),
    ("square", "groups", TALL, "f8"),
    ("poisson", "none", TALL, "f4"),
    ("poisson", "positive", WIDE, "f4"),
    ("gamma", "boxed groups", TALL, "f4"),
    ("tweedie", "l2", TALL, "f8"),
]
"""The pairs that both engines get. XLA would take ten minutes to compile them all."""
EVERY = [
    (name, kind, shape, dtype)
    for name in ("softmax", "square", "poisson", "gamma", "tweedie", "logistic", "huber")
    for kind in REGULARIZERS
    for shape, dtype in [(TALL, "f8"), (TALL if kind in ("none", "box") else WIDE, "f4")]
    if (name, kind, shape, dtype) not in CASES
]


def problem(name, kind, shape, dtype):
    X, y, weights = sample(name, *shape, columns=2 if name == "square" else None)
    offset = np.random.default_rng(1).normal(0, 0.2, (len(y), 3) if name == "softmax" else y.shape)
    X, y, weights, offset = (a.astype(dtype) for a in (X, y, weights, offset))
    regularizer, bounds = REGULARIZERS[kind](shape[1])
    return X, y, regularizer, {"weights": weights, "intercept": True, "offset": offset, **bounds}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "shape", "dtype"), CASES)
def test_pairs_agree_with_cvxpy(name, kind, shape, dtype):
    check_pair(name, kind, shape, dtype)


@pytest.mark.slow
@pytest.mark.default_engine
@pytest.mark.parametrize(("name", "kind", "shape", "dtype"), EVERY)
def test_the_other_pairs_agree_with_cvxpy(name, kind, shape, dtype):
    check_pair(name, kind, shape, dtype)


def check_pair(name, kind, shape, dtype):
    X, y, regularizer, options = problem(name, kind, shape, dtype)
    fit = je.fit(X, y, LOSSES[name], regularizer, **options).check()
    reference = Reference(X, y, name, regularizer, **options)
    reference.check(fit, 1e-6 if dtype == "f4" else 1e-9)
    assert fit.theta.dtype == dtype
    if kind in ("l1", "elastic", "features", "groups", "positive"):
        np.testing.assert_array_equal(fit.theta == 0, np.abs(reference.theta) < 1e-6)


DIFFERENTIATED = [
    ("softmax", "l2", TALL, "f8"),
    ("softmax", "features", WIDE, "f8"),
    ("poisson", "positive", TALL, "f8"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "shape", "dtype"),
    DIFFERENTIATED + [case for case in EVERY if case[3] == "f8"][::5],
)
def test_derivatives_in_everything_at_once(name, kind, shape, dtype):
    X, y, regularizer, options = problem(name, kind, shape, dtype)
    rng = np.random.default_rng(2)
    along_X, along_offset = (rng.normal(size=a.shape) for a in (X, options["offset"]))
    along_weights, along_y = rng.normal(size=len(y)), not LOSSES[name]._classifies

    def fitted(t):
        moved = {key: options[key] + 0.01 + t / 10 for key in options.keys() & {"lower", "upper"}}
        moved["offset"] = options["offset"] + t * along_offset
        moved["weights"] = options["weights"] * (1 + t * along_weights)
        stronger = regularizer and regularizer.map_numbers(lambda a: a * (1 + t))
        arguments = X + t * along_X, y * (1 + along_y * t), LOSSES[name], stronger
        fit = je.fit(*arguments, **options | moved, tol=1e-13)
        scores = fit.scores(X, offset=0)  # Bounds may leave the softmax's θ itself undecided.
        scores = scores - scores.mean(1, keepdims=True) if name == "softmax" else scores
        return jnp.append(scores, fit.objective)

    _, forward = jax.jvp(fitted, (0.0,), (1.0,))
    assert_allclose(forward, difference(fitted, 0.0, 1e-4), atol=2e-5, rtol=1e-4)
    weights = rng.normal(size=forward.shape)
    assert_allclose(jax.grad(lambda t: fitted(t) @ weights)(0.0), forward @ weights, rtol=1e-6)


def test_the_softmax_of_the_wine_data():
    X, y = load_wine(return_X_y=True)
    X, lams = (X - X.mean(0)) / X.std(0), np.array([1, 0.1, 0.01, 1e-3])
    path = je.sweep(X, y, "softmax", je.L2Penalty(lams), intercept=True).check()
    assert_allclose(path.objective[1], 0.279599, atol=1e-6)
    theirs = LogisticRegression(C=1 / (0.01 * len(y)), solver="newton-cholesky", tol=1e-12).fit(
        X, y
    )
    assert_allclose(path.theta[2], theirs.coef_.T, atol=1e-4)
    assert_allclose(path.intercept[2], theirs.intercept_, atol=1e-4)
    assert_allclose(path.predict_proba(X)[2], theirs.predict_proba(X), atol=1e-4)
    np.testing.assert_array_equal(path.predict(X)[2], theirs.predict(X))
    assert_allclose(je.risk(path, X, y, "zero_one"), np.mean(path.predict(X) != y, 1))

    # With a wrong intercept and its own best θ, slopes that are not repaired show no gap at all.
    wrong = path.intercept[1] + np.array([0.3, 0, 0])
    offset = np.broadcast_to(wrong, (len(y), 3))
    start = je.fit(X, y, "softmax", je.L2Penalty(0.1), offset=offset).replace(intercept=wrong)
    with pytest.warns(je.ConvergenceWarning):
        stuck = je.fit(X, y, "softmax", je.L2Penalty(0.1), intercept=True, init=start, max_steps=0)
    assert stuck.gap >= stuck.objective - path.objective[1] > 0.0024


def test_a_multi_task_path_starts_at_the_largest_penalty():
    X, Y, _ = sample("square", columns=3)
    top = je.largest_group_penalty(X, Y, "square", intercept=True)
    lams = top * np.array([1 + 1e-9, 0.99, 0.5, 0.1])
    path = je.sweep(X, Y, "square", je.GroupL1Penalty(lams), intercept=True).check()
    assert np.count_nonzero(path.theta, axis=(1, 2))[:2].tolist() == [0, 3]
    theirs = MultiTaskLasso(float(lams[3]), tol=1e-12).fit(X, Y)
    assert_allclose(path.predict(X)[3], theirs.predict(X), atol=1e-5)


def test_a_shared_design_with_a_missing_class_a_bad_label_and_separable_classes():
    X, y, _ = sample("softmax")
    labels = np.stack([y, np.minimum(y, 1), np.where(np.arange(40) == 5, 7, y), X[:, :3].argmax(1)])
    fits = jax.jit(lambda y: je.fit_batch(X, y, L.Softmax(3), intercept=True))(labels)
    codes = [je.Status(int(status)).name for status in fits.status]
    assert codes == ["CONVERGED", "NO_MINIMIZER", "INVALID_INPUT", "NO_MINIMIZER"]
    Reference(X, y, "softmax", None, None, True).check(fits.member(0), 1e-9)
    assert fits.predict_proba(X)[1, :, 2].max() < 1e-6
    assert (fits.predict(X)[2] == -1).all()


def test_rates_by_level_and_a_level_without_counts():
    level, exposure = np.arange(12) % 3, np.linspace(1, 3, 12)
    X, counts = np.eye(3)[level], np.array([3.0, 0, 7, 1, 2, 9, 0, 1, 4, 2, 0, 8])
    fit = je.fit(X, counts, "poisson", offset=np.log(exposure)).check()
    rates = np.bincount(level, counts) / np.bincount(level, exposure)
    assert_allclose(fit.predict(X, offset=np.log(exposure)), rates[level] * exposure, rtol=1e-7)
    with pytest.warns(je.ConvergenceWarning, match="no minimiser"):
        je.fit(X, counts * (level != 1), "poisson", offset=np.log(exposure))


class PlainPoisson(L.ScoreLoss):
    link = "log"

    def value(self, y, score):
        return jnp.exp(score) - y * score


def test_a_loss_of_ones_own_in_the_target_and_the_score():
    X, y, weights = sample("poisson")
    options = {"weights": weights, "intercept": True}
    own, ours = (
        je.fit(X, y, loss, je.L2Penalty(0.03), **options).check()
        for loss in (PlainPoisson(), "poisson")
    )
    assert_allclose(own.predict(X), ours.predict(X), rtol=1e-6)
    scores = X @ own.theta + own.intercept
    mean = np.average(np.exp(scores) - y * scores, weights=weights)
    assert_allclose(own.objective, mean + 0.015 * own.theta @ own.theta, rtol=1e-10)


def test_an_offset_moves_the_targets_of_a_loss_with_kinks():
    X, y, _ = sample("absolute")
    moved, plain = (
        je.fit(X, targets, "absolute", je.L2Penalty(0.1), offset=offset).check()
        for targets, offset in [(y, X[:, 0] ** 2), (y - X[:, 0] ** 2, 0.0)]
    )
    assert_allclose(moved.theta, plain.theta, atol=1e-9)


def test_the_softmax_as_a_function():
    scores, loss = np.array([[0.0, 1.0, -2.0], [50.0, 0.0, 0.0]]), L.Softmax()
    y, p = np.array([1, 0]), softmax(scores, 1)
    assert_allclose(loss(y, scores), [-np.log(p[0, 1]), 2 * np.exp(-50)])
    slopes = loss.derivative(y, scores)
    assert_allclose(slopes, jax.grad(lambda s: loss(y, s).sum())(scores), atol=1e-15)
    assert_allclose(
        loss(y, scores) + loss.conjugate(y, slopes), (slopes * scores).sum(1), atol=1e-15
    )


class Concave(L.ScoreLoss):
    def value(self, y, score):
        return jnp.log1p(jnp.square(y - score))


X, Y, _ = sample("poisson")
BAD = np.where(np.arange(40) == 7, -1.0, Y + 1)


@pytest.mark.parametrize(
    ("y", "loss", "regularizer", "options", "message"),
    [
        (BAD, "poisson", None, {}, r"non-negative.*y\[7\] is -1"),
        (BAD + 1 * (BAD < 0), "gamma", None, {}, r"positive.*y\[7\] is 0"),
        (np.c_[Y, BAD], "poisson", None, {}, r"y\[7, 1\] is -1"),
        (BAD, L.Softmax(99), None, {}, r"whole numbers.*y\[7\]"),
        (Y * 0, L.Tweedie(3.0), None, {}, r"power must be in \[1, 2\]"),
        (Y, L.Tweedie(2.5), None, {}, "power"),
        (Y, Concave(), None, {}, "convex"),
        (Y > 0, "hinge", je.GroupL1Penalty(1.0), {}, "Hinge has a kink, and GroupL1Penalty"),
        (Y, "absolute", None, {"lower": 0.0}, "Absolute has a kink, and lower="),
        (Y, "square", je.L2Ball(1.0), {"lower": 0.0}, "not with L2Ball"),
        (Y, "square", None, {"lower": 1.0, "upper": 0.0}, "at most upper"),
        (Y, "square", je.GroupL1Penalty(1.0, [0, 1]), {}, "each of the 5 features"),
        (Y, "square", None, {"offset": np.ones(3)}, "offset must"),
        (Y > 0, "softmax", None, {"offset": Y}, "no effect on the softmax"),
        (Y, "square", je.GroupL1Penalty(1.0, weights={0: 1.0}), {}, "an array or a Series"),
    ],
)
def test_refusals_name_the_cause(y, loss, regularizer, options, message):
    with pytest.raises(ValueError, match=message):
        je.fit(X, y, loss, regularizer, **options)
