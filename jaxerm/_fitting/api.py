"""The calls that fit: one problem, one design under many regularizers, or many designs."""

from typing import Any, Literal, Unpack, get_args

import numpy as np

from jaxerm._fitting.arguments import Kind
from jaxerm._fitting.call import read_to_solve
from jaxerm._fitting.explanation import describe
from jaxerm._fitting.members import Unbatched
from jaxerm._fitting.options import FitOptions, takes_fit_options
from jaxerm._fitting.result import Fit
from jaxerm._runtime.machine import agree_on_memory
from jaxerm._runtime.progress import parts_of
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.solvers import Solver


@takes_fit_options
def fit(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
    lower: Any = None,
    upper: Any = None,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: Any = None,
    init: Any = None,
    history: bool = False,
    memory: float | None = None,
    float64: bool | None = None,
    engine: Literal["native", "xla"] | None = None,
) -> Fit:
    """Minimise the weighted mean of loss(y, Xθ + b + offset) under a regularizer, with a proof.

    Works under `jit`, `vmap`, `shard_map` and every kind of differentiation. Concrete bad values
    raise `ValueError`; traced ones give that member the status `INVALID_INPUT` and NaN results.

    Args:
        X: The design, of shape (n, d). Its dtype, float32 or float64, is that of the results.
            The columns of a DataFrame are remembered, and other arguments are matched to them.
        y: Targets or class labels, of shape (n,). Labels are booleans, numbers or text: any two for
            a margin loss, of which the greater has the positive scores, and any number for the
            softmax. With a smooth loss y may be a matrix (n, K), whose columns' losses are added
            up. θ then has shape (d, K), as for the softmax.
        loss: A convex loss from `jaxerm.losses`, or its snake_case name.
        regularizer: A penalty, a ball or None.
        weights: Non-negative row weights, of which only the ratios count.
        offset: A known part of the scores, such as the logarithm of an exposure: a scalar, or one
            for each row or for each score. The fit then needs one to score new rows too.
        intercept: Whether to fit b, which is neither penalised nor constrained.
        lower, upper: Bounds on θ, each a scalar or one for each feature, which may be infinite.
            They need a smooth loss, and a penalty or no regularizer.
        solver: One from `jaxerm.solvers`; None picks the fastest.
        tol: The gap, relative to the objective, that counts as converged. By default 1e-6 in
            float32 and 1e-10 in float64, and 100 times that for a loss with kinks.
        max_steps: The most steps to take. Each solver has its own default.
        init: A starting θ, or a `Fit`.
        history: Whether to record the objective after each step.
        memory: The working budget in bytes. By default a third of the device's memory.
        float64: Whether what float32 cannot settle is solved in float64. By default it is,
            wherever the device has float64. True raises where it has not.
        engine: "native" for the CPU kernels, which raises if they cannot serve the call, or "xla".
            By default it is JAXERM_ENGINE, or else the native engine wherever it serves.

    >>> X, y = jnp.array([[99.0], [101.0]]), jnp.array([-1, 1])
    >>> fit = je.fit(X, y, "hinge", je.L2Penalty(0.1), intercept=True)
    >>> round(float(fit.theta[0]), 6), round(float(fit.intercept), 6), bool(fit.converged)
    (1.0, -100.0, True)
    """
    call = read_to_solve(
        "fit",
        X,
        y,
        loss,
        regularizer,
        weights=weights,
        offset=offset,
        intercept=intercept,
        lower=lower,
        upper=upper,
        solver=solver,
        tol=tol,
        max_steps=max_steps,
        init=init,
        history=history,
        memory=memory,
        float64=float64,
        engine=engine,
    )
    return call.fit()


@takes_fit_options
def sweep(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit one data set many times, as under many regularizers, spread over all devices.

    Any of these may have a leading batch axis, and the others are shared: the numbers of the
    regularizer and of the loss, the weights, the offset, the bounds and `init`. A vector of
    strengths has one for each member, whatever its length. The options are those of `fit`;
    `progress` shows a bar.

    >>> X = jnp.array([[1.0, 1.0], [1.0, -1.0]])
    >>> path = je.sweep(X, X @ jnp.array([3.0, 4.0]), "square", je.L2Penalty([1.0, 3.0]))
    >>> path.theta.round(6).tolist()
    [[1.5, 2.0], [0.75, 1.0]]
    """
    agree_on_memory()
    return read_to_solve("sweep", X, y, loss, regularizer, **options).fit(progress)


@takes_fit_options
def fit_batch(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> Fit:
    """Do as `sweep` for many data sets: X of shape (B, n, d), or y of shape (B, n), or both.

    An X of shape (n, d) is shared, and prepared once. So is a y of shape (n,). The first axis of
    any other y counts the members, so several targets for each have shape (B, n, K).

    >>> X = jnp.array([[[1.0], [1.0]], [[2.0], [2.0]]])
    >>> je.fit_batch(X, jnp.ones((2, 2)), "square").theta.round(6).tolist()
    [[1.0], [0.5]]
    """
    agree_on_memory()
    return read_to_solve("fit_batch", X, y, loss, regularizer, **options).fit(progress)


@takes_fit_options
def explain(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    call: Kind | None = None,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> str:
    """Print how a call would be solved, and return that text. Nothing is compiled.

    Args:
        call: "fit", "sweep" or "fit_batch", whose arguments the others are. By default it is
            "fit_batch" if X or y has a batch axis, "sweep" if another argument has one, and
            otherwise "fit". So a vector of strengths is a sweep, and a y of shape (n, n) needs it.
        progress: Whether to give the plan for one part of the batch, as a progress bar has it.

    >>> _ = je.explain(np.ones((512, 30)), np.ones(512), "logistic", je.LpBall(3, 1.0))
    problem        512 × 30 in float64, Logistic, LpBall
    ...
    engine         xla, since ...
    ...
    stage 1        Newton: ...
    ...
    """
    if call not in (None, *get_args(Kind)):
        raise ValueError(f"call must be 'fit', 'sweep', 'fit_batch' or None, not {call!r}.")
    kind = call or _kind_of(np.shape(X), np.shape(y))
    try:
        task, batch, *_ = read_to_solve(kind, X, y, loss, regularizer, **options)
    except Unbatched:
        if call:
            raise
        task, batch, *_ = read_to_solve("fit", X, y, loss, regularizer, **options)
    if batch is not None and progress:
        batch = batch._replace(size=parts_of(batch.size)[1])
    print(text := describe(task, batch))
    return text


def _kind_of(X: tuple[int, ...], y: tuple[int, ...]) -> Kind:
    """Name the call on a batch that takes an X and a y of these shapes."""
    if len(X) == 2 and y == (X[0], X[0]) and X[0] > 1:
        raise ValueError(
            f"A y of shape {y} may have a column for each output or a row for each member. Pass "
            "call='fit', 'sweep' or 'fit_batch'."
        )
    return (
        "fit_batch" if len(X) == 3 or len(y) == 3 or (len(y) == 2 and y[:1] != X[:1]) else "sweep"
    )
