"""Check float32 products, gaps and derivatives on the device at hand, then time it.

The references are float64 NumPy and SciPy on the host. Exits non-zero if a check fails.
The times end in a Markdown table. With PyTorch installed, its batched Newton is timed on the same
device, at equal accuracy.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The checkout need not be installed.

import jax
import numpy as np
from benchmarks import calls
from benchmarks.data import PENALTIES, classes, synthetic, text
from benchmarks.method import fastest, measure
from benchmarks.references import (
    l1_logistic_optimum,
    logistic_objective,
    logistic_optimum,
    logistic_path,
    with_ones,
)
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import jaxerm as je

Check = tuple[str, float, float]
"""What was checked, the error found, and the error allowed."""


def products() -> Iterator[Check]:
    """TF32 and bfloat16 round 1 + 2⁻¹² to 1."""
    X = np.full((256, 256), 1 + 2**-12, "f4")
    ones, zeros = np.ones((64, 256), "f4"), np.zeros(256, "f4")
    scores = je.risk(ones, X, zeros, "absolute")
    yield "products keep float32's digits", float(np.abs(scores - 256.0625).max()), 0


def certified(name: str, fit: je.Fit, excess: np.ndarray, slack: float = 3e-7) -> Iterator[Check]:
    """`excess` is the objective less the reference's."""
    yield f"{name}: members that did not converge", int(np.sum(~fit.converged)), 0
    beyond = np.abs(excess) - np.asarray(fit.gap)
    yield f"{name}: distance from the optimum beyond the gap", float(np.max(beyond)), slack


def smooth_fits() -> Iterator[Check]:
    X, y = synthetic(2000, 30)
    lams = PENALTIES[::4]
    optima, hessians = zip(*(logistic_optimum(X, y, lam) for lam in lams), strict=True)
    fits = je.sweep(X, y, "logistic", je.L2Penalty(lams))
    found, best = (logistic_objective(X, y, lams[:, None], t) for t in (fits.theta, optima))
    yield from certified("logistic sweep", fits, found - best)

    def solution(lam: jax.Array) -> jax.Array:
        return je.fit(X, y, "logistic", je.L2Penalty(lam)).theta

    rate = -np.linalg.solve(hessians[40], optima[40])
    for mode in (jax.jacfwd, jax.jacrev):
        error = np.linalg.norm(jax.jit(mode(solution))(lams[40]) - rate) / np.linalg.norm(rate)
        yield f"logistic derivative by {mode.__name__}, relative", float(error), 1e-3


def other_regularizers() -> Iterator[Check]:
    X, y = synthetic(2000, 30)

    def risk(theta: Any) -> float:
        return logistic_objective(X, y, 0, theta)

    shifted, lams = with_ones(X + 1), np.append(np.full(30, 1e-3), 0)
    fit = je.fit(X + 1, y, "logistic", je.L2Penalty(1e-3), intercept=True)
    thetas = [np.append(fit.theta, fit.intercept), logistic_optimum(shifted, y, lams)[0]]
    found, best = logistic_objective(shifted, y, lams, thetas)
    yield from certified("intercept", fit, found - best)

    fit, optimum = je.fit(X, y, "logistic", je.L1Penalty(5e-3)), l1_logistic_optimum(X, y, 5e-3)
    found, best = (risk(t) + 5e-3 * np.abs(np.float64(t)).sum() for t in (fit.theta, optimum))
    yield from certified("l1 penalty", fit, found - best)
    yield "l1 penalty: zeros that differ", int(np.sum((fit.theta == 0) != (optimum == 0))), 0

    optimum = logistic_optimum(X, y, 1e-3)[0]  # It is the minimiser over the ball that it lies on.
    radius = float(np.linalg.norm(optimum))
    fit = je.fit(X, y, "logistic", je.L2Ball(radius))
    yield from certified("l2 ball", fit, risk(fit.theta) - risk(optimum))
    yield "l2 ball: overshoot, relative", np.linalg.norm(np.float64(fit.theta)) / radius - 1, 1e-6

    fit = je.fit(X, y, "logistic")
    yield from certified(
        "no regularizer", fit, risk(fit.theta) - risk(logistic_optimum(X, y, 0)[0])
    )


