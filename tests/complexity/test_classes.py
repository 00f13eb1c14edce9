"""Each function class against enumeration, or against values computed independently."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from complexity_cases import KEY, LABELS8, X8, Y8, central_difference, enumerated, every_sign
from numpy.testing import assert_allclose
from scipy import optimize

import jaxerm as je
from jaxerm import classes
from jaxerm.classes import Kernel, Linear, Local, LossClass, Parametric

SIGNS = every_sign(8)
ANGLES = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
CIRCLE = np.stack([np.cos(ANGLES), np.sin(ANGLES)])
DISC = np.hstack([CIRCLE, *(radius * CIRCLE[:, ::8] for radius in np.linspace(0, 1, 40))])


def rbf(x, z):
    return jnp.exp(-jnp.sum((x - z) ** 2) / 2)


def value_of(function_class, X, y=None, **options):
    return jax.jit(lambda c: je.rademacher(KEY, c, X, y, **options).value)(function_class)


def shuffled(n):
    return np.random.default_rng(0).permutation(n)[:, None] / n


REFERENCES = {
    "l1": (Linear(je.L1Ball(2)), X8, 0.37890625),
    "l1.5": (Linear(je.LpBall(1.5, 2)), X8, 0.4146404294524558),
    "l2": (Linear(je.L2Ball(2)), X8, 0.4589399408658401),
    "linf": (Linear(je.LpBall(np.inf, 2)), X8, 0.693359375),
    "sparse": (classes.Sparse(2, 1), X8, 0.22080841221632508),
    "finite": (classes.Finite(), X8, 0.132080078125),
    "kernel": (Kernel(rbf, 1), X8, 0.3277765255685784),
    "thresholds": (classes.Thresholds(), shuffled(8), 0.22802734375),
    "intervals": (classes.Intervals(), X8[:, :1], 0.3017578125),
    "stumps": (classes.Stumps(), X8, 0.671875),
    "square": (LossClass("square", je.L2Ball(1.5)), X8[:, :2], 0.38571460182601436 / 2),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_exact_value_and_the_sizes_that_upper_relies_on(name):
    function_class, X, expected = REFERENCES[name]
    rad = je.rademacher(KEY, function_class, X, Y8 if name == "square" else None)
    assert rad.kind == "exact"
    assert_allclose(rad.value, expected, rtol=1e-12)
    assert expected <= rad.ceiling < 2.5 * expected

    # Flipping a sign moves the supremum by at most twice that entry of the maximiser.
    @jax.jit
    def suprema():
        every = classes._signs.Every(KEY, jnp.uint32(0), 256, 8, X.dtype)
        return function_class._suprema(every, function_class._prepare(jnp.asarray(X), Y8)) / 8

    Z = np.asarray(suprema())
    drops = np.stack([Z - Z[np.arange(256) ^ (1 << i)] for i in range(8)]) / 2
    assert 0.3 * rad.envelope < np.linalg.norm(drops.max(1)) <= rad.envelope + 1e-12
    assert 0.3 * rad.norm < np.linalg.norm(np.maximum(drops, 0), axis=0).max() <= rad.norm + 1e-12


def test_thresholds_on_many_points_match_the_reflection_principle():
    rad = je.rademacher(KEY, classes.Thresholds(), shuffled(1000), draws=1000)
    truth = 0.024737630687449982
    assert abs(rad.value - truth) < 4 * rad.stderr < 0.06 * truth
    assert truth < rad.upper(0.05) < 1.2 * truth


def test_ordered_classes_merge_ties():
    @jax.jit
    def values(X):
        kinds = [
            (classes.Thresholds(), X[:, :1]),
            (classes.Intervals(), X[:, :1]),
            (classes.Stumps(), X),
        ]
        return [je.rademacher(KEY, *kind).value for kind in kinds]

    random = np.random.default_rng(1)
    samples = [
        *random.integers(-1, 2, (6, 7, 2)) * random.choice([-1.0, 1.0], (6, 7, 2)),
        np.ones((7, 2)),
    ]
    for X in samples:
        x, cuts = X[:, 0], np.arange(-2, 2)
        sets = [
            [x <= t for t in cuts],
            [(a < x) & (x <= b) for a in cuts for b in cuts],
            [side * (2 * (column <= t) - 1) for column in X.T for t in cuts for side in (-1, 1)],
        ]
        assert_allclose(values(X), [enumerated(np.transpose(s)) for s in sets], atol=1e-14)


def test_convex_relaxation_of_sparse_vectors_is_within_root_two():
    X = np.random.default_rng(0).normal(size=(8, 12))
    sparse = value_of(classes.Sparse(3, 1.0), X)
    relaxed = je.rademacher(KEY, Linear(je.L1L2Ball(3**0.5, 1.0)), X)
    assert sparse < relaxed.value < min(2**0.5 * sparse, relaxed.ceiling)


@pytest.mark.parametrize("signs", ["hadamard", "independent"])
def test_linear_kernel_equals_the_l2_ball_across_panels(signs):
    X = np.random.default_rng(0).normal(size=(301, 60))
    found = [
        value_of(c, X, draws=50, signs=signs)
        for c in (Kernel(jnp.dot, 2.0), Linear(je.L2Ball(2.0)))
    ]
    assert_allclose(*found, rtol=1e-12)


def test_kernel_differentiates_in_a_bandwidth_and_flags_an_indefinite_one():
    @jax.jit
    @jax.value_and_grad
    def value(rate):
        kernel = Kernel(lambda x, z: jnp.exp(-rate * jnp.sum((x - z) ** 2)), 1.0)
        return je.rademacher(KEY, kernel, X8).value

    assert_allclose(value(0.5)[1], central_difference(lambda rate: value(rate)[0], 0.5), rtol=1e-6)
    assert np.isfinite(value(0.0)[1])
    assert np.isnan(value(-1.0)[0])


@pytest.mark.parametrize(
    ("loss", "X", "y"), [("square", X8[:, :2], Y8), ("quadratic", X8.T, [0, 1, 1])]
)
def test_square_loss_class_has_exact_derivatives(loss, X, y):
    @jax.jit
    @jax.value_and_grad
    def value(arguments):
        return je.rademacher(KEY, LossClass(loss, je.L2Ball(arguments[1])), arguments[0], y).value

    found, (by_data, by_radius) = value((X, 1.5))
    slopes = [
        central_difference(lambda X: value((X, 1.5))[0], X, X[::-1]),
        central_difference(lambda radius: value((X, radius))[0], 1.5),
    ]
    assert_allclose([np.sum(by_data * X[::-1]), by_radius], slopes, rtol=1e-6)
    assert_allclose(value((X, 0.0))[1][1], value((X, 1e-7))[0] / 1e-7, rtol=1e-5)
    if loss == "quadratic":  # Wide data, against a dense search of their row space.
        points = np.random.default_rng(0).normal(size=(3, 300_000))
        points *= 1.5 / np.maximum(np.linalg.norm(points, axis=0), 1)
        scores = np.linalg.cholesky(X @ X.T) @ points
        assert_allclose(found, enumerated((np.c_[[-1, 1, 1]] - scores) ** 2), rtol=1e-3)


def test_second_derivatives_of_a_frozen_optimum_raise():
    def value(radius):
        return je.rademacher(KEY, LossClass("square", je.L2Ball(radius)), X8, Y8).value

    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(value), 1.0)


def test_local_class_matches_a_search_of_its_boundary_and_its_bounds():
    X = X8[:, :2]

    @jax.jit
    @jax.value_and_grad
    def value(arguments):
        return je.rademacher(KEY, Local(*arguments[1:]), arguments[0]).value

    eigenvalues, sizes = np.linalg.eigvalsh(X.T @ X / 8), np.square(X @ CIRCLE).mean(0)
    for r in (0.0, 0.01, 0.16, 9.0):
        boundary = CIRCLE * np.minimum(1, np.sqrt(r / sizes))
        found, gradient = value((X, 1.0, r))
        assert_allclose(found, enumerated(X @ boundary), rtol=1e-4)
        bound = je.bounds.local_rademacher(eigenvalues=eigenvalues, D=1, r=r, n=8)
        assert bound / 2 <= found <= bound
        assert all(np.isfinite(leaf).all() for leaf in gradient)
    slope = central_difference(lambda t: value((X + t * X[::-1], 1 + t, 0.16 + t))[0], 0.0)
    by_data, by_radius, by_r = value((X, 1.0, 0.16))[1]
    assert_allclose(np.sum(by_data * X[::-1]) + by_radius + by_r, slope, rtol=1e-6)


def test_local_fixed_point_solves_its_equation():
    @jax.jit
    def solve(radius):
        return jax.jvp(lambda D: je.local_fixed_point(KEY, X8, D, factor=0.7), (radius,), (1.0,))

    image = jax.jit(lambda r: 0.7 * je.rademacher(KEY, Local(1.1, r), X8).value)
    point, change = solve(1.1)
    assert_allclose(point.value, optimize.brentq(lambda r: image(r) - r, 1e-6, 9), rtol=1e-9)
    assert point.bound / 4 < point.value < point.bound
    assert_allclose(change.value, central_difference(lambda D: solve(D)[0].value, 1.1), rtol=1e-5)
    assert solve(0.0)[0].value == 0


@pytest.mark.parametrize(
    ("loss", "options"),
    [("logistic", {}), ("hinge", {}), ("hinge", {"optimizer": optax.adam(0.5)})],
)
def test_search_comes_close_to_a_dense_grid_from_below(loss, options):
    X = X8[:, :2]
    rad = je.rademacher(KEY, LossClass(loss, je.L2Ball(4.0), **options), X, LABELS8, draws=256)
    margins = LABELS8[:, None] * (X @ (4 * DISC))
    truth = enumerated(np.maximum(1 - margins, 0) if loss == "hinge" else np.logaddexp(0, -margins))
    assert rad.kind == "lower"
    assert 0.99 * truth < rad.value < 1.001 * truth < rad.contraction.value
    assert np.all(np.diff(rad.by_restarts) >= 0)
    assert rad.by_restarts[0] < rad.by_restarts[-1] == rad.value
    assert not hasattr(rad, "upper")
    assert "contraction" in repr(rad)

    lipschitz = 1 if loss == "hinge" else 1 / (1 + np.exp(-4 * np.linalg.norm(X, axis=1).max()))
    linear = 4 * np.linalg.norm(SIGNS @ X, axis=1).mean() / 8
    assert_allclose(rad.contraction.upper(0.05), lipschitz * linear)


def test_search_has_the_derivative_of_its_value():
    @jax.jit
    @jax.value_and_grad
    def value(t):
        searched = LossClass(je.losses.Huber(0.5 + t), je.L1Ball(1 + t), steps=80)
        return je.rademacher(KEY, searched, X8 + t * X8[::-1], Y8 + t, draws=32).value

    assert_allclose(
        value(0.0)[1], central_difference(lambda t: value(t)[0], 0.0, step=1e-5), rtol=1e-4
    )


def test_a_network_of_unit_neurons_is_as_complex_as_its_best_neuron():
    X = X8[:, :2]

    def init(key):
        weights = jax.random.normal(key, (3, 3))
        return {"hidden": weights[:, :2], "out": weights[:, 2]}

    def network(params, x):
        return params["out"] @ jnp.tanh(params["hidden"] @ x)

    @jax.jit
    @jax.value_and_grad
    def value(radius):
        def project(params):
            hidden = jax.vmap(je.L2Ball(3.0).project)(params["hidden"])
            return {"hidden": hidden, "out": je.L1Ball(radius).project(params["out"])}

        return je.rademacher(KEY, Parametric(network, init, project), X, draws=256).value

    found, slope = value(2.0)
    truth = 2 * enumerated(np.tanh(X @ (3 * DISC)))
    assert 0.995 * truth < found < 1.001 * truth
    assert_allclose(slope, found / 2, rtol=1e-3)


def test_parametric_with_a_loss_reaches_the_exact_supremum_in_float32():
    searched = Parametric(
        jnp.dot, lambda key: jax.random.normal(key, (2,)), je.L2Ball(1.5), "square"
    )
    found = value_of(searched, np.float32(X8[:, :2]), Y8, draws=256)
    assert found.dtype == np.float32
    assert_allclose(found, 0.38571460182601436 / 2, rtol=2e-3)


@pytest.mark.parametrize("name", [*REFERENCES, "local", "search"])
def test_float32_data_meet_no_float64_array(name):
    others = {"local": Local(1.0, 0.1), "search": LossClass("logistic", je.L2Ball(1.0))}
    function_class, X = (others[name], X8) if name in others else REFERENCES[name][:2]
    y = LABELS8 if name in ("square", "search") else None
    lowered = jax.jit(lambda X: je.rademacher(KEY, function_class, X, y, draws=9)).lower(
        np.float32(X)
    )
    assert "xf64>" not in lowered.as_text()
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(lowered.out_info))


@pytest.mark.parametrize(
    ("function_class", "y", "message"),
    [
        (classes.Sparse(0, 1.0), None, "s must be a concrete integer of at least 1"),
        (classes.Thresholds(), None, "needs an X of one column"),
        (Kernel("rbf", 1.0), None, "kernel must be a function"),
        (Kernel(jnp.multiply, 1.0), None, "kernel must map two rows to one number"),
        (Local(1.0, -1.0), None, "r must be non-negative"),
        (LossClass("hinge", je.L2Ball(1.0)), None, "LossClass needs y"),
        (LossClass("hinge", je.L2Ball(1.0)), Y8, "y must hold the labels"),
        (LossClass("square", je.L2Ball(1.0)), np.nan * Y8, "y must be finite"),
        (LossClass("hinge", je.L2Ball(np.inf)), LABELS8, "radius must be non-negative and finite"),
        (LossClass("hinge", je.L2Ball(1.0), restarts=0), LABELS8, "restarts must be"),
        (LossClass("hinge", je.L2Ball(1.0), optimizer=optax.adam), LABELS8, "optimizer must be"),
        (LossClass("square", je.L2Ball(1.0), steps=9), Y8, "there is no search"),
        (Parametric(jnp.dot, lambda key: jnp.ones(3), None), None, "project must be a ball"),
        (
            Parametric(jnp.add, lambda key: jnp.ones(3), je.L2Ball(1.0)),
            None,
            "one row to one number",
        ),
    ],
)
def test_a_class_refuses_what_it_cannot_take(function_class, y, message):
    with pytest.raises(ValueError, match=message):
        je.rademacher(KEY, function_class, X8, y)
