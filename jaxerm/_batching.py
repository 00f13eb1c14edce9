"""Mapping over a batch: in chunks that fit a memory budget, and across devices."""

import contextlib
import functools
import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxerm._arrays import format_bytes
from jaxerm._checks import is_traced

_AXIS = "jaxerm_members"
_CACHE_BYTES = 2**22
"""On a CPU, chunks of about this size stay in cache and beat larger ones."""
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def default_memory() -> int:
    """Return the default working budget in bytes: a third of one device's memory."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"] // 3
    return _host_memory() // 3 // jax.local_device_count()


@functools.cache
def _host_memory() -> int:
    """Return the machine's memory, or the limit of a container if that is less."""
    if not hasattr(os, "sysconf"):
        return 2**33
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def on_one_cpu() -> bool:
    """Tell whether the only device is a CPU."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def budget(memory: float | None, needed: float = 0) -> int:
    """Resolve the `memory` option, refusing a job whose smallest piece needs more."""
    if memory is None:
        memory = default_memory()
    if not isinstance(memory, numbers.Real) or not 0 < memory < math.inf:
        raise ValueError(f"memory must be a positive number of bytes, but it is {memory!r}.")
    if needed > memory:
        raise ValueError(
            f"This job needs {format_bytes(needed)} of working memory for even one member, but "
            f"the budget is {format_bytes(memory)}. Pass memory={math.ceil(needed)} or more, or "
            "use fewer rows or columns."
        )
    return int(memory)


def chunk_length(member_bytes: float, memory: float | None, least: int = 1) -> int:
    """Return how many members to take at once. `map_members` describes the arguments."""
    chunk = budget(memory, member_bytes) // max(int(member_bytes), 1)
    if jax.default_backend() == "cpu":
        return min(chunk, max(int(_CACHE_BYTES // max(member_bytes, 1)), least))
    return chunk


def map_members(
    function: Callable[[Any], Any],
    members: Any,
    *,
    member_bytes: float,
    memory: float | None = None,
    spread: bool = False,
    least: int = 1,
    one_at_a_time: bool = False,
) -> Any:
    """Compute `jax.vmap(function)(members)` in chunks. Call it under `jit`.

    Args:
        function: Maps one member to a pytree. Bind what the members share with
            `jax.tree_util.Partial`: an array that has a mesh cannot be closed over on another.
        members: A pytree whose leaves have the same leading axis.
        member_bytes: The working memory that one member needs.
        memory: The working budget in bytes on each device, or None for the default.
        spread: Whether to divide the members among all devices.
        least: The chunk size below which shared products lose more than the cache gains.
        one_at_a_time: Whether to keep `vmap` away from the function, whatever the budget.
    """
    size = batch_size(members)
    chunk = chunk_length(member_bytes, memory, least)

    def on_one_device(function: Any, share: Any) -> Any:
        return _map_chunks(function, share, 1 if one_at_a_time else chunk)

    mesh = _mesh() if spread else None
    if mesh is None:
        return on_one_device(function, members)
    padded = _pad(members, -size % mesh.size)
    split = PartitionSpec(_AXIS)
    results = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=(PartitionSpec(), split),
        out_specs=split,
        check_vma=False,
    )(function if isinstance(function, Partial) else Partial(function), padded)
    if jax.process_count() > 1:  # Every process must be able to read every result.
        results = lax.with_sharding_constraint(results, NamedSharding(mesh, PartitionSpec()))
    return jax.tree.map(lambda leaf: leaf[:size], results)


def map_marked(function: Callable[[Any], Any], tree: Any, marks: Any, **options: Any) -> Any:
    """Apply `map_members` to the leaves of `tree` that are True in `marks`, sharing the rest."""
    members, merge = split_marked(tree, marks)
    bound = Partial(lambda merge, member: function(merge(member)), merge)
    return map_members(bound, members, **options)


def split_marked(tree: Any, marks: Any) -> tuple[list[Any], Partial]:
    """Return the marked leaves, and a function that rebuilds the tree around others like them."""
    leaves, structure = jax.tree.flatten(tree)
    flagged = list(zip(leaves, jax.tree.leaves(marks), strict=True))

    def merge(shared: list[Any], members: list[Any]) -> Any:
        supplies = iter(shared), iter(members)
        return jax.tree.unflatten(structure, [next(supplies[flag]) for flag in flags])

    flags = [bool(flag) for _, flag in flagged]
    return [a for a, flag in flagged if flag], Partial(
        merge, [a for a, flag in flagged if not flag]
    )


def chunked(
    function: Callable[[Any], Any],
    member_bytes: float,
    memory: int,
    many: Callable[[Any, Any], Any] | None = None,
) -> Callable[[Any], Any]:
    """Make `vmap` of a function stay within a memory budget, at any depth of nesting.

    The innermost `vmap` calls `many(tree, marks)` if it is given. The function must close over no
    traced value, and cannot be differentiated.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    def in_chunks(tree: Any, marks: Any) -> Any:
        return map_marked(function, tree, marks, member_bytes=member_bytes, memory=memory)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], tree: Any) -> tuple[Any, Any]:
        def whole(tree: Any) -> Any:
            return (many or in_chunks)(tree, batched[0])

        results = chunked(whole, min(size * member_bytes, memory), memory)(tree)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def on_all_devices(tree: Any) -> Any:
    """Replicate the arrays that are committed to one device, which would bar spreading."""
    if is_traced(tree) or (mesh := _mesh()) is None or jax.process_count() > 1:
        return tree

    def place(leaf: Any) -> Any:
        pinned = isinstance(leaf, jax.Array) and leaf.committed and len(leaf.devices()) == 1
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec())) if pinned else leaf

    return jax.tree.map(place, tree)