def double_precision() -> Iterator[Check]:
    if jax.default_backend() == "tpu":
        print("Skipped float64: a TPU does not have it.")
        return
    X, y = synthetic(2000, 30)
    with jax.enable_x64(True):
        fit = jax.device_get(je.fit(X.astype(float), y, "logistic", je.L2Penalty(1e-3)))
        found, best = logistic_objective(X, y, 1e-3, [fit.theta, logistic_optimum(X, y, 1e-3)[0]])
        checks = list(certified("float64", fit, found - best, 1e-14))
    yield from checks
    yield "float64: gap", float(fit.gap), 1e-10


def hinge_fits() -> Iterator[Check]:
    X, y = synthetic(200, 40)
    signed, lam = X.astype(float) * y[:, None], 0.01

    def negative_dual(alpha: np.ndarray) -> tuple[float, np.ndarray]:
        theta = signed.T @ alpha / (200 * lam)
        return lam * theta @ theta / 2 - alpha.mean(), (signed @ theta - 1) / 200

    options = {"ftol": 0, "gtol": 1e-14, "maxiter": 20_000, "maxfun": 50_000}
    dual = minimize(negative_dual, np.zeros(200), jac=True, bounds=[(0, 1)] * 200, options=options)
    fit = je.fit(X, y, "hinge", je.L2Penalty(lam))
    theta = np.asarray(fit.theta, float)
    primal = np.maximum(1 - signed @ theta, 0).mean() + lam * theta @ theta / 2
    yield "hinge fits that did not converge", int(~fit.converged), 0
    yield "hinge suboptimality beyond the gap", float(primal + dual.fun - fit.gap), 3e-7

    on_margin, optimum = signed[(dual.x > 0) & (dual.x < 1)], signed.T @ dual.x / (200 * lam)
    rate = -(optimum - np.linalg.pinv(on_margin) @ on_margin @ optimum) / lam
    found = jax.jit(jax.jacfwd(lambda lam: je.fit(X, y, "hinge", je.L2Penalty(lam)).theta))(lam)
    yield (
        "hinge derivative, relative",
        float(np.linalg.norm(found - rate) / np.linalg.norm(rate)),
        1e-3,
    )


def softmax_fits() -> Iterator[Check]:
    X, y = classes(1000, 20, 4)
    rows, marks, lams = X.astype(float), np.eye(4)[y], np.float32([1e-1, 1e-2, 1e-3, 1e-4])

    def objective(flat: np.ndarray, lam: float) -> tuple[float, np.ndarray]:
        scores = rows @ (theta := flat.reshape(20, 4))
        value = np.mean(logsumexp(scores, 1) - (marks * scores).sum(1)) + lam * flat @ flat / 2
        return value, (rows.T @ (softmax(scores, 1) - marks) / len(y) + lam * theta).ravel()

    fits = je.sweep(X, y, "softmax", je.L2Penalty(lams))
    excess = [
        objective(np.float64(theta).ravel(), lam)[0]
        - minimize(objective, np.zeros(80), lam, "L-BFGS-B", True, tol=1e-15).fun
        for theta, lam in zip(fits.theta, lams.astype(float), strict=True)
    ]
    yield from certified("softmax sweep", fits, np.array(excess))


def sparse_fits() -> Iterator[Check]:
    """A ridge regression on wide data has a closed form in the rows, as has its derivative."""
    X, y = text(500, 5000, 30)
    rows, lam, laid_out = X.astype(float), 2.0**-10, je.sparse(X)
    inverse = np.linalg.inv((rows @ rows.T).toarray() + 500 * lam * np.eye(500))
    fit = je.fit(laid_out, y, "square", je.L2Penalty(lam))
    theta = np.float64(fit.theta)
    found = np.mean((rows @ theta - y) ** 2) / 2 + lam * theta @ theta / 2
    yield from certified("sparse ridge", fit, found - lam * y @ inverse @ y / 2)

    def size(lam: jax.Array, X: Any) -> jax.Array:
        return (je.fit(X, y, "square", je.L2Penalty(lam)).theta ** 2).sum() / 2

    rate = -500 * (rows.T @ inverse @ y) @ (rows.T @ inverse @ inverse @ y)
    error = abs(jax.jit(jax.grad(size))(lam, laid_out) / rate - 1)
    yield "sparse gradient, relative", float(error), 1e-3


