"""Compiling the library's entry points."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import jax
import jaxlib.version

from jaxerm._core.checks import is_staged
from jaxerm._runtime.machine import machine_of

CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
"""With these a CPU compiles our programs in half the time, and runs them as fast."""
if jaxlib.version.__version_info__ < (0, 11):  # Later versions have the slower emitters alone.
    CPU_OPTIONS |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
_CROWDED = 0.5
"""The share of the permitted memory maps at which compiled code is released."""


class Program:
    """A function under `jax.jit`, with `CPU_OPTIONS` where it is a whole program for a CPU."""

    _options: ClassVar[dict[str, Any]] = {}

    def __init__(self, function: Callable[..., Any], static: int = 0) -> None:
        """The first `static` arguments are static."""

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            _CODE.release_if_crowded()
            return function(*arguments)

        jit = functools.partial(jax.jit, traced, static_argnums=tuple(range(static)))
        self._plain, self._for_cpu = jit(), jit(compiler_options=CPU_OPTIONS | self._options)
        self._static = static

    def __call__(self, *arguments: Any) -> Any:
        arrays = arguments[self._static :]
        is_for_cpu = not is_staged(arrays) and machine_of(arrays).platform == "cpu"
        return (self._for_cpu if is_for_cpu else self._plain)(*arguments)


class Unoptimised(Program):
    """A program that does too little arithmetic for a CPU's optimiser to repay its own time."""

    _options: ClassVar[dict[str, Any]] = {"xla_backend_optimization_level": 0}


class _CompiledCode:
    """Drops JAX's compiled code before Linux refuses LLVM a memory map, which aborts the process.

    Each kernel takes a few maps, and JAX keeps thousands of programs. The application's own maps
    cannot be released, so the threshold is a share of the room that they leave.
    """

    def __init__(self) -> None:
        self._others: int | None = None

    def release_if_crowded(self) -> None:
        with contextlib.suppress(OSError):
            limit, maps = int(Path("/proc/sys/vm/max_map_count").read_text()), _memory_maps()
            self._others = min(maps, self._others or maps)
            if maps - self._others > _CROWDED * (limit - self._others):
                jax.clear_caches()
                self._others = _memory_maps()


def _memory_maps() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


_CODE = _CompiledCode()
