"""Mapping over a batch in chunks, inside one compiled program."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxerm._core.checks import namespace
from jaxerm._core.namespace import in_numpy
from jaxerm._runtime.devices import across_devices, mesh_for
from jaxerm._runtime.formula import eagerly
from jaxerm._runtime.machine import Machine, machine_of


def batch_size(members: Any) -> int:
    """Return the length of the leaves' leading axis."""
    return jax.tree.leaves(members)[0].shape[0]


def take(members: Any, chosen: Any) -> Any:
    """Index the leaves' leading axis."""
    return eagerly(lambda tree, at: jax.tree.map(lambda leaf: leaf[at], tree), members, chosen)


def equal_parts(size: int, longest: int) -> tuple[np.ndarray, int]:
    """Cover a range by the fewest parts of one length; return their starts and that length.

    The last part overlaps its neighbour. Unlike a remainder, that needs one compilation; unlike
    padding, it copies nothing.
    """
    count = math.ceil(size / longest)
    length = math.ceil(size / count)
    return np.minimum(np.arange(count) * length, size - length).astype(np.int32), length


def join_parts(parts: Any, size: int) -> Any:
    """Undo `equal_parts`, on a NumPy or JAX array whose first two axes are the parts and theirs."""
    count, length, *rest = parts.shape
    if count * length == size:
        return parts.reshape(size, *rest)
    whole = parts[:-1].reshape((count - 1) * length, *rest)
    return parts.__array_namespace__().concat([whole, parts[-1, count * length - size :]])


def map_chunks(
    function: Callable[[Any], Any], members: Any, chunk: int, spread: Machine | None = None
) -> Any:
    """Compute `jax.vmap(function)(members)`, `chunk` members at a time. Call it under `jit`.

    NumPy has no `vmap`, so there the function gets a whole chunk, and must broadcast over it.

    Args:
        function: Maps one member to a pytree. Bind what the members share with
            `jax.tree_util.Partial`: an array that has a mesh cannot be closed over on another.
        members: A pytree whose leaves have the same leading axis.
        chunk: The most members that a device takes at once. With 1 there is no `vmap`.
        spread: The machine among whose devices to divide the members, if any.
    """
    if in_numpy():
        return map_parts(function, members, chunk, staged=False)
    size = batch_size(members)
    if spread is not None and (mesh := mesh_for(spread)) is not None:
        if extra := -size % mesh.size:
            members = take(members, jnp.minimum(jnp.arange(size + extra), size - 1))
        mapping = functools.partial(map_chunks, chunk=chunk)
        return take(across_devices(mesh, mapping, function, members), slice(size))
    if min(size, chunk) == 1:
        return lax.map(jax.checkpoint(function), members)
    return map_parts(jax.vmap(function), members, chunk)


def map_parts(
    function: Callable[[Any], Any], members: Any, longest: int, staged: bool = True
) -> Any:
    """Apply a function of a batch to equal parts of one: in a compiled loop or on the host."""
    size = batch_size(members)
    if size <= longest:
        return function(members)
    starts, length = equal_parts(size, longest)
    if not staged:
        parts = [function(take(members, slice(start, start + length))) for start in starts]
        xp = namespace(parts)
        return jax.tree.map(lambda *each: join_parts(xp.stack(each), size), *parts)

    @jax.checkpoint  # Reverse mode then keeps one part's intermediates at a time.
    def run(start: jax.Array) -> Any:
        return function(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), members))

    return jax.tree.map(lambda leaf: join_parts(leaf, size), lax.map(run, starts))


def map_members(
    function: Callable[[Any], Any],
    members: Any,
    *,
    member_bytes: float,
    memory: float | None = None,
    spread: bool = False,
) -> Any:
    """Apply `map_chunks` with the chunks that suit members of this size, within a budget."""
    machine = machine_of()
    chunk = machine.chunk_length(member_bytes, memory)
    return map_chunks(function, members, chunk, machine if spread else None)


def map_marked(
    function: Callable[[Any], Any], tree: Any, marks: Any, chunk: int, spread: Machine | None = None
) -> Any:
    """Apply `map_chunks` to the leaves of `tree` that are True in `marks`, sharing the rest."""
    members, merge = split_marked(tree, marks)
    bound = Partial(lambda merge, member: function(merge(member)), merge)
    return map_chunks(bound, members, chunk, spread)


def split_marked(tree: Any, marks: Any) -> tuple[list[Any], Partial]:
    """Return the marked leaves, and a function that rebuilds the tree around others like them."""
    leaves, structure = jax.tree.flatten(tree)
    flags = [bool(flag) for flag in jax.tree.leaves(marks)]
    flagged = list(zip(leaves, flags, strict=True))

    def merge(shared: list[Any], members: list[Any]) -> Any:
        supplies = iter(shared), iter(members)
        return jax.tree.unflatten(structure, [next(supplies[flag]) for flag in flags])

    shared = [leaf for leaf, flag in flagged if not flag]
    return [leaf for leaf, flag in flagged if flag], Partial(merge, shared)


def with_chunked_vmap(
    function: Callable[[Any], Any], chunk: int, many: Callable[[Any, Any], Any] | None = None
) -> Callable[[Any], Any]:
    """Make `vmap` of a function take `chunk` members at a time, at any depth of nesting.

    The innermost `vmap` calls `many(tree, marks)` if it is given. The function must close over no
    traced value, and cannot be differentiated.
    """
    wrapped = jax.custom_batching.custom_vmap(function)
    many = many or functools.partial(map_marked, function, chunk=chunk)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], tree: Any) -> tuple[Any, Any]:
        whole = with_chunked_vmap(lambda tree: many(tree, batched[0]), max(chunk // size, 1))
        results = whole(tree)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
