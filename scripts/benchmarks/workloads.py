"""The workloads. All are in float32, without an intercept, at default settings."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import scipy.sparse

import jaxerm as je
from benchmarks import calls, peers
from benchmarks.data import PENALTIES, synthetic
from benchmarks.method import Peer, Row, fastest, measure

_LOSSES = {
    "logistic": lambda y, z: np.logaddexp(0, -y * z),
    "hinge": lambda y, z: np.maximum(1 - y * z, 0),
    "square": lambda y, z: (z - y) ** 2 / 2,
}


def as_timed(X: Any) -> Any:
    """Put X on the device beforehand. On a CPU, a sparse one stays SciPy's, as the peers get it."""
    if not scipy.sparse.issparse(X):
        return jnp.asarray(X)
    return X if jax.default_backend() == "cpu" else je.sparse(X)


class Contest:
    """One batch of problems, solved by jaxerm and then by any number of peers."""

    def __init__(self, call: Callable, X: np.ndarray, y: np.ndarray, loss: str, regularizer: Any):
        self.X, self.y, self.loss, self.regularizer = X.astype(float), y, loss, regularizer
        with jax.enable_x64(True):
            exact = call(self.X, y, loss, regularizer).check()
            self.optimum = self.objective(np.asarray(exact.theta)) - np.asarray(exact.gap)
        design = as_timed(X)
        self.arrays = design, jnp.asarray(y), regularizer.map_numbers(jnp.asarray)
        self.solve = functools.partial(call, *self.arrays[:2], loss, self.arrays[2])
        self.timing = measure(self.solve)

    def objective(self, theta: np.ndarray, members: Any = slice(None)) -> np.ndarray:
        """Recompute the objectives in NumPy and float64."""
        theta = np.atleast_2d(theta)
        if self.X.ndim == 3:
            y, scores = self.y[members], np.einsum("bnd,bd->bn", self.X[members], theta)
        else:
            y, scores = self.y, theta @ self.X.T
        l1, l2, _ = (0 if t is None else t for t in self.regularizer.terms())
        l1, l2 = (np.asarray(t, float)[members] if np.ndim(t) else t for t in (l1, l2))
        penalty = l1 * np.abs(theta).sum(1) + l2 * (theta**2).sum(1) / 2
        return _LOSSES[self.loss](y, scores).mean(1) + penalty

    def error(self, theta: Any, members: Any = None) -> float:
        theta = np.atleast_2d(np.asarray(theta, float))
        members = slice(len(theta)) if members is None else members
        return float(np.max(self.objective(theta, members) - self.optimum[members]))

    def row(
        self, name: str, workload: str, rivals: Iterable[Peer] = (), members: Any = None
    ) -> Row:
        fit, first_call, seconds = self.timing
        notes = {"mean steps": float(fit.steps.mean()), "converged": bool(fit.converged.all())}
        limit = 5e-5 if self.loss == "hinge" else 1e-6
        try:
            error = functools.partial(self.error, members=members)
            against = fastest(rivals, error, limit) if rivals else {}
        except ImportError as missing:
            against = {"peer": f"skipped: {missing}"}
        return Row(
            name, workload, seconds, first_call, self.error(fit.theta), notes=notes, **against
        )

    def as_plain_vmap(self, name: str, axes: tuple) -> Row:
        def one(X: jax.Array, y: jax.Array, regularizer: Any) -> je.Fit:
            return je.fit(X, y, self.loss, regularizer)

        compiled = jax.jit(jax.vmap(one, axes))
        fit, first_call, seconds = measure(lambda: compiled(*self.arrays))
        against = f"jaxerm's own {name}", self.timing.seconds
        workload = "the same, by jit(vmap(fit))"
        return Row(f"{name} vmap", workload, seconds, first_call, self.error(fit.theta), *against)

    def against_liblinear(self, name: str, workload: str) -> Iterator[Row]:
        problems = self.X, self.y, self.loss, self.regularizer.lam
        yield self.row(name, workload, peers.liblinear_loop(*problems))
        pooled = peers.liblinear_loop(*problems, workers=joblib.cpu_count())
        yield self.row(f"{name} threads", "the same", pooled)

    def against_lbfgs(self, name: str, every: int) -> Iterator[Row]:
        X, y, penalty = self.arrays
        part = slice(None, None, every)
        arrays = (X[part], y[part], penalty.lam) if X.ndim == 3 else (X, y, penalty.lam[part])
        share = len(self.optimum) / len(self.optimum[part])
        for library in ("optax", "jaxopt"):
            rivals = (peer._replace(slice=share) for peer in peers.vmapped_lbfgs(library, *arrays))
            yield self.row(f"{name} {library}", "the same", rivals, part)


