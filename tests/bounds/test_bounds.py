"""The bounds: transcription, hypotheses, and instances on which each is nearly tight."""

import functools
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from complexity_cases import X8, central_difference, enumerated, every_sign
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

from jaxerm import bounds

SAMPLE = {"n": 1000, "delta": 0.05}
SIGNS = {"draws": 1000, "delta": 0.05, "independent": True}


def entropy(r):
    return 5 * jnp.log1p(2 / r)


def walk(n):
    """The values and probabilities of the mean of n fair signs."""
    heads = np.arange(n + 1)
    return 2 * heads / n - 1, stats.binom(n, 0.5).pmf(heads)


def mean_of_largest(values, chances, copies):
    return values @ np.diff(np.cumsum(chances) ** copies, prepend=0)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("massart", {"vectors": X8}, 0.20773289737362985),
        (
            "local_rademacher",
            {"eigenvalues": np.linalg.eigvalsh(X8.T @ X8 / 8), "D": 1, "r": 0.1, "n": 8},
            0.26362296685474884,
        ),
        (
            "ball_quadratic_max",
            {"A": [[1, 0.5], [0.5, -2]], "b": [0.3, -0.7], "D": 1},
            1.6122339208742709,
        ),
        ("ball_quadratic_max", {"A": [[2, 0], [0, -1]], "b": [0, 1], "D": 1}, 2.3333333333333335),
        (
            "ball_quadratic_max",
            {"A": [[-2, 0.5], [0.5, -1]], "b": [0.3, 0.2], "D": 1},
            0.13142857142857145,
        ),
        ("ball_quadratic_max", {"A": [[3, 0], [0, 3]], "b": [0, 0], "D": 2}, 12),
        ("finite_class_excess_risk", {"size": 100, "width": 2, **SAMPLE}, 0.24642811728678335),
        ("finite_class_excess_risk", {"size": 1, "width": 2, "epsilon": 0.25, **SAMPLE}, 0.25),
        (
            "rademacher_deviation_empirical",
            {"rademacher": 0.04, "width": 1, **SAMPLE},
            0.157404551204099,
        ),
        (
            "rademacher_deviation_published",
            {"rademacher": 0.04, "width": 2, "empirical": True, **SAMPLE},
            0.08 + 4 * math.sqrt(2 * math.log(80) / 1000),
        ),
        ("l1_rademacher", {"D": 2, "R_inf": 1, "d": 50, "n": 1000}, 0.19194103648752325),
        (
            "penalized_objective_excess",
            {"G": 1, "R": 2, "lam": 0.1, "n": 1000, "epsilon": 0.001},
            0.09888854381999831,
        ),
        (
            "penalized_excess_risk_sharp",
            {"G": 1, "R": 2, "lam": 0.1, "n": 1000, "epsilon": 0.001},
            0.09888854381999831,
        ),
        (
            "penalized_excess_risk_sharp",
            {"G": 1, "R": 2, "lam": 0.1, "n": 1000, "epsilon": 5e-8},
            0.042,
        ),
        ("penalized_excess_risk", {"G": 3, "R": 2, "lam": 0.1, "n": 1000, "epsilon": 0.5}, 12.52),
        ("constrained_excess_risk", {"G": 3, "R": 2, "D": 5, "n": 100, "epsilon": 0.5}, 6.5),
        ("log_sauer", {"n": 1000, "d": 5}, 29.74629724073718),
        ("log_sauer", {"n": 1000, "d": 5, "relaxed": True}, 5 * math.log(200 * math.e)),
        ("vc_deviation", {"d": 5, **SAMPLE}, 0.2826133136496835),
        (
            "dudley",
            {"log_covering": entropy, "c": 1, "alpha": 0.01, "n": 10_000},
            0.24247917168056293,
        ),
        ("monte_carlo_radius", {"envelope": np.linalg.norm(X8) / 4, **SIGNS}, 0.03809275285408911),
        ("monte_carlo_radius", {"norm": np.linalg.norm(X8, 2) / 4, **SIGNS}, 0.054108585915379655),
    ],
)
def test_reference_values(name, arguments, expected):
    assert_allclose(getattr(bounds, name)(**arguments), expected, rtol=1e-12)


