"""Small numerical building blocks: exact products, safe norms, loops and bisection."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

State = TypeVar("State")


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """Multiply at full precision: the default is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def computed(values: Array) -> Array:
    """Return the values, but keep a CPU's reductions from working them out again for themselves.

    The library that XLA hands reductions to takes in the arithmetic before them, and runs it one
    operation at a time, after any broadcast. A rounding that changes nothing stops it.
    """
    kind = jnp.finfo(values.dtype)
    return lax.reduce_precision(values, kind.nexp, kind.nmant)


def as_float(value: ArrayLike) -> Array:
    """Convert to an array, promoting integers and booleans to the default float."""
    return jnp.asarray(value, jnp.result_type(jnp.asarray(value), float))


def epsilon(like: Array) -> float:
    """Return the spacing of floats at 1 in the dtype of `like`."""
    return float(jnp.finfo(like.dtype).eps)


def divide(a: ArrayLike, b: ArrayLike, otherwise: ArrayLike = 0.0) -> Array:
    """Return a/b, or `otherwise` where b is zero, with finite gradients."""
    return jnp.where(b == 0, otherwise, a / jnp.where(b == 0, 1, b))


def times(factor: ArrayLike, value: ArrayLike) -> Array:
    """Multiply with the convention inf * 0 = 0."""
    return jnp.where(jnp.isinf(factor) & (value == 0), 0, factor) * value


def safe_sqrt(value: ArrayLike) -> Array:
    """Take a square root whose derivative at 0 is 0, not infinite."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def norm(v: Array, p: float = 2, axis: int = -1) -> Array:
    """Compute the lp norm along an axis, without overflow and with gradient 0 at 0."""
    size = jnp.sign(v) * v
    if p == 1:
        return size.sum(axis)
    largest = size.max(axis, keepdims=True)
    if p == jnp.inf:
        return largest.squeeze(axis)
    unit = lax.stop_gradient(jnp.where(largest == 0, 1, largest))
    if p == 2:
        return unit.squeeze(axis) * safe_sqrt(jnp.square(v / unit).sum(axis))
    total = jnp.where(v == 0, 0, jnp.where(v == 0, 1, size / unit) ** p).sum(axis)
    return unit.squeeze(axis) * jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / p))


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


def select(condition: ArrayLike, chosen: State, otherwise: State) -> State:
    """Apply `jnp.where` across two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def vary_together(tree: State, *others: Any) -> State:
    """Inside `shard_map`, mark each leaf as varying over every axis that any argument does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def axes(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda a: lax.pcast(a, tuple(every - axes(a)), to="varying"), tree)


@jax.custom_batching.custom_vmap
def _batched_together(state: Any) -> Any:
    return state


@_batched_together.def_vmap
def _batch_all(size: int, batched: list[Any], state: Any) -> tuple[Any, Any]:
    def widen(leaf: Array, has_axis: bool) -> Array:
        return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

    return jax.tree.map(widen, state, batched[0]), jax.tree.map(lambda _: True, state)


def loop(going: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    """Run `lax.while_loop`, on a state that may start with constants inside `shard_map`."""
    # `vmap` traces the body again until it knows what is batched. It is quicker if all is from the
    # start, and `jit` lets it reuse its work, here and in `when_any`.
    return lax.while_loop(going, jax.jit(step), _batched_together(vary_together(state)))


@jax.custom_batching.custom_vmap
def any_member(condition: Array) -> Array:
    """Return the condition, or under `vmap` one unbatched answer: whether it holds anywhere."""
    return condition


@any_member.def_vmap
def _any_in_batch(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return any_member(condition.any()), False


def when_any(condition: Array, change: Callable[[State], State], state: State) -> State:
    """Apply `change` to every member of a batch if `condition` holds for any, and else to none.

    With a batched condition, `lax.cond` would always run both branches, and copy their shared
    operands for each member.
    """
    return lax.cond(
        any_member(condition), jax.jit(change), lambda old: old, vary_together(state, condition)
    )


def only_if(condition: Array, change: Callable[[State], State], state: State) -> State:
    """Apply `change` where `condition` holds, skipping the work if no member needs it."""
    return when_any(condition, lambda old: select(condition, change(old), old), state)


def bisect(is_past: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Find elementwise where a monotone test turns true, returning the bracket's upper end."""
    low, high = jnp.broadcast_arrays(low, high)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        past = is_past(middle)
        return jnp.where(past, ends[0], middle), jnp.where(past, middle, ends[1])

    halvings = jnp.finfo(high.dtype).nmant + 8
    return lax.stop_gradient(lax.fori_loop(0, halvings, halve, vary_together((low, high)))[1])


def falling_root(function: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Find where a falling function reaches zero, with the root's first derivative attached."""
    root = bisect(lambda t: lax.stop_gradient(function(t)) <= 0, *lax.stop_gradient((low, high)))
    value, slope = jax.jvp(function, (root,), (jnp.ones_like(root),))
    return root - divide(value - lax.stop_gradient(value), lax.stop_gradient(slope))
