"""Compiling the library's entry points, and keeping the number of compilations down."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_CROWDED = 0.5
"""The share of the permitted memory maps at which compiled code is released."""
_FREE_ENTRIES = 2**16
"""Padding that costs too little time to notice."""
_WASTE = 1 / 8
"""The share of a larger job that padding may add."""


def program(function: Callable[..., Any], static: int = 0) -> Any:
    """Apply `jax.jit` with the first `static` arguments static, making room for each new shape."""

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        _release_code_if_crowded()
        return function(*arguments)

    return jax.jit(traced, static_argnums=tuple(range(static)))


def _release_code_if_crowded() -> None:
    """Drop JAX's compiled code before Linux refuses LLVM a memory map, which aborts the process.

    Each kernel takes a few maps, and JAX keeps thousands of programs.
    """
    with contextlib.suppress(OSError):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > _CROWDED * limit:
            jax.clear_caches()


def round_up(size: int, entries_each: int) -> int:
    """Round the length of an axis up to one of a few, so that nearby lengths share a compilation.

    `entries_each` is how many numbers the job touches for each step along the axis.
    """
    spare = max(_FREE_ENTRIES // entries_each, int(size * _WASTE), 1)
    step = min(1 << (spare.bit_length() - 1), 1 << (size - 1).bit_length())
    return -(-size // step) * step
