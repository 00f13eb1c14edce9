"""Frames of polars and Arrow keep their names, as those of pandas do."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxerm as je

X = np.random.default_rng(0).normal(size=(50, 2))
Y = 150 + X @ [30.0, -2.0]
FORWARD, BACKWARD = {"a": X[:, 0], "b": X[:, 1]}, {"b": X[:, 1], "a": X[:, 0]}
LIBRARIES = pytest.mark.parametrize("frame", [pl.DataFrame, pa.table], ids=["polars", "arrow"])


@LIBRARIES
@pytest.mark.parametrize("trained_on", [pd.DataFrame, pl.DataFrame, pa.table])
def test_features_are_matched_by_name(trained_on, frame):
    fit = je.fit(trained_on(FORWARD), Y, "square", intercept=True)
    assert fit.feature_names == ("a", "b")
    assert_allclose(fit.predict(frame(BACKWARD)), Y)
    assert je.risk(fit, frame(BACKWARD), Y, "square") < 1e-20
    with pytest.raises(ValueError, match="Missing: 'b'"):
        fit.predict(frame({"a": X[:, 0], "c": X[:, 1]}))


@LIBRARIES
def test_batches_targets_and_feature_maps_are_matched_too(frame):
    fits = je.fit_batch([frame(FORWARD), frame(BACKWARD)], [Y, Y], "square", intercept=True)
    assert_allclose(fits.theta, [[30, -2]] * 2)
    fit = je.fit(X, frame(FORWARD), "square")
    assert fit.output_names == ("a", "b")
    assert je.risk(fit, X, frame(BACKWARD), "square") < 1e-20
    scale = je.features.standardize(frame(FORWARD))
    assert_allclose(scale(frame(BACKWARD)), (X - X.mean(0)) / X.std(0))
    key, penalties = jax.random.key(0), je.L2Penalty([1.0, 1e-9])
    found = je.cross_validate(key, frame(BACKWARD), Y, "square", penalties, intercept=True)
    assert_allclose(found.fit.predict(frame(FORWARD)), Y)


@LIBRARIES
@pytest.mark.parametrize("column", [["1", "2"] * 25, [datetime.date(2020, 1, 1)] * 50])
def test_text_and_dates_are_not_taken_for_numbers(frame, column):
    with pytest.raises(ValueError, match=r"not numbers, 'c'|array of numbers"):
        je.fit(frame(FORWARD | {"c": column}), Y, "square")


def test_categories_and_lazy_frames_are_refused():
    regions = pl.DataFrame({"region": pl.Series(["1", "2"] * 25).cast(pl.Categorical)})
    with pytest.raises(ValueError, match="not numbers, 'region'"):
        je.fit(regions, Y, "square")
    with pytest.raises(ValueError, match="Collect it first"):
        je.fit(pl.LazyFrame(FORWARD), Y, "square")


def test_record_batches_and_columns_that_arrow_backs():
    fit = je.fit(pd.DataFrame(FORWARD), Y, "square", intercept=True)
    assert_allclose(fit.predict(pa.record_batch(BACKWARD)), Y)
    for cells in (pa.array(["1", "2"] * 25), pa.array([1, 2] * 25).dictionary_encode()):
        frame = pd.DataFrame({"c": pd.arrays.ArrowExtensionArray(cells)})
        with pytest.raises(ValueError, match="not numbers, 'c'"):
            je.fit(frame, Y, "square")
        assert je.features.encode(frame).output_names == ("c=1", "c=2")
