"""The decorator that holds a formula to its hypotheses."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arrays import to_array
from jaxerm._core.checks import cast, is_traced, plain_scalar, require, within
from jaxerm._core.module import Requirement
from jaxerm._core.nan_derivative import nan_unless, total

Formula = Callable[..., Array]


class Range(NamedTuple):
    """The interval that an argument lies in, and how many of its last axes one bound uses up."""

    low: float = 0
    high: float = math.inf
    ends: str = "[)"
    axes: int = 0

    def inner_point(self) -> float:
        """Return a harmless stand-in for an entry outside the range."""
        return (self.low + self.high) / 2 if self.high < math.inf else max(self.low, 0) + 1


POSITIVE = Range(ends="()")
COUNT = Range(1)
MATRIX = Range(-math.inf, ends="()", axes=2)
_USUAL = dict.fromkeys(("n", "d", "size", "outputs"), COUNT)
_USUAL |= {"lam": POSITIVE, "delta": Range(0, 1, "()")}


def hypotheses(
    relations: Callable[..., Iterable[Requirement]] = lambda **_: (),
    *,
    static: tuple[str, ...] = (),
    **ranges: Range,
) -> Callable[[Formula], Formula]:
    """Make a formula raise on concrete arguments outside its hypotheses, and give NaN on traced.

    Args:
        relations: Maps the arguments to the conditions that tie several of them together.
        static: The arguments that are not numbers, or that set the form of the formula.
        ranges: Where arguments lie. One that is not named here is finite and non-negative,
            unless it has a usual range, as n and delta do. None passes unchecked.
    """
    ranges = _USUAL | ranges

    def decorate(formula: Formula) -> Formula:
        signature = inspect.signature(formula)

        @functools.partial(jax.jit, static_argnums=0)
        def evaluate(options: tuple, numbers: dict[str, Array]) -> Array:
            source = total(numbers)
            valid = [holds for _, _, holds, _ in relations(**numbers, **dict(options))]
            for name, value in numbers.items():
                limits = ranges.get(name, Range())
                holds = jnp.asarray(within(name, value, *limits[:3]).holds)
                valid.append(holds.all(tuple(range(-limits.axes, 0))))
                # A stand-in keeps NaN out of the gradient of what other members share.
                numbers[name] = jnp.where(holds, value, limits.inner_point())
            result = formula(**numbers, **dict(options))
            sound = jnp.asarray(functools.reduce(jnp.logical_and, valid))
            return nan_unless(sound[(..., *[None] * (result.ndim - sound.ndim))], result, source)

        @functools.wraps(formula)
        def checked(*args: Any, **keywords: Any) -> Array:
            bound = signature.bind(*args, **keywords)
            bound.apply_defaults()
            given = bound.arguments
            options = {
                name: plain_scalar(value)
                for name, value in given.items()
                if name in static or (value is None and signature.parameters[name].default is None)
            }
            numbers = common_floats({name: given[name] for name in given if name not in options})
            for name, value in numbers.items():
                limits = ranges.get(name, Range())
                if value.ndim < limits.axes or 0 in value.shape[value.ndim - limits.axes :]:
                    wanted = ("vector", "matrix")[limits.axes - 1]
                    raise ValueError(
                        f"{name} must be a non-empty {wanted}, but has shape {value.shape}."
                    )
                require([within(name, value, *limits[:3])])
            require(relations(**numbers, **options))
            return evaluate(tuple(options.items()), numbers)

        return checked

    return decorate


def common_floats(arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert to the dtype of the float arrays among them. Python numbers have no say."""
    dtypes = [
        jax.dtypes.canonicalize_dtype(value.dtype)
        for value in arguments.values()
        if isinstance(value, Array | np.ndarray | np.generic)
        and jnp.issubdtype(value.dtype, jnp.floating)
        and not getattr(value, "weak_type", False)
    ]
    dtype = jnp.result_type(jnp.float32, *dtypes) if dtypes else jnp.result_type(float)
    arrays = {name: cast(to_array(value, name), dtype) for name, value in arguments.items()}
    # Relations between concrete values must stay concrete inside jit, so they use NumPy.
    return {name: a if is_traced(a) else np.asarray(a) for name, a in arrays.items()}
