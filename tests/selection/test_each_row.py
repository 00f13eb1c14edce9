"""Leave-one-out scores, influence and out-of-fold scores, against refits one at a time."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jaxerm as je

pytestmark = pytest.mark.both_engines

RANDOM, KEY, N = np.random.default_rng(0), jax.random.key(0), 90
X = RANDOM.normal(size=(N, 4))
Y = X @ RANDOM.normal(size=(4, 3)) + RANDOM.normal(size=(N, 3)) + 5
OFFSET, RIDGE = RANDOM.normal(size=N) / 4, je.L2Penalty(0.05)
CLASSES = np.array(["ash", "elm", "oak"])[Y.argmax(1)]


def refitted_scores(X, y, loss, regularizer, offset=None, **options):
    def score(i):
        weights = np.arange(len(X)) != i
        fit = je.fit(X, y, loss, regularizer, weights=weights, offset=offset, **options)
        return fit.scores(X, offset=offset)[i]

    return np.array([score(i) for i in range(len(X))])


@pytest.mark.parametrize(
    ("rows", "y", "loss", "regularizer", "error"),
    [
        (X, Y[:, 0], "square", RIDGE, 1e-7),
        (X, Y, "square", RIDGE, 1e-7),
        (X, Y[:, 0] > 5, "logistic", RIDGE, 0.05),
        (X, CLASSES, "softmax", RIDGE, 0.05),
        (X, np.floor(np.abs(Y[:, 0] - 5)), je.losses.NegativeBinomial(2.0), RIDGE, 0.1),
        (X, Y[:, 0] > 5, "hinge", RIDGE, 1e-3),
        pytest.param(X, CLASSES, "softmax", je.GroupL1Penalty(0.005), 0.15, marks=pytest.mark.slow),
        pytest.param(X, Y, "square", je.L2Ball(1.0), 0.05, marks=pytest.mark.slow),
        pytest.param(X, Y, "square", je.L1Penalty(1e-3), 1e-6, marks=pytest.mark.slow),
        pytest.param(X[:3], Y[:3], "square", RIDGE, 1e-7, marks=pytest.mark.slow),
    ],
)
def test_scores_are_those_of_refits(rows, y, loss, regularizer, error):
    options = {"intercept": True} | ({} if loss == "softmax" else {"offset": OFFSET[: len(rows)]})
    wanted = refitted_scores(rows, y, loss, regularizer, **options)
    fit = je.fit(rows, y, loss, regularizer, **options)
    shift = np.linalg.norm(wanted - fit.scores(rows, offset=options.get("offset")))
    found = je.leave_one_out_scores(rows, y, loss, regularizer, **options)
    assert np.linalg.norm(found - wanted) < error * shift + 1e-4
    exact = je.leave_one_out_scores(rows, y, loss, regularizer, exact=True, **options)
    assert_allclose(exact, wanted, atol=1e-3)
    if loss != "hinge":
        codes = Y.argmax(1) if loss == "softmax" else y
        risk = je.losses.get(loss)(codes, found).sum() / len(rows)
        assert_allclose(je.leave_one_out(rows, y, loss, regularizer, **options), risk, rtol=1e-9)


@pytest.mark.slow
def test_softmax_scores_under_jit_and_their_derivative():
    def risk(lam):
        return je.leave_one_out(X, CLASSES, "softmax", je.L2Penalty(lam), intercept=True)

    value, slope = jax.jit(jax.value_and_grad(risk))(0.05)
    assert_allclose([value, slope], [risk(0.05), (risk(0.0501) - risk(0.0499)) / 2e-4], rtol=1e-4)


def test_a_row_of_weight_zero_keeps_the_score_of_the_fit():
    weights = np.arange(N) > 0
    found = je.leave_one_out_scores(X, Y[:, 0], "square", weights=weights)
    assert_allclose(
        found, je.leave_one_out_scores(X, Y[:, 0], "square", weights=weights, exact=True)
    )


@pytest.mark.parametrize(("y", "loss"), [(Y[:, 0], "square"), (CLASSES, "softmax")])
def test_influence_follows_refits(y, loss):
    def held_out(fit):
        return je.risk(fit, X[:9], y[:9], loss)

    def fitted(weights):
        return je.sweep(X, y, loss, RIDGE, weights=weights, intercept=True, tol=1e-14)

    found = je.influence(X, y, loss, RIDGE, of=held_out, intercept=True)
    whole = held_out(fitted(np.ones((1, N))))
    assert np.corrcoef(found, held_out(fitted(1 - np.eye(N))) - whole)[0, 1] > 0.99
    up, down = (fitted(1 + side * 1e-3 * np.eye(N)) for side in (1, -1))
    assert_allclose(found, (held_out(down) - held_out(up)) / 2e-3, atol=1e-5)
    assert_allclose(
        je.influence(X, y, loss, RIDGE, intercept=True), (down.theta - up.theta) / 2e-3, atol=1e-4
    )


def test_out_of_fold_scores_match_scikit_learn():
    grid, folds = je.L2Penalty([1.0, 0.01]), np.arange(N) % 3
    found = je.cross_validate(KEY, X, CLASSES, "softmax", grid, folds=folds, intercept=True)
    peer = LogisticRegression(C=1 / (60 * 0.01), tol=1e-10, max_iter=1000)
    wanted = cross_val_predict(peer, X, CLASSES, cv=PredefinedSplit(folds), method="predict_proba")
    assert_allclose(jax.nn.softmax(found.scores), wanted, atol=1e-4)

    wanted = cross_val_predict(Ridge(60 * 0.01), X, Y + 1e3, cv=PredefinedSplit(folds))
    options = {"folds": folds, "intercept": True}
    found = je.cross_validate_batch(KEY, X, Y.T + 1e3, "square", grid, **options)
    assert_allclose(found.scores, wanted.T)
    folds[0] = -1
    one = jax.jit(lambda y: je.cross_validate(KEY, X, y, "square", grid, **options).scores)(Y[:, 0])
    assert np.isnan(one[0]) and np.isfinite(one[1:]).all()


@pytest.mark.parametrize("batched", ["X", "frames", "sparse", "weights"])
def test_a_batch_of_designs_or_weights_is_each_by_itself(batched):
    grid, folds = je.L2Penalty([1.0, 0.1, 0.01]), np.arange(N) % 3
    layers, weights = np.stack([X, RANDOM.normal(size=X.shape)]), RANDOM.random((2, N))
    convert = {"frames": pd.DataFrame, "sparse": scipy.sparse.csr_array}.get(batched, np.asarray)
    if batched == "weights":
        layers, given = [X, X], {"X": X, "weights": weights}
    else:
        weights, given = [None] * 2, {"X": [*map(convert, layers)]}
    options = {"y": CLASSES, "loss": "softmax", "regularizer": grid, "folds": folds}
    found = je.cross_validate_batch(KEY, **given, **options)
    for k in range(2):
        alone = je.cross_validate(KEY, layers[k], weights=weights[k], **options)
        assert_allclose(found.loss[k], alone.loss, rtol=1e-6)
        assert_allclose(found.scores[k], alone.scores, atol=1e-4)
        assert found.fit.predict(layers[k])[k].tolist() == alone.fit.predict(layers[k]).tolist()
    assert found.fold.tolist() == folds.tolist() and "2 problems" in repr(found)


@pytest.mark.slow
def test_a_batch_of_designs_under_jit_shares_stratified_folds():
    def run(key, layers):
        return je.cross_validate_batch(
            key, layers, Y[:, 0] > 5, "logistic", je.L2Penalty([1, 0.01])
        )

    layers = np.stack([X, X**2])
    found = jax.jit(run)(KEY, layers)
    assert_allclose(found.loss, run(KEY, layers).loss, rtol=1e-5)
    assert np.ptp(np.bincount(found.fold[Y[:, 0] > 5])) <= 1
    with pytest.raises(ValueError, match="Pad the narrower"):
        run(KEY, [X, X[:, :2]])


@pytest.mark.parametrize(
    ("regularizer", "options"),
    [(je.L2Ball(10.0), {}), (je.L1Ball(20.0), {}), (None, {"lower": -1.0, "upper": 1.0})],
    ids=["l2", "l1", "box"],
)
def test_a_row_left_out_has_no_say_among_many_minimisers(regularizer, options):
    """The fit without row 0 does not depend on it, so its score is linear in that row."""
    wide, y = np.random.default_rng(1).normal(size=(20, 40)), Y[:20, 0] - 5
    doubled = wide * np.where(np.arange(20) == 0, 2, 1)[:, None]
    once, twice = (
        je.leave_one_out_scores(rows, y, "square", regularizer, exact=True, **options)
        for rows in (wide, doubled)
    )
    assert np.abs(once).mean() > 0.2
    assert_allclose(twice[0], 2 * once[0], rtol=1e-6)


@pytest.mark.parametrize(
    "regularizer", [None, je.L2Ball(30.0), je.L2Penalty(0.0)], ids=["none", "ball", "zero"]
)
def test_rows_of_weight_zero_have_no_say_among_many_minimisers(regularizer):
    wide, labels = np.random.default_rng(2).normal(size=(30, 60)), Y[:30, 0] > 5
    weights = np.arange(30) % 10 != np.arange(10)[:, None]
    held_out = ~weights[0]
    given, altered = (
        je.fit_batch(rows, y, "squared_hinge", regularizer, weights=weights, intercept=True)
        for rows, y in [(wide, labels), (wide * (1 + held_out[:, None]), labels ^ held_out)]
    )
    assert np.abs(given.scores(wide)[0, held_out]).mean() > 0.1
    assert_allclose(altered.theta[0], given.theta[0], atol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_nor_have_their_features_on_separable_tall_data(traced):
    tall, fold = np.random.default_rng(0).normal(size=(40, 20)), np.arange(40) % 5

    def separators(rows, lam):
        penalty, weights = je.L2Penalty(lam), fold != np.arange(5)[:, None]
        labels = tall[:, 0] > 0
        return je.fit_batch(rows, labels, "squared_hinge", penalty, weights=weights, intercept=True)

    separators = jax.jit(separators) if traced else separators
    given = separators(tall, 0.0)
    assert given.converged.all()
    for k in range(5):
        altered = separators(np.where(fold[:, None] == k, 5 * tall + 3, tall), 0.0)
        assert_allclose(altered.theta[k], given.theta[k], atol=1e-6)


@pytest.mark.parametrize("how", ["grad", "vmap"])
def test_nor_under_a_transformation(how):
    tall, fold = np.random.default_rng(0).normal(size=(40, 20)), np.arange(40) % 5
    weights, problem = 1.0 * (fold != np.arange(5)[:, None]), (tall[:, 0] > 0, "squared_hinge")

    def batch(lam, rows):
        fit = je.fit_batch(rows, *problem, je.L2Penalty(lam), weights=weights, intercept=True)
        return fit.objective.sum(), fit.theta

    def mapped(lam, rows):
        def one(own):
            return je.fit(rows, *problem, je.L2Penalty(lam), weights=own, intercept=True).theta

        return None, jax.vmap(one)(weights)

    separators = jax.jit(jax.grad(batch, has_aux=True) if how == "grad" else mapped)
    given, altered = (
        separators(0.0, rows)[1][0] for rows in (tall, np.where(weights[0, :, None], tall, 3))
    )
    assert np.abs(given).max() > 1
    assert_allclose(altered, given, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "d", "storage"),
    [("square", 5, np.asarray), ("logistic", 900, np.asarray), ("logistic", 900, je.sparse)],
)
def test_nor_between_columns_that_a_lasso_cannot_tell_apart(loss, d, storage):
    rows, fold = np.random.default_rng(0).normal(size=(40, d)), np.arange(40) % 5
    rows[:, 0] *= fold > 0
    rows[:, 1], altered = rows[:, 0], rows.copy()
    altered[:, 1] = np.where(fold == 0, 9, rows[:, 0])
    problem, weights = (np.sign(rows[:, 0] + 0.1), loss), fold != np.arange(5)[:, None]
    one, other = (
        je.fit_batch(storage(X), *problem, je.L1Penalty(0.05), weights=weights, intercept=True)
        for X in (rows, altered)
    )
    assert one.theta[0, :2].sum() > 0.5
    assert_allclose(other.theta[0], one.theta[0], atol=1e-4)


def test_a_label_left_out_has_no_say_within_bounds():
    wide, labels = np.random.default_rng(0).normal(size=(30, 40)), Y[:30, 0] > 5
    given, flipped = (
        je.leave_one_out_scores(wide, y, "squared_hinge", exact=True, intercept=True, lower=0.0)
        for y in (labels, labels ^ (np.arange(30) == 14))
    )
    assert_allclose(flipped[14], given[14], rtol=1e-6)


def test_refits_are_the_shortest_in_the_features_without_a_penalty():
    """The free columns alone can fit every row, so the penalised ones stay at zero."""
    wide, y = np.random.default_rng(0).normal(size=(12, 60)), Y[:12, 0] - 5
    penalty = je.L2Penalty(0.1, weights=np.arange(60) < 30)
    free = wide[:, 30:]
    wanted = [free[i] @ np.linalg.pinv(np.delete(free, i, 0)) @ np.delete(y, i) for i in range(12)]
    found = je.leave_one_out_scores(wide, y, "square", penalty, exact=True)
    assert_allclose(found, wanted, atol=1e-6)


def test_so_are_they_when_a_traced_strength_turns_out_to_be_zero():
    wide, y = np.random.default_rng(0).normal(size=(12, 40)), Y[:12, 0] - 5
    wanted = [np.linalg.pinv(np.delete(wide, i, 0)) @ np.delete(y, i) for i in range(12)]

    def refits(lam):
        return je.fit_batch(wide, y, "square", je.L2Penalty(lam), weights=1 - np.eye(12)).theta

    assert_allclose(jax.jit(refits)(0.0), wanted, atol=1e-6)


def test_kinks_and_step_functions_have_their_influence_from_refits():
    values = np.array([0.0, 1.0, 2.0, 4.0, 8.0])
    changes = je.influence(np.ones((5, 1)), values, je.losses.Pinball(0.3))[:, 0]
    assert_allclose(changes, [1, 1, 0, 0, 0], atol=1e-6)

    labels = Y[:, 0] > 5

    def error(fit):
        return je.risk(fit, X, labels, "zero_one")

    with pytest.raises(ValueError, match="exact=True"):
        je.influence(X, labels, "logistic", RIDGE, of=error)
    found = je.influence(X, labels, "logistic", RIDGE, of=error, exact=True)
    refits = je.fit_batch(X, labels, "logistic", RIDGE, weights=1 - np.eye(N))
    assert found.any()
    assert_allclose(found, error(refits) - error(je.fit(X, labels, "logistic", RIDGE)), atol=1e-12)
