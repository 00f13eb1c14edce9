"""What studies, populations and feature maps do when there is no answer, or no room for it."""

import warnings

import jax
import numpy as np
import pytest

import jaxerm as je
from jaxerm import distributions as laws

KEY, COIN, PENALTY = jax.random.key(0), laws.BiasedCoin(0.2), je.L2Penalty(0.1)


def unpenalised(key, law=COIN, sizes=(3, 200)):
    """Three tosses often agree, and then have no minimiser. Two hundred never do."""
    return je.excess_risk(key, law, "logistic", None, sizes, replicates=16, predict=False)


def test_fits_with_no_minimiser_make_the_means_of_their_size_nan():
    with pytest.warns(je.ConvergenceWarning, match=r"At n = 3, \d+ of 16 fits had no min") as seen:
        study = unpenalised(KEY)
    assert len(seen) == 1 and "max_steps" not in str(seen[0].message)
    assert str(seen[0].message) in study.notes
    for name in "excess", "stderr", "objective_excess", "risk", "train_risk", "zero_one_risk":
        assert np.isnan(getattr(study, name)).tolist() == [True, False], name
    absent = study.replicate_status == je.Status.NO_MINIMIZER
    np.testing.assert_array_equal(np.isnan(study.replicate_risk), absent)
    np.testing.assert_array_equal(study.failed, absent.sum(1))
    assert 0 < study.failed[0] < 16


@pytest.mark.slow
def test_they_do_so_under_jit():
    assert np.isnan(jax.jit(unpenalised)(KEY).excess).tolist() == [True, False]


@pytest.mark.slow
def test_invalid_samples_make_the_means_nan():
    def draw(key, n):
        X = jax.random.normal(key, (n, 1))
        return X * (1 if n > 8 else np.nan), np.ones(n)

    law = laws.from_sampler(draw, evaluation_rows=64)
    with pytest.warns(je.ConvergenceWarning, match="2 of 2 fits had a sample with"):
        study = je.excess_risk(KEY, law, "logistic", PENALTY, [8, 9], replicates=2, predict=False)
    assert np.isnan(study.zero_one_risk).tolist() == [True, False]


@pytest.mark.parametrize("law", [laws.BiasedCoin(1.0), laws.ShiftedSphere([2.0, 0.0])])
def test_a_separable_population_has_no_minimiser(law):
    with pytest.warns(je.ConvergenceWarning, match="optimum does not exist"):
        best = law.minimizer("logistic")
    assert np.isnan(best.theta).all() and np.isnan(best.risk)
    assert best.status == je.Status.NO_MINIMIZER and not best.converged


def test_a_study_of_a_separable_population_says_so():
    with pytest.warns(je.ConvergenceWarning):
        study = unpenalised(KEY, laws.BiasedCoin(1.0), [3])
    assert np.isnan(study.optimum) and "population's problem has no minimiser" in str(study)


@pytest.mark.slow
def test_an_optimum_that_was_not_found_gives_no_excess():
    law = laws.GaussianRegression([1.0, 1e6], covariance=np.diag([1.0, 1e-12]))
    with pytest.warns(je.ConvergenceWarning, match="optimum was not found"):
        study = je.excess_risk(KEY, law, "square", None, [64], replicates=8)
    assert np.isnan(study.excess) and study.risk == pytest.approx(0.5, abs=0.05)
    assert "less accurate than the simulation" in str(study)


def test_a_decomposition_has_no_errors_that_involve_a_missing_minimiser():
    with pytest.warns(je.ConvergenceWarning, match="minimiser"):
        split = je.decompose_risk([0.0], [[1.0]], [1], COIN, "logistic")
    assert np.isnan(split.estimation) and np.isnan(split.optimization)
    assert split.approximation == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "call",
    [
        lambda: COIN.minimizer("logistic", PENALTY),
        lambda: je.certify.compression([[1.0], [-1.0]], [1, -1], "logistic", PENALTY),
    ],
)
def test_the_warning_filters_are_left_alone(call, monkeypatch):
    """They belong to the whole process, so a change to them would reach other threads."""
    call()  # JAX may change them while it compiles.
    entered, original = [], warnings.catch_warnings.__enter__
    monkeypatch.setattr(
        warnings.catch_warnings, "__enter__", lambda self: entered.append(self) or original(self)
    )
    call()
    assert not entered


HUGE, ROWS = 2**30, np.zeros((10**6, 1))
WIDE, LINE = laws.GaussianClasses(np.ones(1000)), je.classes.Linear(je.L2Ball(1.0))


@pytest.mark.parametrize(
    "call",
    [
        lambda: je.excess_risk(KEY, COIN, "hinge", PENALTY, [8], replicates=10**12),
        lambda: je.excess_risk(KEY, WIDE, "hinge", PENALTY, [8], replicates=HUGE),
        lambda: je.excess_risk(KEY, WIDE, "hinge", PENALTY, [8, HUGE]),
        lambda: je.excess_risk(KEY, COIN, "hinge", je.L2Ball(ROWS + 1), [8], replicates=10**6),
        lambda: WIDE.sample(KEY, HUGE),
        lambda: laws.Memorizer(10**12, 0.1).minimizer("hinge", PENALTY),
        lambda: je.bounds.covering_radii(np.eye(2), size=10**12),
        lambda: jax.jit(lambda errors: je.certify.binomial_upper(errors, 10**12, 0.05))(3),
        lambda: laws.from_sampler(WIDE.sample).sample(KEY, HUGE),
        lambda: laws.from_sampler(WIDE.sample, evaluation_rows=HUGE).feature_scale(),
        lambda: je.expected_rademacher(KEY, LINE, WIDE, HUGE),
        lambda: je.features.random_fourier(KEY, np.eye(1000), HUGE),
        lambda: je.features.random_fourier(KEY, np.eye(1), 10**6, bandwidth=1)(ROWS),
        lambda: je.features.nystrom(KEY, ROWS, len(ROWS)),
    ],
)
def test_a_huge_request_is_refused_with_its_size(call):
    with pytest.raises(ValueError, match=r"\d [TP]iB"):
        call()
