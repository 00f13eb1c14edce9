"""Names on the outputs, metrics that mislead, and new fits in the older tools."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from oracles import sample
from sklearn.metrics import get_scorer, mean_poisson_deviance

import jaxerm as je
from jaxerm.estimators import ERMRegressorCV

KEY, LAMS, MOVED = jax.random.key(0), np.logspace(1, -2, 4), list("wuv")
X, TARGETS, _ = sample("square", columns=3)
FRAME, Y = pd.DataFrame(X, columns=list("abcde")), pd.DataFrame(TARGETS, columns=list("uvw"))
RIDGES, ROWS = je.L2Penalty(LAMS), np.arange(40)


def test_outputs_are_matched_by_name(tmp_path):
    offset = Y**2 / 10
    fit = je.fit(FRAME, Y, "square", offset=offset[MOVED])
    assert_allclose(fit.theta, np.linalg.lstsq(X, Y - offset)[0], atol=1e-9)
    assert_allclose(je.risk(fit, FRAME, Y[MOVED], "square", offset=offset[MOVED]), fit.objective)
    assert_allclose(fit.predict(FRAME, offset=offset[MOVED]), X @ fit.theta + offset.to_numpy())
    assert fit.coefficients().loc["v", "c"] == fit.theta[2, 1]
    with pytest.raises(ValueError, match=r"names the outputs.*Missing: 'w'"):
        je.risk(fit, FRAME, Y.rename(columns={"w": "z"}), "square")
    with pytest.raises(ValueError, match="not a pandas object"):
        je.risk(fit.coefficients(), FRAME, ROWS % 3, "softmax")
    with pytest.raises(ValueError, match="not a pandas object"):
        je.fit(FRAME, Y, "square", init=fit.coefficients())
    je.io.save(tmp_path / "fit.json", {"fit": fit}, seed=0)
    assert je.io.restore(tmp_path / "fit.json").results["fit"].output_names == tuple("uvw")


BACKWARDS, BY_FEATURE = pd.Series(ROWS)[::-1], pd.Series([0, 0, 1, 1, 2], list("abcde"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.fit_batch(X, Y.T, "square", offset=Y[MOVED].T), "Align the members"),
        (
            lambda: je.fit(
                X, Y, "square", je.GroupL1Penalty(1, BY_FEATURE), upper=BY_FEATURE[::-1]
            ),
            "Align the features",
        ),
        (
            lambda: je.cross_validate(KEY, X, Y.u, "square", RIDGES, groups=BACKWARDS),
            "Align the rows",
        ),
        (
            lambda: je.cross_validate_batch(KEY, X, Y.T, "square", RIDGES, offset=BACKWARDS),
            "Align the rows",
        ),
        (
            lambda: je.cross_validate(KEY, X, Y.u, "square", RIDGES, folds=[(ROWS, ROWS[:9])]),
            "which it also holds out",
        ),
    ],
)
def test_doubtful_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": [[0, 1, 2], [3, 4, 5]]}, "must be pairs"),
        ({"folds": [(ROWS[1:], [99])]}, "below 40"),
        ({"groups": ["a", np.nan] * 20}, "none may be missing"),
        ({"metric": get_scorer("r2")}, "not a scorer"),
        ({"metric": lambda y, scores: None}, "returned None"),
    ],
)
def test_bad_folds_and_metrics_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        je.cross_validate(KEY, X, Y.u, "square", RIDGES, **options)


def test_a_metric_that_is_nan_chooses_nothing():
    targets = np.stack([Y.u, np.ones(40)])  # A constant has no R².
    with pytest.raises(ValueError, match="No member is left"):
        je.cross_validate(KEY, X, targets[1], "square", RIDGES, metric="r2")
    with pytest.warns(UserWarning, match="metric is NaN in 20 fits"):
        found = je.cross_validate_batch(KEY, X, targets, "square", RIDGES, metric="r2").fit
    assert found.status.tolist() == [0, je.Status.INVALID_INPUT] and np.isnan(found.theta[1]).all()


def test_counts_are_never_compared_with_their_logarithms():
    X, y, _ = sample("poisson")
    with pytest.raises(ValueError, match="logarithm"):
        je.cross_validate(KEY, X, y, "poisson", RIDGES, metric="square")
    own, given = (
        ERMRegressorCV("poisson", lams=LAMS, metric=metric).fit(X, y)
        for metric in (None, mean_poisson_deviance)
    )
    assert_allclose(given.cv_loss_, 2 * own.cv_loss_)


def test_a_group_path_is_drawn_and_saved(tmp_path):
    penalty = je.GroupL1Penalty(LAMS, list("ppqqr"))
    path = je.sweep(FRAME, Y, "square", penalty)
    ax = je.plots.path(penalty, path, Figure().subplots())
    j, k = np.unravel_index(np.abs(path.theta).max(0).argmax(), (5, 3))
    assert len(ax.lines) == 15
    assert ax.get_legend().texts[0].get_text() == f"{'abcde'[j]}: {'uvw'[k]}"
    je.io.save(tmp_path / "penalty.json", {"penalty": penalty}, seed=0)
    assert je.io.restore(tmp_path / "penalty.json").results["penalty"].groups == penalty.groups