def beside_the_peak(contest: Contest, row: Row, step_operations: float) -> Row:
    """Note the share of the BLAS's float64 rate that the steps reach, and the time with AVX2."""
    A = np.ones((2048, 2048))
    rate = 2 * 2048**3 / measure(lambda: A @ A).seconds
    operations = step_operations * float(jnp.sum(contest.timing.result.steps))
    with mock.patch.dict(os.environ, JAXERM_KERNELS="avx2"):
        narrow = measure(contest.solve).seconds
    row.notes |= {"peak GFLOP/s": rate / 1e9, "share": operations / row.seconds / rate}
    row.notes["ms with AVX2"] = 1e3 * narrow
    return row


def w1(real: Any) -> Iterator[Row]:
    X, y = synthetic(10_000, 100)
    contest = Contest(je.sweep, X, y, "logistic", je.L2Penalty(PENALTIES))
    row = contest.row("W1", "logistic, 10,000×100, 256 λ", peers.logistic_path(X, y, PENALTIES))
    yield beside_the_peak(contest, row, 4 * X.size)  # A step has two products with X.
    yield contest.row("W1 adelie", "the same", peers.adelie_path(X, y, "logistic", PENALTIES, 0))
    yield contest.as_plain_vmap("W1", (None, None, 0))
    yield from contest.against_lbfgs("W1", 85)


def w2(real: Any) -> Iterator[Row]:
    X, y = real()
    penalties = calls.REAL_PENALTIES
    contest = Contest(je.sweep, X, y, "logistic", je.L2Penalty(penalties))
    workload = f"logistic, real {len(X):,}×{X.shape[1]}, 64 λ"
    yield contest.row("W2", workload, peers.logistic_path(X, y, penalties))


def w3(real: Any) -> Iterator[Row]:
    X, y = synthetic(10_000, 100)
    path = Contest(je.sweep, X, y, "logistic", je.L2Penalty(PENALTIES)).timing
    balls = je.L2Ball(np.linalg.norm(path.result.theta, axis=1))
    row = Contest(je.sweep, X, y, "logistic", balls).row("W3", "W1 over the 256 matching radii")
    row.peer, row.peer_seconds = "jaxerm's own W1", path.seconds
    yield row


def w4(real: Any) -> Iterator[Row]:
    X, y = synthetic(2000, 200, 20)
    contest = Contest(je.fit_batch, X, y, "logistic", je.L2Penalty(1e-3))
    row, threads = contest.against_liblinear("W4", "2,000 logistic problems, 200×20")
    yield beside_the_peak(contest, row, 200 * 20 * (4 + 21))  # Those products, and half a Hessian.
    yield threads
    yield contest.as_plain_vmap("W4", (0, 0, None))
    yield from contest.against_lbfgs("W4", 10)
    radius = float(np.median(np.linalg.norm(contest.timing.result.theta, axis=1)))
    contest = Contest(je.fit_batch, X, y, "logistic", je.L2Ball(radius))
    yield contest.row("W4 ball", "the same in a ball", peers.cvxpy_ball_loop(X, y, radius))
    yield contest.row("W4 ball Moreau", "the same", peers.moreau_ball(X, y, radius))


def w5(real: Any) -> Iterator[Row]:
    X, y = synthetic(2000, 200, 20)
    contest = Contest(je.fit_batch, X, y, "hinge", je.L2Penalty(1e-3))
    yield from contest.against_liblinear("W5", "2,000 hinge problems, 200×20")


