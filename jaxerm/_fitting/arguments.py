"""Turning what the user passed into a `Task`, with a clear error for whatever is wrong."""

import numbers
import os
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxerm import losses
from jaxerm._core.arrays import to_array, to_exact_array
from jaxerm._core.checks import as_flag, as_shaped, cast, is_traced, require, with_dtype, within
from jaxerm._core.labels import Classes, as_labels, many_classes, two_classes
from jaxerm._core.names import by_name, by_output, check_rows, labelled_parts, names_of
from jaxerm._core.predictors import refuse_frame
from jaxerm._core.tolerances import default_tol
from jaxerm._designs import as_matrix
from jaxerm._designs.reading import compressed
from jaxerm._fitting.alignment import aligned
from jaxerm._fitting.result import Fit
from jaxerm._fitting.targets import read_offset, read_weights, rounded_targets, rows_last
from jaxerm._fitting.task import Data, Task, Unrounded
from jaxerm._fitting.xla.layout import LARGEST_FACTOR
from jaxerm._runtime.machine import Machine, machine_of
from jaxerm.losses._base import keeps_float64
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._base import is_constraint, is_semismooth
from jaxerm.regularizers._penalties import NoPenalty, WeightedPenalty
from jaxerm.solvers import ProjectedGradient, Solver, Spectral
from jaxerm.solvers._base import Stop

Kind = Literal["fit", "sweep", "fit_batch"]
"""Which arguments may have a batch axis: none; all but X and y; all."""


def _read_model(loss: Any, regularizer: Any) -> tuple[losses.Loss, Regularizer]:
    loss = losses.get(loss)
    if not (loss.convex and loss.trainable):
        raise ValueError(
            f"{type(loss).__name__} is for evaluation and theory only: no solver can minimise it "
            "with a certificate. Fit a convex surrogate such as 'hinge' or 'logistic'."
        )
    regularizer = NoPenalty() if regularizer is None else regularizer
    if not isinstance(regularizer, Regularizer):
        raise ValueError(
            f"regularizer must be such as L2Penalty(0.1), L2Ball(1.0) or None, not {regularizer!r}."
        )
    return loss, regularizer


def _read_data(
    kind: Kind,
    X: Any,
    y: Any,
    loss: Any,
    regularizer: Regularizer,
    *,
    weights: Any,
    offset: Any,
    intercept: Any,
    bounds: tuple[Any, Any],
) -> tuple[Data, Classes | None, Unrounded]:
    """Convert the data, checking each shape after any batch axis. Also return any classes."""
    intercept = as_flag("intercept", intercept)
    (n, d), dtype, classes = X.shape[-2:], X.dtype, None

    def rows(value: Any, axes: int = 1) -> tuple[int, ...]:
        return (np.shape(value)[0], n) if kind != "fit" and np.ndim(value) > axes else (n,)

    y = as_labels(y) if loss._classifies else to_exact_array(y, "y")
    if kind == "fit_batch" and y.ndim > 1 and y.shape[1] != n:
        hint = " Pass y.T." if y.ndim == 2 and len(y) == n else ""
        raise ValueError(f"y must have shape (batch, {n}) to match X, but has {y.shape}.{hint}")
    y, outputs = rows_last(y, rows(y) if kind == "fit_batch" else (n,), matrix=not loss._multiclass)
    weights, offset = (
        None if value is None else to_exact_array(value, name)
        for name, value in (("weights", weights), ("offset", offset))
    )
    weights = read_weights(weights, rows(weights), dtype)
    if loss._multiclass:
        require(loss.requirements())
        y, classes = many_classes(y, loss.classes, _counted_rows(y, weights))
        loss = loss._for_classes(outputs := len(classes.labels))
        if offset is not None and offset.ndim < 2:
            raise ValueError(
                "An offset that the classes share has no effect on the softmax. Give it shape "
                f"{n, outputs}, with a column for each class."
            )
    elif loss._classifies:
        y, classes = two_classes(y)
    shape, unrounded = rows(offset, 2 if outputs else 1), {}
    if _is_rounded(y, dtype):
        unrounded["y"] = np.asarray(y, np.float64)
    if _is_rounded(offset, dtype):
        unrounded["offset"] = read_offset(np.asarray(offset), shape, np.float64, outputs)
    offset = read_offset(offset, shape, dtype, outputs)
    regularizer = with_dtype(regularizer, dtype)
    regularizer._check_shapes(d)
    regularizer = _with_infinities_as_weights(regularizer, d, axes=1 if kind == "fit" else 2)
    held = regularizer._held()
    data = Data(
        X,
        rounded_targets(y, dtype),
        weights,
        with_dtype(loss, dtype),
        regularizer,
        intercept,
        outputs,
        offset,
        _read_bounds(*bounds, X),
        holds=held is not None and (is_traced(held) or bool(held.any())),
    )
    _refuse_unsupported(data)
    return data, classes, unrounded


