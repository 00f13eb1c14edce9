"""The calls that fit: one problem, one design under many regularizers, or many designs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm._batching import chunked, on_all_devices, partitioned, split_marked
from jaxerm._checks import finite, is_staged, is_traced, require
from jaxerm._fitting.arguments import mark_batched, read_task
from jaxerm._fitting.batch import shares_metric, solve, solve_batch
from jaxerm._fitting.derivative import differentiable, differentiable_batch
from jaxerm._fitting.result import Fit, Status, warn_of_failures
from jaxerm._fitting.task import UNFINISHED, Task
from jaxerm._numerics import vary_together
from jaxerm._parts import in_parts, on_all_cores
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.solvers import Optax, Solver


def fit(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    weights: Any = None,
    intercept: bool = False,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: Any = None,
    init: Any = None,
    history: bool = False,
    memory: float | None = None,
) -> Fit:
    """Minimise the weighted mean of loss(y, Xθ + b) under a regularizer, and prove the answer.

    Works under `jit`, `vmap`, `shard_map` and every kind of differentiation. Concrete bad values
    raise `ValueError`; traced ones give that member the status `INVALID_INPUT` and NaN results.

    Args:
        X: The design, of shape (n, d). Its dtype, float32 or float64, is that of the results.
        y: Labels (-1/+1, 0/1 or booleans) for a margin loss, or targets, of shape (n,).
        loss: A convex loss from `jaxerm.losses`, or its snake_case name.
        regularizer: A penalty, a ball or None.
        weights: Non-negative row weights. Integer weights act as repeated rows.
        intercept: Whether to fit b, which is neither penalised nor constrained.
        solver: One from `jaxerm.solvers`; None picks the fastest.
        tol: The gap, relative to the objective, that counts as converged. By default 1e-6 in
            float32 and 1e-10 in float64, and 100 times that for a loss with kinks.
        max_steps: The most steps to take. Each solver has its own default.
        init: A starting θ, or a `Fit`.
        history: Whether to record the objective after each step.
        memory: The working budget in bytes. By default a third of the device's memory.

    >>> X, y = jnp.array([[99.0], [101.0]]), jnp.array([-1, 1])
    >>> fit = je.fit(X, y, "hinge", je.L2Penalty(0.1), intercept=True)
    >>> round(float(fit.theta[0]), 6), round(float(fit.intercept), 6), bool(fit.converged)
    (1.0, -100.0, True)
    """
    task = read_task(
        X,
        y,
        loss,
        regularizer,
        weights=weights,
        intercept=intercept,
        solver=solver,
        tol=tol,
        max_steps=max_steps,
        init=init,
        history=history,
        memory=memory,
    )
    mark_batched(task, "fit")
    return reported(task, fit_one(task))


def sweep(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer,
    *,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Fit one data set under many regularizers, spread over all devices.

    The regularizer's numbers have a leading batch axis: (B,), or (B, d) for penalties per
    feature. Scalars are shared. The loss's numbers and `init` may have that axis too. The options
    are those of `fit`; `progress` shows a bar.

    >>> X = jnp.array([[1.0, 1.0], [1.0, -1.0]])
    >>> path = je.sweep(X, X @ jnp.array([3.0, 4.0]), "square", je.L2Penalty([1.0, 3.0]))
    >>> path.theta.round(6).tolist()
    [[1.5, 2.0], [0.75, 1.0]]
    """
    task = read_task(X, y, loss, regularizer, **options)
    layout = mark_batched(task, "sweep")
    # Newton's finish is most of the compilation and seldom runs, so a call that can look at its
    # results leaves it out until some member needs it.
    hasty = not progress and not is_staged(task)
    result = fit_marked(task.replace(thorough=not hasty), *layout, progress)
    if hasty and (is_traced(result.status) or np.any(np.asarray(result.status) == UNFINISHED)):
        result = fit_marked(task, *layout)
    return reported(task, result)


def fit_batch(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Fit many data sets, X of shape (B, n, d) and y of shape (B, n), spread over all devices.

    Weights, `init` and the numbers of the loss and the regularizer are shared, or have the batch
    axis too. The options are those of `fit`; `progress` shows a bar.

    >>> X = jnp.array([[[1.0], [1.0]], [[2.0], [2.0]]])
    >>> je.fit_batch(X, jnp.ones((2, 2)), "square").theta.round(6).tolist()
    [[1.0], [0.5]]
    """
    task = read_task(X, y, loss, regularizer, ndim=3, **options)
    return reported(task, fit_marked(task, *mark_batched(task, "fit_batch"), progress))


def broadcast_members(task: Task, marks: Task, size: Any) -> Task:
    """Repeat the batch axes of length 1, and let every device read the arrays."""
    members, merge = split_marked(on_all_devices(task), marks)
    return merge([a if len(a) == size else jnp.repeat(a, size, axis=0) for a in members])


def fit_marked(task: Task, marks: Task, size: Any, progress: bool = False) -> Fit:
    """Fit the `size` members that the marked leaves hold."""
    members, merge = split_marked(broadcast_members(task, marks, size), marks)
    flags = tuple(jax.tree.leaves(marks))
    if progress and is_traced(task):
        raise ValueError("progress=True needs a call made outside jit, vmap and grad.")
    data, own = task.data, marks.data.X

    def fit_part(part: list[Any]) -> Fit:
        if not own and shares_metric(task, len(part[0])):
            return fit_many(merge(part), flags)
        return on_all_cores(
            fit_many,
            merge(part),
            flags,
            static=(flags,),
            member_bytes=min(data.lone_bytes() if own else data.newton_bytes(), data.memory),
            memory=data.memory,
            shared_bytes=0 if own else data.design_bytes(),
        )

    return in_parts(fit_part, members, progress=progress, label="fits")


@jax.jit
def fit_one(task: Task) -> Fit:
    """Solve a checked task, differentiably."""
    return partitioned(
        lambda task: differentiable(task.data, solve(lax.stop_gradient(task))), vary_together(task)
    )


@functools.partial(jax.jit, static_argnums=1)
def fit_many(task: Task, flags: tuple[bool, ...]) -> Fit:
    """Solve a checked batch, whose leaves have a batch axis where `flags` says so."""
    return partitioned(functools.partial(_fit_many, flags=flags), vary_together(task))


def _fit_many(task: Task, flags: tuple[bool, ...]) -> Fit:
    marks = jax.tree.unflatten(jax.tree.structure(task), flags)
    memory = task.data.memory
    solver: Any = functools.partial(solve_batch, marks=marks, spread=True)
    if not isinstance(task.solver, Optax):
        solver = chunked(solver, memory, memory)
    return differentiable_batch(task.data, marks.data, solver(lax.stop_gradient(task)))


def reported(task: Task, result: Fit) -> Fit:
    """Raise for a concrete bad X, and warn of failures, when called on concrete values."""
    # The solver has read X already, so the host searches it only when there may be a fault.
    if is_traced(result.status) or np.any(np.asarray(result.status) == Status.INVALID_INPUT):
        require([] if is_traced(task.data.X) else [finite("X", task.data.X)])
    warn_of_failures(result.status, stacklevel=3)
    return result
