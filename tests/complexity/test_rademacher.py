"""The estimator: its draws, its intervals, its transformations and its options."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from complexity_cases import KEY, X8, central_difference, every_sign
from numpy.testing import assert_allclose
from scipy import stats

import jaxerm as je
from jaxerm.classes import Finite, FunctionClass, Kernel, Linear, Local, Stumps
from jaxerm.classes._heavy import longest
from jaxerm.classes._signs import Hadamard, Independent, Mixed

BALL = Linear(je.L2Ball(2.0))
X14 = np.random.default_rng(0).normal(size=(14, 3))
NORMS14 = 2 * np.linalg.norm(every_sign(14) @ X14, axis=1) / 14


class SlowBall(FunctionClass):
    """The l2 ball as a user would write it, which takes the signs written out."""

    radius: float

    def supremum(self, signs, X, y):
        return self.radius * jnp.linalg.norm(signs @ X)


def mixed(*heavy):
    return functools.partial(Mixed, heavy=jnp.array(heavy, jnp.int32))


@pytest.mark.parametrize("kind", [Hadamard, mixed(0, 5, 13)])
def test_fast_products_equal_the_products_with_the_sign_matrix(kind):
    K = X14 @ X14.T

    @jax.jit
    def both_ways(key):
        block = kind(key, jnp.uint32(384), 128, 14, X14.dtype, 2)
        form = block.quadratic_form(lambda rows: jnp.asarray(K)[rows], 4)
        return block.matrix(), block.times(X14), form

    signs, sums, forms = both_ways(KEY)
    assert set(np.unique(signs)) == {-1, 1}
    assert_allclose(sums, signs @ X14, atol=1e-12)
    assert_allclose(forms, np.square(signs @ X14).sum(1), atol=1e-11)


@pytest.mark.parametrize("kind", [Hadamard, Independent, mixed(1)])
def test_each_pair_of_draws_is_uniform(kind):
    draw = jax.jit(jax.vmap(lambda key: kind(key, jnp.uint32(0), 4, 2, X14.dtype).matrix()))
    cells = np.asarray(draw(jax.random.split(KEY, 50_000)) > 0) @ [1, 2]
    for first, second in zip(*np.triu_indices(4, 1), strict=True):
        counts = np.bincount(4 * cells[:, first] + cells[:, second], minlength=16)
        assert stats.chisquare(counts).pvalue > 1e-3


WALK = 2 * np.abs(2 * np.arange(151) - 150) / 150, stats.binom(150, 0.5).pmf(np.arange(151))


@pytest.mark.parametrize(
    ("signs", "X", "suprema", "chances"),
    [("hadamard", np.ones((150, 1)), *WALK), ("independent", X14, NORMS14, 2.0**-14)],
)
def test_estimate_is_unbiased_and_its_intervals_cover(signs, X, suprema, chances):
    draws, keys = 200, jax.random.split(KEY, 2000)
    rad = jax.jit(jax.vmap(lambda key: je.rademacher(key, BALL, X, draws=draws)))(keys)
    value, stderr, truth = np.asarray(rad.value), np.asarray(rad.stderr), np.sum(chances * suprema)
    spread = np.sqrt(np.sum(chances * (suprema - truth) ** 2) / draws)
    assert (rad.kind, rad.draws, rad.signs) == ("unbiased", draws, signs)
    assert np.all(np.abs(value - truth) < 5.5 * stderr)
    assert abs(value.mean() - truth) < 4 * spread / len(keys) ** 0.5
    assert_allclose([value.std(), np.sqrt(np.mean(stderr**2))], spread, rtol=0.1)
    assert 0.92 < np.mean(np.abs(value - truth) < 1.96 * stderr) < 0.98
    for delta in (0.05, 0.9):
        assert np.mean(np.asarray(rad.upper(delta)) < truth) <= delta


def with_twins(twin, others):
    """Put a row and its negative among 98 equal others."""
    return np.insert(np.tile(np.array(others, float), (98, 1)), [7, 60], [twin, -np.array(twin)], 0)


@pytest.mark.parametrize(
    ("function_class", "X", "suprema"),
    [
        (BALL, with_twins([1e200], [1.0]), (0, 4e200)),
        (Finite(), with_twins([1.0, -1.0], [5.0, 5.0]), (0, 2)),
        (Local(1e9, 0.02), with_twins([1.0], [0.0]), (0, 2)),
        (
            Kernel(lambda x, z: x[0] == z[0], 1.0),
            np.append(np.arange(99.0), 7)[:, None],
            (98**0.5, 102**0.5),
        ),
    ],
)
def test_intervals_cover_when_one_pair_of_rows_decides_the_supremum(function_class, X, suprema):
    """Plain Hadamard draws tie the pair for one key in 64, and then report an error of zero."""
    run = jax.jit(jax.vmap(lambda key: je.rademacher(key, function_class, X, draws=64)))
    rad = run(jax.random.split(KEY, 400))
    errors = np.abs(rad.value - np.mean(suprema) / 100) / rad.stderr
    assert rad.signs == "hadamard"
    assert errors.max() < 5
    assert 0.9 < np.mean(errors < 2) < 0.99


def test_heavy_rows_keep_their_derivatives_and_ignore_the_blocks():
    X = np.random.default_rng(0).standard_cauchy((60, 2))

    def value(X, memory=None):
        return je.rademacher(KEY, BALL, X, draws=100, memory=memory).value

    whole, (in_blocks, gradient) = (
        jax.jit(value),
        jax.jit(jax.value_and_grad(value), static_argnums=1)(X, 1e5),
    )
    assert_allclose(in_blocks, whole(X), rtol=1e-12)
    assert_allclose(np.sum(gradient * X[::-1]), central_difference(whole, X, X[::-1]), rtol=1e-6)


@pytest.mark.parametrize("signs", ["hadamard", "independent", "gaussian"])
def test_upper_uses_the_inequality_that_suits_the_draws(signs):
    def upper(norm=np.inf, envelope=np.inf, ceiling=np.inf, symmetric=False):
        sizes = map(jnp.float64, (norm, envelope, ceiling))
        return je.Complexity(jnp.float64(1), 0.0, "unbiased", 400, signs, *sizes, symmetric).upper(
            0.1
        )

    cantelli, tail = np.sqrt(9 / 400), np.sqrt(2 * np.log(10) / 400)
    by_norm, by_envelope, kappa = {
        "hadamard": (2**0.5 * cantelli, cantelli, cantelli),
        "independent": (2 * tail, tail, 2**0.5 * tail),
        "gaussian": (tail, tail, 2**0.5 * tail),
    }[signs]
    found = [upper(norm=1), upper(envelope=1), upper(symmetric=True), upper(ceiling=1.01), upper()]
    assert_allclose(found, [1 + by_norm, 1 + by_envelope, 1 / (1 - kappa), 1.01, np.inf])


def test_small_samples_are_enumerated():
    rad = je.rademacher(KEY, BALL, X8)
    assert (rad.kind, rad.draws, rad.stderr, rad.upper(1e-9)) == ("exact", 256, 0, rad.value)
    assert "Rademacher complexity (exact, 256 draws)" in repr(rad)
    kinds = [
        jax.eval_shape(lambda m=m: je.rademacher(KEY, BALL, X8, draws=m)).kind for m in (255, 256)
    ]
    assert kinds == ["unbiased", "exact"]
    every = jax.jit(lambda: je.rademacher(KEY, BALL, X14, signs="all", memory=2**16).value)()
    assert_allclose(every, NORMS14.mean(), rtol=1e-12)


@pytest.mark.parametrize("signs", ["hadamard", "independent"])
def test_blocks_and_the_fast_path_change_nothing(signs):
    @jax.jit
    def three_ways(key):
        ways = [(BALL, None), (BALL, 4000), (SlowBall(2.0), 30_000)]
        found = [je.rademacher(key, c, X14, draws=100, signs=signs, memory=m) for c, m in ways]
        return jnp.array([(rad.value, rad.stderr) for rad in found])

    whole, *others = three_ways(KEY)
    assert_allclose(others, [whole, whole], rtol=1e-12)


def test_value_and_stderr_are_those_of_the_first_draws(capsys):
    rad = je.rademacher(KEY, BALL, X14, draws=100, progress=True)
    signs = jax.jit(Independent.matrix)(Independent(KEY, jnp.uint32(0), 128, 14, X14.dtype))
    suprema = 2 * np.linalg.norm(np.asarray(signs)[:100] @ X14, axis=1) / 14
    assert_allclose([rad.value, rad.stderr], [suprema.mean(), stats.sem(suprema)], rtol=1e-12)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(("function_class", "draws"), [(BALL, 2**24), (SlowBall(1.0), 2**17)])
def test_memory_is_bounded_at_any_number_of_draws_even_under_grad(function_class, draws):
    def value(X):
        return je.rademacher(KEY, function_class, X, draws=draws, memory=2**22).value

    compiled = jax.jit(jax.value_and_grad(value)).lower(np.ones((200, 10))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 2**22


def test_large_data_are_not_copied_and_get_an_upper_limit_from_column_norms():
    X = np.random.default_rng(0).normal(size=(20_000, 40))
    run = jax.jit(lambda X: je.rademacher(KEY, BALL, X, draws=512)).lower(X).compile()
    assert run.memory_analysis().temp_size_in_bytes < X.nbytes / 2
    rad = run(X)
    assert_allclose(rad.ceiling, 2 * np.linalg.norm(X) / len(X))
    assert rad.value < rad.upper(0.05) <= rad.ceiling < 1.03 * rad.value
    assert np.isnan(run(np.where(X > 4, np.inf, X)).value)


def test_derivatives_match_differences_and_are_finite_at_zero():
    @jax.jit
    @jax.value_and_grad
    def total(arguments):
        X, radius = arguments
        rad = je.rademacher(KEY, Linear(je.L2Ball(radius)), X, draws=100, memory=4000)
        return rad.value + rad.stderr + rad.upper(0.1)

    value, (by_data, by_radius) = total((X14, 2.0))
    direction = X14[::-1]
    slope = central_difference(lambda X: total((X, 2.0))[0], X14, direction)
    assert_allclose([np.sum(by_data * direction), by_radius], [slope, value / 2], rtol=1e-6)
    for at_zero in [(0 * X14, 2.0), (X14, 0.0)]:
        value, gradient = total(at_zero)
        assert value == 0
        assert all(np.isfinite(leaf).all() for leaf in gradient)


@pytest.mark.parametrize("make", [lambda radius: Linear(je.L2Ball(radius)), SlowBall])
def test_a_bad_member_is_nan_and_leaves_the_others_and_their_gradients_alone(make):
    spoilt = np.where(X8 > 0.6, np.nan, X8)
    batch, radii = np.stack([X8, spoilt, X8, X8]), np.array([1.0, 1.0, np.nan, 3.0])

    def good_members(scale):
        estimate = jax.vmap(lambda X, radius: je.rademacher(KEY, make(scale * radius), X).value)
        values = estimate(batch, jnp.nan_to_num(radii, nan=-1.0))
        return values[0] + values[3], values

    gradient, values = jax.jit(jax.grad(good_members, has_aux=True))(1.0)
    unit = 0.4589399408658401 / 2
    negative = -unit if make is SlowBall else np.nan  # SlowBall states no requirements.
    assert_allclose(values, [unit, np.nan, negative, 3 * unit])
    assert_allclose(gradient, 4 * unit)


def test_float32_stays_float32_and_survives_extreme_scales():
    def estimate(radius, scale):
        rad = je.rademacher(KEY, Linear(je.L2Ball(radius)), scale * np.float32(X14), draws=1024)
        return jnp.stack([rad.value, rad.stderr, rad.upper(0.01)])

    arguments = np.float32([[2, 2, 2, 2, np.inf], [1, 1e-25, 1e25, 0, 1]])
    lowered = jax.jit(jax.vmap(estimate)).lower(*arguments)
    plain, tiny, huge, zero, unbounded = np.asarray(lowered.compile()(*arguments))
    assert plain.dtype == np.float32
    assert_allclose([tiny[:2] * 1e25, huge[:2] * 1e-25], [plain[:2], plain[:2]], rtol=1e-5)
    assert min(plain[2], tiny[2] * 1e25, huge[2] * 1e-25) > NORMS14.mean()
    assert zero.tolist() == [0, 0, 0]
    assert unbounded.tolist() == [np.inf, 0, np.inf]


def test_gaussian_complexity_of_orthogonal_rows_is_the_mean_of_a_chi_variable():
    rad = je.gaussian_complexity(KEY, BALL, np.eye(5))
    truth = 2 * stats.chi(5).mean() / 5
    assert abs(rad.value - truth) < 4 * rad.stderr < 0.02
    assert truth < rad.upper(0.01) <= 2 / 5**0.5 + 1e-12
    assert repr(rad).startswith("Gaussian")


class Coin:
    """One feature that is 1 with probability 1/2, and 0 otherwise."""

    def sample(self, key, n):
        return jax.random.bernoulli(key, shape=(n, 1)), None


def test_expected_complexity_matches_the_sum_over_samples():
    walks = [np.abs(every_sign(k).sum(1)).mean() for k in range(1, 10)]
    truth = 2 * stats.binom(9, 0.5).pmf(range(1, 10)) @ walks / 9
    rad = je.expected_rademacher(KEY, BALL, Coin(), 9, replicates=500, memory=2**18)
    assert (rad.kind, rad.draws, rad.by_sample.shape) == ("unbiased", 128, (500,))
    assert abs(rad.value - truth) < 4 * rad.stderr < 0.02
    assert_allclose(rad.stderr, stats.sem(rad.by_sample))
    assert "over 500 samples" in repr(rad)


def test_results_do_not_depend_on_the_number_of_devices():
    script = (
        "import jax, numpy as np, jaxerm as je\n"
        "X = np.random.default_rng(0).standard_cauchy((60, 3))\n"
        "ball = je.classes.Linear(je.L2Ball(2.0))\n"
        "run = jax.jit(lambda X: je.rademacher(jax.random.key(0), ball, X, draws=100).value)\n"
        "print(run(X), 'manual_computation' in run.lower(X).as_text())"
    )
    settings = {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    command = [sys.executable, "-c", script]
    value, spread = subprocess.check_output(command, env=os.environ | settings, text=True).split()
    X = np.random.default_rng(0).standard_cauchy((60, 3))
    here = jax.jit(lambda: je.rademacher(KEY, BALL, X, draws=100).value)()
    assert_allclose(float(value), here, rtol=1e-12)
    assert spread == "True"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 0}, "key must be one random key"),
        ({"function_class": je.L2Ball(1.0)}, "function_class must be an object"),
        ({"function_class": Stumps}, "function_class must be an object"),
        ({"function_class": Linear(je.L2Penalty(1.0))}, "ball must be a norm ball"),
        ({"function_class": Linear(je.L2Ball(-1.0))}, "radius must be non-negative"),
        ({"function_class": Linear(je.L2Ball([1.0, 2.0]))}, "Use jax.vmap"),
        ({"X": X8[:, 0]}, r"X must have shape \(n, d\)"),
        ({"X": X8[:0]}, "X is empty"),
        ({"X": np.where(X8 > 0.6, np.nan, X8)}, r"X\[1, 2\] is nan"),
        ({"X": np.where(X8 < -0.6, -np.inf, X8)}, r"X\[3, 0\] is -inf"),
        ({"X": 1e308 * X8}, "overflow float64"),
        ({"y": np.ones(3)}, r"y must have shape \(8,\)"),
        ({"draws": 0}, "draws must be a concrete integer"),
        ({"draws": 10.5}, "draws must be a concrete integer"),
        ({"signs": "sobol"}, "signs must be"),
        ({"signs": "all", "draws": 100}, "no other number of draws"),
        ({"signs": "all", "X": np.ones((40, 1))}, "needs n <= 31"),
        ({"memory": 10}, "Pass memory=144"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        je.rademacher(**{"key": KEY, "function_class": BALL, "X": X8} | change)


def test_concrete_bad_input_raises_even_inside_jit():
    with pytest.raises(ValueError, match="X must be finite"):
        jax.eval_shape(lambda key: je.rademacher(key, Finite(), np.nan * X8), KEY)
    with pytest.raises(ValueError, match="progress=True needs"):
        jax.eval_shape(lambda key: je.rademacher(key, Finite(), X8, progress=True), KEY)
    with pytest.raises(ValueError, match="delta must be in"):
        je.rademacher(jax.random.PRNGKey(0), BALL, X8).upper(1.5)
    with pytest.raises(ValueError, match="must have a method sample"):
        je.expected_rademacher(KEY, BALL, X8, 8)


@pytest.mark.parametrize(
    ("lengths", "heavy"),
    [
        ({}, []),
        ({7: 100}, [7]),
        ({7: 1e6, 3: 1e3, 50: 30}, [3, 7, 50]),
        ({k: 10.0**k for k in range(12)}, list(range(4, 12))),
    ],
)
def test_rows_are_heavy_until_the_others_are_even(lengths, heavy):
    rows = np.array([[lengths.get(i, 1.0)] for i in range(100)], "f4")
    assert longest(rows, 8).tolist() == heavy + [100] * (8 - len(heavy))
