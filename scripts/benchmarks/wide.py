"""The workloads on wide and sparse data, in float32, without an intercept, at default settings."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxerm as je
from benchmarks import data, peers, processes
from benchmarks.method import Row, measure
from benchmarks.workloads import Contest, as_timed

TEXT_PENALTIES = np.logspace(-2, -6, 32, dtype="f4")

MILLION = """
import re, time, jax, numpy as np, scipy.sparse, jaxerm as je
X = scipy.sparse.csr_array(tuple(np.load(f"{part}.npy") for part in ("data", "indices", "indptr")))
X.resize(10**6, 10**6)
y, penalty = np.load("y.npy"), je.L2Penalty(np.logspace(-3, -6, 4))
start = time.perf_counter()
converged = bool(je.sweep(X, y, "logistic", penalty).converged.all())
seconds = time.perf_counter() - start
# Unlike getrusage, this does not count the parent's peak.
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], converged)
"""


def _l1_grid(X: Any, y: np.ndarray, loss: str) -> np.ndarray:
    return float(je.largest_l1_penalty(X, y, loss)) * np.logspace(0, -2, 50, dtype="f4")


def _l1_paths(name: str, workload: str, X: Any, y: np.ndarray) -> Iterator[Row]:
    for loss, targets in {"square": y, "logistic": np.sign(y)}.items():
        penalties = _l1_grid(X, targets, loss)
        contest = Contest(je.sweep, X, targets, loss, je.L1Penalty(penalties))
        rivals = {"celer": peers.celer_path(X, targets, loss, penalties)}
        if not scipy.sparse.issparse(X):
            rivals = {"adelie": peers.adelie_path(X, targets, loss, penalties, 1)} | rivals
        for rival, each in rivals.items():
            yield contest.row(f"{name} {loss} {rival}", f"ℓ1 path, {workload}, 50 λ", each)


def _ridge_paths(name: str, workload: str, X: Any, y: np.ndarray) -> Iterator[Row]:
    contest = Contest(je.sweep, X, y, "logistic", je.L2Penalty(TEXT_PENALTIES))
    yield contest.row(
        name, f"logistic, {workload}, 32 λ", peers.logistic_path(X, y, TEXT_PENALTIES)
    )

    for lam in (1e-4, 1e-5):
        contest = Contest(je.fit, X, y, "hinge", je.L2Penalty(lam))
        rival = peers.liblinear_loop([X], y[None], "hinge", lam)
        yield contest.row(f"{name} hinge {lam:g}", f"one hinge fit, {workload}", rival)


def w13(files: list) -> Iterator[Row]:
    yield from _l1_paths("W13", "300×10,000", *data.wide(300, 10_000))


def w14(files: list) -> Iterator[Row]:
    yield from _ridge_paths("W14", "sparse text, 20,000×47,000", *data.text(20_000, 47_000, 75))


def real(files: list[je.io.Dataset]) -> Iterator[Row]:
    """Sparse files are taken as they are, and dense ones with standardised columns."""
    for file in files:
        X, y, name = file.X, file.y.astype("f4"), Path(file.source).stem
        workload = f"real {X.shape[0]:,}×{X.shape[1]:,}"
        if scipy.sparse.issparse(X):
            yield from _ridge_paths(name, workload, X := X.astype("f4"), y)
            contest = Contest(je.fit, X, y, "hinge", je.L1Penalty(3e-4))
            rival = peers.highs_hinge(X, y, 3e-4)
            yield contest.row(f"{name} hinge ℓ1", f"one hinge fit with ℓ1, {workload}", rival)
        else:
            X = np.asarray(je.features.standardize(X)(X), "f4")
        yield from _l1_paths(name, workload, X, y)


def growth(files: list) -> Iterator[Row]:
    """Time ten times the columns of W13 and ten times the nonzeros of W14, and then a million."""

    def lasso(d: int) -> Callable[[], Any]:
        X, y = data.wide(300, d)
        penalty = je.L1Penalty(_l1_grid(X, y, "square"))
        return functools.partial(je.sweep, jnp.asarray(X), y, "square", penalty)

    def text(n: int, d: int) -> Callable[[], Any]:
        X, y = data.text(n, d, 75)
        return functools.partial(je.sweep, as_timed(X), y, "logistic", je.L2Penalty(TEXT_PENALTIES))

    jobs = {
        "W13": [functools.partial(lasso, d) for d in (10_000, 100_000)],
        "W14 rows": [functools.partial(text, n, 47_000) for n in (20_000, 200_000)],
        "W14 columns": [functools.partial(text, 20_000, d) for d in (47_000, 470_000)],
    }
    for name, sizes in jobs.items():
        small, large = (measure(make(), runs=3) for make in sizes)
        notes = {
            "growth": large.seconds / small.seconds,
            "converged": bool(large.result.converged.all()),
        }
        yield Row(f"{name} ×10", "ten times the size", large.seconds, large.first_call, notes=notes)

    X, y = data.text(10**6, 10**6, 30)
    arrays = {"data": X.data, "indices": X.indices, "indptr": X.indptr, "y": y}
    with processes.sandbox(Path(je.__file__).resolve().parents[1], arrays) as box:
        seconds, peak, converged = box.run("-c", MILLION)[1].split()
    notes = {"peak GiB": int(peak) / 2**20, "converged": converged == "True"}
    yield Row("million", "logistic, 10⁶×10⁶, 4 λ, a first call", float(seconds), None, notes=notes)


ALL = {"W13": w13, "W14": w14, "wide-files": real, "growth": growth}
