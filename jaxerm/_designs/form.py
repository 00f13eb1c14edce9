"""How a design is stored and summed, which the plan chooses, and what that costs."""

import enum
from typing import NamedTuple

from jaxerm._runtime.machine import Machine


class Summation(enum.Enum):
    """A way to add up the rows in Aᵀv."""

    PRODUCT = "a matrix-vector product"
    RUNS = "short runs"
    RUNS_OR_TREE = "short runs, then a tree if the steps stall"
    TREE = "a tree"


class Form(NamedTuple):
    """The static side of a design.

    Attributes:
        machine: What it is laid out for.
        row_space: Whether θ is written in a basis of the n rows.
        row_major: Whether X keeps its layout. If not, it is copied and transposed.
        rows_per_block: How many rows an operation may copy at a time.
        summation: How `Design.accurate` adds up the rows.
    """

    machine: Machine
    row_space: bool
    row_major: bool
    rows_per_block: int
    summation: Summation

    def entries(self, n: int, d: int, intercept: bool) -> int:
        """Estimate how many numbers the prepared design holds beyond X."""
        return n * d * ((intercept or not self.row_major) + 3 * self.row_space)

    def rows_in_cache(self, n: int, size: int) -> int:
        """Return how many rows to take at a time for an operation that copies them."""
        cache = self.machine.cache
        # On several devices the rows may be sharded, and slicing them would gather them.
        if cache is None or self.machine.devices > 1 or 2 * n * size <= cache:
            return self.rows_per_block
        return min(self.rows_per_block, max(cache // (8 * size), 4 * size))
