"""How a design is stored, how its linear systems are solved, and the memory that both take."""

import math

import numpy as np

from jaxerm._designs import Form, Summation
from jaxerm._designs.sparse_design import PRODUCTS_AT_ONCE
from jaxerm._fitting.traits import Traits
from jaxerm._problem.linear_solvers import (
    BlockJacobi,
    Cholesky,
    ConjugateGradients,
    LinearSolver,
    Woodbury,
)
from jaxerm._runtime.machine import Machine
from jaxerm.solvers import Spectral

LARGEST_FACTOR = 4096
"""The side of the largest matrix that is factorised."""
_LARGEST_COSTLY_FACTOR = 1024
"""The same where a Hessian costs a Gram matrix for each pair of outputs, or sparse products."""
_CHEAP_FACTOR = 512
"""A matrix up to this side is factorised however few the rows."""
COSTLY_HESSIAN = 2**24
"""From this nd² on, forming Hessians takes long enough to repay compiling a cheaper method."""
_LEAST_RANK, _LARGEST_RANK = 4, 128
LONG_SUM = 2**14
"""Beyond this many rows, a float32 sum that adds in sequence drifts."""
_BLOCKS = 16
"""A program holds several copies of a block of rows, so the budget must hold this many."""
_FEW_COLUMNS, _FEW_ENTRIES = 16, 2**18
"""Rows this short make slow products, and an X this small is cheap to transpose."""


def is_wide(traits: Traits) -> bool:
    wide = traits.n < traits.d and traits.n <= LARGEST_FACTOR
    return wide and traits.isotropic and not traits.sparse


def choose_linear_solver(traits: Traits, size: int) -> LinearSolver:
    """Choose for so many unknowns in each output."""
    n, K = traits.n, traits.outputs
    # Kinks make systems too ill-conditioned for conjugate gradients, so there a factor repays.
    costly = K > 1 or (traits.sparse and traits.smooth and traits.solver is not Spectral)
    largest = min(LARGEST_FACTOR, _LARGEST_COSTLY_FACTOR) if costly else LARGEST_FACTOR
    if K * size <= min(largest, max(2 * K * n, _CHEAP_FACTOR)):
        return Cholesky()
    if K * n <= largest and (K == 1 or n < size):
        return Woodbury()
    blocks_fit = K > 1 and size <= 2 * n and K * size**2 <= LARGEST_FACTOR**2
    blocks_fit &= size <= largest or not traits.sparse
    # The sketch holds no more numbers than X, so applying it costs less than a product.
    rank = min(max(traits.entries // (n + size), _LEAST_RANK), _LARGEST_RANK)
    return BlockJacobi(K) if blocks_fit else ConjugateGradients(2 ** int(math.log2(rank)))


def choose_form(traits: Traits, machine: Machine, *, row_space: bool, few_products: bool) -> Form:
    n, d, few_products = traits.n, traits.dense_columns, few_products and traits.outputs == 1
    block = max(traits.memory // (_BLOCKS * (d + 1) * traits.itemsize), 1)
    block = min(block, n // _BLOCKS if traits.split_rows else n) or 1
    is_long_sum = n > LONG_SUM and traits.itemsize == 4
    drifts = machine.sequential_sums and is_long_sum
    is_long = few_products and d > _FEW_COLUMNS and n * d > _FEW_ENTRIES
    row_major = not machine.sequential_sums or block < n or is_long
    if machine.sequential_sums and row_major and block == n:
        summation = Summation.RUNS
    elif is_long_sum:  # Under `jit`, arrays on the CPU of a host with a GPU look like the GPU's.
        summation = Summation.TREE if drifts else Summation.BY_PLATFORM
    else:
        summation = Summation.PRODUCT
    # A penalty makes the minimiser unique, so there the last digits of X are data like any others.
    is_free = traits.absent or (traits.checked and not traits.restrained)
    is_coarse = traits.itemsize == 4 or (is_free and traits.given_itemsize == 4)
    data_eps = float(np.finfo("f4" if is_coarse else "f8").eps)
    rounded = traits.rounded and traits.itemsize == 4
    precision = data_eps, rounded, traits.itemsize == 8 and not traits.is_copy
    return Form(machine, row_space, row_major, block, summation, drifts, *precision)


def unknowns(traits: Traits, form: Form) -> int:
    return (traits.n if form.row_space else traits.d) + traits.intercept


def product_bytes(traits: Traits) -> int:
    """Estimate the memory of one member's step that uses products with X alone."""
    return traits.itemsize * traits.outputs * (4 * traits.n + 16 * traits.d + traits.partial_sums)


def prepared_bytes(traits: Traits, form: Form) -> int:
    """Estimate the memory of a design beyond X, and of X too if that is a copy."""
    entries = form.entries(traits.n, traits.dense_columns, traits.intercept)
    return traits.itemsize * (entries + traits.is_copy * (1 + traits.sparse) * traits.entries)


def newton_bytes(traits: Traits, form: Form, linear_solver: LinearSolver) -> int:
    """Estimate the memory of one member's Newton step."""
    K = traits.outputs
    n, size = K * traits.n, K * unknowns(traits, form)
    vectors = (12 if traits.smooth else 32) * traits.n + 32 * traits.d + traits.partial_sums
    if not traits.sparse:
        matrices = linear_solver.entries(n, size, form.rows_per_block // K + (K > 1))
    elif isinstance(linear_solver, ConjugateGradients):
        matrices = linear_solver.entries(n, size, 0) + linear_solver.rank * K * traits.partial_sums
    else:
        side = min(n, size) if linear_solver == Woodbury() else size
        products = PRODUCTS_AT_ONCE * (traits.n + traits.d + traits.partial_sums)
        matrices = linear_solver.entries(side, side, 0) + products
    return traits.itemsize * (matrices + K * vectors)
