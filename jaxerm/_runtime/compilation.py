"""Compiling the library's entry points, and keeping the number of compilations down."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from jaxerm._core.checks import is_staged, is_traced
from jaxerm._runtime.machine import machine_of

_SWITCH = "JAXERM_ALWAYS_OPTIMIZE"
_QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jaxlib.version.__version_info__ < (0, 11):  # Later versions have the slower emitters alone.
    _QUICK |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
TINY_CALLS = 256
"""How often a job of milliseconds runs before optimising it has paid."""
_TINY_ENTRIES = 2**17
_CROWDED = 0.5
"""The share of the permitted memory maps at which compiled code is released."""
_FREE_ENTRIES = 2**16
"""Padding that costs too little time to notice."""
_WASTE = 1 / 8
"""The share of a larger job that padding may add."""


class Program:
    """A function under `jax.jit`, in two builds: optimised, and quick to compile.

    The quick build compiles two to five times faster on a CPU and runs about four times slower, so
    it suits a small job until that repeats. The builds may differ in the last digits.
    """

    def __init__(self, function: Callable[..., Any], static: int = 0) -> None:
        """The first `static` arguments are static."""

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            _release_code_if_crowded()
            return function(*arguments)

        jit = functools.partial(jax.jit, traced, static_argnums=tuple(range(static)))
        self.optimised, self._quick = jit(), jit(compiler_options=_QUICK)
        self._static = static

    def __call__(self, *arguments: Any) -> Any:
        return self.optimised(*arguments)

    def build_for(self, arguments: tuple[Any, ...], quick_calls: int) -> Any | None:
        """Return the quick build for the first `quick_calls` calls like this, then the other.

        Returns None if the call is part of a trace, which only the plain `jit` can join.
        """
        static, arrays = arguments[: self._static], arguments[self._static :]
        if is_staged(arrays):
            return None
        leaves, structure = jax.tree.flatten(arrays)
        seen = _record(self, static, structure, tuple(map(jax.typeof, leaves)))
        if not seen.calls:  # An optimiser or a loss may close over tracers, which no leaf shows.
            call = functools.partial(self.optimised, *static)
            seen.traced = is_traced(jax.make_jaxpr(call)(*arrays).consts)
        seen.calls += 1
        quick = seen.calls <= quick_calls and machine_of(arrays).slow_compiler
        # A persistent cache compiles once for all runs, so there only a tiny job is left slow.
        if jax.config.values["jax_compilation_cache_dir"]:
            quick &= quick_calls >= TINY_CALLS
        quick &= not os.environ.get(_SWITCH)
        return None if seen.traced else self._quick if quick else self.optimised

    def sized(self, entries: int, *arguments: Any) -> Any:
        """Call a function that handles this many numbers, quickly built if they are few."""
        build = self.build_for(arguments, TINY_CALLS if entries <= _TINY_ENTRIES else 0)
        return (build or self)(*arguments)


@dataclasses.dataclass
class _Record:
    calls: int = 0
    traced: bool = False


@functools.lru_cache(4096)
def _record(*kind_of_call: Any) -> _Record:
    return _Record()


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
