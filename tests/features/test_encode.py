"""`encode` against pandas' and scikit-learn's encoders, and the names that maps hand on."""

import datetime
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler, normalize

import jaxerm as je
from jaxerm.estimators import ERMRegressor

RANDOM = np.random.default_rng(0)
COLUMNS = {
    "size": RANDOM.normal(size=30).tolist(),
    "soil": ["sand", "clay", "loam"] * 10,
    "rooms": RANDOM.integers(1, 4, 30).tolist(),
    "arm": ["b", "a"] * 15,
    "lift": (RANDOM.random(30) < 0.5).tolist(),
}
FRAME = pd.DataFrame(COLUMNS)
NAMES = ("size", "soil=clay", "soil=loam", "soil=sand", "rooms", "arm=a", "arm=b", "lift")
DUMMIES = pd.get_dummies(FRAME, prefix_sep="=")[list(NAMES)].astype(float)
Y = 2 * FRAME["size"] + 5 * (FRAME.soil == "loam")
LIBRARIES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])


@LIBRARIES
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("drop_first", "left_out"),
    [(False, []), (True, ["soil=clay", "arm=a"]), ("if_binary", ["arm=a"])],
)
def test_every_library_gives_the_dummies_of_pandas(frame, sparse, drop_first, left_out):
    encode = je.features.encode(frame(COLUMNS), drop_first=drop_first, sparse=sparse)
    wanted = DUMMIES.drop(columns=left_out)
    for new in (FRAME.iloc[:, ::-1].assign(other="x"), pl.DataFrame(COLUMNS)):
        X = encode(new)
        assert sp.issparse(X) == sparse and X.feature_names == tuple(wanted)
        assert_array_equal(X.toarray() if sparse else X, wanted)


def test_declared_categories_keep_their_order_and_only_the_values_that_occur():
    levels, cells = ["low", "none", "high"], ["high", "low", "high"]
    for frame in (
        pd.DataFrame({"c": pd.Categorical(cells, levels)}),
        pl.DataFrame({"c": pl.Series(cells, dtype=pl.Enum(levels))}),
    ):
        assert je.features.encode(frame).output_names == ("c=low", "c=high")
    for frame in (
        pl.DataFrame({"c": pl.Series(["2", "1", "2"]).cast(pl.Categorical)}),
        pa.table({"c": pa.array([2, 1, 2]).dictionary_encode()}),
    ):
        assert_array_equal(je.features.encode(frame)(frame), [[0, 1], [1, 0], [0, 1]])
    encode = je.features.encode(FRAME[["rooms", "size"]], categorical="rooms")
    assert_array_equal(encode(pd.DataFrame({"rooms": [2.0], "size": [7]})), [[0, 1, 0, 7]])
    assert encode.groups.tolist() == [0, 0, 0, 1]


@LIBRARIES
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"soil": ["peat"] * 30}, "'soil' has 'peat', which the map never saw"),
        ({"soil": ["sand", None] * 15}, "'soil' is missing in the row at position 1"),
        ({"rooms": [1, None] * 15}, "'rooms' is missing"),
        ({"lift": [True, None] * 15}, "'lift' is missing"),
        ({"size": [np.inf] * 30}, "'size' is infinite"),
        ({"size": ["1"] * 30}, "'size' held numbers"),
        ({"size": [datetime.date(2020, 1, 1)] * 30}, "'size' holds date"),
        ({"arm": None}, "no column 'arm'"),
    ],
)
def test_what_cannot_be_encoded_is_named(frame, changes, message):
    columns = {name: cells for name, cells in (COLUMNS | changes).items() if cells}
    with pytest.raises(ValueError, match=message):
        je.features.encode(FRAME)(frame(columns))


@pytest.mark.parametrize("sparse", [False, True])
def test_names_reach_the_fit_through_a_saved_chain(sparse, tmp_path):
    encode = je.features.encode(FRAME, drop_first=True, sparse=sparse)
    je.io.save(tmp_path / "map.json", encode.then(je.features.standardize(encode(FRAME))))
    phi = pickle.loads(pickle.dumps(je.io.restore(tmp_path / "map.json").results))
    X, rows = phi(FRAME), RANDOM.permutation(30)[:25]
    fit = je.fit(X[rows], Y.iloc[rows], "square", intercept=True)
    assert fit.feature_names == encode.output_names
    assert_allclose(fit.predict(phi(pl.DataFrame(COLUMNS))), Y, atol=1e-7)
    assert_allclose(jax.jit(fit.predict)(je.sparse(X)), Y, atol=1e-7)
    assert_allclose(ERMRegressor(lam=1e-12).fit(X, Y).predict(X), Y, atol=1e-4)
    assert pickle.loads(pickle.dumps(X)).shape == X.shape
    with pytest.raises(ValueError, match="The index of y"):
        je.fit(X, Y.iloc[::-1], "square")


def test_only_rows_keep_the_names_and_other_results_are_plain():
    X = je.features.standardize(DUMMIES)(DUMMIES)
    assert X[:5].feature_names == X[DUMMIES.lift > 0, :].feature_names == NAMES
    assert pickle.loads(pickle.dumps(X[[1, 2], ...].astype("f4").copy())).feature_names == NAMES
    assert X[:, ::-1].feature_names is X.T.feature_names is X[0].feature_names is None
    assert type(X + 1) is type(X.mean(0)) is np.ndarray and type(X.sum()) is np.float64
    backward = je.features.standardize(DUMMIES.iloc[:, ::-1])(DUMMIES)
    fit = je.fit(X, Y, "square", je.L2Penalty(0.1))
    assert_allclose(fit.predict(backward), fit.predict(X))


def test_sparse_matrices_stay_sparse():
    X = sp.random_array((50, 20), density=0.1, rng=RANDOM, format="csc")
    assert_allclose(je.features.unit_norm()(X).toarray(), normalize(X.toarray()))
    wanted = StandardScaler(with_mean=False).fit_transform(X.toarray())
    assert_allclose(je.features.standardize(X)(X).toarray(), wanted)


def test_a_large_mean_is_taken_off_before_rounding_to_float32():
    X = 1.7e9 + RANDOM.normal(size=(40, 1))
    with jax.enable_x64(False):
        found = je.features.standardize(X)(X)
    assert found.dtype == np.float32
    assert_allclose(found, (X - X.mean()) / X.std(), atol=1e-6)
