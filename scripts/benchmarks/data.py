"""The synthetic data. Importing it needs NumPy alone."""

import functools
from typing import Any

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


def _scores(X: np.ndarray, outputs: int, spread: float, rng: np.random.Generator) -> np.ndarray:
    scores = X @ rng.normal(size=(X.shape[1], outputs))
    return spread * scores / scores.std(0)


def classes(n: int, d: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw softmax labels, whose true scores have a standard deviation of 3."""
    X, rng = synthetic(n, d)[0], np.random.default_rng(1)
    return X, (_scores(X, count, 3, rng) + rng.gumbel(size=(n, count))).argmax(1)


def responses(n: int, d: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw targets of shape (count, n), with noise of 1 and signals from 0.1 to 3."""
    X, rng = synthetic(n, d)[0], np.random.default_rng(1)
    signals = _scores(X, count, 1, rng) * np.geomspace(0.1, 3, count)
    return X, np.ascontiguousarray((signals + rng.normal(size=(n, count))).T, "f4")


def counts(n: int, d: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw Poisson targets of shape (count, n), with log-means of standard deviation 0.5."""
    X, rng = synthetic(n, d)[0], np.random.default_rng(1)
    return X, np.ascontiguousarray(rng.poisson(np.exp(_scores(X, count, 0.5, rng))).T, "f4")


def heavy_tails(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw a target with a signal of 1, and Student's noise with 3 degrees of freedom."""
    X, rng = synthetic(n, d)[0], np.random.default_rng(1)
    return X, np.float32(_scores(X, 1, 1, rng)[:, 0] + rng.standard_t(3, n))


def wide(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw columns that correlate 0.48 with their neighbours, 20 coefficients of 1, and noise."""
    rng, correlation = np.random.default_rng(0), 0.48
    columns = rng.standard_normal((d, n), "f4")
    for j in range(1, d):
        columns[j] = correlation * columns[j - 1] + (1 - correlation**2) ** 0.5 * columns[j]
    y = columns[rng.choice(d, 20, replace=False)].sum(0) + rng.standard_normal(n, "f4")
    return np.ascontiguousarray(columns.T), y


def text(n: int, d: int, words: int) -> tuple[Any, np.ndarray]:
    """Draw words with chances ∝ 1/(rank + 10), as tf-idf rows of norm 1, and logistic labels."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfTransformer

    rng, chances = np.random.default_rng(0), np.cumsum(1 / (np.arange(d) + 10))
    ends = np.cumsum(np.append(0, 1 + rng.poisson(words - 1, n))).astype("i4")
    drawn = np.searchsorted(chances, chances[-1] * rng.random(ends[-1])).astype("i4")
    counts = csr_array((np.ones(ends[-1], "f4"), drawn, ends), (n, d))
    counts.sum_duplicates()
    X = csr_array(TfidfTransformer().fit_transform(counts), dtype="f4")
    scores = X @ rng.normal(size=d)
    scores = 3 * (scores - scores.mean()) / scores.std()
    return X, np.sign(scores + rng.logistic(size=n)).astype("f4")