def partitioned(function: Callable[[Any], Any], tree: Any) -> Any:
    """Call a function under `jit`, leaving it to XLA to partition explicitly sharded arrays."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    explicit = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if explicit is None:
        return function(tree)
    with jax.sharding.use_abstract_mesh(explicit):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(tree)


def _mesh() -> Mesh | None:
    """Return a mesh of all devices, unless there is one device or the caller has a mesh."""
    if jax.device_count() == 1 or not jax.sharding.get_abstract_mesh().empty:
        return None
    return Mesh(np.array(jax.devices()), (_AXIS,))


def batch_size(members: Any) -> int:
    """Return the length of the leaves' leading axis."""
    return jax.tree.leaves(members)[0].shape[0]


def take(members: Any, chosen: Any) -> Any:
    """Index the leaves' leading axis."""
    return jax.tree.map(lambda leaf: leaf[chosen], members)


def _pad(members: Any, extra: int) -> Any:
    size = batch_size(members)
    return take(members, jnp.minimum(jnp.arange(size + extra), size - 1)) if extra else members


def _map_chunks(function: Callable[[Any], Any], members: Any, largest: int) -> Any:
    """Map over equal chunks.

    The last chunk overlaps its neighbour. Unlike the remainder of `lax.map`, that compiles the
    function once; unlike padding, it does not copy the members.
    """
    size = batch_size(members)
    if min(size, largest) == 1:
        return lax.map(jax.checkpoint(function), members)
    function = jax.vmap(function)
    if size <= largest:
        return function(members)
    count = math.ceil(size / largest)
    length = math.ceil(size / count)
    starts = np.minimum(np.arange(count) * length, size - length)

    @jax.checkpoint  # Reverse mode then keeps one chunk's intermediates at a time.
    def run(start: jax.Array) -> Any:
        return function(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), members))

    def join(leaf: jax.Array) -> jax.Array:
        whole = leaf[:-1].reshape((count - 1) * length, *leaf.shape[2:])
        return jnp.concatenate([whole, leaf[-1, count * length - size :]])

    return jax.tree.map(join, lax.map(run, starts))
