"""The CPU kernels: C++ in `src`, and the binding that calls it."""

from jaxerm._native.binding import Arrays, Kind, hadamard, run, stage
from jaxerm._native.interface import LOSSES, Input, Settings
from jaxerm._native.library import Kernels, kernels

__all__ = [
    "LOSSES",
    "Arrays",
    "Input",
    "Kernels",
    "Kind",
    "Settings",
    "hadamard",
    "kernels",
    "run",
    "stage",
]
