"""jaxerm's side of W1 to W9, as calls on arrays that are on the device. Public API only."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxerm as je
from benchmarks.data import PENALTIES, synthetic

Call = Callable[[], Any]
REAL_PENALTIES = np.logspace(0, -5, 64, dtype="f4")
DRAWS = 4096


def fitting(function: Callable, X: Any, y: Any, loss: str, kind: type, number: Any) -> Call:
    return functools.partial(
        function, jnp.asarray(X), jnp.asarray(y), loss, kind(jnp.asarray(number, "f4"))
    )


def w1() -> Call:
    return fitting(je.sweep, *synthetic(10_000, 100), "logistic", je.L2Penalty, PENALTIES)


def w3() -> Call:
    radii = np.linalg.norm(w1()().theta, axis=1)
    return fitting(je.sweep, *synthetic(10_000, 100), "logistic", je.L2Ball, radii)


def batch(loss: str, kind: type = je.L2Penalty, number: float = 1e-3) -> Call:
    return fitting(je.fit_batch, *synthetic(2000, 200, 20), loss, kind, number)


def w4_ball() -> Call:
    radius = np.median(np.linalg.norm(batch("logistic")().theta, axis=1))
    return batch("logistic", je.L2Ball, radius)


def w6(compiled: bool = True) -> Call:
    def both(key: jax.Array, X: jax.Array) -> list:
        classes = [je.classes.Linear(ball(1.0)) for ball in (je.L2Ball, je.L1Ball)]
        estimates = [je.rademacher(key, linear, X, draws=DRAWS) for linear in classes]
        return [(estimate.value, estimate.stderr) for estimate in estimates]

    call = jax.jit(both) if compiled else both
    return functools.partial(call, jax.random.key(0), jnp.asarray(synthetic(100_000, 100)[0]))


def w8() -> Call:
    def validation(lam: jax.Array, X: Any, y: Any, X_held: Any, y_held: Any) -> jax.Array:
        return je.risk(je.fit(X, y, "logistic", je.L2Penalty(lam)), X_held, y_held, "logistic")

    X, y = synthetic(12_000, 100)
    arrays = np.full(100, 1e-3, "f4"), X[:10_000], y[:10_000], X[10_000:], y[10_000:]
    return functools.partial(jax.jit(jax.grad(validation)), *map(jnp.asarray, arrays))


def lasso_problem() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return W9's design, targets and penalties."""
    X, _ = synthetic(10_000, 100)
    rng = np.random.default_rng(1)
    scores = X @ (rng.normal(size=100) * (rng.random(100) < 0.2))
    y = (3 * scores / scores.std() + rng.normal(size=len(X))).astype("f4")
    return X, y, float(je.largest_l1_penalty(X, y, "square")) * np.logspace(0, -3, 100, dtype="f4")


def w9() -> Call:
    X, y, penalties = lasso_problem()
    return fitting(je.sweep, X, y, "square", je.L1Penalty, penalties)


SYNTHETIC: dict[str, Callable[[], Call]] = {
    "W1": w1,
    "W3": w3,
    "W4": functools.partial(batch, "logistic"),
    "W4 ball": w4_ball,
    "W5": functools.partial(batch, "hinge"),
    "W6": w6,
    "W8": w8,
    "W9": w9,
}
REAL: dict[str, Callable[[np.ndarray, np.ndarray], Call]] = {
    "W2": lambda X, y: fitting(je.sweep, X, y, "logistic", je.L2Penalty, REAL_PENALTIES),
    "W7 logistic": lambda X, y: fitting(je.fit, X, y, "logistic", je.L2Penalty, 1e-4),
    "W7 hinge": lambda X, y: fitting(je.fit, X, y, "hinge", je.L2Penalty, 1e-4),
}
