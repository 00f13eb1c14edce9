"""Calls made outside `jit` that take their batch in parts: under a bar, or on every CPU core."""

import functools
import math
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._batching import batch_size, budget, chunk_length, on_one_cpu, split_marked, take
from jaxerm._checks import is_staged, is_traced

_PROGRESS_PARTS = 16
_MOST_THREADS = 32
"""More would wait for the interpreter's lock, and can overrun OpenBLAS's table of threads."""
_LARGE_MEMBER = 2**26
"""From this many bytes on, a member's own matrix products keep the cores busy."""


def in_parts(function: Callable[[Any], Any], members: Any, *, progress: bool, label: str) -> Any:
    """Call a compiled batch function once, or with `progress` on equal parts under a bar."""
    if not progress:
        return function(members)
    if is_traced(members):
        raise ValueError("progress=True needs a call made outside jit, vmap and grad.")
    from tqdm.auto import tqdm

    size = batch_size(members)
    length = math.ceil(size / _PROGRESS_PARTS)
    parts = []
    with tqdm(total=size, desc=label, disable=jax.process_index() != 0) as bar:
        for start in range(0, size, length):
            chosen = np.minimum(np.arange(start, start + length), size - 1)
            parts.append(jax.block_until_ready(function(take(members, chosen))))
            bar.update(min(length, size - start))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:size], *parts)


def on_all_cores(
    function: Callable[..., Any],
    tree: Any,
    flags: tuple[bool, ...],
    *,
    static: tuple[Hashable, ...],
    member_bytes: float,
    memory: float | None,
    shared_bytes: float = 0,
) -> Any:
    """Compute `function(tree, *static)`, whose members lie along the flagged leaves.

    XLA runs a chain of small operations on one core. So on one CPU device, and outside every
    transformation, the chunks go to threads instead. Each thread needs `shared_bytes` besides.
    """
    size = batch_size(split_marked(tree, flags)[0])
    count = math.ceil(size / chunk_length(member_bytes, memory))
    length = math.ceil(size / count)
    affordable = int(budget(memory) // (length * member_bytes + shared_bytes))
    threads = min(_cores(), _MOST_THREADS, count, affordable)
    if not on_one_cpu() or threads < 2 or member_bytes > _LARGE_MEMBER or is_staged(tree):
        return function(tree, *static)

    starts = np.minimum(np.arange(count) * length, size - length).astype(np.int32)
    fixed, tree = (function, static, flags, length), jax.device_put(tree)
    # An optimiser or a loss may close over traced numbers, which no leaf shows.
    if is_traced(jax.make_jaxpr(functools.partial(_part, *fixed))(tree, starts[0]).consts):
        return function(tree, *static)
    # Compiled here, since other threads do not see settings such as `jax.enable_x64`.
    run = _part.lower(*fixed, tree, starts[0]).compile()
    with ThreadPoolExecutor(threads) as pool:
        parts = list(pool.map(lambda start: jax.device_get(run(tree, start)), starts))

    def join(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate([*leaves[:-1], leaves[-1][count * length - size :]])

    return jax.device_put(jax.tree.map(join, *parts))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _part(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    flags: tuple[bool, ...],
    length: int,
    tree: Any,
    start: Array,
) -> Any:
    members, merge = split_marked(tree, flags)
    return function(merge([lax.dynamic_slice_in_dim(a, start, length) for a in members]), *static)


def _cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