def w6(real: Any) -> Iterator[Row]:
    X, _ = synthetic(100_000, 100)

    def by_sign_matrix(_: float) -> np.ndarray:
        rng, sums = np.random.default_rng(0), []
        for _ in range(calls.DRAWS // 128):
            bits = np.unpackbits(rng.integers(0, 256, (128, len(X) // 8), np.uint8), axis=1)
            sums.append(2 * (bits.astype("f4") @ X))
        means = (np.concatenate(sums) - X.sum(0)) / len(X)
        return np.array([np.linalg.norm(means, p, axis=1).mean() for p in (2, np.inf)])

    eager = measure(calls.w6(compiled=False))
    ours, first_call, seconds = measure(calls.w6())
    value, stderr = np.array(ours).T
    peer = Peer("NumPy sign matrix times X", by_sign_matrix, (0,))
    against = fastest([peer], lambda theirs: float(np.max(np.abs(theirs - value) / stderr)), 6)
    notes = {
        "standard errors apart": against.pop("peer_error", None),
        "seconds to read X": measure(jnp.asarray(X).sum).seconds,
    }
    workload = "ℓ2 and ℓ1 Rademacher complexity, 100,000×100, 4,096 draws"
    yield Row("W6", f"{workload}, in one jit", seconds, first_call, notes=notes, **against)
    yield Row("W6 eager", "the same as two calls", eager.seconds, eager.first_call, **against)


def w7(real: Any) -> Iterator[Row]:
    X, y = real()
    rivals = {
        "logistic": peers.logistic_path(X, y, np.array([1e-4])),
        "hinge": peers.liblinear_loop(X[None], y[None], "hinge", 1e-4),
    }
    for loss, rival in rivals.items():
        contest = Contest(je.fit, X, y, loss, je.L2Penalty(1e-4))
        yield contest.row(f"W7 {loss}", f"one {loss} fit, real {len(X):,}×{X.shape[1]}", rival)


def w8(real: Any) -> Iterator[Row]:
    _, first_call, seconds = measure(calls.w8())
    X, y = (array[:10_000] for array in synthetic(12_000, 100))
    one_fit = measure(calls.fitting(je.fit, X, y, "logistic", je.L2Penalty, [1e-3] * 100)).seconds
    workload = "gradient of a validation loss in 100 penalties, 10,000×100"
    yield Row("W8", workload, seconds, first_call, None, "one jaxerm fit", one_fit)


def w9(real: Any) -> Iterator[Row]:
    X, y, penalties = calls.lasso_problem()
    contest = Contest(je.sweep, X, y, "square", je.L1Penalty(penalties))
    yield contest.row("W9", "lasso, 10,000×100, 100 λ", peers.sklearn_lasso(X, y, penalties))
    yield contest.row("W9 skglm", "the same", peers.skglm_lasso(X, y, penalties))


def scale(real: Any) -> Iterator[Row]:
    """Grow W1, W4 and W6 tenfold twice, within a budget of 256 MiB."""
    memory, key, linear = 2**28, jax.random.key(0), je.classes.Linear(je.L2Ball(1.0))
    jobs = {
        "W1": lambda k, X, y: je.sweep(X, y, "logistic", je.L2Penalty(PENALTIES), memory=memory),
        "W4": lambda k, X, y: je.fit_batch(X, y, "logistic", je.L2Penalty(1e-3), memory=memory),
        "W6": lambda k, X, y: je.rademacher(key, linear, X, draws=4096 * k, memory=memory).value,
    }
    for name, call in jobs.items():
        for k in (1, 10, 100):
            shape = {"W1": (10_000 * k, 100), "W4": (2000 * k, 200, 20), "W6": (100_000, 100)}[name]
            arrays = [jnp.asarray(array) for array in synthetic.__wrapped__(*shape)]
            compiled = jax.jit(functools.partial(call, k))
            _, first_call, seconds = measure(functools.partial(compiled, *arrays), runs=3)
            scratch = compiled.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
            workload = f"{name} at {k} times the size"
            yield Row(f"{name} ×{k}", workload, seconds, first_call, notes={"MiB": scratch / 2**20})


ALL = {f.__name__.upper(): f for f in (w1, w2, w3, w4, w5, w6, w7, w8, w9)} | {"scale": scale}
