"""Arguments that could be misread: pandas names, offsets, ties, and the estimators' parameters."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import sklearn.exceptions
from numpy.testing import assert_allclose, assert_array_equal
from oracles import G
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import jaxerm as je
from jaxerm._selection import choice, replicates, scoring
from jaxerm.estimators import ERMClassifier, ERMRegressor

KEY = jax.random.key(0)
FRAME = pd.DataFrame(G, columns=["a", "b"])
SWAPPED = FRAME[["b", "a"]]
Y = 2 * FRAME.a - FRAME.b
RIDGE = je.L2Penalty(1.0)
LAM = pd.Series({"b": 3.0, "a": 1.0})
SHRUNK = [1.0, -0.25]
"""The columns are orthonormal, so ridge regression gives (2, -1)/(1 + lam)."""


def known(theta, names=("a", "b")):
    zero = np.zeros(np.shape(theta)[:-1])
    numbers = zero, zero, zero, np.int32(zero), np.int32(zero)
    return je.Fit(np.array(theta), *numbers, feature_names=names, link="sign")


FIT = known([2.0, -1.0])


def read(call, X, regularizer, y=Y, **options):
    return je._fitting.read_call(call, X, y, "square", regularizer, **options)[0]


def test_a_fit_remembers_and_shows_its_columns_without_recompiling(compiled):
    je.fit(G, Y, "square", RIDGE)
    compiled()
    fit = je.fit(SWAPPED, Y, "square", RIDGE)
    assert compiled() == []
    assert fit.coefficients().to_dict() == pytest.approx({"a": 1.0, "b": -0.5})
    assert repr(fit).split()[-6:] == ["feature", "theta", "b", "-0.5", "a", "1"]
    assert_allclose(fit.scores(FRAME), Y / 2)


@pytest.mark.parametrize("columns", [["a", "b"], [7, 3], [0, 1], [("a", 1), ("a", 2)], [0.5, None]])
def test_names_survive(tmp_path, columns):
    frame = FRAME.set_axis(pd.Index(columns), axis=1)
    fit = known([[2.0, -1.0]] * 9, je._core.names.names_of(frame))
    je.io.save(tmp_path / "fit.json", fit)
    restored = je.io.restore(tmp_path / "fit.json").results
    for same in (restored, pickle.loads(pickle.dumps(fit)), jax.jit(lambda fit: fit)(fit)):
        assert_allclose(same.member(1).scores(frame.iloc[:, ::-1]), Y)
        assert same.coefficients().shape == (9, 2) and "9 of 9" in repr(same)


def test_columns_are_matched_by_name_wherever_a_predictor_meets_rows():
    assert_allclose(FIT.scores([SWAPPED, FRAME]), [Y, Y])
    assert_array_equal(FIT.predict(SWAPPED), np.sign(Y))
    for theta in (
        FIT,
        pd.Series({"b": -1.0, "a": 2.0}),
        [FIT.coefficients()[::k] for k in (1, -1)],
    ):
        assert not je.risk(theta, SWAPPED, Y, "square").any()
    assert je.certify.holdout(FIT, SWAPPED, Y > 0).empirical_error == 0
    scaled = FRAME * [1, 10] + [5, 0]
    assert_allclose(je.features.standardize(scaled)(scaled[["b", "a"]]), G)


def test_other_columns_are_refused():
    for certify in (je.certify.holdout, je.certify.margin, je.certify.pac_bayes):
        with pytest.raises(ValueError, match=r"Missing: 'b'\. Unknown: 'c'"):
            certify(FIT, FRAME.set_axis(["a", "c"], axis=1), Y > 0)
    with pytest.raises(ValueError, match="prior names the features 'c', 'a'"):
        je.certify.pac_bayes(FIT, G, Y > 0, prior=known([1.0, 1.0], ("c", "a")))
    with pytest.raises(ValueError, match="Unknown: 'y'"):
        FIT.scores(FRAME.assign(y=Y))
    with pytest.raises(ValueError, match="'u', 'v', but the predictor has 'a', 'b'"):
        FIT.scores(FRAME.set_axis(["u", "v"], axis=1))
    assert_allclose(FIT.scores(pd.DataFrame(G)), Y)


def test_strengths_and_starts_are_matched_by_name():
    assert_allclose(je.fit(FRAME, Y, "square", je.L2Penalty(LAM)).theta, SHRUNK)
    assert_allclose(ERMRegressor("square", je.L2Penalty(LAM)).fit(FRAME, Y).coef_, SHRUNK)
    for lam in (LAM.to_frame().T, [LAM]):
        assert_array_equal(read("sweep", FRAME, je.L2Penalty(lam)).data.regularizer.lam, [[1, 3]])
    data = read("fit_batch", [FRAME, SWAPPED, FRAME], je.L2Penalty(1, weights=LAM), [Y] * 3).data
    assert_array_equal(data.X, [G] * 3)
    assert_array_equal(data.regularizer.weights, [1, 3])
    for init in (FIT, FIT.coefficients()):
        assert_array_equal(read("fit", SWAPPED, RIDGE, init=init).init[0], [-1, 2])
    with pytest.raises(ValueError, match=r"lam names the features 'a'.*Missing: 'b'"):
        read("fit", FRAME, je.L2Penalty(LAM[["a"]]))
    with pytest.raises(ValueError, match="counts the members"):
        read("sweep", FRAME, je.L2Penalty(LAM))
    for call in ("fit", "sweep"):
        with pytest.raises(ValueError, match="index of l2 differs from that of l1"):
            read(call, G, je.ElasticNetPenalty(LAM, LAM[::-1]))


def test_rows_whose_indexes_differ_are_refused():
    with pytest.raises(ValueError, match=r"index of y differs .* has 0, not 39"):
        je.fit(FRAME[::-1], Y, "square", RIDGE)
    square = pd.DataFrame(np.eye(40))  # The call says which axis has the rows, and not the shape.
    read("fit", FRAME, RIDGE, square.iloc[:, ::-1])
    read("fit_batch", FRAME, RIDGE, square[::-1])
    weights = pd.Series(1.0, Y.index[::-1])
    for call in [
        lambda: read("fit", G, RIDGE, weights=weights),
        lambda: read("fit", FRAME, RIDGE, square[::-1]),
        lambda: read("fit_batch", FRAME, RIDGE, square.iloc[:, ::-1]),
        lambda: read("fit_batch", [FRAME, FRAME[::-1]], RIDGE, [Y, Y]),
        lambda: read("fit_batch", [FRAME[::-1]] * 2, RIDGE, pd.DataFrame([Y, Y])),
        lambda: je.risk(FIT, FRAME, Y, "square", weights=weights),
        lambda: je.certify.holdout(FIT, FRAME[::-1], Y > 0),
        lambda: ERMRegressor().fit(FRAME, Y, weights),
        lambda: ERMRegressor().fit(FRAME, Y).score(FRAME[::-1], Y),
    ]:
        with pytest.raises(ValueError, match="The index of"):
            call()
    read("fit", FRAME[::-1], RIDGE, Y[::-1], weights=weights)


def test_categorical_codes_are_refused():
    shops = FRAME.assign(b=pd.Categorical(np.resize([10, 20, 30], 40)))
    for call in (lambda: read("fit", shops, RIDGE), lambda: ERMRegressor().fit(shops, Y)):
        with pytest.raises(ValueError, match=r"'b'.*features.encode"):
            call()
    read("fit", pd.get_dummies(shops), RIDGE)


def test_variation_that_rounding_wipes_out_is_refused():
    late = G @ [20, -10] + 1.7e9
    with pytest.raises(ValueError, match=r"Rounding y to float32.*make X float64"):
        read("fit", np.float32(G), RIDGE, late)
    with jax.enable_x64(False):
        for y in (late, np.int64(late), np.append(late[1:], 0)):
            with pytest.raises(ValueError, match="Rounding y to float32"):
                read("fit", G, RIDGE, y)
        with pytest.raises(ValueError, match=r"Rounding X .* column 'b'"):
            read("fit_batch", [FRAME, FRAME.assign(b=late)], RIDGE, [Y, Y])
        for y in (Y + 1000.1, np.full(40, 1.7e9 + 0.1), np.append(np.full(39, 0.1), 0.2)):
            read("fit", G, RIDGE, y)


def test_a_tie_in_the_training_loss_too_goes_to_the_strongest_regularizer():
    for factors in ([2.0, 10.0, 3.0], [3.0, 10.0, 2.0], [10.0, 3.0, 2.0]):  # Each gives θ = 0.
        penalty = je.L1Penalty(factors)
        cv = je.cross_validate(KEY, FRAME, FRAME.a, "square", penalty, metric="absolute")
        assert not np.ptp(cv.loss) and cv.regularizer.lam == 10


@pytest.mark.parametrize(
    ("regularizer", "best"),
    [
        (je.L2Ball(np.array([np.inf, 1, 2])), 1),
        (je.L1Penalty(np.array([[1, 0], [1, 1], [1, 2.0]])), 2),
    ],
)
def test_the_same_errors_in_other_folds_are_a_tie(regularizer, best):
    errors = np.array([[1, 3, 0], [2, 2, 0], [3, 1, 6]]) / 10
    scores = scoring.Scores(errors, np.zeros((3, 3), np.int32), np.full(3, 10.0))
    batch = je._fitting.Batch(3, frozenset({"data.regularizer.lam", "data.regularizer.radius"}))
    assert choice.choose(batch, 2, False, False, regularizer, [], scores)[2] == best


def test_messages_name_the_call_the_argument_the_cell_and_the_remedy():
    grid = je.L2Penalty([1.0, 2.0])
    with pytest.raises(TypeError, match=r"of cross_validate\(\)\. Did you mean 'folds'"):
        je.cross_validate(KEY, G, Y, "square", grid, fold=3)
    with pytest.raises(TypeError, match=r"of diagnose\(\)\. Did you mean 'intercept'"):
        je.diagnose(G, Y, "square", fit_intercept=True)
    for metric in ("accuracy", "zero_one", je.losses.Square, je.losses.Huber(-1.0)):
        with pytest.raises(ValueError, match=r"^metric "):
            je.cross_validate(KEY, G, Y, "square", grid, metric=metric)
    gaps = FRAME.astype("Float64").set_axis(np.arange(100, 140))
    gaps.iloc[3, 1] = pd.NA
    with pytest.raises(ValueError, match=r"X\[3, 1\] \(row 103, column 'b'\) is <NA>.*fillna"):
        je.fit(gaps, G[:, 0], "square")
    with pytest.raises(ValueError, match=r"not numbers, 'b'.*features.encode"):
        je.fit(FRAME.assign(b="clay"), Y, "square")
    with pytest.raises(ValueError, match=r"10 classes.*ERMClassifier"):
        je.fit(G, np.arange(40) % 10, "logistic")


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(
    ("phi", "slopes"),
    [
        (lambda u: (jnp.sqrt(1 + (1 - u) ** 2) + 1 - u) / 2, (-1, 0)),
        (lambda u: 3 * (jnp.sqrt(1 + (u + 1e4) ** 2) + u + 1e4), (0, 6)),
        (lambda u: jnp.where(u > 0, 1 / (1 + jnp.abs(u)), 1 - u), (-1, 0)),
        (lambda u: jnp.where(u > 0, 1e-3 * u * u, jnp.exp(-u) + u - 1), (-np.inf, np.inf)),
    ],
)
def test_the_slopes_of_a_users_loss_under_jit(phi, slopes, x64):
    loss = type("Own", (je.losses.MarginLoss,), {"phi": staticmethod(phi)})()
    with jax.enable_x64(x64):
        found = jax.jit(lambda: (*loss.slope_range(), loss.lipschitz()))()
    assert_allclose(found, [*slopes, np.abs(slopes).max()], atol=2e-6)


def test_a_bootstrap_holds_no_more_weights_than_its_budget(monkeypatch):
    held = []

    def solve(task, batch):  # Its "coefficients" are the weights that it was given.
        held.append(task.data.weights.nbytes)
        return known(task.data.weights, None)

    monkeypatch.setattr(replicates, "solve", solve)
    whole = je.bootstrap(KEY, G, Y, "square", replicates=101)
    parts = je.bootstrap(KEY, FRAME, Y, "square", replicates=101, memory=30_000)
    assert held[0] > 30_000 > 8 * max(held[1:])
    assert_array_equal(parts.theta, whole.theta)
    assert_array_equal(parts.theta.sum(1), 40)
    assert parts.feature_names == ("a", "b")


def test_a_bootstrap_in_parts_is_differentiable(monkeypatch):
    def solve(task, batch):
        theta = task.data.weights * task.data.regularizer.lam
        return known(np.zeros(theta.shape), None).replace(theta=theta, objective=theta[:, 0])

    def total(lam):
        options = {"replicates": 5, "memory": 30_000}
        return je.bootstrap(KEY, G, Y, "square", je.L2Penalty(lam), **options).theta.sum()

    monkeypatch.setattr(replicates, "solve", solve)
    assert jax.grad(total)(1.0) == 5 * 40


def test_the_parameters_of_an_estimator():
    with pytest.raises(ValueError, match="fit_intercept must be True or False"):
        ERMRegressor(fit_intercept="False").fit(G, Y)
    model = ERMRegressor(je.losses.Huber(1.0))
    model = clone(model.set_params(loss__delta=2, regularizer__lam=3, regularizer=RIDGE))
    assert (model.loss, model.regularizer) == (je.losses.Huber(2), je.L2Penalty(3))
    assert model.get_params()["loss__delta"] == 2
    with pytest.raises(ValueError, match="no field 'tau'"):
        model.set_params(loss__tau=0.5)


def test_an_estimator_matches_columns_that_are_not_text():
    numbered = pd.DataFrame(G)
    assert_allclose(ERMRegressor(lam=1.0).fit(numbered, Y).predict(numbered[[1, 0]]), Y / 2)


def test_class_weights_for_labels_that_look_like_numbers():
    labels = np.where(Y > 2, "1", "2")
    peer = LogisticRegression(tol=1e-10).fit(G, labels, np.where(Y > 2, 5, 1))
    for weights in ({"1": 5, "2": 1}, {1: 5}, pd.Series({"2": 1, "1": 5})):
        model = ERMClassifier(class_weight=weights).fit(G, labels)
        assert_allclose(model.coef_, peer.coef_, rtol=1e-4)
    with pytest.raises(ValueError, match="labels '3', but the classes are '1', '2'"):
        ERMClassifier(class_weight={"3": 5}).fit(G, labels)
    with pytest.warns(sklearn.exceptions.ConvergenceWarning):
        ERMClassifier(max_steps=1).fit(G, labels)


def test_an_estimator_with_an_optax_solver_pickles():
    model = ERMRegressor(solver=je.solvers.Optax(optax.sgd(0.25)))
    for same in (pickle.loads(pickle.dumps(model)), copy.copy(model), model):
        optimizer = same.solver.optimizer
        assert optimizer.update(np.ones(1), optimizer.init(np.ones(1)))[0] == -0.25
