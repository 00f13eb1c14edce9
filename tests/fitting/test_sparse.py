"""A sparse X gives the dense answer, and is never made dense."""

import pickle
import tracemalloc

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal
from oracles import LOSSES, Reference, sample
from sklearn.linear_model import LogisticRegression, Ridge

import jaxerm as je
from jaxerm._designs.matrices import column_norms, equal_rows, row_norms, take_rows, with_ones
from jaxerm._fitting.xla import layout

slow = pytest.mark.slow
KEY = jax.random.key(0)


def awkward(name="logistic", n=60, d=24, columns=None):
    """Mostly zeros, with an empty row and column, a full row, and a full column far from zero."""
    X, y, weights = sample(name, n, d, columns=columns)
    kept = np.random.default_rng(1).random(X.shape) < 0.25
    kept[3], kept[4], kept[:, 1], kept[:, 7] = True, False, True, False
    X[:, 1] += 10
    return X * kept, y, weights


X, Y, WEIGHTS = awkward()
S = je.sparse(X)


@pytest.mark.parametrize("seed", range(4))
def test_products_and_norms_match_numpy_however_uneven_the_lines(seed):
    rng = np.random.default_rng(seed)
    n, d = [(1, 1), (7, 3), (40_000, 5), (6, 3000)][seed]
    A = rng.normal(size=(n, d)) * (rng.random((n, d)) < rng.random(d) * rng.random((n, 1)))
    A[:, -1] *= n < 9 or rng.random(n) < 0.5
    x, v, rows = rng.normal(size=(d, 2)), rng.normal(size=(3, n)), rng.integers(n, size=5)

    @jax.jit
    def all_of(M):
        back = jax.grad(lambda x: v[0] @ (M @ x))(x[:, 0])
        sizes = row_norms(M), column_norms(M), v @ with_ones(M), with_ones(M) @ np.ones(d + 1)
        return M @ x, v @ M, back, M.toarray(), take_rows(M, rows), *sizes

    sizes = np.linalg.norm(A, axis=1), np.linalg.norm(A, axis=0)
    expected = A @ x, v @ A, v[0] @ A, A, A[rows], *sizes, np.c_[v @ A, v.sum(1)], A.sum(1) + 1
    for found, wanted in zip(all_of(je.sparse(sp.csr_array(A))), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-10)