LEGAL = {
    **{"G": 1.5, "R": 2.0, "R_inf": 0.7, "D": 1.2, "Y": 0.8, "mean_norm": 1.0, "theta_norm": 3.0},
    **{"n": 500.5, "d": 4.5, "size": 20.0, "outputs": 3.0, "draws": 1000.0, "delta": 0.005},
    **{"lam": 0.1, "epsilon": 0.01, "width": 2.0, "loss_at_zero": 0.7, "rademacher": 0.1},
    **{"radius": 0.3, "half_side": 1.0, "log_covering": 9.0, "c": 1.0, "alpha": 0.01, "r": 0.2},
    **{"accuracy": 0.01, "factor": 2.0, "norm": 0.4, "envelope": 0.5},
    "differences": np.array([0.1, 0.2]),
    **{"scales": np.array([1.0, 2.0]), "eigenvalues": np.array([1.0, 0.01])},
    **{"vectors": X8 + np.arange(3) / 7, "K": X8 @ X8.T, "A": X8[:3], "b": X8[4]},
    **{"M": X8.T @ X8 / 8, "S": X8[:5].T @ X8[:5], "nu": 0.3},
}
FIXED = {"dudley": {"log_covering": entropy}, "lp_rademacher": {"p": 1.5}}
OWN = {"chaining": {"radii": np.array([1.0, 0.5]), "log_covering": np.array([0.0, 2.0])}}
OWN["covering_radii"] = {"vectors": LEGAL["vectors"]}


def legal_call(name):
    """Return a bound with its static options set, and legal numbers for the rest."""
    fixed, function = FIXED.get(name, {}), getattr(bounds, name)
    wanted = inspect.signature(function).parameters.keys() - fixed.keys()
    numbers = {key: value for key, value in LEGAL.items() if key in wanted} | OWN.get(name, {})
    if name == "covering_radii":
        del numbers["size"]
    return functools.partial(function, **fixed), numbers


@pytest.mark.parametrize("name", bounds.__all__)
def test_every_bound_refuses_bad_numbers_and_keeps_float32(name):
    function, numbers = legal_call(name)
    for key, value in numbers.items():
        for bad in [np.nan] if key in ("vectors", "K", "A", "b", "M", "S") else [np.nan, -1.0]:
            with pytest.raises(ValueError, match=f"^{key} must be"):
                function(**numbers | {key: 0 * value + bad})
    single = jax.tree.map(np.float32, numbers)
    assert jax.eval_shape(lambda numbers: function(**numbers), single).dtype == np.float32


@pytest.mark.parametrize("name", bounds.__all__)
def test_every_bound_batches_differentiates_and_isolates_a_bad_member(name):
    function, numbers = legal_call(name)
    rates = dict(zip(numbers, np.linspace(1, 2, len(numbers)), strict=True))

    def members(t):
        def member(shift):
            return function(**{k: v * (1 + t * rates[k]) + shift for k, v in numbers.items()}).sum()

        values = jax.vmap(member)(jnp.array([0, jnp.nan]))
        return values[0], values[1]

    run = jax.jit(jax.value_and_grad(members, has_aux=True))
    (value, bad), slope = run(0.0)
    assert value > 0
    assert np.isnan(bad)
    assert_allclose(slope, central_difference(lambda t: run(t)[0][0], 0.0), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hoeffding", {"delta": 1}, r"delta must be in \(0, 1\)"),
        ("hoeffding", {"n": [10, 0]}, r"n\[1\] is 0"),
        ("penalized_excess_risk", {"lam": 0}, "lam must be positive"),
        ("constrained_excess_risk", {"G": np.inf}, "G must be non-negative and finite"),
        ("replace_one_excess", {"mean_norm": 3}, "mean_norm must be at most R"),
        ("dudley", {"alpha": 0.5}, "alpha must be below c/2"),
        ("chaining", {"radii": [0.5, 1]}, "must fall"),
        ("chaining", {"log_covering": [1, 2]}, "a cover by one ball"),
        ("chaining", {"radii": [3, 2, 1]}, "one entry for each cover"),
        ("massart", {"vectors": [1, 2]}, "vectors must be a non-empty matrix"),
        ("fourth_moment_lower", {"K": X8}, "square Gram matrix"),
        ("lp_rademacher", {"p": 0.5}, "p must be in"),
        ("vc_excess_risk_lower", {"d": 1}, r"d must be in \[2"),
        ("vc_excess_risk_lower", {"n": 20}, "n must be above 12.8 d"),
        ("vc_sample_size_lower", {"accuracy": 0.1}, "accuracy must be in"),
    ],
)
def test_hypotheses_are_named(name, change, message):
    function, numbers = legal_call(name)
    with pytest.raises(ValueError, match=message):
        function(**numbers | change)


