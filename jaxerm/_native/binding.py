"""Calling the kernels: directly on NumPy arrays, or from a compiled program through XLA's FFI.

Both take the inputs and the types of the results by name. Every array has the same number of batch
axes, and then two of its own.
"""

import ctypes
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxerm._native.interface import INPUTS, INTEGERS, MOST_AXES, RESULTS, Error, Settings
from jaxerm._native.library import Kernels

Arrays = dict[str, Any]

_Index = ctypes.c_int64
_INTEGERS, _FLOATS = (np.dtype("i4"), np.dtype("i8")), (np.dtype("f4"), np.dtype("f8"))
_BRIEF_WORK = 2**22
"""A batch whose Gram matrices take no more products ends too soon for anyone to interrupt it."""


class Kind(NamedTuple):
    """The type of a result."""

    shape: tuple[int, ...]
    dtype: np.dtype


class _Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("is_double", _Index),
        ("rank", _Index),
        ("shape", _Index * MOST_AXES),
    )


def run(kernels: Kernels, settings: Settings, inputs: Arrays, results: Arrays) -> Arrays:
    """Run on the caller's own buffers. Ctrl-C stops it after the pass over X that is under way."""
    found = {name: np.empty(kind.shape, kind.dtype) for name, kind in results.items()}
    arrays = {
        name: np.require(array, requirements=["C", "A"]) for name, array in inputs.items()
    } | found
    absent = _Array(rank=arrays["X"].ndim)
    described = [
        _described(arrays[name], name in INTEGERS) if name in arrays else absent
        for name in INPUTS + RESULTS
    ]
    numbers, interrupted = (_Index * len(settings))(*settings), _Index(0)
    arguments: Any = (_Array * len(described))(*described), numbers, interrupted

    def call(_alive: Arrays = arrays) -> int:  # The arrays must outlive the call.
        return kernels.library.jaxerm_run(*map(ctypes.byref, arguments))

    main, n, d = threading.main_thread(), arrays["X"].shape[-2], settings.features
    gets_signals = threading.current_thread() is main and main.is_alive()
    members = math.prod(next(iter(found.values())).shape[:-2])
    if not gets_signals or members * max(n, d) * (settings.outputs * d) ** 2 <= _BRIEF_WORK:
        error = call()
    else:  # Python handles a signal only in the main thread, and only while that runs Python.
        with ThreadPoolExecutor(1) as pool:
            try:
                error = pool.submit(call).result()
            finally:
                interrupted.value = 1
    _check(error, f"fit {members:,} problems of shape {n, d}")
    return found


class _HadamardCall(ctypes.Structure):
    _fields_ = ("arrays", _Array * 4), ("first", _Index), ("parts", _Index)


def hadamard(
    kernels: Kernels, X: np.ndarray, codes: np.ndarray, first: int, size: int, threads: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return Xᵀσ for a block of the draws of src/hadamard.h, as a (size, d) array.

    Also return each column's sum of squares, and the largest of any row.
    """
    sums, squares = np.empty((size, X.shape[1]), X.dtype), np.empty((1, X.shape[1] + 1))
    X, codes = (np.require(a, requirements=["C", "A"]) for a in (X, codes.view(np.int32)[None]))
    arrays = _described(X), _described(codes, True), _described(sums), _described(squares)
    call = _HadamardCall(arrays, first, threads)
    _check(kernels.library.jaxerm_hadamard(ctypes.byref(call)), f"make {size:,} draws")
    return sums, squares[0, :-1], squares[0, -1]


def _check(error: int, job: str) -> None:
    if error == Error.OUT_OF_MEMORY:
        raise MemoryError(f"There is no memory left to {job}.")
    if error:
        cause = "their arguments are out of range" if error == Error.BAD_ARGUMENTS else "of a fault"
        raise RuntimeError(f"The kernels stopped, because {cause}. Set JAXERM_ENGINE=xla.")


def _described(array: np.ndarray, of_integers: bool = False) -> _Array:
    wanted = _INTEGERS if of_integers else _FLOATS
    if array.dtype not in wanted:
        raise TypeError(f"The kernels take {wanted[0]} or {wanted[1]} here, not {array.dtype}.")
    return _Array(array.ctypes.data, array.itemsize == 8, array.ndim, array.shape)


def stage(kernels: Kernels, settings: Settings, inputs: Arrays, results: Arrays) -> Arrays:
    """Do as `run` on traced arrays. A `vmap` adds a batch axis to the one call."""
    absent = np.zeros((1,) * (inputs["X"].ndim - 1) + (0,), np.float32)
    kinds = [jax.ShapeDtypeStruct(*results[k]) if k in results else absent for k in RESULTS]
    call = jax.ffi.ffi_call(_target(kernels), kinds, vmap_method="expand_dims")
    found = call(*(inputs.get(name, absent) for name in INPUTS), settings=np.array(settings, "i8"))
    return {name: array for name, array in zip(RESULTS, found, strict=True) if name in results}


@functools.cache
def _target(kernels: Kernels) -> str:
    name = f"jaxerm_{kernels.instruction_set}"
    handler = jax.ffi.pycapsule(kernels.library.jaxerm_run_for_xla)
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return name
