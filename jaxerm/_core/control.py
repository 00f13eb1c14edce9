"""Loops and conditions that stay cheap under `vmap` and valid inside `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

State = TypeVar("State")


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
        return leaf if has_axis else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)))

    return jax.tree.map(widen, state, batched[0]), jax.tree.map(lambda _: True, state)


def loop(going: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    """Run `lax.while_loop`, on a state that may start with constants inside `shard_map`."""

    def body(old: State) -> State:
        return vary_together(step(old), old)

    # `vmap` traces the body again until it knows what is batched. It is quicker if all is from the
    # start, and `jit` lets it reuse its work, here and in `when_any`.
    return lax.while_loop(going, jax.jit(body), _batched_together(vary_together(state)))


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
