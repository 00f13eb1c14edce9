"""The warning that a derivative which was taken outside `jit` is NaN."""

import functools
import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxerm._fitting.status import ConvergenceWarning


def warning_once(message: str) -> Callable[[], None]:
    """Return a function that gives a `ConvergenceWarning` on its first call."""
    return functools.cache(lambda: warnings.warn(message, ConvergenceWarning, stacklevel=1))


def watched(value: Array, unknown: np.ndarray, warn: Callable[[], None]) -> Array:
    """Return `value`, and call `warn` if an eager derivative uses its `unknown` members.

    Reverse mode shows which are used, by a cotangent that is not zero. Forward mode does not.
    """
    unknown = unknown.reshape(unknown.shape + (1,) * (value.ndim - unknown.ndim))
    zero = jnp.where(unknown, value - lax.stop_gradient(value), 0)
    return jnp.where(unknown, value + _warn_if_nonzero.bind(zero, warn=warn), value)


# The identity. Only its eager evaluation looks at the numbers, so compiled code has no callback.
_warn_if_nonzero = core.Primitive("warn_if_nonzero")


@_warn_if_nonzero.def_impl
def _look(value: Array, warn: Callable[[], None]) -> Array:
    if np.any(value):
        warn()
    return value


_warn_if_nonzero.def_abstract_eval(lambda value, warn: value)
mlir.register_lowering(_warn_if_nonzero, lambda _, value, warn: [value])
batching.defvectorized(_warn_if_nonzero)
ad.deflinear2(_warn_if_nonzero, lambda ct, _, warn: [_warn_if_nonzero.bind(ct, warn=warn)])
