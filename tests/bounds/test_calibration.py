"""Calibration: closed forms against references, and the numerical route against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from complexity_cases import central_difference
from numpy.testing import assert_allclose

from jaxerm import calibration, losses

HALF_SMOOTHED = losses.SmoothedHinge(0.5)
PSI_AT_THREE_TENTHS = [
    (losses.Quadratic(), 0.09),
    (losses.Logistic(), 0.04570054152531285),
    (losses.Hinge(), 0.3),
    (losses.SquaredHinge(), 0.09),
    (losses.Exponential(), 0.04606079858305435),
    (losses.ModifiedHuber(), 0.09),
    (HALF_SMOOTHED, 0.18461538461538463),
    (losses.ZeroOne(), 0.3),
    (losses.Ramp(2.0), 0.3),
]
GRID = np.array([0, 0.01, 0.3, 0.5, 0.9, 1])
SCORES = np.append(np.linspace(-40, 40, 160_001), -1e-9)


class Own(losses.MarginLoss):
    """A built-in loss in disguise, so that no closed form applies."""

    inner: losses.MarginLoss

    def phi(self, u):
        return self.inner.phi(u)


class WideHinge(losses.MarginLoss):
    margin: float

    def lines(self):
        return (-1.0, self.margin), (0.0, 0.0)


class Bent(losses.MarginLoss):
    """Slope -2 below zero and -1 above: convex and falling, but not calibrated."""

    def phi(self, u):
        return jnp.maximum(jnp.maximum(1 - 2 * u, 1 - u), 0)


class Rising(losses.MarginLoss):
    def phi(self, u):
        return jnp.square(1 + u)


class Sigmoid(losses.MarginLoss):
    convex = False

    def phi(self, u):
        return jax.nn.sigmoid(-u)


@jax.jit
def table(loss, x):
    psi = calibration.psi(loss, x)
    return {
        "psi": psi,
        "inverse": calibration.psi_inverse(loss, psi),
        "score": calibration.optimal_score(loss, x),
        "risk": calibration.optimal_risk(loss, x),
    }


@pytest.mark.parametrize(("loss", "expected"), PSI_AT_THREE_TENTHS)
def test_closed_forms_match_the_definitions(loss, expected):
    found = table(loss, GRID)
    positive, negative = jax.jit(lambda: (loss(1, SCORES), loss(-1, SCORES)))()

    def risks(eta):
        return np.outer(eta, positive) + np.outer(1 - eta, negative)

    tilted = risks((1 + GRID) / 2)
    assert_allclose(found["psi"][2], expected, rtol=1e-12)
    assert_allclose(found["psi"], tilted[:, SCORES < 0].min(1) - tilted.min(1), atol=1e-6)
    assert_allclose(found["inverse"], GRID, rtol=1e-12)
    assert_allclose(found["risk"], risks(GRID).min(1), atol=1e-6)
    assert calibration.is_calibrated(loss) is True


@pytest.mark.parametrize("loss", [losses.Logistic(), losses.Exponential(), HALF_SMOOTHED])
def test_a_users_loss_gets_the_same_numbers(loss):
    own, known = table(Own(loss), GRID), table(loss, GRID)
    for name in known:
        assert_allclose(own[name], known[name], rtol=1e-9, atol=1e-14, err_msg=name)


def test_reference_values_and_extreme_arguments():
    s = np.array([0.05, 0, 1e-20, 5, np.inf])
    logistic = calibration.psi_inverse("logistic", s)
    assert_allclose(logistic[np.r_[:2, 3, 4]], [0.31356319672993366, 0, 1, 1], rtol=1e-12)
    assert_allclose(logistic[2], np.sqrt(2e-20), rtol=1e-7)
    smoothed = calibration.psi_inverse(HALF_SMOOTHED, s)
    assert_allclose(smoothed, [0.092214438511238, 0, 2e-20, 1, 1], rtol=1e-12)
    assert_allclose(table(losses.Logistic(), GRID)["score"][4], 2.1972245773362196, rtol=1e-12)
    small = calibration.psi("logistic", np.float32(1e-5))
    assert small.dtype == np.float32
    assert_allclose(small, 5e-11, rtol=1e-5)


def test_lemma_1():
    eta, scores = GRID[:, None], np.array([-2, -1e-9, 0, 0.3])
    excess = calibration.conditional_excess("zero_one", eta, scores)
    bound = calibration.plug_in_bound(eta, scores)
    assert_allclose(excess, np.abs(2 * eta - 1) * ((scores >= 0) != (eta > 0.5)), atol=1e-15)
    assert np.all(excess <= bound + 1e-15)
    assert_allclose(excess[:3, 2], bound[:3, 2])


def test_proposition_1():
    calibrated = [Own(losses.Logistic()), Own(losses.Hinge()), WideHinge(1e-3)]
    others = [losses.Perceptron(), Own(losses.Perceptron()), Bent(), Rising(), WideHinge(0.0)]
    assert all(calibration.is_calibrated(loss) is True for loss in calibrated)
    assert all(calibration.is_calibrated(loss) is False for loss in others)
    assert calibration.is_calibrated(WideHinge(np.array([0.0, 1.0]))).tolist() == [False, True]
    traced = jax.vmap(lambda margin: calibration.is_calibrated(WideHinge(margin)))
    assert jax.jit(traced)(np.array([-1.0, 0.0, 1.0])).tolist() == [False, False, True]


def test_an_uncalibrated_loss_promises_little():
    # Bent prefers a positive score only once eta > 2/3, where its risk is 3(1 - eta).
    found = table(Bent(), GRID)
    assert_allclose(found["psi"], np.maximum(1 - 3 * (1 - GRID) / 2, 0), atol=1e-12)
    assert_allclose(found["inverse"], np.maximum(GRID, 1 / 3), rtol=1e-9)
    assert np.all(calibration.psi("perceptron", GRID) == 0)
    assert calibration.low_noise_bound("perceptron", 0.0, 0.5) == 1


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("hinge", 2 * GRID),
        ("quadratic", np.sqrt(2 * GRID)),
        ("logistic", np.sqrt(4 * GRID)),
        ("exponential", np.sqrt(1 - np.maximum(1 - 2 * GRID, 0) ** 2)),
    ],
)
def test_calibration_function_of_the_notes(loss, expected):
    assert_allclose(calibration.calibration_function(loss, 2 * GRID), expected, rtol=1e-12)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge"])
def test_excess_bounds_hold_on_random_distributions_and_are_attained(loss):
    random = np.random.default_rng(0)
    eta = 0.5 + random.choice([-1, 1], (500, 3)) * random.uniform(0.2, 0.5, (500, 3))
    scores = random.normal(size=(500, 3))
    eta[0], scores[0] = 0.7, -1e-12  # Barely the wrong sign, at the least noise allowed.
    excess = np.mean(np.abs(2 * eta - 1) * ((scores >= 0) != (eta > 0.5)), 1)

    @jax.jit
    def limits():
        s = calibration.conditional_excess(loss, eta, scores).mean(1)
        return calibration.low_noise_bound(loss, s, 0.4), calibration.psi_inverse(loss, s)

    low_noise, general = limits()
    assert np.all((excess <= low_noise + 1e-12) & (low_noise <= general))
    assert np.any(low_noise < 0.7 * general)
    assert_allclose([low_noise[0], general[0]], excess[0])


@pytest.mark.parametrize("make", [WideHinge, lambda gamma: Own(losses.SmoothedHinge(gamma))])
def test_numerical_route_differentiates_in_the_arguments_and_the_loss(make):
    @jax.jit
    def values(t):
        def outputs(t):
            loss = make(0.5 + t)
            names = {"optimal_score": 0.7, "optimal_risk": 0.7, "psi_inverse": 0.1}
            return jnp.stack([getattr(calibration, k)(loss, x + t / 3) for k, x in names.items()])

        return jnp.stack(jax.jvp(outputs, (t,), (1.0,)))

    assert_allclose(values(0.0)[1], central_difference(values, 0.0)[0], rtol=1e-6)


def test_second_derivative_of_a_users_optimal_risk():
    curvature = jax.grad(
        jax.grad(lambda eta: calibration.optimal_risk(Own(losses.Logistic()), eta))
    )
    assert_allclose(jax.jit(curvature)(0.2), -1 / (0.2 * 0.8))


def test_traced_bad_entries_are_nan_and_gradients_are_finite_at_the_ends():
    def total(x):
        values = sum(
            function(loss, x)
            for function in (calibration.psi, calibration.psi_inverse, calibration.optimal_risk)
            for loss in ("logistic", "exponential")
        )
        return jnp.nansum(values), values

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(np.array([0, 0.5, 1, -1, np.nan]))
    assert np.isnan(values).tolist() == [False, False, False, True, True]
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (calibration.psi, ("hinge", 1.5), r"t must be in \[0, 1\]"),
        (calibration.psi, ("square", 0.5), "loss must be a margin loss"),
        (calibration.psi, (losses.SmoothedHinge(2.0), 0.5), "gamma must be"),
        (calibration.psi_inverse, ("hinge", [0.1, -0.1]), r"s\[1\] is -0.1"),
        (calibration.optimal_score, ("hinge", np.nan), "eta must be in"),
        (calibration.low_noise_bound, ("hinge", 0.1, 0), "h must be in"),
        (calibration.is_calibrated, (Sigmoid(),), "loss must be convex"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_a_loss_that_is_not_convex_is_refused():
    class Sigmoid(losses.MarginLoss):
        def phi(self, u):
            return jax.nn.sigmoid(-u)

    with pytest.raises(ValueError, match="convex"):
        calibration.psi(Sigmoid(), 0.3)
