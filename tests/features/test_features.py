"""Feature maps against scikit-learn and the kernels they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.preprocessing import StandardScaler, normalize

import jaxerm as je

KEY = jax.random.key(0)
OWN, NEW = np.random.default_rng(0).normal(size=(2, 40, 3)) * [1.0, 2.0, 0.5] + 3


def gaussian_kernel(A, B):
    return np.exp(-cdist(A, B, "sqeuclidean") / (2 * np.median(pdist(OWN)) ** 2))


def test_standardize_then_unit_norm_matches_scikit_learn():
    standard = StandardScaler().fit(OWN).transform(NEW)
    phi = je.features.standardize(OWN)
    np.testing.assert_allclose(phi(NEW), standard, atol=1e-13)
    assert phi.norm_bound == np.inf
    chain = phi.then(je.features.unit_norm())
    np.testing.assert_allclose(chain(NEW), normalize(standard), atol=1e-13)
    assert chain.norm_bound == 1
    assert je.features.unit_norm().then(phi).norm_bound == np.inf


def test_standardize_survives_constant_huge_and_tiny_columns_in_float32():
    X = np.column_stack([np.full(40, 0.1), 1e30 * OWN[:, 0], 1e-30 * OWN[:, 0]]).astype(np.float32)
    features = np.asarray(je.features.standardize(X)(X))
    assert features.dtype == np.float32 and np.all(features[:, 0] == 0)
    np.testing.assert_allclose(features[:, 1:].std(0), 1, rtol=1e-5)


def test_random_fourier_estimates_the_gaussian_kernel():
    features = np.asarray(je.features.random_fourier(KEY, OWN, 20_000)(NEW))
    np.testing.assert_allclose(features @ features.T, gaussian_kernel(NEW, NEW), atol=0.03)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, rtol=1e-12)


def test_nystrom_is_exact_against_its_landmarks():
    phi = je.features.nystrom(KEY, OWN, 12)
    landmarks = np.asarray(phi.landmarks)
    assert len(np.unique(landmarks, axis=0)) == 12 and cdist(landmarks, OWN).min(1).max() == 0
    products = np.asarray(phi(NEW)) @ np.asarray(phi(landmarks)).T
    np.testing.assert_allclose(products, gaussian_kernel(NEW, landmarks), atol=1e-9)


def test_nystrom_keeps_its_norm_bound_with_repeated_landmarks_in_float32():
    repeated = np.repeat(OWN[:20], 2, axis=0).astype(np.float32)
    phi = je.features.nystrom(KEY, repeated, 40, bandwidth=30.0)
    norms = np.linalg.norm(phi(NEW.astype(np.float32)), axis=1)
    assert norms.dtype == np.float32 and 0.99 < norms.min() <= norms.max() <= phi.norm_bound + 1e-6


def test_nystrom_recovers_a_kernel_of_finite_rank():
    phi = je.features.nystrom(KEY, OWN, 12, kernel=lambda a, b: (1 + a @ b) ** 2)
    features = np.asarray(phi(NEW))
    np.testing.assert_allclose(features @ features.T, (1 + NEW @ NEW.T) ** 2, rtol=1e-6)
    assert phi.norm_bound == np.inf


def test_a_map_is_differentiable_in_its_bandwidth():
    def similarity(bandwidth):
        a, b = je.features.random_fourier(KEY, OWN, 20_000, bandwidth=bandwidth)(np.eye(3)[:2])
        return a @ b

    assert jax.jit(jax.grad(similarity))(1.0) == pytest.approx(2 / np.e, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.features.standardize(OWN)(NEW[:, :1]), "fitted on 3 columns"),
        (lambda: je.features.standardize(OWN * np.nan), "X must be finite"),
        (lambda: je.features.unit_norm()(NEW[0]), "X must have shape"),
        (lambda: je.features.unit_norm().then(jnp.tanh), "needs a map"),
        (lambda: je.features.random_fourier(KEY, OWN, 7), "even"),
        (
            lambda: je.features.random_fourier(KEY, OWN, 8, bandwidth=0),
            "bandwidth must be positive",
        ),
        (lambda: je.features.random_fourier(KEY, 0 * OWN, 8), "all equal"),
        (lambda: je.features.nystrom(KEY, OWN, 41), "from 1 to 40"),
        (lambda: je.features.nystrom(KEY, OWN, 12, kernel=jnp.dot, bandwidth=1), "no bandwidth"),
        (lambda: je.features.nystrom(KEY, OWN, 12, kernel=lambda a, b: -a @ b), "eigenvalue"),
        (lambda: je.features.nystrom(KEY, OWN, 12, kernel=jnp.multiply), "to a scalar"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_nystrom_is_differentiable_where_its_eigenvalues_repeat():
    def energy(bandwidth):
        return jnp.sum(
            je.features.nystrom(KEY, np.eye(4), 4, bandwidth=bandwidth)(NEW[:2, [0, 1, 2, 2]] / 9)
            ** 2
        )

    assert jax.grad(energy)(1.0) == pytest.approx((energy(1 + 1e-6) - energy(1 - 1e-6)) / 2e-6)


def test_a_seed_is_not_a_key():
    with pytest.raises(ValueError, match=r"jax\.random\.key"):
        je.features.random_fourier(0, OWN, 4)
