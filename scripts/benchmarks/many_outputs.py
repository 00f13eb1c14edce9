"""W10 to W12 and W15: many classes, targets, counts and quantiles, each with its peers."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.model_selection import PredefinedSplit

import jaxerm as je
from benchmarks import data, peers, references
from benchmarks.method import Peer, Row, fastest, measure

_LIMIT, _KINKED_LIMIT = 1e-6, 5e-5


def _grid(length: int) -> np.ndarray:
    return np.logspace(0, -5, length, dtype="f4")


def _row(
    name: str,
    workload: str,
    call: Callable,
    error: Callable,
    rivals: Iterator[Peer],
    limit: float = _LIMIT,
) -> Row:
    fit, first_call, seconds = measure(call)
    try:
        against = fastest(rivals, error, limit)
    except ImportError as missing:
        against = {"peer": f"skipped: {missing}"}
    notes = {"mean steps": float(fit.steps.mean()), "converged": bool(fit.converged.all())}
    found = error(np.asarray(fit.theta, float))
    return Row(name, workload, seconds, first_call, found, notes=notes, **against)


def _error_above(objective: Callable, exact: Callable[[], je.Fit]) -> Callable:
    """Measure from a lower bound on each optimum, which a fit in float64 gives."""
    with jax.enable_x64(True):
        fit = jax.device_get(exact().check())
    optimum = objective(fit.theta) - fit.gap
    return lambda theta: float(np.max(objective(theta) - optimum))


def _softmax(name: str, source: str, X: np.ndarray, y: np.ndarray) -> Row:
    X, y = np.float32(X / np.sqrt(np.square(X).sum(1).mean())), np.unique(y, return_inverse=True)[1]
    lams = _grid(16)

    def objective(theta: np.ndarray) -> np.ndarray:
        scores = X.astype(float) @ theta
        losses = logsumexp(scores, 2) - scores[:, np.arange(len(y)), y]
        return losses.mean(1) + lams * np.square(theta).sum((1, 2)) / 2

    sweep = functools.partial(je.sweep, y=y, loss="softmax", regularizer=je.L2Penalty(lams))
    error = _error_above(objective, lambda: sweep(X.astype(float)))
    workload = f"softmax, {source} {len(X):,}×{X.shape[1]}, {y.max() + 1} classes, 16 λ"
    call = functools.partial(sweep, jnp.asarray(X))
    return _row(name, workload, call, error, peers.logistic_path(X, y, lams))


def w10(files: list[Path]) -> Iterator[Row]:
    yield _softmax("W10", "synthetic", *data.classes(5000, 500, 10))
    yield _softmax("W10 digits", "real", *load_digits(return_X_y=True))
    for path in files:
        X, y = load_svmlight_file(path)
        yield _softmax(f"W10 {path.stem}", "real", X.toarray(), y)


def w11(files: list[Path]) -> Iterator[Row]:
    (X, Y), lams, fold = data.responses(2000, 200, 1000), _grid(20), np.arange(2000) % 5
    arrays = jax.random.key(0), jnp.asarray(X), jnp.asarray(Y)

    def call() -> je.Fit:
        return je.cross_validate_batch(*arrays, "square", je.L2Penalty(lams), folds=fold).fit

    def error(theta: np.ndarray) -> float:
        """Each side chooses its own λ, so a fit is judged at the one that suits it best."""
        A, excess = X.astype(float), np.inf
        gradient = (theta @ A.T - Y) @ A / len(A)
        for lam in np.concatenate([lams, lams * 4 / 5]):
            slope = gradient + lam * theta
            step = np.linalg.solve(A.T @ A / len(A) + lam * np.eye(A.shape[1]), slope.T).T
            excess = np.minimum(excess, (slope * step).sum(1) / 2)
        return float(np.max(excess))

    def rivals() -> Iterator[Peer]:
        from himalaya.ridge import RidgeCV

        # Its alpha multiplies a sum, so it is set to match λ in the folds, and not in the refit.
        alphas, targets = lams * len(X) * 4 / 5, np.ascontiguousarray(Y.T)
        model = RidgeCV(alphas, cv=PredefinedSplit(fold))
        yield Peer("himalaya RidgeCV, float32", lambda _: model.fit(X, targets).coef_.T, (0,))

    yield _row("W11", "ridge, 2,000×200, 1,000 targets, 20 λ, 5 folds", call, error, rivals())


def w12(files: list[Path]) -> Iterator[Row]:
    (X, Y), lams = data.counts(10_000, 50, 50), _grid(8)
    each, targets = np.tile(lams, len(Y)) / 2, Y.repeat(len(lams), 0)
    penalty = je.ElasticNetPenalty(each, each)

    def objective(theta: np.ndarray) -> np.ndarray:
        scores = theta @ X.T.astype(float)
        sizes = np.abs(theta).sum(1) + np.square(theta).sum(1) / 2
        return (np.exp(scores) - targets * scores).mean(1) + each * sizes

    def rivals() -> Iterator[Peer]:
        from glum import GeneralizedLinearRegressor

        options: dict[str, Any] = {"family": "poisson", "l1_ratio": 0.5, "fit_intercept": False}
        for dtype in ("float32", "float64"):

            def solve(tol: float, design: Any = np.asfortranarray(X, dtype)) -> np.ndarray:  # noqa: B008
                model = GeneralizedLinearRegressor(
                    alpha=lams.tolist(), alpha_search=True, gradient_tol=tol, **options
                )
                return np.vstack([model.fit(design, y.astype(design.dtype)).coef_path_ for y in Y])

            yield Peer(f"a loop of glum paths, {dtype}", solve, (1e-2, 1e-3, 3e-4, 1e-4, 1e-5))

    error = _error_above(
        objective, lambda: je.fit_batch(X.astype(float), targets, "poisson", penalty)
    )
    call = functools.partial(je.fit_batch, jnp.asarray(X), jnp.asarray(targets), "poisson", penalty)
    yield _row("W12", "Poisson elastic net, 10,000×50, 50 targets, 8 λ", call, error, rivals())


def w15(files: list[Path]) -> Iterator[Row]:
    (X, y), levels, lam = data.heavy_tails(20_000, 50), np.float32(np.arange(1, 20) / 20), 1e-4
    X = np.float32(references.with_ones(X[:, 1:]))  # Quantiles differ by a constant.

    def objective(theta: np.ndarray) -> np.ndarray:
        residuals = theta @ X.T.astype(float) - y
        losses = np.maximum(residuals, 0) - levels[:, None] * residuals
        return losses.mean(1) + lam * np.square(theta).sum(1) / 2

    problem = y, je.losses.Pinball(levels), je.L2Penalty(lam)
    error = _error_above(objective, lambda: je.sweep(X.astype(float), *problem))
    call = functools.partial(je.sweep, jnp.asarray(X), *problem)
    rivals = peers.rehline_quantiles(X, y, levels, lam)
    yield _row("W15", "19 quantiles, 20,000×50", call, error, rivals, _KINKED_LIMIT)


ALL = {f.__name__.upper(): f for f in (w10, w11, w12, w15)}
