"""The mean supremum over the draws, block by block. Arguments are already checked and converted."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._complexity._plan import SIGNS, Plan, make_plan
from jaxerm._complexity._results import Complexity, LowerEstimate
from jaxerm._core.arithmetic import norm, times
from jaxerm._core.checks import finite, require
from jaxerm._core.namespace import xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._runtime.chunks import map_chunks
from jaxerm._runtime.progress import in_parts
from jaxerm.classes import Extent, FunctionClass, SupportClass
from jaxerm.classes._signs import Mixed, Signs


class Moments(NamedTuple):
    """A summary of each block, so that the suprema themselves are never all held."""

    draws: Array
    mean: Array
    """One column for each restart; a single one for exact suprema."""
    scatter: Array
    """The norm of the deviations from the last column of the mean."""


def estimate(
    key: Array,
    function_class: FunctionClass,
    X: Array,
    y: Any,
    plan: Plan,
    progress: bool = False,
) -> Complexity | LowerEstimate:
    """Estimate the complexity. Bad numbers in the class or the data give NaN."""
    moments = in_parts(
        lambda blocks: _moments(key, function_class, X, y, blocks, plan),
        jnp.arange(-(-plan.draws // plan.block), dtype=jnp.uint32),
        progress=progress,
        label=f"blocks of {plan.block} draws",
    )
    return _summarize(key, function_class, X, y, moments, plan)


def _screen(
    function_class: FunctionClass, X: Array, y: Any
) -> tuple[Any, FunctionClass, Array, Any]:
    """Flag bad input and replace it, so that no NaN reaches the gradient of what members share."""
    sound = require(function_class.requirements())
    fitting = require(function_class.data_requirements(X, y))
    valid = sound & fitting
    function_class = function_class.map_numbers(lambda number: jnp.where(sound, number, 0.5))
    if not isinstance(function_class, SupportClass):  # These find bad entries in their sums.
        valid &= require([finite("X", X)])
        X = jax.tree.map(lambda part: jnp.where(jnp.isfinite(part), part, 0), X)
    if y is not None:
        y_valid = jnp.isfinite(y).all() & fitting
        valid, y = valid & y_valid, jnp.where(y_valid, y, 1)
    return valid, function_class, X, y


@functools.partial(jax.jit, static_argnames="plan")
def _moments(
    key: Array, function_class: FunctionClass, X: Array, y: Any, blocks: Array, plan: Plan
) -> Moments:
    valid, function_class, X, y = _screen(function_class, X, y)
    prepared = function_class._prepare(X, y)
    draw: Callable[..., Signs] = SIGNS[plan.signs]
    if plan.heavy is not None:
        frozen, sample = lax.stop_gradient((function_class, prepared))
        draw = functools.partial(Mixed, heavy=frozen._heavy_rows(sample, plan.heavy, plan.draws))

    def summarize_block(block: Array) -> Moments:
        length = len(X) * function_class._signs_per_row
        signs = draw(key, block * plan.block, plan.block, length, X.dtype, plan.cores)
        suprema = function_class._suprema(signs, prepared).astype(X.dtype) / len(X)
        suprema = jnp.where(valid, suprema.reshape(plan.block, -1), jnp.nan)
        return block_moments(suprema, signs.numbers() < jnp.uint32(plan.draws))

    # A block is a batch already, and a batched scatter would copy X.
    return map_chunks(summarize_block, blocks, 1, plan.spread)


def block_moments(suprema: Array, wanted: Any) -> Moments:
    """Summarise the `wanted` rows of a block, which has a column for each restart."""
    count = wanted.sum(dtype=jnp.int32).astype(suprema.dtype)
    mean = xp.where(wanted[:, None], suprema, 0).sum(0) / count
    return Moments(count, mean, norm(_deviations(suprema[:, -1], mean[-1], wanted)))


def _deviations(values: Array, mean: Array, wanted: Any = True) -> Array:
    """Subtract the mean; an infinite complexity has no sampling error."""
    return xp.where(wanted & ~xp.isinf(mean), values - mean, 0)


@functools.partial(jax.jit, static_argnames="plan")
def _summarize(
    key: Array, function_class: FunctionClass, X: Array, y: Any, moments: Moments, plan: Plan
) -> Complexity | LowerEstimate:
    source = total((function_class, X, y))
    _, function_class, X, y = _screen(function_class, X, y)
    means, value, stderr = mean_and_stderr(moments, plan, source)
    if not function_class.exact:
        above = _contraction(key, function_class, X, y, plan)
        above = jax.tree.map(lambda leaf: jnp.where(jnp.isnan(value), jnp.nan, leaf), above)
        return LowerEstimate(value, stderr, "lower", plan.draws, plan.signs, means, above)
    extent = function_class.extent(X, y)
    return as_complexity(value, stderr, extent, len(X), plan, function_class.symmetric)


def mean_and_stderr(moments: Moments, plan: Plan, source: Any) -> tuple[Array, Array, Array]:
    """Return the mean after each restart, the last of those, and its standard error."""
    means = (moments.draws[:, None] / float(plan.draws) * moments.mean).sum(0)
    value = nan_unless(~xp.isnan(means[-1]), means[-1], source)
    between = xp.sqrt(moments.draws) * _deviations(moments.mean[:, -1], value)
    scatter = norm(xp.concatenate([moments.scatter, between]))
    if plan.signs == "all" or plan.draws == 1:
        stderr = xp.where(xp.isnan(value), value, 0 if plan.signs == "all" else xp.inf)
    else:
        stderr = scatter / math.sqrt(plan.draws * (plan.draws - 1))
    return means, value, stderr


def as_complexity(
    value: Array, stderr: Array, extent: Extent, n: int, plan: Plan, symmetric: bool
) -> Complexity:
    """Make the result for exact suprema."""
    kind = "exact" if plan.signs == "all" else "unbiased"
    sizes = {
        name: xp.where(xp.isnan(value), xp.nan, xp.asarray(size, value.dtype) / n)
        for name, size in extent._asdict().items()
    }
    return Complexity(value, stderr, kind, plan.draws, plan.signs, **sizes, symmetric=symmetric)


def _contraction(key: Array, function_class: FunctionClass, X: Array, y: Any, plan: Plan) -> Any:
    if (contraction := function_class._contraction(X, y)) is None:
        return None
    lipschitz, predictors = contraction
    signs = "gaussian" if plan.signs == "gaussian" else "auto"
    draws = max(plan.draws, predictors.default_draws if signs == "auto" else 256)
    plan = make_plan(
        predictors, X, signs=signs, draws=draws, memory=plan.memory, spread=plan.spread is not None
    )

    def scaled(leaf: Array) -> Array:
        unknown = jnp.isinf(leaf)  # Kept out of the product, whose gradient would be NaN.
        return jnp.where(unknown, leaf, times(lipschitz, jnp.where(unknown, 0, leaf)))

    return jax.tree.map(scaled, estimate(key, predictors, X, None, plan))
