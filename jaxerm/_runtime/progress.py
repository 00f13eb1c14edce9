"""Running a batch in parts, under a progress bar."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxerm._core.checks import is_traced
from jaxerm._runtime.chunks import batch_size, equal_parts, map_parts

PARTS = 16


def parts_of(size: int) -> tuple[np.ndarray, int]:
    """Return the starts and the length of the parts that a bar counts."""
    return equal_parts(size, math.ceil(size / PARTS))


def in_parts(function: Callable[[Any], Any], members: Any, *, progress: bool, label: str) -> Any:
    """Call a batch function once, or with `progress` on equal parts under a bar."""
    if not progress:
        return function(members)
    from tqdm.auto import tqdm

    size = batch_size(members)
    length = parts_of(size)[1]
    with tqdm(total=size, desc=label, disable=jax.process_index() != 0) as bar:

        def advancing(part: Any) -> Any:
            if is_traced(result := function(part)):
                raise ValueError("progress=True needs a call made outside jit, vmap and grad.")
            jax.block_until_ready(result)
            bar.update(min(length, size - bar.n))
            return result

        return jax.device_put(map_parts(advancing, members, length, staged=False))


def counted(items: Iterable[Any], progress: bool, label: str) -> Iterable[Any]:
    """Return the items, with `progress` under a bar."""
    if not progress:
        return items
    from tqdm.auto import tqdm

    return tqdm(items, desc=label, disable=jax.process_index() != 0)