def test_gradients_are_finite_at_zero():
    def total(zero):
        linear = {"G": 1 + zero, "R": zero, "lam": 1, "n": 9, "epsilon": zero}
        return (
            bounds.penalized_excess_risk_sharp(**linear)
            + bounds.finite_class_excess_risk(size=1 + zero, width=1, n=9)
            + bounds.massart(zero * X8)
            + bounds.fourth_moment_lower(zero * np.eye(2), D=1)
            + bounds.local_fixed_point(eigenvalues=zero * np.ones(2), D=zero, n=9)
        )

    assert np.isfinite(jax.jit(jax.grad(total))(0.0))


def test_tail_bounds_hold_for_a_fair_coin_and_fail_if_a_quarter_smaller():
    values, chances = walk(1000)
    options = {"width": 2, "n": 1000, "delta": 1e-6}
    for radius in (
        bounds.hoeffding(**options),
        bounds.mcdiarmid(differences=np.full(1000, 2 / 1000), delta=1e-6),
        bounds.rademacher_deviation(rademacher=0, **options),
    ):
        assert chances[values > radius].sum() <= 1e-6 < chances[values > 0.75 * radius].sum()
    radius = bounds.finite_class_deviation(size=50, **options)
    tails = [1 - (1 - chances[np.abs(values) > c * radius].sum()) ** 50 for c in (1, 0.75)]
    assert tails[0] <= 1e-6 < tails[1]


def test_finite_class_bounds_are_nearly_attained_by_independent_coins():
    options = {"size": 10**6, "width": 2, "n": 1000}
    values, chances = walk(1000)
    largest = mean_of_largest(values, chances, 10**6)
    order = np.argsort(np.abs(values))
    widest = mean_of_largest(np.abs(values)[order], chances[order], 10**6)
    covering = bounds.covering_deviation(
        G=1, radius=0, log_covering=math.log(10**6), width=2, n=1000
    )
    assert 0.9 < largest / bounds.finite_class_rademacher(**options) < 1
    assert 0.9 < widest / bounds.finite_class_deviation(**options) < 1
    assert 0.9 < widest / covering < 1
    assert 0.9 < largest / bounds.l1_rademacher(R_inf=1, D=1, d=500_000, n=1000) < 1
    # One sure function, and a million coins that are worse by a gap: ERM picks a lucky coin.
    gap = 0.85 * float(bounds.finite_class_excess_risk(**options))
    fooled = 1 - (1 - chances[values > gap].sum()) ** 10**6
    assert 0.8 < gap * fooled / bounds.finite_class_excess_risk(**options) < 1


def test_proposition_4_is_within_a_factor_six_on_a_biased_coin():
    excess = 2 * 0.075 * stats.binom(101, 1.075 / 2).cdf(50)
    assert_allclose(
        excess / bounds.constrained_excess_risk(G=1, R=1, D=1, n=101), 0.1693, atol=1e-4
    )


