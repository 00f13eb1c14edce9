"""Standard errors, against the textbook formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import sample
from scipy import stats

import jaxerm as je

X, Y, WEIGHTS = sample("square")


def textbook(X, y, name, mean, weights, robust):
    """Return the covariance of a generalised linear model in which row i has variance ∝ 1/wᵢ."""
    A, y, mean, w = (a[weights > 0] for a in (np.c_[X, np.ones(len(X))], y, mean, weights))
    residual = (y - mean) / (mean if name == "gamma" else 1)
    inverse = np.linalg.inv(A.T * w * (mean if name == "poisson" else 1) @ A)
    if robust:
        return inverse @ (A.T * (w * residual) ** 2 @ A) @ inverse
    return inverse * (1 if name == "poisson" else w @ residual**2 / (len(y) - A.shape[1]))


def assert_table(found, covariance, law):
    assert_allclose(found.covariance, covariance, rtol=1e-6)
    estimate, stderr = np.append(found.fit.theta, found.fit.intercept), np.diag(covariance) ** 0.5
    table, reach = found.columns(), law.ppf(0.975) * stderr
    assert_allclose(table["z"], estimate / stderr, rtol=1e-6)
    assert_allclose(table["p"], 2 * law.sf(abs(estimate) / stderr), rtol=1e-4)
    assert_allclose([table["lower"], table["upper"]], [estimate - reach, estimate + reach], 1e-5)
    assert_allclose(found.interval(0.8)[1], (estimate + law.ppf(0.9) * stderr)[:-1], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "robust"),
    [
        ("square", "frequency", False),
        ("square", "precision", False),
        ("square", "sampling", False),
        ("square", "precision", True),
        ("poisson", "frequency", True),
        ("poisson", "precision", False),
        pytest.param("poisson", "frequency", False, marks=pytest.mark.slow),
        pytest.param("poisson", "sampling", True, marks=pytest.mark.slow),
        pytest.param("gamma", "frequency", False, marks=pytest.mark.slow),
        pytest.param("gamma", "precision", False, marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_weights_by_the_textbook(name, kind, robust):
    X, y, _ = sample(name)
    counts, frame = np.arange(40) % 4, pd.DataFrame(X, columns=list("abcde"))
    sandwich = robust or kind == "sampling"
    for scale in [1] if kind == "frequency" else [1, 1e-30, 1e30]:
        options = {"weights": scale * counts, "weight_kind": kind, "intercept": True}
        found = je.standard_errors(frame, y, name, robust=robust, **options)
        scores = np.asarray(found.fit.scores(X))
        A, z, mean, weights = X, y, scores if name == "square" else np.exp(scores), scale * counts
        if kind == "frequency":
            A, z, mean, weights = (a.repeat(counts, 0) for a in (X, y, mean, np.ones(40)))
        estimated = sandwich or name != "poisson"
        law = stats.t(np.count_nonzero(weights) - 6) if estimated else stats.norm()
        assert_table(found, textbook(A, z, name, mean, weights, sandwich), law)
    assert found.robust == sandwich
    assert found.columns()["term"].tolist() == [*"abcde", "intercept"]


def test_few_rows_get_students_t():
    line = stats.linregress(X[:5, 0], Y[:5])
    found = je.standard_errors(X[:5, :1], Y[:5], "square", intercept=True)
    assert_allclose(found.columns()["p"][0], line.pvalue, rtol=1e-8)
    assert_allclose(found.intercept_stderr, line.intercept_stderr, rtol=1e-8)
    assert "Student's t with 3 degrees of freedom" in repr(found)


def test_traced_weights_and_intervals_in_float32():
    @jax.jit
    @jax.vmap
    def run(weights):
        options = {"weights": weights, "weight_kind": "precision", "intercept": True}
        found = je.standard_errors(X.astype("f4"), Y, "square", **options)
        return found, found.interval(0.99)[1]

    weights = np.float32([WEIGHTS, np.arange(40) < 7, np.arange(40) < 6])
    found, upper = run(weights)
    assert upper.dtype == found.interval()[0].dtype == np.float32
    for k, w in enumerate(weights[:2]):
        A = np.c_[X, np.ones(40)]
        mean = A @ np.linalg.solve(A.T * w @ A, A.T * w @ Y)
        stderr = np.diag(textbook(X, Y, "square", mean, w, False))[:5] ** 0.5
        law = stats.t(np.count_nonzero(w) - 6)
        assert_allclose(upper[k] - found.fit.theta[k], law.ppf(0.995) * stderr, rtol=1e-3)
        wanted = 2 * law.sf(abs(found.fit.theta[k]) / stderr)
        assert_allclose(found.columns()["p"][k, :5], wanted, rtol=1e-2)
    assert np.isnan(upper[2]).all()


@pytest.mark.parametrize("level", [0.1, 0.95, 1 - 1e-9])
def test_traced_quantiles_are_students(level):
    freedom, ones = np.logspace(np.log10(0.51), 9, 50), np.ones(50)
    fit = je.Fit(np.zeros((50, 1)), *[ones] * 5)
    errors = je.StandardErrors(fit, ones[:, None], ones, ones, False, freedom)
    found = jax.jit(lambda errors: errors.interval(level)[1][:, 0])(errors)
    assert_allclose(found, stats.t.isf((1 - level) / 2, freedom), rtol=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": WEIGHTS}, "Pass weight_kind='sampling'"),
        ({"weights": WEIGHTS, "weight_kind": "survey"}, "weight_kind is 'survey'"),
        ({"weight_kind": "sampling"}, "weights= was not given"),
        ({"weights": np.full(40, 1 / 40), "weight_kind": "frequency"}, "add up to 1 rows"),
        ({"weights": np.arange(40) < 6, "weight_kind": "precision"}, "6 rows of positive weight"),
        ({"weights": 9.0 * (np.arange(40) < 4), "weight_kind": "frequency"}, "4 rows of .* for 6"),
    ],
)
def test_weights_that_give_no_errors_are_refused(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        je.standard_errors(X, Y, "square", intercept=True, **options)
    assert "collinear" not in str(caught.value)


LEVEL = np.arange(40) % 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"b": LEVEL == 0, "c": LEVEL == 1, "e": LEVEL == 2},
            "Columns 'b', 'c', 'e' and the intercept are collinear",
        ),
        ({"a": X[:, 1] + 1e3, "d": 1e-4 * (X[:, 1] + 1e3)}, "Columns 'a', 'b', 'd' and the int"),
        ({"e": 1e6 * X[:, 0] - 1e5 * X[:, 2]}, "Columns 'a', 'c', 'e' are collinear"),
        ({"d": 0.1}, "Column 'd' and the intercept are collinear"),
        ({"c": 0.0}, "Column 'c' is zero"),
    ],
)
def test_collinear_columns_are_named(changes, message):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(**changes).astype(float)
    with pytest.raises(ValueError, match=message) as caught:
        je.standard_errors(frame, Y, "square", intercept=True)
    assert "more rows" not in str(caught.value)


@pytest.mark.slow
def test_the_other_causes_and_many_outputs():
    X, labels, _ = sample("softmax", n=200)
    with pytest.raises(ValueError, match="Columns 1, 4 are collinear"):
        je.standard_errors(X[:, [0, 1, 2, 3, 1]], labels, "softmax", intercept=True)
    with pytest.raises(ValueError, match="Huber has no curvature"):
        je.standard_errors(np.ones((4, 1)), [-9, -8, 8, 9], je.losses.Huber(1.0), robust=True)


@pytest.mark.slow
def test_errors_that_are_nan_have_a_nan_derivative_until_masked():
    designs = np.stack([X, X[:, [0, 1, 2, 3, 0]], np.where(X > 1, np.nan, X)])

    @jax.jit
    @jax.grad
    def slope(scale, kept):
        stderr = jax.vmap(lambda A: je.standard_errors(A, scale * Y, "square").stderr[0])(designs)
        return jnp.where(kept, stderr, 0).sum()

    found = [slope(1.0, kept) for kept in np.eye(3, dtype=bool)]
    variance = np.linalg.lstsq(X, Y)[1][0] / 35 * np.linalg.inv(X.T @ X)[0, 0]
    assert_allclose(found, [variance**0.5, np.nan, np.nan], rtol=1e-6)


def test_standard_errors_of_two_classes_are_half_the_logistic_ones():
    X, y, _ = sample()
    two, one = (
        je.standard_errors(X, y > 0, loss, intercept=True) for loss in ("softmax", "logistic")
    )
    assert_allclose(two.stderr, np.c_[one.stderr, one.stderr] / 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("X", "loss", "regularizer", "message"),
    [
        (X, "square", je.L1Penalty(0.1), "no meaning under L1Penalty"),
        (X, "absolute", None, "kink"),
        (X, je.losses.Huber(1.0), None, "robust=True"),
        (X[:, [0, 1, 2, 3, 0]], "square", None, "Columns 0, 4 are collinear"),
    ],
)
def test_standard_errors_refuse(X, loss, regularizer, message):
    with pytest.raises(ValueError, match=message):
        je.standard_errors(X, Y, loss, regularizer)


@pytest.mark.slow
def test_the_bootstrap_of_a_softmax_spreads_as_its_standard_errors_say():
    X, y, _ = sample("softmax", n=400)
    arguments = X, y, "softmax", je.L2Penalty(0.01)
    fits = je.bootstrap(jax.random.key(0), *arguments, intercept=True).check()
    errors = je.standard_errors(*arguments, robust=True, intercept=True)
    assert_allclose(fits.theta.std(0), errors.stderr, rtol=0.25)
