"""Running one compiled program on several CPU cores at once.

XLA runs a chain of small operations on one core, and the independent loops of a program in turn.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxerm._core.checks import is_traced


def map_calls(
    program: Any, static: tuple[Any, ...], shared: Any, items: Sequence[Any], threads: int
) -> list[Any]:
    """Return `program(*static, shared, item)` for each item, on the host unless it is traced."""
    call = functools.partial(program, *static)
    shared = jax.device_put(shared) if threads > 1 else shared
    # An optimiser or a loss may close over traced numbers, which no leaf shows.
    if threads < 2 or is_traced(jax.make_jaxpr(call)(shared, items[0]).consts):
        parts = [call(shared, item) for item in items]
        return parts if is_traced(parts) else jax.device_get(parts)
    # Compiled here, since other threads do not see settings such as `jax.enable_x64`.
    compiled = program.lower(*static, shared, items[0]).compile()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda item: jax.device_get(compiled(shared, item)), items))
