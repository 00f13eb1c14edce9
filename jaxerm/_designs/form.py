"""How a design is stored and summed, which the plan chooses, and what that costs."""

import enum
from typing import NamedTuple

from jaxerm._runtime.machine import Machine


class Summation(enum.Enum):
    """A way to add up the rows in Aᵀv."""

    PRODUCT = "a matrix-vector product"
    RUNS = "short runs"
    TREE = "a tree"
    BY_PLATFORM = "a matrix-vector product, or by a tree if the program is compiled for a CPU"


class Form(NamedTuple):
    """The static side of a design.

    Attributes:
        machine: What it is laid out for.
        row_space: Whether θ is written in a basis of the n rows.
        row_major: Whether X keeps its layout. If not, it is copied and transposed.
        rows_per_block: How many rows an operation may copy at a time.
        summation: How `Design.accurate` adds up the rows.
        drifts: Whether only a tree keeps the last digits of so long a sum.
        data_eps: The relative error of X's entries, within which columns count as collinear.
        rounded: Whether the user's arrays were float64, and have been rounded to float32.
        float64_results: Whether the user gets float64 back.
    """

    machine: Machine
    row_space: bool
    row_major: bool
    rows_per_block: int
    summation: Summation
    drifts: bool
    data_eps: float
    rounded: bool
    float64_results: bool

    def entries(self, n: int, d: int, intercept: bool) -> int:
        """Estimate how many numbers the prepared design holds beyond X."""
        return n * d * ((intercept or not self.row_major) + 3 * self.row_space)

    def rows_in_cache(self, n: int, size: int) -> int:
        """Return how many rows to take at a time for an operation that copies them."""
        cache = self.machine.cache
        if cache is None or 2 * n * size <= cache:
            return self.rows_per_block
        return min(self.rows_per_block, max(cache // (8 * size), 4 * size))