def _is_rounded(given: Any, dtype: Any) -> bool:
    return given is not None and not is_traced(given) and not np.can_cast(given.dtype, dtype)


def _counted_rows(y: Any, weights: Any) -> Any:
    """Mark the rows that have weight in some member, or all if that is not known."""
    if weights is None or is_traced(weights) or not np.any(counted := np.asarray(weights) > 0):
        return True
    return counted if counted.shape == y.shape else counted.reshape(-1, y.shape[-1]).any(0)


def _with_infinities_as_weights(regularizer: Any, d: int, axes: int) -> Regularizer:
    """Turn each concrete, infinite strength of a single feature into an infinite weight."""
    if not isinstance(regularizer, WeightedPenalty):
        return regularizer
    for name, strength in regularizer._strength_fields().items():
        by_feature = strength.ndim == axes and strength.shape[-1] == d and not is_traced(strength)
        if by_feature and np.any(held := np.asarray(strength) == np.inf):
            weights = 1 if regularizer.weights is None else regularizer.weights
            weights = weights + np.where(held, np.inf, 0).astype(strength.dtype)
            regularizer = regularizer.replace(
                weights=weights, **{name: np.where(held, 1, strength)}
            )
    return regularizer


def _read_bounds(lower: Any, upper: Any, X: Any) -> Any:
    if lower is None and upper is None:
        return None

    def read(name: str, value: Any, default: float) -> Any:
        value = to_array(default if value is None else value, name)
        shape = (*value.shape[: value.ndim > 1], X.shape[-1]) if value.ndim else ()
        return as_shaped(value, name, shape, X.dtype)

    return read("lower", lower, -np.inf), read("upper", upper, np.inf)


def _refuse_unsupported(data: Data) -> None:
    regularizer, name = data.regularizer._unweighted(), type(data.regularizer).__name__
    needs_smooth = {
        name: regularizer._semismooth,
        "lower= or upper=": data.bounds is not None,
        "a matrix of targets": data.has_columns,
    }
    for what in (what for what, given in needs_smooth.items() if given and not data.loss.smooth):
        raise ValueError(
            f"{type(data.loss).__name__} has a kink, and {what} needs a smooth loss, such as "
            "SmoothedHinge or Huber."
        )
    is_penalty = not is_constraint(regularizer) and (
        regularizer.separable or regularizer._semismooth
    )
    if data.bounds is not None and not is_penalty:
        raise ValueError(f"lower= and upper= go with a penalty or None, not with {name}.")
    if data.outputs and not (is_penalty or is_constraint(regularizer)):
        raise ValueError(f"{name} must be separable to serve several outputs.")


