"""Finding the build of the kernels that suits this processor."""

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

from jaxerm._native.interface import VERSION

INSTRUCTION_SETS = "baseline", "avx2", "avx512"
"""In rising order, as `jaxerm_instruction_level` numbers them. Each has a library of its own."""


class Kernels(NamedTuple):
    instruction_set: str
    library: ctypes.CDLL


def kernels() -> Kernels | None:
    """Load the fastest build that runs here, up to JAXERM_KERNELS. None if there is no build."""
    return _best(os.environ.get("JAXERM_KERNELS") or INSTRUCTION_SETS[-1])


@functools.cache
def _best(highest: str) -> Kernels | None:
    if highest not in INSTRUCTION_SETS:
        raise ValueError(
            f"JAXERM_KERNELS must be one of {', '.join(INSTRUCTION_SETS)}, but it is {highest!r}."
        )
    if (baseline := _load(INSTRUCTION_SETS[0])) is None:
        return None
    level = min(baseline.library.jaxerm_instruction_level(), INSTRUCTION_SETS.index(highest))
    return next(filter(None, map(_load, INSTRUCTION_SETS[level::-1])))


def _load(instruction_set: str) -> Kernels | None:
    for path in Path(__file__).parent.glob(f"kernels_{instruction_set}.*so"):
        library = ctypes.CDLL(str(path))
        if library.jaxerm_interface_version() == VERSION:
            return Kernels(instruction_set, library)
    return None
