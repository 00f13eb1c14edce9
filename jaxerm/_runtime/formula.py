"""Running a formula in NumPy where that can be done, so that an eager call compiles nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxerm._core.checks import is_staged, is_traced
from jaxerm._core.module import Module
from jaxerm._core.namespace import in_numpy, using_numpy
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import placed_like
from jaxerm._runtime.machine import machine_of

_MOST_SCORES = 2**18
"""NumPy takes a few milliseconds for so many. XLA's fused loops are two to eight times faster."""


class Formula(Program):
    """A function written against `xp`. It runs in NumPy if `numpy_serves`, and else under `jit`.

    Either way it returns JAX arrays, except to another formula that is running in NumPy.
    """

    def __init__(self, function: Callable[..., Any], static: int = 0) -> None:
        super().__init__(function, static)
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        if in_numpy():
            return self._function(*arguments)
        fixed, arrays = arguments[: self._static], arguments[self._static :]
        if not numpy_serves(arrays):
            return super().__call__(*arguments)
        return _by_numpy(lambda *arrays: self._function(*fixed, *arrays), arrays)

    def sized(self, entries: int, *arguments: Any) -> Any:
        """Call a formula of this many scores, compiled if they are too many for NumPy."""
        is_few = entries <= _MOST_SCORES or in_numpy()
        return self(*arguments) if is_few else super().__call__(*arguments)


def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply operators or indices to arrays of either kind, with no compilation on a CPU."""
    of_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))
    served = of_jax and numpy_serves(arguments)
    return _by_numpy(function, arguments) if served else function(*arguments)


def numpy_serves(tree: Any) -> bool:
    """Tell whether all is concrete, on a lone CPU device, and made of modules that use `xp`."""

    def needs_jax(node: Any) -> bool:
        if isinstance(node, jax.Array):
            return is_traced(node) or jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
        return isinstance(node, Module) and not node._runs_in_numpy

    leaves = jax.tree.leaves(tree, needs_jax)
    if any(map(needs_jax, leaves)) or is_staged():
        return False
    return (machine := machine_of(leaves)).platform == "cpu" and machine.devices == 1


def _by_numpy(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    def as_numpy(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))

    with using_numpy():
        results = function(*jax.tree.map(as_numpy, arguments))
    committed = (leaf for leaf in jax.tree.leaves(arguments) if getattr(leaf, "committed", False))
    return placed_like(results, next(committed, None))
