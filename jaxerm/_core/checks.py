"""Input checks. Concrete bad values raise; traced ones come back as a flag."""

import functools
import itertools
import numbers
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxerm._core.arrays import check_rounding, to_array, to_exact_array
from jaxerm._core.module import Module, Requirement
from jaxerm._core.names import by_name, check_categories, names_of
from jaxerm._core.tensors import from_tensors

AnyModule = TypeVar("AnyModule", bound=Module)

_MANY_ENTRIES = 2**20


def is_traced(*trees: Any) -> bool:
    """Tell whether any leaf is being traced by `jit`, `vmap`, `grad` or the like."""
    return any(map(isinstance, jax.tree_util.tree_leaves(trees), itertools.repeat(jax.core.Tracer)))


def is_staged(*trees: Any) -> bool:
    """Tell whether results would be traced, as they are inside `jit` even for concrete leaves."""
    return is_traced(trees, jax.device_put(np.float32(0)))


def namespace(value: Any) -> Any:
    """Pick NumPy for concrete values, which it checks without compiling, and JAX otherwise."""
    return jnp if is_traced(value) else np


def require(requirements: Iterable[Requirement]) -> Any:
    """Raise for the first concrete requirement that fails; return whether the traced ones hold."""
    verdicts = []
    for name, value, holds, wanted in requirements:
        if is_traced(holds):
            verdicts.append(jnp.all(holds))
        elif not np.asarray(holds).all():
            place = tuple(int(i) for i in np.argwhere(~np.asarray(holds))[0])
            if value is None or is_traced(value):
                raise ValueError(f"{name} must be {wanted}.")
            found = np.broadcast_to(np.asarray(value), np.shape(holds))[place]
            entry = f"{name}[{', '.join(map(str, place))}]" if place else "it"
            raise ValueError(f"{name} must be {wanted}, but {entry} is {found}.")
    return functools.reduce(operator.and_, verdicts, True)


def _for_checking(value: Any) -> Any:
    return value if is_traced(value) else np.asarray(from_tensors(value))


def _is_on_accelerator(value: Any) -> bool:
    """Tell whether a concrete array is worth checking where it lies, and not on the host."""
    if not isinstance(value, Array) or is_traced(value) or value.size < _MANY_ENTRIES:
        return False
    return not value.is_fully_replicated or next(iter(value.devices())).platform != "cpu"


_is_finite = jax.jit(lambda array: jnp.isfinite(array).all())


def finite(name: str, value: Any) -> Requirement:
    """Require that no entry is NaN or infinite."""
    xp, wanted = namespace(value), "finite (drop or fill in such entries)"
    if isinstance(value, Module):  # A sparse matrix, whose entries were named when it was made.
        holds = xp.stack([xp.isfinite(_for_checking(a)).all() for a in jax.tree.leaves(value)])
        return Requirement(name, None, holds, wanted)
    if _is_on_accelerator(value):  # Only a flag is read back, unless an entry must be named.
        with jax.ensure_compile_time_eval():
            if _is_finite(value):
                return Requirement(name, None, np.True_, wanted)
    return Requirement(name, value, xp.isfinite(_for_checking(value)), wanted)


def nonfinite_entries(X: Any) -> tuple[np.ndarray, ...]:
    """List the rows, columns and values of the NaN and infinite entries of a dense or CSR array."""
    if isinstance(X, np.ndarray):
        rows = np.flatnonzero(~np.isfinite(X).all(1))
        some, columns = np.nonzero(~np.isfinite(X[rows]))
        return rows[some], columns, X[rows[some], columns]
    places = np.flatnonzero(~np.isfinite(X.data))
    return np.searchsorted(X.indptr, places, "right") - 1, X.indices[places], X.data[places]


def sparse_finite(X: Any) -> Any:
    """Return a CSR array, or name its first entry that is not finite."""
    for row, column, value in zip(*nonfinite_entries(X), strict=True):
        raise ValueError(
            f"X must be finite (drop or fill in such entries), but X[{row}, {column}] is {value}."
        )
    return X


def within(
    name: str, value: Any, low: float, high: float = np.inf, ends: str = "[)"
) -> Requirement:
    """Require that every entry lies in an interval, whose `ends` are written as brackets."""
    x = _for_checking(value)
    holds = (x >= low if ends[0] == "[" else x > low) & (x <= high if ends[1] == "]" else x < high)
    wanted = f"in {ends[0]}{low:g}, {high:g}{ends[1]}"
    if low == 0 and high == np.inf:
        wanted = "non-negative" if ends[0] == "[" else "positive"
        wanted += " and finite" if ends[1] == ")" else ""
    return Requirement(name, value, holds, wanted)


def weight_requirements(weights: Any) -> list[Requirement]:
    """Require non-negative weights that are not all zero along the last axis."""
    largest = _for_checking(weights).max(-1)
    return [
        within("weights", weights, 0),
        Requirement("the largest of the weights", largest, largest > 0, "positive"),
    ]