def softmax_sweep() -> calls.Call:
    lams = np.logspace(-1, -5, 16)
    return calls.fitting(je.sweep, *classes(5000, 500, 10), "softmax", je.L2Penalty, lams)


def text_sweep() -> calls.Call:
    (X, y), lams = text(20_000, 47_000, 75), np.logspace(-2, -6, 32, dtype="f4")
    return functools.partial(je.sweep, je.sparse(X), y, "logistic", je.L2Penalty(lams))


def timings() -> dict[str, tuple[je.Fit, float]]:
    results, jobs = {}, calls.SYNTHETIC | {"W10": softmax_sweep, "W14": text_sweep}
    print("\n|  | workload | repeated call | first call |\n| --- | --- | --- | --- |")
    for name, workload in (
        ("W1", "logistic, 10,000×100, 256 λ"),
        ("W4", "2,000 logistic problems, 200×20"),
        ("W5", "2,000 hinge problems, 200×20"),
        ("W6", "Rademacher complexity, 100,000×100, 4,096 draws"),
        ("W8", "gradient of a validation loss in 100 penalties, 10,000×100"),
        ("W10", "softmax, 5,000×500, 10 classes, 16 λ"),
        ("W14", "logistic, sparse text, 20,000×47,000, 32 λ"),
    ):
        result, first_call, seconds = measure(jobs[name]())
        print(f"| {name} | {workload} | {1e3 * seconds:.3g} ms | {first_call:.1f} s |", flush=True)
        results[name] = result, seconds
    print()
    return results


def against_torch(ours: dict[str, tuple[je.Fit, float]]) -> None:
    try:
        from benchmarks import torch_newton
    except ImportError as missing:
        print(f"Skipped the PyTorch peer: {missing}.")
        return
    if (device := torch_newton.device_like(jax.default_backend())) is None:
        print(f"Skipped the PyTorch peer: this PyTorch cannot use the {jax.default_backend()}.")
        return

    def race(name: str, peers: Any, objective: Callable, optima: Any) -> None:
        best, (fit, seconds) = objective(optima), ours[name]
        found = fastest(peers, lambda theta: float(np.max(objective(theta) - best)), 1e-6)
        if (theirs := found.get("peer_seconds")) is None:
            print(f"peer  {name}: {found['peer']}", flush=True)
            return
        print(
            f"peer  {name}, PyTorch batched Newton on {device}: {1e3 * theirs:.1f} ms, "
            f"error {found['peer_error']:.0e}; jaxerm has {theirs / seconds:.3g}x its speed, "
            f"error {np.max(objective(fit.theta) - best):.0e}",
            flush=True,
        )

    X, y = synthetic(10_000, 100)
    objective = functools.partial(logistic_objective, X, y, PENALTIES[:, None])
    race(
        "W1", torch_newton.sweep(X, y, PENALTIES, device), objective, logistic_path(X, y, PENALTIES)
    )
    X, y = synthetic(2000, 200, 20)
    objective = functools.partial(logistic_objective, X, y, 1e-3)
    optima = [logistic_optimum(*member, 1e-3)[0] for member in zip(X, y, strict=True)]
    race("W4", torch_newton.batch(X, y, 1e-3, device), objective, optima)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-timing", action="store_true", help="run the checks alone")
    parser.add_argument(
        "--engine", choices=["xla", "native"], default="xla", help="native checks a CPU's kernels"
    )
    options = parser.parse_args()
    os.environ["JAXERM_ENGINE"] = options.engine
    print(f"JAX {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}")
    failures = 0
    groups = products, smooth_fits, other_regularizers, double_precision, hinge_fits
    for group in (*groups, softmax_fits, sparse_fits):
        for name, error, allowed in group():
            failures += not error <= allowed
            verdict = "ok" if error <= allowed else "FAIL"
            print(f"{verdict:5} {name}: {error:.2g} (allowed {allowed:g})", flush=True)
    if not options.no_timing:
        against_torch(timings())
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
