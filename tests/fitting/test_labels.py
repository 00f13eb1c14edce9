"""What a fit predicts: values for a regression, and labels as they were given for a classifier."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge

import jaxerm as je

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
VALUES = 150 + 10 * X[:, 0] + RANDOM.normal(size=60)
TWO = (X[:, 0] + RANDOM.normal(size=60) > 0).astype(int)
THREE = (X + RANDOM.normal(size=X.shape)).argmax(1)
RIDGE, RIDGES = je.L2Penalty(1 / 60), je.L2Penalty([1.0, 1 / 60])
PAIRS = [(-1, 1), (0, 1), (0.0, 1.0), (False, True), (1, 2), (-1, 0), (0.1, 0.7), ("no", "yes")]


def peer(y):
    return LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12).fit(X, y)


def test_a_regression_predicts_its_values():
    fit = je.fit(X, VALUES, "square", RIDGE, intercept=True)
    assert_allclose(fit.predict(X), Ridge().fit(X, VALUES).predict(X))
    assert_allclose(jax.jit(je.Fit.predict)(fit, X), fit.scores(X))
    assert fit.classes is None


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_two_classes_come_back_as_they_were_given(pair):
    labels, wanted = np.array(pair), peer(TWO)
    fit = pickle.loads(pickle.dumps(je.fit(X, labels[TWO], "logistic", RIDGE)))
    assert_array_equal(fit.classes, labels, strict=True)
    assert_array_equal(np.asarray(fit.predict(X)), labels[wanted.predict(X)], strict=True)
    assert_allclose(fit.predict_proba(X), wanted.predict_proba(X), atol=1e-5)
    # Rows of one class alone must still be read by the fit's classes.
    for rows in (TWO == 0, TWO == 1):
        error = je.risk(fit, X[rows], labels[TWO][rows], "zero_one")
        assert error == pytest.approx(1 - wanted.score(X[rows], TWO[rows]))


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_residual_is_taken_from_the_sign_of_a_class(pair):
    y = np.array(pair)[TWO]
    fit = je.fit(X, y, "logistic", RIDGE)
    wanted = np.mean((peer(TWO).decision_function(X) - (2 * TWO - 1)) ** 2) / 2
    assert_allclose(je.risk(fit, X, y, "square"), wanted, rtol=1e-4)
    assert_allclose(je.distributions.Empirical(X, y).risk(fit, "square"), wanted, rtol=1e-4)
    with pytest.raises(ValueError, match="fit's classes"):
        je.risk(fit, X, VALUES, "square")
    if y.dtype.kind != "U":
        traced = jax.jit(lambda y: je.risk(fit, X, y, "square"))
        assert_allclose([traced(y), traced(VALUES)], [wanted, np.nan], rtol=1e-4)


def test_a_failed_fit_predicts_no_boolean():
    def predicted(lam):
        return je.fit(X, TWO == 1, "logistic", je.L2Penalty(lam)).predict(X)

    sound, failed = jax.jit(jax.vmap(predicted))(np.array([1 / 60, -1]))
    assert_array_equal(sound, peer(TWO).predict(X))
    assert np.isnan(failed).all()


def test_labels_that_float32_would_change_are_kept_exactly():
    with jax.enable_x64(False):
        for labels in np.array([0.1, 0.7]), np.array([2**40, 2**40 + 1]):
            fit = je.fit(X, labels[TWO], "logistic", RIDGE)
            assert_array_equal(fit.predict(X), labels[peer(TWO).predict(X)], strict=True)


def test_traced_labels_are_read_member_by_member():
    codings = np.array([(-1, 1), (0, 1), (3, 7), (3, 7)])
    y = codings[:, TWO]
    y[3, 0] = 5
    fits = jax.jit(jax.vmap(lambda y: je.fit(X, y, "logistic", RIDGE)))(y)
    assert fits.status.tolist() == [0, 0, 0, je.Status.INVALID_INPUT]
    predicted = jax.jit(je.Fit.predict)(fits, X)
    assert_array_equal(predicted[:3], codings[:3, peer(TWO).predict(X)])
    assert not np.isin(predicted[3], y[3]).any()
    errors = jax.jit(lambda fits, y: je.risk(fits, X, y, "zero_one"))(fits.member(slice(3)), y[:3])
    assert_allclose(errors, 1 - peer(TWO).score(X, TWO))
    eager = je.fit(X, y[0], "logistic", RIDGE)
    assert jax.tree.structure(eager) == jax.tree.structure(fits)


def test_a_member_with_one_class_takes_the_other_from_its_batch():
    for labels in np.array([1, 2]), np.array(["no", "yes"]):
        fits = je.fit_batch(X, labels[np.stack([0 * TWO, TWO])], "logistic", RIDGE)
        assert_array_equal(fits.classes, labels)
        assert je.risk(fits, X, labels[0 * TWO], "logistic")[0] < np.log(2)


def test_each_column_of_labels_has_its_own_classes():
    y = np.column_stack([TWO, 2 * TWO - 1, TWO + 5])
    fit = je.fit(X, y, "logistic", RIDGE)
    wanted = peer(TWO).predict(X)
    assert_array_equal(fit.predict(X), np.column_stack([wanted, 2 * wanted - 1, wanted + 5]))
    assert_allclose(je.risk(fit, X, y, "zero_one"), 3 * np.mean(wanted != TWO))


@pytest.mark.parametrize(
    "labels", [np.array([1, 2, 3]), np.array([-5.0, 0.5, 10**6]), np.array(["a", "bb", "c"])]
)
def test_the_softmax_has_the_classes_that_occur(labels):
    path = je.sweep(X, pd.Series(labels[THREE], dtype="category"), "softmax", RIDGES)
    wanted = peer(THREE)
    assert_array_equal(path.classes, labels)
    assert_allclose(path.predict_proba(X)[1], wanted.predict_proba(X), atol=1e-4)
    assert_array_equal(path.predict(X)[1], labels[wanted.predict(X)])
    rows = THREE > 0
    error = je.risk(path, X[rows], labels[THREE][rows], "zero_one")[1]
    assert error == pytest.approx(1 - wanted.score(X[rows], THREE[rows]))


def test_a_class_may_be_declared_but_padding_makes_none():
    declared = je.fit(X, THREE + 1, je.losses.Softmax(4), RIDGE)
    assert declared.classes.tolist() == [0, 1, 2, 3]
    padded = je.fit(
        np.r_[X, X[:4]], np.r_[THREE + 1, [0] * 4], "softmax", RIDGE, weights=np.arange(64) < 60
    )
    assert padded.classes.tolist() == [1, 2, 3]
    assert_allclose(padded.predict_proba(X), peer(THREE).predict_proba(X), atol=1e-4)


def test_the_usual_codings_stand_for_each_other_and_no_other_does():
    fit = je.fit(X, TWO, "logistic", RIDGE)
    assert je.risk(fit, X, 2 * TWO - 1, "hinge") == je.risk(fit, X, TWO == 1, "hinge")
    words = je.fit(X, np.array(["no", "yes"])[TWO], "logistic", RIDGE)
    with pytest.raises(ValueError, match="holds 'maybe', but the fit's classes are 'no', 'yes'"):
        je.risk(words, X[:2], ["no", "maybe"], "logistic")
    with pytest.raises(ValueError, match="holds 0, but the fit's classes are 1, 2"):
        je.risk(je.fit(X, TWO + 1, "logistic", RIDGE), X, TWO, "logistic")
    with pytest.raises(ValueError, match="use scores or predict_proba"):
        jax.jit(je.Fit.predict)(words, X)
    with pytest.raises(ValueError, match=r"X\[0, 1\] is nan"):
        fit.predict([[0, np.nan, 0]])


@pytest.mark.parametrize(
    ("y", "loss", "message"),
    [
        (VALUES, "logistic", "use a regression loss"),
        (VALUES, "softmax", "a quantity and not a class"),
        (np.full(60, 5), "hinge", "holds 5. Pass `y == positive_label`"),
        (np.full(60, "a"), "softmax", "holds only 'a'"),
        (["a", None, "b"] * 20, "softmax", "none may be missing"),
        (["a", np.nan] * 30, "logistic", "none may be missing"),
        (np.where(TWO, 1, np.nan), "logistic", "Drop the rows with no label"),
        (list("abc") * 20, je.losses.Softmax(3), "but y holds text"),
        (list("ab") * 30, "square", "a loss for classes"),
    ],
)
def test_labels_that_cannot_be_read_are_named(y, loss, message):
    with pytest.raises(ValueError, match=message):
        je.fit(X, y, loss, RIDGE)


def test_a_fit_with_an_offset_needs_one():
    years = RANDOM.uniform(5, 20, 60)
    counts = RANDOM.poisson(years)
    fit = je.fit(X, counts, "poisson", offset=np.log(years), intercept=True)
    assert fit.predict(X, offset=np.log(years)).sum() == pytest.approx(counts.sum())
    assert_allclose(fit.predict(X, offset=0) * years, fit.predict(X, offset=np.log(years)))
    for forgetful in (
        lambda fit: fit.predict(X),
        lambda fit: fit.scores(X),
        lambda fit: je.risk(fit, X, counts, "poisson"),
    ):
        for call in forgetful, jax.jit(forgetful):
            with pytest.raises(ValueError, match="offset="):
                call(fit)


def test_a_risk_takes_scores_for_what_they_are():
    fit = je.fit(X, VALUES, "square", RIDGE, intercept=True)
    with pytest.raises(ValueError, match="for their logarithms"):
        je.risk(fit, X, VALUES, "poisson")
    with pytest.raises(ValueError, match="for their logarithms"):
        je.distributions.Empirical(X, VALUES).risk(fit, "poisson")
    slope = jax.jit(jax.grad(lambda theta, w: je.risk(theta, X, VALUES, "square", weights=w)))
    assert np.isnan(slope(jnp.ones(3), np.r_[-1.0, np.ones(59)])).all()