def label_requirement(y: Any) -> Requirement:
    """Require labels coded as -1/+1, 0/1 or booleans, with one coding along the last axis."""
    y = _for_checking(y)
    is_other = y != 1
    strays = namespace(y).stack([is_other & (y != -1), is_other & (y != 0)])
    # One sum of floats compiles several times faster than a reduction of booleans.
    strays = strays.astype("f4").sum(-1) if is_traced(y) else strays.any(-1)
    holds = (strays[0] == 0) | (strays[1] == 0)
    if not is_traced(holds) and not holds.all():
        found = np.unique(y[~holds][0] if y.ndim > 1 else y)
        listed = ", ".join(f"{label:g}" for label in found[:6]) + ", ..." * (len(found) > 6)
        raise ValueError(
            f"y must hold the labels -1/+1, 0/1 or booleans here, but it holds {listed}. Pass "
            "`y == positive_label`."
        )
    return Requirement("y", y, holds, "labels")


def plain_scalar(value: Any) -> Any:
    """Turn a concrete array of no dimensions into a Python number, and leave all else alone."""
    concrete = isinstance(value, Array | np.ndarray) and value.ndim == 0 and not is_traced(value)
    return value.item() if concrete else value


def as_count(name: str, value: Any, least: int = 1, most: float = np.inf) -> int:
    """Return a number that sets a shape as a Python integer."""
    value = plain_scalar(value)
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        span = f"from {least} to {most}" if most < np.inf else f"of at least {least}"
        raise ValueError(f"{name} must be a concrete integer {span}, but it is {value!r}.")
    return int(value)


def as_flag(name: str, value: Any) -> bool:
    """Accept True or False, and nothing that merely converts to one."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_key(key: Any) -> Array:
    """Accept one JAX random key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or key.ndim:
        found = f"an array of {dtype} with shape {key.shape}" if dtype is not None else repr(key)
        raise ValueError(
            f"key must be one random key such as jax.random.key(0), but it is {found}."
        )
    return key


def as_design(
    X: Any, name: str = "X", ndim: int | tuple[int, ...] | None = 2, *, to_score: bool = False
) -> Array:
    """Convert to a non-empty float32 or float64 array whose last two axes are rows and columns.

    With `ndim=None` it may have any batch axes. Frames in a list take the first one's order. Rows
    that are only `to_score` need not differ from each other after rounding.
    """
    exact = as_exact_design(X, name, ndim)
    rounded = cast(exact, design_dtype(exact.dtype))
    if not to_score:
        check_rounding(name, exact, rounded, -2, names_of(X))
    return rounded


def as_exact_design(X: Any, name: str = "X", ndim: int | tuple[int, ...] | None = 2) -> Any:
    """Do as `as_design`, but keep the dtype."""
    check_categories(X, name)
    X = to_exact_array(by_name(X, names_of(X), name, f"{name}[0]"), name)
    allowed = ndim if isinstance(ndim, tuple) else (ndim or max(X.ndim, 2),)
    if X.ndim not in allowed:
        wanted = "(n, d)" if allowed[0] == 2 else "(batch, n, d)"
        hint = f" For one feature pass {name}[:, None]." if X.ndim == 1 else ""
        raise ValueError(f"{name} must have shape {wanted}, but has shape {X.shape}.{hint}")
    if X.size == 0:
        raise ValueError(f"{name} is empty: it has shape {X.shape}.")
    return X


def design_dtype(given: DTypeLike) -> np.dtype:
    """Return the dtype in which entries of the given one are computed with."""
    dtype = given if jnp.issubdtype(given, jnp.floating) else jnp.result_type(float)
    return jnp.promote_types(jax.dtypes.canonicalize_dtype(dtype), jnp.float32)


def as_targets(y: Any, X: Any) -> Array:
    """Convert to one label or target for each row of X, in its dtype."""
    y = to_exact_array(y, "y")
    rounded = as_shaped(y, "y", X.shape[:-1], X.dtype)
    check_rounding("y", y, rounded, -1, None)
    return rounded


def as_shaped(value: Any, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Convert to an array of exactly this shape, so that nothing broadcasts by accident."""
    check_shape(value := to_array(value, name), name, shape)
    return cast(value, dtype)


def check_shape(value: Any, name: str, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        hint = f" Pass {name}.reshape{shape}." if value.size == np.prod(shape) else ""
        raise ValueError(
            f"{name} must have shape {shape} to match X, but has shape {value.shape}.{hint}"
        )


def cast(value: Any, dtype: DTypeLike) -> Any:
    """Set the dtype, leaving a concrete value concrete even inside `jit`, so it can be checked."""
    if is_traced(value):
        return jnp.asarray(value, dtype)
    if isinstance(value, Array) and value.dtype == dtype and not value.weak_type:
        return value
    with np.errstate(over="ignore"):  # An overflow is reported as an infinite entry.
        return np.asarray(value, dtype)


def with_dtype(module: AnyModule, dtype: DTypeLike) -> AnyModule:
    """Turn the numbers of a loss, regularizer or class into arrays of one dtype."""
    name = type(module).__name__
    return module.map_numbers(lambda number: cast(to_array(number, name), dtype))