def test_proposition_5_on_a_linear_loss():
    # With loss -θx and fair x = ±R, θ̂ = mean(x)/lam, L = 0 and F(θ̂) = lam θ̂²/2.
    R, lam, n = 3, 0.5, 20
    values, chances = walk(n)
    excess = chances @ (R * values) ** 2 / (2 * lam)
    options = {"G": 1, "R": R, "lam": lam, "n": n}
    found = [
        bounds.penalized_excess_risk_sharp(**options),
        bounds.penalized_objective_excess(**options),
        bounds.replace_one_excess(mean_norm=R, **options),
        bounds.penalized_excess_risk(**options),
    ]
    assert_allclose(np.divide(found, excess), [2, 4, 4, 64])


def test_best_penalty_minimises_the_sharp_bound():
    options = {"G": 2, "R": 3, "n": 50}
    lams = np.geomspace(0.01, 10, 4001)
    totals = lams * 16 / 2 + np.asarray(bounds.penalized_excess_risk_sharp(lam=lams, **options))
    assert_allclose(bounds.best_penalty(theta_norm=4, **options), lams[totals.argmin()], rtol=1e-3)
    assert_allclose(
        bounds.best_penalty_excess_risk(theta_norm=4, **options), totals.min(), rtol=1e-6
    )


def test_approximation_and_norm_bounds_are_attained():
    # Absolute loss, x = 2 and y = 6: θ* = 3, and the ball of radius 1 leaves |2 - 6|.
    assert bounds.l2_approximation_error(G=1, R=2, D=1, theta_norm=3) == abs(2 * 1 - 6)
    assert bounds.l1_approximation_error(G=1, R_inf=2, D=1, theta_norm=3) == abs(2 * 1 - 6)
    theta = optimize.minimize_scalar(lambda t: max(1 - t / 2, 0) + t * t / 8).x
    assert_allclose(bounds.penalized_norm(loss_at_zero=1, lam=0.25), theta, rtol=1e-6)


def test_quadratic_bounds_cover_the_exact_deviation():
    # x = 1 and y = ±1 is fair, so L̂ - L = -2θȳ. Then x is 0 or 1 and y = 0: L̂ - L = θ²(x̄ - 1/2).
    values, chances = walk(100)
    mean_size = chances @ np.abs(values)
    assert 0.7 < 2 * mean_size * 1e-3 / bounds.quadratic_excess_risk(R=1, D=1e-3, Y=1, n=100) < 1
    assert 0.39 < mean_size / 2 / bounds.quadratic_deviation(R=1, D=1, Y=0, n=100) < 1
    assert 0.79 < mean_size / 2 / bounds.quadratic_deviation(R=0, D=0, Y=1, n=100) < 1


def test_norm_ball_bounds_bracket_enumeration_and_are_attained():
    def l2(X):
        return np.linalg.norm(every_sign(len(X)) @ X, axis=1).mean() / len(X)

    assert_allclose(bounds.l2_rademacher(R=1, D=1, n=8), l2(np.eye(8)))
    assert_allclose(bounds.fourth_moment_lower(np.eye(8), D=1), l2(np.eye(8)))
    assert_allclose(bounds.khintchine_lower(R=1, D=1, n=2), l2(np.ones((2, 1))))
    R = np.linalg.norm(X8) / 8**0.5
    lower = [bounds.khintchine_lower(R=R, D=1, n=8), bounds.fourth_moment_lower(X8 @ X8.T, D=1)]
    assert lower[0] < lower[1] < l2(X8) < bounds.l2_rademacher(R=R, D=1, n=8)
    X = np.random.default_rng(0).choice([-1.0, 1.0], (10, 400))
    for p, q in [(1, np.inf), (1.25, 5), (2, 2), (4, 4 / 3), (np.inf, 1)]:
        truth = np.linalg.norm(every_sign(10) @ X, q, axis=1).mean() / 10
        assert 0.65 < truth / bounds.lp_rademacher(p=p, scales=np.ones(400), D=1, n=10) <= 1
    assert 0.7 < enumerated(X) / bounds.massart(X) < 1


