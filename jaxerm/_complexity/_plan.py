"""Which sign vectors to draw, and in blocks of what size."""

from typing import Any, NamedTuple

from jaxerm._core.checks import as_count
from jaxerm._designs import SparseMatrix
from jaxerm._designs.matrices import partial_sums, stored_entries
from jaxerm._runtime.machine import Machine, agree_on_memory, machine_of
from jaxerm._runtime.progress import PARTS
from jaxerm.classes import FunctionClass
from jaxerm.classes._signs import HEAVY_FLOATS, Every, Gaussian, Independent, Signs

SIGNS: dict[str, type[Signs]] = {
    "all": Every,
    "hadamard": Independent,
    "independent": Independent,
    "gaussian": Gaussian,
}
"""The draws of a plan with no `heavy`, which for "hadamard" means that every row is heavy."""
_MOST_BITS = 31
_ROWS_PER_DRAW, _CORE_ENTRIES = 6, 2**19
"""A core is worth its start if it gets this many rows for each draw, and this many entries."""
_LEAST_BLOCK = 64
"""Below this many draws, a product with the sign matrix is bound by reading X."""


class Plan(NamedTuple):
    """The static side of an estimate."""

    signs: str
    draws: int
    block: int
    block_bytes: int
    cores: int
    memory: int
    spread: Machine | None
    heavy: int | None
    """How many rows may get independent signs, if the others get Hadamard's."""


def as_size(name: str, value: object) -> int:
    """Check a number of draws, rows or samples."""
    return as_count(name, value, 1, 2**_MOST_BITS)


def make_plan(
    function_class: FunctionClass,
    X: Any,
    *,
    signs: str,
    draws: int | None,
    memory: float | None,
    progress: bool = False,
    spread: bool = True,
) -> Plan:
    """Resolve the options, for data of the shape and dtype of X."""
    n, d = X.shape[0] * function_class._signs_per_row, X.shape[1]
    if signs == "all" and (n > _MOST_BITS or draws not in (None, 2**n)):
        raise ValueError(
            f'signs="all" uses all 2**{n} sign vectors, so it needs n <= {_MOST_BITS} and no other '
            'number of draws. Pass signs="auto" to sample them.'
        )
    draws = function_class.default_draws if draws is None else as_size("draws", draws)
    sparse, entries = isinstance(X, SparseMatrix), stored_entries(X)
    # Bucket sums would fill a sparse X in, so all its rows get independent signs.
    count = n if sparse else function_class._heavy_count(n, d, draws)
    if signs == "auto":
        signs = "all" if n < draws.bit_length() else "hadamard" if count < n else "independent"
    if signs == "all":
        draws = 2**n

    heavy = count if signs == "hadamard" and count < n else None
    fast = (signs == "all" or heavy is not None) and not sparse
    floats = function_class._floats_per_draw(n, d, fast) * (1 if function_class.exact else 2)
    floats += function_class._signs_per_row * partial_sums(X)
    draw_bytes = (floats + (HEAVY_FLOATS if heavy else 0)) * X.dtype.itemsize
    if spread:
        agree_on_memory()
    machine = machine_of(X)
    memory = machine.budget(memory, draw_bytes)
    most = memory // draw_bytes
    if machine.cache is not None:
        # Each block reads all of X, so it may grow as large as X before the cache matters.
        roomy = max(2 * machine.cache, entries * X.dtype.itemsize) // (floats * X.dtype.itemsize)
        most = min(most, max(roomy, _LEAST_BLOCK))
    parts = (machine.devices if spread else 1) * (PARTS if progress else 1)
    share = -(-draws // parts)
    block = 2 ** min(most.bit_length() - 1, (share - 1).bit_length(), _MOST_BITS - 2)
    # Each core that folds rows has a table of two rows for each draw, which it must repay.
    worthwhile = min(n // (_ROWS_PER_DRAW * block), entries // _CORE_ENTRIES)
    affordable = memory // (block * draw_bytes)
    cores = machine.workers(min(worthwhile, affordable)) if fast and spread else 1
    devices = machine if spread else None
    return Plan(signs, draws, block, block * draw_bytes, cores, memory, devices, heavy)
