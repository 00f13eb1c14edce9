"""Logistic regression in float64, by NumPy and SciPy alone."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def with_ones(X: np.ndarray) -> np.ndarray:
    """Append the intercept's column."""
    return np.column_stack([X, np.ones(len(X))])


def logistic_objective(X: np.ndarray, y: np.ndarray, lam: np.ndarray, theta: np.ndarray):
    """Evaluate θ of shape (..., d) on X (..., n, d), under ℓ2 penalties that broadcast with θ."""
    X, theta = np.asarray(X, float), np.asarray(theta, float)
    scores = theta @ X.T if X.ndim == 2 else np.einsum("bnd,bd->bn", X, theta)
    return np.logaddexp(0, -y * scores).mean(-1) + (lam * theta**2).sum(-1) / 2


def logistic_optimum(
    X: np.ndarray, y: np.ndarray, lam: np.ndarray | float, start: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimiser and the Hessian there, by Newton's method."""
    X = np.asarray(X, float)
    theta = start + np.zeros(X.shape[1])
    for _ in range(30):
        wrong = expit(-y * (X @ theta))
        hessian = (X.T * wrong * (1 - wrong)) @ X / len(y) + lam * np.eye(len(theta))
        gradient = lam * theta - X.T @ (y * wrong) / len(y)
        step = np.linalg.solve(hessian, gradient)
        theta = theta - step
        if gradient @ step < 1e-14:
            return theta, hessian
    raise ArithmeticError("Newton's method did not find the reference.")


def logistic_path(X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> np.ndarray:
    """Return the minimiser for each row of `lams`."""
    X, path = np.asarray(X, float), [0.0]
    for lam in lams:
        path.append(logistic_optimum(X, y, lam, path[-1])[0])
    return np.array(path[1:])


def l1_logistic_optimum(X: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
    """Minimise over θ = u - v with u, v ≥ 0, where the penalty is linear."""
    both = np.column_stack([X, -X]).astype(float) * y[:, None]

    def objective(parts: np.ndarray) -> tuple[float, np.ndarray]:
        margins = both @ parts
        value = np.logaddexp(0, -margins).mean() + lam * parts.sum()
        return value, lam - both.T @ expit(-margins) / len(y)

    size, options = both.shape[1], {"ftol": 0, "gtol": 1e-12, "maxiter": 20_000}
    best = minimize(objective, np.zeros(size), jac=True, bounds=[(0, None)] * size, options=options)
    return np.subtract(*np.split(best.x, 2))