def read_task(
    kind: Kind,
    X: Any,
    y: Any,
    loss: Any,
    regularizer: Any,
    *,
    weights: Any,
    offset: Any,
    intercept: Any,
    lower: Any,
    upper: Any,
    solver: Any,
    tol: Any,
    max_steps: Any,
    init: Any,
    history: Any,
    memory: Any,
    float64: Any,
    engine: Any,
) -> tuple[Task, Classes | None, Unrounded]:
    """Convert a call's arguments. Also return any classes, and the arrays that were rounded.

    A SciPy matrix that stays sparse becomes `Compressed`, which only the native engine reads.
    """
    loss, regularizer = _read_model(loss, regularizer)
    # A frame has a column for each output if it can have outputs, and else a row for each member.
    batched_y = kind == "fit_batch"
    has_columns = (
        np.ndim(y) > 1 + batched_y if labelled_parts(y) or labelled_parts(offset) else False
    )
    by_member = {"weights": weights} | ({"y": y} if batched_y else {})
    by_member |= {} if has_columns or loss._multiclass else {"offset": offset}
    check_rows(X, () if kind == "fit" else by_member, y=y, weights=weights, offset=offset)
    by_feature = {"init": init, "lower": lower, "upper": upper}
    regularizer, (init, *bounds) = aligned(
        X, loss, regularizer, by_feature, None if kind == "fit" else by_member
    )
    if has_columns:
        y, offset = (by_output(a, names_of(y), k, "y") for k, a in (("y", y), ("offset", offset)))
    # The shortest of many minimisers, and `Spectral`, need a dense factor.
    dense = isinstance(regularizer, NoPenalty) or isinstance(solver, Spectral)
    given = X
    axes = (3, 2) if batched_y else 2
    X = as_matrix(X, axes, memory=memory, longest_side=dense * LARGEST_FACTOR, keep=compressed)
    options = {"weights": weights, "offset": offset, "intercept": intercept, "bounds": bounds}
    data, classes, unrounded = _read_data(kind, X, y, loss, regularizer, **options)
    dtype = data.X.dtype
    if isinstance(X, np.ndarray) and dtype == np.float32 and X is not given:
        given = to_exact_array(by_name(given, names_of(given), "X", "X[0]"), "X")
        unrounded |= {"X": np.asarray(given, np.float64)} if _is_rounded(given, dtype) else {}
    if solver is not None:
        if not isinstance(solver, Solver):
            raise ValueError(
                f"solver must be None or an object from jaxerm.solvers, not {solver!r}. "
                "Wrap an Optax optimiser as jaxerm.solvers.Optax(optimizer)."
            )
        require(solver.requirements())
        solver.check(data.loss, data.with_bounds(data.regularizer._unweighted()))
    if max_steps is None:
        usual = Spectral if is_semismooth(data.regularizer._unweighted()) else ProjectedGradient
        max_steps = (solver or usual).default_steps
    if history and not isinstance(max_steps, numbers.Integral):
        raise ValueError("history=True needs max_steps to be a plain integer.")
    tol = default_tol(data.loss.smooth, dtype == np.float64) if tol is None else tol
    require([within("max_steps", max_steps, 0)])
    if not is_traced(max_steps):
        if np.any(np.asarray(max_steps) % 1):
            raise ValueError(f"max_steps must be a whole number, not {max_steps}.")
        max_steps = np.minimum(max_steps, 2**31 - 2**8)
    stop = Stop(cast(to_array(tol, "tol"), dtype), cast(max_steps, jnp.int32))
    if stop.tol.ndim or stop.max_steps.ndim:
        raise ValueError("tol and max_steps must be scalars.")
    machine, length = machine_of(data), int(max_steps) + 1 if history else None
    settings = length, machine.budget(memory), machine, _read_float64(float64, data.loss, machine)
    task = Task(data, solver, stop, _read_init(init, data), *settings, _read_engine(engine))
    return task, classes, unrounded


def _read_engine(engine: Any) -> str | None:
    name = "engine"
    if engine is None:
        name, engine = "JAXERM_ENGINE", os.environ.get("JAXERM_ENGINE") or None
    if engine not in (None, "native", "xla"):
        raise ValueError(f"{name} must be 'native' or 'xla', but it is {engine!r}.")
    return engine


def _read_float64(float64: Any, loss: losses.Loss, machine: Machine) -> bool | None:
    if float64 is not None and not isinstance(float64, bool | np.bool_):
        raise ValueError(f"float64 must be True, False or None, not {float64!r}.")
    if machine.float64 and keeps_float64(loss):
        return None if float64 is None else bool(float64)
    if float64:
        lacking = type(loss).__name__ if machine.float64 else f"a {machine.platform}"
        raise ValueError(f"float64=True cannot be met: {lacking} has no float64.")
    return False


def _read_init(init: Any, data: Data) -> Any:
    if init is None:
        return None
    if data.outputs:
        refuse_frame(init, "init")
    theta = to_array(init.theta if isinstance(init, Fit) else init, "init")
    own = (data.X.shape[-1], data.outputs) if data.outputs else data.X.shape[-1:]
    theta = as_shaped(theta, "init", (*theta.shape[: theta.ndim > len(own)], *own), data.X.dtype)
    return theta, cast(init.intercept, data.X.dtype) if isinstance(init, Fit) else None