def test_a_long_column_does_not_drift_in_float32():
    n = 2**21
    column = sp.coo_array((np.full(n // 4, 0.1, "f4"), (np.arange(n // 4), np.zeros(n // 4, int))))
    column.resize(n, 1)
    assert_allclose(np.ones(n, "f4") @ je.sparse(column), np.float32(0.1) * n / 4, rtol=1e-6)


def untidy():
    """Return X with duplicates, stored zeros, falling indices and 64 bits for each."""
    rows, columns = (np.tile(a, 3) for a in X.nonzero())
    order = np.lexsort((-columns, rows))
    values = np.concatenate([2 * X[X != 0], -X[X != 0], 0 * X[X != 0]])[order]
    matrix = sp.csr_matrix(
        (values, columns[order], np.searchsorted(rows[order], range(61))), X.shape
    )
    matrix.indices, matrix.indptr = matrix.indices.astype("i8"), matrix.indptr.astype("i8")
    return matrix


@pytest.mark.parametrize(
    "make",
    [
        *(lambda f=f: sp.coo_array(X).asformat(f) for f in ("csc", "coo", "lil", "dok", "bsr")),
        untidy,
        lambda: BCOO.fromdense(X, nse=X.size // 2),
        lambda: BCOO.fromdense(X, n_batch=1),
        lambda: BCSR.fromdense(X),
    ],
)
def test_every_format_is_read_and_left_as_it_was(make):
    before = pickle.dumps(matrix := make())
    assert_array_equal(je.sparse(matrix).toarray(), X)
    assert_allclose(
        je.risk(np.ones(24), matrix, Y, "hinge"), np.maximum(1 - Y * X.sum(1), 0).mean()
    )
    assert pickle.dumps(matrix) == before


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32])
def test_other_dtypes(dtype):
    found = je.sparse(sp.csr_array(X > 0).astype(dtype))
    assert found.dtype == ("f4" if dtype == np.float32 else "f8")
    assert_array_equal(found.toarray(), X > 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.sparse(sp.csc_array(np.where(X[3, 9] == X, np.nan, X))), r"X\[3, 9\] is nan"),
        (lambda: je.sparse(sp.csr_array(X * 1j)), "must be real"),
        (lambda: je.sparse(sp.csr_array((0, 3))), "is empty"),
        (lambda: je.sparse(np.ones(3)), r"shape \(n, d\)"),
        (lambda: jax.jit(je.sparse)(BCOO.fromdense(X)), r"jaxerm.sparse\(X\) outside jit"),
        (lambda: jax.jit(lambda A: je.risk(X[0], A, Y, "hinge"))(BCOO.fromdense(X)), "outside jit"),
        (lambda: je.sparse(pd.DataFrame({"a": [1.0]})), "no column names"),
        (lambda: je.fit_batch([S, S], [Y, Y], "hinge"), "must be one matrix"),
        (lambda: S @ S, "dense arrays only"),
        (lambda: S @ np.ones(3), "cannot multiply"),
        (lambda: jax.grad(lambda M: (M @ np.ones(24))[0], allow_int=True)(S), "no derivative"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_matrix_may_be_closed_over_or_outlive_float64():
    closed = BCSR.fromdense(X)
    assert_allclose(jax.jit(lambda x: je.sparse(closed) @ x)(X[3]), X @ X[3])
    with jax.enable_x64(False):
        assert_allclose(je.risk(X[3], S, Y, "square"), np.mean((X @ X[3] - Y) ** 2) / 2, rtol=1e-5)


@slow
def test_estimators_and_splitters_get_the_entries():
    class ByRowSum:
        def split(self, A, y, groups):
            assert_array_equal(A.toarray(), X)
            yield np.split(np.argsort(A.sum(1)), 2)
            yield np.split(np.argsort(-A.sum(1)), 2)

    je.cross_validate(KEY, S, Y, "square", je.L2Penalty(np.ones(2)), folds=ByRowSum())
    model = je.estimators.ERMRegressor().fit(S, Y)
    assert_allclose(model.predict(BCOO.fromdense(X)), Ridge().fit(X, Y).predict(X), atol=1e-6)


@pytest.mark.xla
def test_the_plan_takes_dense_products_where_they_are_cheaper():
    def design(X, **options):
        return je.explain(X, np.ones(X.shape[0]), "logistic", je.L2Penalty(0.1), **options)

    thin, full = (sp.random_array((1100, 1000), density=share, rng=0) for share in (0.01, 0.1))
    assert "design         sparse" in design(thin)
    assert "design         dense" in design(full)
    assert "design         sparse" in design(full, memory=2**26)
    assert "design         sparse" in design(S)


GROUPS = np.arange(24) // 3
PAIRS = [
    ("logistic", je.L2Penalty(0.01), {}),
    ("square", je.L1Penalty(0.05), {}),
    ("hinge", je.L2Penalty(0.05), {}),
    ("softmax", je.L2Penalty(0.02), {}),
    ("softmax", je.GroupL1Penalty(0.03), {}),
    ("hinge", je.L1Penalty(0.02), {}),
    ("pinball", je.L2Ball(0.5), {}),
    ("poisson", je.ElasticNetPenalty(0.02, 0.01), {"offset": np.linspace(0, 1, 60)}),
    ("huber", je.GroupL1Penalty(0.05, GROUPS), {"lower": -0.1}),
    ("exponential", je.L1Ball(2.0), {}),
    ("squared_hinge", je.LpBall(np.inf, 0.2), {}),
    ("square", None, {}),
]


@pytest.mark.parametrize(
    ("name", "regularizer", "options"),
    [*PAIRS[:2], *(pytest.param(*pair, marks=slow) for pair in PAIRS[2:])],
)
@pytest.mark.both_engines
def test_fits_agree_with_cvxpy(name, regularizer, options):
    X, y, weights = awkward(name)
    options |= {"weights": weights, "intercept": True}
    fit = je.fit(je.sparse(X), y, LOSSES[name], regularizer, **options).check()
    Reference(X, y, name, regularizer, **options).check(fit, 1e-8)


@slow
@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[1], PAIRS[2]])
def test_gaps_are_true_in_float32_beside_a_column_far_from_zero(pair):
    name, regularizer, _ = pair
    X, y, _ = awkward(name)
    X = (X + 1e3 * (np.arange(24) == 1)).astype("f4")
    fit = je.fit(je.sparse(X), y, name, regularizer, intercept=True, float64=False).check()
    centre = X.mean(0, dtype=float)
    moved = fit.replace(intercept=float(fit.intercept) + centre @ np.float64(fit.theta))
    Reference(X - centre, y.astype("f4"), name, regularizer, intercept=True).check(moved, 1e-4)


@slow
@pytest.mark.parametrize("name", ["hinge", "logistic"])
@pytest.mark.parametrize("largest", [pytest.param(4, id="products"), pytest.param(20, id="kernel")])
def test_newtons_systems_are_solved_by_products(monkeypatch, name, largest):
    monkeypatch.setattr(layout, "LARGEST_FACTOR", largest)
    X, y, _ = awkward(name, n=20)
    penalty, options = je.ElasticNetPenalty(0.02, 0.01), {"solver": je.solvers.Newton()}
    named = "ConjugateGradients" if largest < 20 else "Woodbury"
    assert named in je.explain(je.sparse(X), y, name, penalty, **options)
    fit = je.fit(je.sparse(X), y, name, penalty, **options).check()
    Reference(X, y, name, penalty).check(fit, 1e-8)


@slow
@pytest.mark.parametrize(
    ("name", "kind", "strength", "largest"),
    [
        ("logistic", je.L2Penalty, 0.02, 4096),
        ("square", je.L1Ball, 1.0, 4),
        ("hinge", je.L2Penalty, 0.05, 4),
    ],
)
def test_derivatives_agree_with_finite_differences(monkeypatch, name, kind, strength, largest):
    monkeypatch.setattr(layout, "LARGEST_FACTOR", largest)
    X, y, weights = awkward(name)
    moves = np.cos(np.arange(60))

    def risk(t, X):
        targets = y + t * moves if name == "square" else y
        options = {"weights": weights * (1 + t * moves), "intercept": True, "tol": 1e-13}
        return je.risk(
            je.fit(X, targets, name, kind(strength * (1 + t)), **options), X, y, "square"
        )

    both = jax.jit(jax.value_and_grad(risk))
    ahead, behind, here = (both(t, je.sparse(X)) for t in (1e-5, -1e-5, 0.0))
    assert_allclose(here[1], (ahead[0] - behind[0]) / 2e-5, rtol=1e-5)


@slow
@pytest.mark.both_engines
def test_batches_and_folds_match_the_dense_ones():
    penalty, options = je.L2Penalty(np.logspace(0, -2, 4)), {"intercept": True}
    dense, found = (je.cross_validate(KEY, A, Y, "logistic", penalty, **options) for A in (X, S))
    assert_allclose(found.loss, dense.loss, rtol=1e-5)
    assert_allclose(found.fit.scores(S), dense.fit.scores(X), atol=1e-4)
    dense, found = (je.fit_batch(A, [Y, -Y, X[:, 0]], "square", je.L1Penalty(0.1)) for A in (X, S))
    assert_allclose(found.check().theta, dense.theta, atol=1e-7)


@slow
def test_minibatches_take_the_rows_of_a_sparse_design():
    solver = je.solvers.Optax(optax.sgd(0.002), batch_size=8, key=KEY)
    with pytest.warns(je.ConvergenceWarning):
        dense, found = (
            je.fit(A, Y, "logistic", je.L2Penalty(0.1), solver=solver, max_steps=20) for A in (X, S)
        )
    assert_allclose(found.theta, dense.theta, atol=1e-9)


@slow
@pytest.mark.parametrize(
    "function_class",
    [je.classes.Linear(je.L1Ball(2.0)), je.classes.VectorLinear(2, 1.0), je.classes.Finite()],
)
def test_complexities_match_the_dense_ones(function_class):
    dense, found = (je.rademacher(KEY, function_class, A, signs="independent") for A in (X, S))
    assert_allclose([found.value, found.upper(0.1)], [dense.value, dense.upper(0.1)], rtol=1e-9)


@slow
def test_certificates_match_the_dense_ones():
    theta = np.linalg.lstsq(X, Y)[0]
    for certificate in (je.certify.margin, je.certify.pac_bayes, je.certify.holdout):
        dense, found = (certificate(theta, A, Y) for A in (X, S))
        assert_allclose(*(jax.tree.leaves(each) for each in (found, dense)), rtol=1e-7)
    terms = je.certify.margin(theta, S, Y, key=KEY).terms
    estimate = je.rademacher(KEY, je.classes.Linear(je.L2Ball(1.0)), X).value
    assert estimate < terms["complexity"] * terms["margin"] / 2 <= np.linalg.norm(X) / 60 + 1e-9


@slow
def test_a_sparse_population_is_the_dense_one():
    rows = np.arange(70) % 60
    labels = np.where(np.arange(70) < 65, Y[rows], -Y[rows])
    dense, found = (je.distributions.Empirical(A, labels) for A in (X[rows], je.sparse(X[rows])))
    assert len(set(equal_rows(found.X))) == 60
    assert_allclose(found.bayes_risk(), 5 / 70)
    assert_array_equal(found.sample(KEY, 9)[0], dense.sample(KEY, 9)[0])
    dense, found = (
        je.excess_risk(KEY, each, "logistic", je.L2Ball(1.0), [128], replicates=4)
        for each in (dense, found)
    )
    assert_allclose(*([s.excess, s.bound, s.rademacher] for s in (found, dense)), atol=1e-6)


@slow
@pytest.mark.both_engines
def test_text_that_would_take_terabytes_dense_matches_scikit_learn():
    rng, n, d = np.random.default_rng(0), 200_000, 1_000_000
    words = np.minimum(rng.zipf(1.2, 4 * n), d) - 1
    A = sp.csr_array((np.full(4 * n, 0.5), (np.arange(4 * n) // 4, words)), (n, d))
    y = A @ rng.normal(size=d) + rng.logistic(size=n) > 0
    A.indices, A.indptr = A.indices.astype("i4"), A.indptr.astype("i4")
    tracemalloc.start()
    model = je.estimators.ERMClassifier(lam=1e-3).fit(A, y)
    assert tracemalloc.get_traced_memory()[1] < 2**28
    tracemalloc.stop()
    peer = LogisticRegression(C=1 / (1e-3 * n), solver="newton-cg", tol=1e-9).fit(A, y)
    assert_allclose(model.coef_, peer.coef_, atol=1e-4)
    for call in (
        lambda: je.rademacher(KEY, je.classes.Stumps(), A),
        lambda: je.leave_one_out(A, y, "logistic", je.L2Penalty(0.1)),
        lambda: je.features.standardize(je.sparse(A)),
        lambda: je.distributions.Empirical(A, y).sample(KEY, 1000),
    ):
        with pytest.raises(ValueError, match="as a dense array"):
            call()
