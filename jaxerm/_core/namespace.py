"""The array namespace of formulas that are written once, and run in JAX or in NumPy.

`xp` is `jax.numpy`, except while `jaxerm._runtime.formula` runs a formula in NumPy. The choice does
not follow the arguments' types, since JAX code also computes with concrete arrays under `jit`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_IN_NUMPY = contextvars.ContextVar("in_numpy", default=False)


def in_numpy() -> bool:
    """Tell whether `xp` is NumPy."""
    return _IN_NUMPY.get()


@contextlib.contextmanager
def using_numpy() -> Iterator[None]:
    """Make `xp` NumPy, which then overflows and divides by zero as silently as JAX does."""
    token = _IN_NUMPY.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _IN_NUMPY.reset(token)


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if in_numpy() else jnp, name)


xp: Any = _Namespace()


def numpy_version(version: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give an operation that only JAX has the version that replaces it in NumPy."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function, updated=())
        def either(*arguments: Any, **options: Any) -> Any:
            return (version if in_numpy() else function)(*arguments, **options)

        return cast(Function, either)

    return decorate


def _in_turn(function: Callable[..., Any], *trees: Any) -> Any:
    leaves, structure = jax.tree.flatten(trees)
    entries = (jax.tree.unflatten(structure, each) for each in zip(*leaves, strict=True))
    results = [function(*entry) for entry in entries]
    return jax.tree.map(lambda *each: np.stack(each), *results)


@numpy_version(_in_turn)
def vmapped(function: Callable[..., Any], *trees: Any) -> Any:
    """Map a function over the leaves' leading axis. NumPy takes its entries one at a time."""
    return jax.vmap(function)(*trees)


sequentially = numpy_version(_in_turn)(jax.lax.map)
stop_gradient = numpy_version(lambda tree: tree)(jax.lax.stop_gradient)
