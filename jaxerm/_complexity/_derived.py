"""Quantities built from several estimates: the mean over samples, and the local fixed point."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxerm import bounds
from jaxerm._complexity._average import estimate
from jaxerm._complexity._empirical import as_class, check_signs, refuse_nan
from jaxerm._complexity._plan import Plan, as_size, make_plan
from jaxerm._complexity._results import ExpectedComplexity, FixedPoint
from jaxerm._core.arithmetic import mean_and_stderr
from jaxerm._core.checks import as_design, as_key, as_shaped, finite, is_traced, require, within
from jaxerm._core.control import vary_together
from jaxerm._core.module import Module, static
from jaxerm._core.pathwise import refuse_derivative_through_jumps
from jaxerm._runtime.chunks import map_members
from jaxerm._runtime.machine import agree_on_memory, machine_of, refuse_oversized
from jaxerm._runtime.progress import in_parts
from jaxerm.classes import FunctionClass, Local
from jaxerm.classes._local import second_moments

_DRAWS_PER_SAMPLE = 128
_KEPT_BYTES = 24
"""What the key and the result of each replicate take."""
_NEWTON_STEPS = 7


class _Sampler(Module):
    """Stands for a distribution that is not a pytree."""

    sample: Any = static()


def expected_rademacher(
    key: Array,
    function_class: FunctionClass,
    distribution: Any,
    n: int,
    *,
    replicates: int = 64,
    draws: int | None = None,
    signs: str = "auto",
    memory: float | None = None,
    progress: bool = False,
) -> ExpectedComplexity:
    """Estimate Radₙ, the mean of the empirical complexity over samples of n points.

    This is the complexity of Bach (2020), section 4.5. Samples are drawn chunk by chunk, so they
    are never all held, and are spread over all devices.

    Args:
        key: A JAX random key.
        function_class: An object from `jaxerm.classes`.
        distribution: Any object whose `sample(key, n)` is a JAX function that returns (X, y).
        n: The number of points in a sample.
        replicates: The number of samples.
        draws: The number of sign vectors on each; by default at most 128.
        signs, memory, progress: As for `rademacher`.

    >>> class Constant:
    ...     def sample(self, key, n):
    ...         return jnp.ones((n, 1)), None
    >>> line = je.classes.Linear(je.L2Ball(1.0))
    >>> float(je.expected_rademacher(jax.random.key(0), line, Constant(), 2).value)
    0.5
    """
    key, n, replicates = as_key(key), as_size("n", n), as_size("replicates", replicates)
    refuse_oversized(
        f"An estimate from {replicates:,} replicates", replicates * _KEPT_BYTES, "Use fewer."
    )
    if not callable(sample := getattr(distribution, "sample", None)):
        raise ValueError(
            f"distribution must have a method sample(key, n), unlike {distribution!r}."
        )
    if hasattr(distribution, "_for_sampling"):  # A `Distribution`, from the layer above.
        distribution = distribution._for_sampling()
    elif isinstance(distribution, Module):
        require(distribution.requirements())
    else:  # A new function at each call, since the object may have changed since the last.
        distribution = _Sampler(lambda key, n: sample(key, n))
    X, _ = jax.eval_shape(functools.partial(_sample, n=n), key, distribution)
    function_class = as_class(function_class, X.dtype)
    refuse_derivative_through_jumps(
        lambda key: function_class._seen(*_sample(key, distribution, n)),
        f"the distribution, as {type(function_class).__name__} uses them,",
        "Take finite differences.",
    )
    if draws is None and signs != "all":
        draws = min(function_class.default_draws, _DRAWS_PER_SAMPLE)
    sample_bytes = 3 * X.size * X.dtype.itemsize
    refuse_oversized(f"A sample of {n:,} rows", sample_bytes, "Use a smaller n.")
    agree_on_memory()
    memory = machine_of().budget(memory, 2 * sample_bytes)
    plan = make_plan(
        function_class, X, signs=check_signs(signs), draws=draws, memory=memory // 2, spread=False
    )
    keys = jax.random.split(key, replicates)
    by_sample = in_parts(
        lambda keys: _on_samples(keys, function_class, distribution, n, plan, sample_bytes, memory),
        keys,
        progress=progress,
        label="samples",
    )
    value, stderr = mean_and_stderr(by_sample)
    if not is_traced(value) and jnp.isnan(value):
        # A sample that is at fault gives the better message.
        for_data = jax.random.split(keys[jnp.isnan(by_sample).argmax()])[0]
        X, y = _sample(for_data, distribution, n)
        require(
            [finite("the X of a sample", X), finite("the y of a sample", 0 if y is None else y)]
        )
        require(function_class.data_requirements(X, y))
    refuse_nan(value, function_class)
    kind = "unbiased" if function_class.exact else "lower"
    return ExpectedComplexity(value, stderr, kind, plan.draws, plan.signs, by_sample)


def _sample(key: Array, distribution: Any, n: int) -> tuple[Array, Any]:
    X, y = distribution.sample(key, n)
    X = as_design(X, "the X of a sample")
    if len(X) != n:
        raise ValueError(f"distribution.sample(key, {n}) gave an X of shape {X.shape}.")
    return X, None if y is None else as_shaped(y, "the y of a sample", (n,), X.dtype)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _on_samples(
    keys: Array,
    function_class: FunctionClass,
    distribution: Any,
    n: int,
    plan: Plan,
    sample_bytes: int,
    memory: int,
) -> Array:
    def on_one(key: Array) -> Array:
        for_data, for_signs = jax.random.split(key)
        return estimate(for_signs, function_class, *_sample(for_data, distribution, n), plan).value

    member_bytes = sample_bytes + plan.block_bytes
    return map_members(on_one, keys, member_bytes=member_bytes, memory=memory, spread=True)


def local_fixed_point(
    key: Array,
    X: ArrayLike,
    radius: ArrayLike,
    *,
    factor: ArrayLike = 1.0,
    draws: int | None = None,
    memory: float | None = None,
) -> FixedPoint:
    """Solve r = factor * Rad(`classes.Local`(radius, r)) for r > 0, with one set of sign vectors.

    The solution is of order d/n when the radius is large, and of order 1/√n when it binds. It is
    a diagnostic of the attainable rate, and not a bound on a risk. It has first derivatives only.

    >>> round(float(je.local_fixed_point(jax.random.key(0), jnp.eye(3), 100.0).value), 9)
    1.0
    """
    key, X = as_key(key), as_design(X)
    radius, factor = (
        as_shaped(a, name, (), X.dtype) for name, a in {"radius": radius, "factor": factor}.items()
    )
    require([within("radius", radius, 0), within("factor", factor, 0, ends="()")])
    if not is_traced(X):
        require([finite("X", X)])
    plan = make_plan(Local(radius, radius), X, signs="auto", draws=draws, memory=memory)
    return _fixed_point(key, X, radius, factor, plan)


@functools.partial(jax.jit, static_argnames="plan")
def _fixed_point(key: Array, X: Array, radius: Array, factor: Array, plan: Plan) -> FixedPoint:
    eigenvalues = second_moments(jnp.where(jnp.isfinite(X), X, 0))
    bound = bounds.local_fixed_point(eigenvalues=eigenvalues, D=radius, n=len(X), factor=factor)

    def image(r: Array, X: Array, radius: Array, factor: Array) -> tuple[Array, Array]:
        found = estimate(key, Local(radius, r), X, None, plan)
        return factor * found.value, factor * found.stderr

    frozen = lax.stop_gradient((X, radius, factor))

    # The image is concave in r, so Newton's method falls to the solution from the bound. Its slope
    # is at most 1/2 from there on; the cap guards the rare estimate that starts above the bound.
    def newton(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        r = state[0]
        value, slope = jax.jvp(lambda r: image(r, *frozen)[0], (r,), (jnp.ones_like(r),))
        slope = jnp.minimum(slope, 0.5)
        return (value - slope * r) / (1 - slope), slope

    start = lax.stop_gradient(bound)
    r, slope = lax.fori_loop(0, _NEWTON_STEPS, newton, vary_together((start, start)))
    value, stderr = image(r, X, radius, factor)
    value = (value - slope * r) / (1 - slope)
    return FixedPoint(value, stderr / (1 - slope), jnp.where(jnp.isnan(value), jnp.nan, bound))