def test_local_fixed_point_solves_its_equation():
    options = {"eigenvalues": 1 / np.arange(1, 200) ** 2, "D": 2, "n": np.array([1, 30, 1e4, 1e9])}
    r = bounds.local_fixed_point(factor=3, **options)
    assert_allclose(r, 3 * bounds.local_rademacher(r=r, **options), rtol=1e-12)


def test_greedy_chaining_bounds_a_finite_class():
    steps = np.tri(12)
    radii = np.asarray(bounds.covering_radii(steps))
    assert radii[-1] == 0
    assert_allclose(radii[:2], np.sqrt([11 / 12, 5 / 12]))
    sizes = np.array([1, 3, 12])
    chain = bounds.chaining(radii=radii[sizes - 1], log_covering=np.log(sizes), n=12)
    by_hand = radii[0] * math.sqrt(2 * math.log(3) / 12) + radii[2] * math.sqrt(
        2 * math.log(12) / 12
    )
    assert enumerated(steps) < chain
    assert_allclose(chain, by_hand)


def test_dudley_with_proper_covers_and_a_tiny_alpha():
    area = integrate.quad(lambda r: math.sqrt(5 * math.log1p(2 / r)), 1e-9, 1.5)[0]
    found = bounds.dudley(entropy, c=3, alpha=1e-9, n=4, proper=True)
    assert_allclose(found, 4e-9 + 4 * 2**0.5 * area / 2, rtol=1e-7)


def exact_log_sauer(n, d):
    return math.log(sum(math.comb(n, i) for i in range(min(d, n) + 1)))


def test_sauer_matches_integer_sums_in_both_precisions():
    pairs = [(n, d) for n in (1, 2, 3, 4, 9, 40, 41) for d in range(1, n + 3)]
    pairs += [(1000, 499), (1000, 500), (1000, 900), (10**6, 3), (10**9, 200)]
    n, d = np.transpose(pairs)
    expected = [exact_log_sauer(*pair) for pair in pairs]
    assert_allclose(bounds.log_sauer(n=n, d=d), expected, rtol=1e-12)
    assert_allclose(bounds.log_sauer(n=np.float32(n), d=d), expected, rtol=1e-5)
    # Where the far terms matter, the error is small and on the safe side.
    d = np.array([499_000, 499_999, 500_000, 500_500])
    miss = bounds.log_sauer(n=10**6, d=d) - 10**6 * math.log(2) - stats.binom(10**6, 0.5).logcdf(d)
    assert np.all((miss >= 0) & (miss < 1))


def test_vc_bound_is_near_the_complexity_of_a_shattered_set():
    assert 0.84 < 0.5 / bounds.vc_rademacher(n=30, d=30) < 1


@pytest.mark.parametrize("realizable", [False, True])
def test_vc_sample_sizes_invert_their_bounds(realizable):
    def excess(n):
        if realizable:
            return 2 * (exact_log_sauer(2 * n, 5) + math.log(2 / 0.005)) / (n * math.log(2))
        return math.sqrt(2 * exact_log_sauer(n, 5) / n) + math.sqrt(2 * math.log(200) / n)

    options = {"d": 5, "accuracy": 0.01, "realizable": realizable}
    enough = math.ceil(bounds.vc_sample_size(delta=0.005, **options))
    assert excess(enough) <= 0.01 < excess(enough - 1)
    too_few = bounds.vc_sample_size_lower(delta=0.005, **options | {"d": 10**5})
    assert_allclose(bounds.vc_excess_risk_lower(n=too_few, d=10**5, realizable=realizable), 0.01)

    # With few points the best learner fails on a coin of bias 0.01, or misses a point of that mass.
    def failure(n):
        return 0.99**n / 2 if realizable else stats.binom(n, 0.505).cdf((n - 1) // 2)

    n = math.ceil(bounds.vc_sample_size_lower(delta=1e-9, **options)) - 1
    assert failure(4 * n) < 1e-9 < failure(n)
