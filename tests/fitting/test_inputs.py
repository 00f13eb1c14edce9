"""Bad input: a clear error when it is concrete, a status when it is traced."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from oracles import G_LABELS, G, L

import jaxerm as je
from jaxerm._fitting.status import Circumstances, failure_report


def spoiled(array, value):
    array = np.array(array)
    array.flat[3] = value
    return array


class Cauchy(L.RegressionLoss):
    scale: float

    def phi(self, u):
        return jax.numpy.log1p((u / self.scale) ** 2)


class Lines(L.MarginLoss):
    slope: float
    offset: float

    def lines(self):
        return (-2.0, 1.0), (self.slope, self.offset), (0.0, 0.0)


GOOD = {"X": G, "y": G_LABELS, "loss": "logistic", "regularizer": je.L2Penalty(0.1)}
BAD = [
    ({"X": G[:, 0]}, r"X must have shape \(n, d\)"),
    ({"X": G[:0], "y": G_LABELS[:0]}, "X is empty"),
    ({"X": spoiled(G, np.nan)}, r"X\[1, 1\] is nan"),
    ({"X": spoiled(G, np.inf)}, r"X\[1, 1\] is inf"),
    ({"X": G + 1j}, "must be real"),
    ({"X": [["a", "b"]] * 40}, "array of numbers"),
    ({"y": G_LABELS[:, None]}, r"y must have shape \(40,\)"),
    ({"y": spoiled(G_LABELS, 0)}, "it holds -1, 0, 1"),
    ({"y": spoiled(G_LABELS, np.nan), "loss": "square"}, r"y\[3\] is nan"),
    ({"weights": spoiled(np.ones(40), -1)}, r"weights\[3\] is -1"),
    ({"weights": np.zeros(40)}, "weights must be positive"),
    ({"weights": np.ones(39)}, "weights must have shape"),
    ({"regularizer": je.L2Penalty(-1.0)}, "lam must be non-negative"),
    ({"regularizer": je.L2Penalty(np.ones(3))}, "use sweep"),
    ({"regularizer": je.L2Ball(-1.0)}, "radius must be non-negative"),
    ({"regularizer": je.L1Ball(np.nan)}, "radius must be non-negative"),
    ({"regularizer": je.LpBall(0.5, 1.0)}, "p must be in"),
    ({"regularizer": 0.1}, "such as L2Penalty"),
    ({"loss": "logit"}, "one of quadratic, logistic"),
    ({"loss": "huber"}, r"Huber\(delta\)"),
    ({"loss": L.Pinball(1.5)}, "tau must be in"),
    ({"loss": "zero_one"}, "evaluation and theory only"),
    ({"loss": "hinge", "solver": je.solvers.ProjectedGradient()}, "needs a smooth loss"),
    ({"loss": Cauchy(1.0)}, "Cauchy must be convex"),
    ({"loss": Lines(-3.0, 1.0)}, "rising slope"),
    ({"loss": Lines(-1.0, -5.0)}, "touches the loss"),
    (
        {"X": np.ones((40, 600)), "regularizer": je.L1Penalty(1), "solver": je.solvers.Spectral()},
        "side 600",
    ),
    ({"solver": optax.sgd(0.1)}, "Wrap an Optax optimiser"),
    ({"solver": je.solvers.Optax(optax.sgd(0.1), batch_size=0)}, "integer of at least 1"),
    ({"init": np.ones(3)}, "init must have shape"),
    ({"init": [0, np.nan]}, r"init\[1\] is nan"),
    ({"tol": -1}, "tol must be non-negative"),
    ({"max_steps": 1.5}, "whole number"),
    ({"memory": 100}, "needs .* of working memory"),
]


@pytest.mark.parametrize(("change", "message"), BAD, ids=[message for _, message in BAD])
def test_concrete_faults_raise(change, message):
    with pytest.raises(ValueError, match=message):
        je.fit(**GOOD | change)


def test_concrete_faults_raise_inside_jit_too():
    with pytest.raises(ValueError, match=r"X\[1, 1\] is nan"):
        jax.jit(lambda lam: je.fit(spoiled(G, np.nan), G_LABELS, "logistic", je.L2Penalty(lam)))(
            0.1
        )


def test_batch_axes_are_checked():
    with pytest.raises(ValueError, match="leading batch axis"):
        je.sweep(**GOOD)
    with pytest.raises(ValueError, match="l1 has 2, l2 has 3"):
        je.sweep(G, G_LABELS, "logistic", je.ElasticNetPenalty(np.ones(2), np.ones(3)))


def test_traced_faults_flag_their_member_only():
    y, weights, lam = np.tile(G_LABELS, (6, 1)), np.ones((6, 40)), np.full(6, 0.1)
    y[1, 0], weights[2, 0], weights[3], lam[4] = 2, -1, 0, -0.1
    one = lambda y, w, lam: je.fit(G, y, "logistic", je.L2Penalty(lam), weights=w)  # noqa: E731
    fits = jax.jit(jax.vmap(one))(y, weights, lam)
    np.testing.assert_array_equal(fits.status, [0, 4, 4, 4, 4, 0])
    assert np.isnan(fits.theta[1:5]).all()
    np.testing.assert_allclose(fits.theta[0], je.fit(**GOOD).theta, rtol=1e-4)
    with pytest.raises(je.ConvergenceError, match=r"4 of 6 members \(1, 2, 3, 4\) had invalid"):
        fits.check()


def test_a_field_may_not_hide_a_method():
    with pytest.raises(TypeError, match="'width' hides a method"):

        class Wide(L.MarginLoss):
            width: float


def test_a_traced_loss_that_is_not_convex_is_flagged():
    fit = jax.jit(lambda loss: je.fit(**GOOD | {"loss": loss}))(Cauchy(1.0))
    assert fit.status == je.Status.INVALID_INPUT


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, pd.DataFrame, scipy.sparse.csr_array, np.int64]
)
def test_containers(convert):
    fit = je.fit(**GOOD | {"X": convert(G), "y": pd.Series(G_LABELS)})
    np.testing.assert_array_equal(fit.theta, je.fit(**GOOD).theta)
    np.testing.assert_array_equal(fit.predict(convert(np.zeros((1, 2)))), [1])


def test_sparse_data_too_large_to_make_dense():
    with pytest.raises(ValueError, match="JAXERM_DENSE_LIMIT"):
        je.features.random_fourier(jax.random.key(0), scipy.sparse.csr_array((10**6, 10**6)), 2)


@pytest.mark.slow
def test_an_objective_that_float32_cannot_hold_has_not_converged():
    y = np.float32(1e25 * np.cos(np.arange(len(G))))
    with pytest.warns(je.ConvergenceWarning, match="overflowed"):
        assert not je.fit(np.float32(G), y, "square", je.L2Penalty(0.1)).converged


def test_a_column_that_float32_wipes_out_is_named():
    timestamps = np.column_stack([G[:, 0], 1.7e9 + np.arange(len(G))])
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="column 1"):
            je.fit(timestamps, G_LABELS, "logistic")
        # Rows that are only scored need not differ.
        assert je.risk([0.0, 1e-9], timestamps, np.full(40, 1.7), "absolute") < 1e-6


@pytest.mark.xla
@pytest.mark.parametrize("shape", [(1000, 2), (300, 30), (20, 900)])
def test_the_budget_that_a_refusal_names_is_enough(shape):
    arguments = np.ones(shape), np.ones(shape[0]), "square", je.L1Penalty(0.1)
    with pytest.raises(ValueError, match="Pass memory=") as refusal:
        je.explain(*arguments, memory=100)
    advice = int(str(refusal.value).split("memory=")[1].split()[0])
    assert "stage 1" in je.explain(*arguments, memory=advice)


FLOAT64, FLOAT32 = np.dtype("f8"), np.dtype("f4")


@pytest.mark.parametrize(
    ("status", "known", "remedy"),
    [
        (je.Status.STALLED, Circumstances(FLOAT64, "identity"), "Standardise"),
        (je.Status.STALLED, Circumstances(FLOAT64, "identity", strict=True), "Raise tol"),
        (je.Status.STALLED, Circumstances(FLOAT32, "identity"), "float64=True"),
        (je.Status.STALLED, Circumstances(FLOAT32, "identity", solver="Optax"), "solver=None"),
        (je.Status.MAX_STEPS, Circumstances(FLOAT32, "identity"), "Raise max_steps"),
    ],
)
def test_a_failure_names_one_remedy(status, known, remedy):
    remedies = "Standardise", "Raise tol", "float64=True", "solver=None", "Raise max_steps"
    assert [each for each in remedies if each in failure_report(status, known)] == [remedy]


@pytest.mark.parametrize(
    ("y", "loss", "regularizer", "cause"),
    [
        (G[:, 0] > 0, "logistic", None, "separable"),
        (np.ones(40), "logistic", None, "a class has no rows"),
        (np.zeros(40), "poisson", je.L2Penalty(0.1), "targets are all zero, so the intercept"),
    ],
)
def test_a_missing_minimiser_is_given_its_one_cause(y, loss, regularizer, cause):
    with pytest.warns(je.ConvergenceWarning, match=cause) as caught:
        je.fit(G, y, loss, regularizer, intercept=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert str(caught[0].message).count(". ") == 1
