"""The other libraries, each set up as an expert would. A missing one raises ImportError."""

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import sklearn
from sklearn.linear_model import LogisticRegression, lasso_path
from sklearn.svm import LinearSVC

from benchmarks.method import TOLERANCES, UNCHECKED, Peer

_LARGEST_HESSIAN = 4096


def _layouts(X: np.ndarray) -> dict:
    if scipy.sparse.issparse(X):
        return {"sparse": X.astype(float), "sparse float32": X}
    layouts = {"float32": X, "float64": X.astype(float)}
    if np.count_nonzero(X) < X.size / 3:
        return {"sparse": scipy.sparse.csr_matrix(X, dtype=float), "float32": X}
    return layouts


def logistic_path(X: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> Iterator[Peer]:
    """scikit-learn's solvers, warm-started along the penalties."""
    solvers = ["newton-cholesky", "lbfgs", "newton-cg"] + ["liblinear"] * (len(penalties) == 1)
    if (classes := len(np.unique(y))) > 2:  # The Hessian is far too costly unless it is small.
        solvers = ["newton-cg", "lbfgs"] + ["newton-cholesky"] * (classes * X.shape[1] < 1024)
    if X.shape[1] > _LARGEST_HESSIAN:
        solvers = ["lbfgs", "newton-cg", "liblinear"]
    for solver in solvers:
        for layout, design in _layouts(X).items():

            def solve(tol: float, solver: str = solver, design: np.ndarray = design) -> np.ndarray:
                model = LogisticRegression(
                    solver=solver, tol=tol, fit_intercept=False, warm_start=True, max_iter=5000
                )
                fits = (model.set_params(C=1 / (float(lam) * len(y))) for lam in penalties)
                path = np.array([fit.fit(design, y).coef_.T.copy() for fit in fits])
                return path if classes > 2 else path[..., 0]

            yield Peer(f"scikit-learn {solver}, {layout}", solve)


def liblinear_loop(
    X: np.ndarray, y: np.ndarray, loss: str, lam: float, workers: int = 1
) -> Iterator[Peer]:
    """One liblinear fit for each design of the batch, in a loop or on a pool of threads."""
    sparse = scipy.sparse.issparse(X[0]) or np.count_nonzero(X) < X.size / 3
    designs = [scipy.sparse.csr_matrix(A, dtype=float) if sparse else A.astype(float) for A in X]
    options = {"C": 1 / (lam * y.shape[1]), "fit_intercept": False, "max_iter": 100_000}

    def solve_share(tol: float, share: np.ndarray) -> list:
        if loss == "hinge":
            model = LinearSVC(loss="hinge", dual=True, tol=tol, random_state=0, **options)
        else:
            model = LogisticRegression(solver="liblinear", tol=tol, **options)
        with sklearn.config_context(**UNCHECKED):  # The setting is a thread's own.
            return [model.fit(designs[k], y[k]).coef_[0] for k in share]

    def solve(tol: float) -> np.ndarray:
        shares = np.array_split(np.arange(len(X)), workers)
        with ThreadPoolExecutor(workers) as pool:
            return np.concatenate(list(pool.map(solve_share, [tol] * workers, shares)))

    name = "liblinear" if workers == 1 else f"liblinear on {workers} threads"
    yield Peer(name, solve, (1, 0.3, *TOLERANCES) if len(X) == 1 else TOLERANCES[2:])


def cvxpy_ball_loop(X: np.ndarray, y: np.ndarray, radius: float) -> Iterator[Peer]:
    """One compiled cvxpy problem, solved for a slice of the designs."""
    import cvxpy as cp

    signed, theta = cp.Parameter(X.shape[1:]), cp.Variable(X.shape[2])
    risk = cp.sum(cp.logistic(-signed @ theta)) / X.shape[1]
    problem = cp.Problem(cp.Minimize(risk), [cp.norm2(theta) <= radius])
    count = min(len(X), 50)

    def solve(tol: float) -> np.ndarray:
        found = []
        for A, b in zip(X[:count], y, strict=False):
            signed.value = b[:, None] * A.astype(float)
            problem.solve(cp.CLARABEL, tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol)
            found.append(theta.value * min(1, radius / np.linalg.norm(theta.value)))
        return np.array(found)

    yield Peer("cvxpy with Clarabel", solve, TOLERANCES[6:], len(X) / count)


def moreau_ball(X: np.ndarray, y: np.ndarray, radius: float) -> Iterator[Peer]:
    """Moreau's batched conic solver, on a slice of the designs.

    The variables are θ, t and u. Each row's loss is at most t if exp(-margin - t) <= u and
    exp(-t) <= 1 - u, which are two exponential cones. The constraints read b - Ax ∈ cones.
    """
    import moreau

    count, (n, d) = min(len(X), 200), X.shape[1:]
    rows, each = scipy.sparse.eye_array(n), np.eye(6)[:, :, None]
    ball = -scipy.sparse.eye_array(d + 1, d, k=-1)
    theta, t, u = (
        scipy.sparse.kron(block, column, "csr")
        for block, column in [
            (np.ones((n, d)), each[0]),
            (rows, each[0] + each[3]),
            (rows, each[5] - each[2]),
        ]
    )
    A = scipy.sparse.block_array([[ball, None, None], [theta, t, u]], format="csr")
    A.eliminate_zeros()
    values = np.tile(A.data, (count, 1))
    values[:, (A.indices < d) & (A.data > 0)] = (y[..., None] * X)[:count].reshape(count, -1)
    b = np.r_[radius, np.zeros(d), np.tile([0, 1, 0, 0, 1, 1], n)]
    cost = np.r_[np.zeros(d), np.full(n, 1 / n), np.zeros(n)]
    cones = moreau.Cones(so_cone_dims=[d + 1], num_exp_cones=2 * n)

    @functools.cache
    def compiled(tol: float) -> Any:
        stop = moreau.IPMSettings(tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol)
        settings = moreau.Settings(batch_size=count, device="cpu", ipm_settings=stop)
        no_square = np.zeros(len(cost) + 1, int), np.zeros(0, int)
        return moreau.CompiledSolver(
            len(cost), len(b), *no_square, A.indptr, A.indices, cones, settings
        )

    def solve(tol: float) -> np.ndarray:
        compiled(tol).setup(np.zeros((count, 0)), values)
        found = compiled(tol).solve(np.tile(cost, (count, 1)), np.tile(b, (count, 1))).x[:, :d]
        return found * np.minimum(1, radius / np.linalg.norm(found, axis=1, keepdims=True))

    yield Peer("Moreau", solve, TOLERANCES[6:], len(X) / count)


def rehline_quantiles(
    X: np.ndarray, y: np.ndarray, levels: np.ndarray, lam: float
) -> Iterator[Peer]:
    """ReHLine, which minimises ‖θ‖²/2 + Σ max(U·score + V, 0), with and without warm starts."""
    from rehline import ReHLine_solver

    design = X.astype(float)

    def solve(tol: float, warm: bool) -> np.ndarray:
        found, duals = [], None
        for level in levels.astype(float):
            U = np.outer([-level, 1 - level], np.full(len(y), 1 / (lam * len(y))))
            fit = ReHLine_solver(
                design, U, -U * y, Lambda=duals, max_iter=100_000, tol=tol, verbose=0
            )
            found.append(np.array(fit.beta))
            duals = np.array(fit.Lambda) if warm else None
        return np.array(found)

    for warm in (True, False):
        yield Peer(
            f"ReHLine, {'warm' if warm else 'cold'} starts", functools.partial(solve, warm=warm)
        )


def sklearn_lasso(X: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> Iterator[Peer]:
    for layout, design in _layouts(X).items():
        arrays = np.asfortranarray(design), y.astype(design.dtype)

        def solve(tol: float, arrays: tuple = arrays) -> np.ndarray:
            return lasso_path(*arrays, alphas=penalties, tol=tol, precompute=True)[1].T

        yield Peer(f"scikit-learn lasso_path, {layout}", solve)


def skglm_lasso(X: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> Iterator[Peer]:
    from skglm import Lasso

    arrays = np.asfortranarray(X, float), y.astype(float), penalties.astype(float)

    def solve(tol: float) -> np.ndarray:
        return Lasso(fit_intercept=False, tol=tol).path(*arrays)[1].T

    solve(0.1)  # Numba compiles here.
    yield Peer("skglm Lasso.path", solve)


def celer_path(X: np.ndarray, y: np.ndarray, loss: str, penalties: np.ndarray) -> Iterator[Peer]:
    from celer import celer_path

    # Its logistic loss is a sum over the rows, and not a mean.
    kind, alphas = ("lasso", penalties) if loss == "square" else ("logreg", len(y) * penalties)
    for dtype in ("float32", "float64"):
        sparse = scipy.sparse.issparse(X)
        design = scipy.sparse.csc_matrix(X, dtype=dtype) if sparse else np.asfortranarray(X, dtype)

        def solve(tol: float, design: np.ndarray = design) -> np.ndarray:
            targets, grid = y.astype(design.dtype), alphas.astype(design.dtype)
            return celer_path(design, targets, kind, alphas=grid, tol=tol)[1].T

        yield Peer(f"celer, {dtype}", solve, TOLERANCES[2:])


_WORKERS = contextlib.ExitStack()


def adelie_path(
    X: np.ndarray, y: np.ndarray, loss: str, penalties: np.ndarray, l1_share: float
) -> Iterator[Peer]:
    """adelie on one thread, run by the interpreter that ADELIE_PYTHON names."""
    if not (python := os.environ.get("ADELIE_PYTHON")):
        raise ImportError("ADELIE_PYTHON does not name an interpreter that has adelie")
    _WORKERS.close()
    for dtype in ("float32", "float64"):
        folder = Path(_WORKERS.enter_context(tempfile.TemporaryDirectory()))
        arrays = {"X": X, "y": y, "penalties": penalties}
        arrays = {name: array.astype(dtype) for name, array in arrays.items()}
        np.savez(folder / "problem.npz", **arrays, loss=loss, alpha=l1_share)
        command = python, "-I", Path(__file__).resolve().with_name("adelie_worker.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        worker = _WORKERS.enter_context(subprocess.Popen(command, cwd=folder, **pipes))

        def solve(tol: float, worker: subprocess.Popen = worker, at: Path = folder) -> np.ndarray:
            print(tol, file=worker.stdin, flush=True)
            if not worker.stdout.readline():
                raise ImportError(f"{python} could not run adelie")
            with np.load(at / "result.npz") as parts:
                found = parts["data"], parts["indices"], parts["indptr"]
            path = scipy.sparse.csr_array(found, (len(found[2]) - 1, X.shape[1]))
            path.resize(len(penalties), X.shape[1])  # One that ends early is not accurate.
            return path.toarray()

        solve(1e-3)  # It starts up here.
        yield Peer(f"adelie, {dtype}", solve, 10.0 ** -np.arange(4, 13), threads=(1,))


def _logistic(theta: jax.Array, X: jax.Array, y: jax.Array, lam: jax.Array) -> jax.Array:
    scores = jnp.matmul(X, theta, precision="highest")
    return jax.nn.softplus(-y * scores).mean() + lam * jnp.sum(theta**2) / 2


def _optax_lbfgs(X: jax.Array, y: jax.Array, lam: jax.Array, tol: jax.Array) -> jax.Array:
    def objective(theta: jax.Array) -> jax.Array:
        return _logistic(theta, X, y, lam)

    def step(carry: tuple) -> tuple:
        theta, state = carry
        value, grad = optax.value_and_grad_from_state(objective)(theta, state=state)
        update, state = lbfgs.update(grad, state, theta, value=value, grad=grad, value_fn=objective)
        return theta + update, state

    def going(carry: tuple) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 500) & (jnp.linalg.norm(grad) > tol))

    lbfgs, zero = optax.lbfgs(), jnp.zeros(X.shape[1], X.dtype)
    return jax.lax.while_loop(going, step, (zero, lbfgs.init(zero)))[0]


def _jaxopt_lbfgs(X: jax.Array, y: jax.Array, lam: jax.Array, tol: jax.Array) -> jax.Array:
    import jaxopt

    solver = jaxopt.LBFGS(_logistic, tol=tol, maxiter=100, implicit_diff=False)
    return solver.run(jnp.zeros(X.shape[1], X.dtype), X, y, lam).params


def vmapped_lbfgs(library: str, X: jax.Array, y: jax.Array, lam: jax.Array) -> Iterator[Peer]:
    """L-BFGS under `jax.vmap`, over the designs if there are many, and else over the penalties."""
    one = {"jaxopt": _jaxopt_lbfgs, "optax": _optax_lbfgs}[library]
    axes = (0, 0, None, None) if X.ndim == 3 else (None, None, 0, None)
    compiled = jax.jit(jax.vmap(one, axes)).lower(X, y, lam, np.float32(1)).compile()
    yield Peer(
        f"vmap of {library} L-BFGS",
        lambda tol: compiled(X, y, lam, np.float32(tol)),
        TOLERANCES[6:10],
        threads=(None,),
    )


def highs_hinge(X: Any, y: np.ndarray, lam: float) -> Iterator[Peer]:
    """State the hinge with an ℓ1 penalty as a linear programme in θ₊, θ₋ and the rows' losses."""
    import scipy.optimize
    import scipy.sparse

    n, d = X.shape
    signed = scipy.sparse.diags_array(y.astype(float)) @ X
    A = scipy.sparse.hstack([-signed, signed, -scipy.sparse.eye_array(n)], "csc")
    costs = np.append(np.full(2 * d, lam), np.full(n, 1 / n))

    def solve(method: str, _: float) -> np.ndarray:
        x = scipy.optimize.linprog(costs, A, -np.ones(n), method=method).x
        return x[:d] - x[d : 2 * d]

    for method in "highs-ds", "highs-ipm":
        yield Peer(f"HiGHS, {method}", functools.partial(solve, method), (0,))
