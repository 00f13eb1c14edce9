"""Rademacher and Gaussian complexity on a sample."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxerm._complexity._average import estimate
from jaxerm._complexity._eager import estimate_eagerly
from jaxerm._complexity._plan import make_plan
from jaxerm._core.checks import (
    as_design,
    as_key,
    as_targets,
    finite,
    is_traced,
    require,
    with_dtype,
)
from jaxerm._core.names import check_rows
from jaxerm._designs import as_matrix
from jaxerm.classes import FunctionClass, Kernel, Parametric

_estimate_at_once = jax.jit(estimate, static_argnames="plan")


def rademacher(
    key: Array,
    function_class: FunctionClass,
    X: Any,
    y: ArrayLike | None = None,
    *,
    draws: int | None = None,
    signs: str = "auto",
    memory: float | None = None,
    progress: bool = False,
) -> Any:
    """Estimate the empirical Rademacher complexity E sup (1/n) Σ σᵢ f(xᵢ) of a class on a sample.

    There is no absolute value and no factor 2 (Krishnamurthy 2017, Definition 2). At a fixed key
    it can be differentiated in X, y and the numbers of the class. The draws are spread over all
    devices, and do not depend on their number or on `memory`.

    Args:
        key: A JAX random key.
        function_class: An object from `jaxerm.classes`.
        X: The sample, of shape (n, d).
        y: Labels or targets, of shape (n,), for a class of losses.
        draws: The number of sign vectors. The default is 4096, or fewer for costly suprema.
        signs: "independent"; "hadamard" for pairwise independent vectors, which cost far less,
            give independent signs to the rows that weigh most, and have a looser `upper` at small
            delta; or "all" for all 2ⁿ. "auto" is "all" if 2ⁿ <= draws, else "hadamard" if the
            class and the sample's size let it save work, and else "independent".
        memory: The working budget in bytes on each device. The default suits the device.
        progress: Whether to show a progress bar, in a call made outside `jit`.

    Returns:
        A `Complexity`, with `value`, `stderr`, `kind` and `upper(delta)`; or a `LowerEstimate`,
        which has no `upper`, if the suprema came from a search.

    >>> X = jax.random.normal(jax.random.key(0), (400, 25)) / 5
    >>> rad = je.rademacher(jax.random.key(1), je.classes.Linear(je.L2Ball(2.0)), X)
    >>> rad.kind, round(float(rad.value), 2), bool(rad.value < rad.upper(0.05))
    ('unbiased', 0.1, True)
    """
    return _measure(key, function_class, X, y, check_signs(signs), draws, memory, progress)


def gaussian_complexity(
    key: Array,
    function_class: FunctionClass,
    X: Any,
    y: ArrayLike | None = None,
    *,
    draws: int | None = None,
    memory: float | None = None,
    progress: bool = False,
) -> Any:
    """Estimate E sup (1/n) Σ gᵢ f(xᵢ) for independent standard normal gᵢ.

    The arguments and the result are those of `rademacher`. `bounds.gaussian_lower` and
    `bounds.gaussian_upper` relate the two.

    >>> line = je.classes.Linear(je.L2Ball(1.0))
    >>> round(float(je.gaussian_complexity(jax.random.key(0), line, jnp.ones((1, 1))).value), 1)
    0.8
    """
    return _measure(key, function_class, X, y, "gaussian", draws, memory, progress)


def check_signs(signs: str) -> str:
    """Refuse an unknown way of drawing signs."""
    if signs not in ("auto", "hadamard", "independent", "all"):
        raise ValueError(
            f'signs must be "auto", "hadamard", "independent" or "all", but it is {signs!r}.'
        )
    return signs


def as_class(function_class: Any, dtype: DTypeLike) -> FunctionClass:
    """Check a function class and give its numbers the dtype of the data."""
    if not isinstance(function_class, FunctionClass):
        raise ValueError(
            "function_class must be an object from jaxerm.classes, such as Linear(L2Ball(1.0)) or "
            f"Stumps(), but it is {function_class!r}."
        )
    function_class = with_dtype(function_class, dtype)
    require(function_class.requirements())
    return function_class


def _measure(
    key: Array,
    function_class: FunctionClass,
    X: Any,
    y: Any,
    signs: str,
    draws: int | None,
    memory: float | None,
    progress: bool,
) -> Any:
    check_rows(X, y=y)
    key, sparse = as_key(key), getattr(function_class, "_takes_sparse", False)
    X = as_matrix(X, memory=memory) if sparse else as_design(X)
    function_class = as_class(function_class, X.dtype)
    if y is not None:
        y = as_targets(y, X)
        require([finite("y", y)])
    require(function_class.data_requirements(X, y))
    plan = make_plan(function_class, X, signs=signs, draws=draws, memory=memory, progress=progress)
    result: Any
    if progress:
        result = estimate(key, function_class, X, y, plan, progress)
    elif y is not None or (result := estimate_eagerly(key, function_class, X, plan)) is None:
        result = _estimate_at_once(key, function_class, X, y, plan)

    # A bad entry of X makes the value NaN, so X is searched only then, or if the value is unknown.
    if not is_traced(X) and (is_traced(result.value) or np.isnan(np.asarray(result.value))):
        require([finite("X", X)])
    refuse_nan(result.value, function_class)
    return result


def refuse_nan(value: Array, function_class: FunctionClass) -> None:
    """Raise for a concrete NaN that no check of the arguments has explained."""
    if is_traced(value) or not np.isnan(np.asarray(value)):
        return
    name = type(function_class).__name__
    if isinstance(function_class, Kernel):
        cause = "The kernel must be finite and positive semidefinite on these rows."
    elif isinstance(function_class, Parametric) or not type(function_class).__module__.startswith(
        "jaxerm."
    ):
        cause = "The function that defines the class must be finite on these rows."
    else:
        cause = f"The sums overflow {value.dtype}, so rescale X."
    raise ValueError(f"{name} gave a supremum of NaN. {cause}")
