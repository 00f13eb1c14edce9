"""Products at full precision, and arithmetic that is safe at zero and infinity."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxerm._core.module import Module
from jaxerm._core.namespace import numpy_version, stop_gradient, xp
from jaxerm._core.tensors import from_tensors


@numpy_version(np.matmul)
def matmul(a: Any, b: Any) -> Array:
    """Multiply at full precision: the default is TF32 on GPUs and bfloat16 on TPUs."""
    if isinstance(a, Module) or isinstance(b, Module):  # A sparse matrix.
        return a @ b
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def as_float(value: ArrayLike) -> Array:
    """Convert to an array, promoting integers and booleans to the default float."""
    value = from_tensors(value)
    return xp.asarray(value, xp.result_type(xp.asarray(value), 1.0))


def epsilon(like: Array) -> float:
    """Return the spacing of floats at 1 in the dtype of `like`."""
    return float(jnp.finfo(like.dtype).eps)


def divide(a: ArrayLike, b: ArrayLike, otherwise: ArrayLike = 0.0) -> Array:
    """Return a/b, or `otherwise` where b is zero, with finite gradients."""
    return xp.where(b == 0, otherwise, a / xp.where(b == 0, 1, b))


def times(factor: ArrayLike, value: ArrayLike) -> Array:
    """Multiply with the convention inf * 0 = 0."""
    return xp.where(xp.isinf(factor) & (value == 0), 0, factor) * value


def scaled(constant: Any, values: Any) -> Any:
    """Multiply, with no work for a plain zero, which then stays zero even against infinity."""
    return 0 if isinstance(constant, int | float) and constant == 0 else constant * values


def safe_sqrt(value: ArrayLike) -> Array:
    """Take a square root whose derivative at 0 is 0, not infinite."""
    return xp.where(value == 0, 0, xp.sqrt(xp.where(value == 0, 1, value)))


def norm(v: Array, p: float = 2, axis: int = -1) -> Array:
    """Compute the lp norm along an axis, without overflow and with gradient 0 at 0."""
    size = xp.sign(v) * v
    if p == 1:
        return size.sum(axis)
    largest = size.max(axis, keepdims=True)
    if p == xp.inf:
        return largest.squeeze(axis)
    unit = stop_gradient(xp.where(largest == 0, 1, largest))
    if p == 2:
        return unit.squeeze(axis) * safe_sqrt(xp.square(v / unit).sum(axis))
    total = xp.where(v == 0, 0, xp.where(v == 0, 1, size / unit) ** p).sum(axis)
    return unit.squeeze(axis) * xp.where(total == 0, 0, xp.where(total == 0, 1, total) ** (1 / p))


@jax.jit
def mean_and_stderr(values: Array) -> tuple[Array, Array]:
    """Return a vector's mean and its standard error, which is infinite if it cannot be known."""
    mean, size = values.mean(), len(values)
    spread = norm(jnp.where(jnp.isinf(mean), 0, values - mean))
    known = ~jnp.isinf(mean) & (size > 1)
    return mean, jnp.where(known, spread / max(size * (size - 1), 1) ** 0.5, jnp.inf)


def soft_threshold(v: Array, level: Any) -> Array:
    """Move each entry towards zero by `level`, stopping there."""
    return v - jnp.clip(v, -level, level)
