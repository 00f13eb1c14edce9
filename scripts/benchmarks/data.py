"""The synthetic data. It needs NumPy alone."""

import functools

import numpy as np

PENALTIES = np.logspace(0, -5, 256, dtype="f4")


@functools.lru_cache(2)
def synthetic(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw Gaussian rows with E‖x‖² = 1 and spectrum k^-1.5, and logistic labels."""
    rng, d = np.random.default_rng(0), shape[-1]
    spread = np.arange(1, d + 1) ** -0.75
    mixing = spread[:, None] / np.linalg.norm(spread) * np.linalg.qr(rng.normal(size=(d, d)))[0]
    truth = rng.normal(size=d)
    truth *= 3 / np.linalg.norm(mixing @ truth)
    X = rng.standard_normal(shape, "f4") @ mixing.astype("f4")
    chance = 1 / (1 + np.exp(-X @ truth.astype("f4")))
    return X, np.where(rng.random(shape[:-1]) < chance, 1, -1).astype("f4")
