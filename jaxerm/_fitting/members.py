"""Finding the batch among a call's arguments.

Each argument has a fixed number of axes in one problem. One more, in front, counts the members.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxerm._fitting.arguments import Kind
from jaxerm._fitting.task import Batch, Task
from jaxerm._runtime.machine import refuse_oversized

_MEMBER_BYTES = 256
"""What each member takes besides its coefficients: the rest of its result, and its warm start."""


class Unbatched(ValueError):
    """A call on a batch was given one problem."""


def read_batch(task: Task, kind: Kind) -> tuple[Task, Batch | None]:
    """Check the remaining shapes, and find the batch. Its axes of length 1 are repeated."""
    found = {
        path: (name, np.shape(value))
        for path, name, value, axes in _arguments(task, kind)
        if np.ndim(value) > axes
    }
    if kind == "fit":
        for name, shape in found.values():
            raise ValueError(
                f"{name} has shape {shape}, which has a batch axis. For a batch use sweep or "
                "jax.vmap."
            )
        refuse_oversized_results(task, 1)
        return task, None
    if not found:
        raise Unbatched(
            "This call needs an argument with a leading batch axis, such as "
            "L2Penalty(jnp.logspace(0, -4, 32)). For one problem use fit."
        )
    lengths = {shape[0] for _, shape in found.values()} - {1} or {1}
    if len(lengths) > 1 or 0 in lengths:
        sizes = ", ".join(f"{name} has {shape[0]}" for name, shape in dict(found.values()).items())
        vectors = [path for path, (_, shape) in found.items() if shape == task.data.X.shape[-1:]]
        by_feature = any("regularizer" in path for path in vectors) and (
            " A vector of strengths has one for each member. Numbers for the features go in the "
            "penalty's weights=."
        )
        raise ValueError(
            f"Batch axes must have one length, not zero, but {sizes}.{by_feature or ''}"
        )
    starts = {"init.1"} if "init.0" in found else set()
    batch = Batch(size := lengths.pop(), frozenset(found.keys() | starts))
    refuse_oversized_results(task, size)
    members, merge = batch.split(task)
    return merge([a if len(a) == size else a.repeat(size, axis=0) for a in members]), batch


def refuse_oversized_results(task: Task, size: int) -> None:
    """Refuse a batch whose results the device cannot hold."""
    data = task.data
    numbers = (data.X.shape[-1] + 1) * (data.outputs or 1) + (task.history_length or 0)
    refuse_oversized(
        f"The results of {size:,} fits with {numbers:,} numbers each",
        size * (numbers * data.X.dtype.itemsize + _MEMBER_BYTES),
        "Ask for fewer at a time.",
    )


def _arguments(task: Task, kind: Kind) -> Iterator[tuple[str, str, Any, int]]:
    """List each array's path in the task, its name, its value, and its axes in one problem."""
    data, vector = task.data, task.data.outputs is not None
    rows = {"X": 2, "y": 1 + data.has_columns, "weights": 1, "offset": 1 + vector}
    for name, axes in rows.items():
        yield f"data.{name}", name, getattr(data, name), axes
    for k, (name, bound) in enumerate(zip(("lower", "upper"), data.bounds or (), strict=False)):
        yield f"data.bounds.{k}", name, bound, 1
    if task.init is not None:
        yield "init.0", "init", task.init[0], 1 + vector
    for part in ("regularizer", "loss"):
        module = getattr(data, part)
        for name in (field.name for field in dataclasses.fields(module) if not field.metadata):
            value, path = getattr(module, name), f"data.{part}.{name}"
            if name in getattr(module, "_unbatched", ()):
                yield path, f"the penalty's {name}", value, 1
                continue
            width = data.X.shape[-1] if getattr(module, "separable", False) else None
            _check_number(name, np.shape(value), width, kind)
            yield path, name, value, 1 if kind == "fit" else 0


def _check_number(name: str, shape: tuple[int, ...], d: int | None, kind: Kind) -> None:
    """Check the shape of a strength, a radius or a loss's parameter, which may have d entries."""
    own = [()] if d is None else [(), (d,)]
    if shape in own if kind == "fit" else shape[1:] in own or (d and shape[1:] == (1,)):
        return
    wanted = "a scalar" if d is None else f"a scalar or have shape ({d},)"
    if kind == "fit":
        raise ValueError(
            f"{name} must be {wanted}, but has shape {shape}. For a batch use sweep or jax.vmap."
        )
    raise ValueError(f"{name} must be {wanted}, after any batch axis, but has shape {shape}.")
