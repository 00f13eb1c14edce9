"""The one place that chooses algorithms, layouts and chunks. It is plain Python, and pure."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from jaxerm._designs import Form, Summation
from jaxerm._fitting.costs import newton_bytes, prepared_bytes, product_bytes, unknowns
from jaxerm._fitting.products import by_products, narrowed
from jaxerm._fitting.task import Batch, Task
from jaxerm._fitting.traits import Traits
from jaxerm._problem.linear_solvers import (
    BlockJacobi,
    Cholesky,
    ConjugateGradients,
    LinearSolver,
    Woodbury,
)
from jaxerm._runtime.compilation import round_up
from jaxerm._runtime.machine import Machine
from jaxerm._runtime.precision import cast_floats
from jaxerm.solvers import Newton, ProjectedGradient, Solver, Spectral
from jaxerm.solvers._augmented_lagrangian import ROWS_PER_COLUMN, AugmentedLagrangian
from jaxerm.solvers._crossover import Crossover
from jaxerm.solvers._damped_newton import DampedNewton
from jaxerm.solvers._interior_point import InteriorPoint
from jaxerm.solvers._minimum_norm import MinimumNorm
from jaxerm.solvers._nonlinear_cg import NonlinearCG
from jaxerm.solvers._separation import Separation
from jaxerm.solvers._shared_gram import SharedGram
from jaxerm.solvers._smoothing import SmoothedStart

PLANNED = None, Newton, Spectral
"""The values of `solver` that stand for the algorithms chosen here."""
LARGEST_FACTOR = 4096
"""The side of the largest matrix that is factorised."""
_LARGEST_COSTLY_FACTOR = 1024
"""The same where a Hessian costs a Gram matrix for each pair of outputs, or sparse products."""
_CHEAP_FACTOR = 512
"""A matrix up to this side is factorised however few the rows."""
_SHARING_PAYS = 4
"""The least batch for which one Gram matrix beats a Hessian for each member."""
COSTLY_HESSIAN = 2**24
"""From this nd² on, a Hessian of few rows is worth a second method's compilation."""
_SHORTEST_PATH, _FEWEST_ANCHORS, _MEMBERS_PER_ANCHOR, _ANCHORS_IN_CACHE = 48, 16, 8, 64
_CHAIN_WIDTH, _PRODUCTS_WIDTH = 2, 8
_LEAST_RANK, _LARGEST_RANK = 4, 128
LONG_SUM = 2**14
"""Beyond this many rows, a float32 sum that adds in sequence drifts."""
_FEW_COLUMNS, _FEW_ENTRIES = 16, 2**18
"""Rows this short make slow products, and an X this small is cheap to transpose."""
_PADDED_ENTRIES = 2**19
"""An X with more entries is not copied for the sake of sharing a compilation."""
_LARGE_MEMBER = 2**26
"""From this many bytes on, a member's own matrix products keep the cores busy."""
_SHARED_CHUNK = 128
"""Below this length, products that a chunk shares lose more than the cache gains."""
_ADVICE = 4 / 3
"""Blocks and copies grow with the budget, up to a quarter of it, so advice must allow for them."""
_FINISH_BYTES = 2**27


class Stage(NamedTuple):
    """A solver, and what is done with its point.

    Attributes:
        solver: None stands for the caller's own.
        finishers: What follows it for members with directions that little or nothing restrains.
        corrector: What solves for the correction of slopes, if the proof may need one.
        repeats: Whether an earlier stage has run the same solver, without the other two.
    """

    solver: Solver | None
    finishers: tuple[Solver, ...] = ()
    corrector: LinearSolver | None = None
    repeats: bool = False


class Route(NamedTuple):
    """How one member is solved.

    Attributes:
        form: How its design is stored.
        linear_solver: What solves Newton's systems.
        stages: The first takes every member, and each later one those that it wants.
        validates: Whether the program must check values that were traced.
        last_resort: Whether it solves in float64, and from the start, what another route left.
    """

    form: Form
    linear_solver: LinearSolver
    stages: tuple[Stage, ...]
    validates: bool
    last_resort: bool

    def in_working_dtype(self, task: Task) -> Task:
        return cast_floats(task, np.float64) if self.last_resort else task


class Path(NamedTuple):
    """Warm starts along a path: how many members go first, and how many of the rest at a time."""

    anchors: int
    width: int


class Chain(NamedTuple):
    """Warm starts from the strongest regularizer down, so many members at a time."""

    width: int
    radii: bool = False
    """Whether the numbers that vary are radii, of which the least is the strongest."""


class Plan(NamedTuple):
    """How a call is solved.

    Attributes:
        route: How each member is solved.
        rows, members: The sizes of its programs.
        first_stages: How many stages the first program holds. The others are compiled on need.
        chunk: How many members a device takes at a time, where each forms its own Hessian.
        threads: How many such chunks may run side by side, if there are cores for them.
        shared_chunk: The chunk of a first stage that shares its work, or None if it does not.
        path: The warm starts of that stage, if any.
        fallback: The plan in float64 for members that this one leaves unsettled, if any.
        pads: Whether it is padded to those sizes, so that other calls share its programs.
    """

    route: Route
    rows: int
    members: int
    first_stages: int
    chunk: int
    threads: int
    shared_chunk: int | None
    path: Path | Chain | None
    fallback: "Plan | None"
    pads: bool = False


def plan(traits: Traits, batch: Batch | None, machine: Machine) -> Plan:
    """Choose how to solve a call, or refuse it. docs/architecture.md gives the reasons."""
    chosen = _plan(traits, batch, machine)
    size = chosen.members
    entries = traits.n * traits.d * (size if batch and batch.varies("data.X") else 1)
    if not traits.eager or traits.sharded or traits.sparse or entries > _PADDED_ENTRIES:
        return chosen
    # Each member has a few vectors with an entry for each row.
    rows = round_up(traits.n, entries // traits.n + 8 * size)
    rows = min(rows, traits.d - 1) if traits.n < traits.d else rows
    if batch and chosen.path is None:
        batch = batch._replace(size=round_up(size, rows * (traits.d + 8)))
    try:
        padded = traits._replace(n=rows, entries=rows * traits.d)
        return _plan(padded, batch, machine, size)._replace(pads=True)
    except ValueError:  # The padding does not fit the budget.
        return chosen


def _plan(traits: Traits, batch: Batch | None, machine: Machine, size: int | None = None) -> Plan:
    """Plan for these very shapes. `size` is that of the batch before any padding."""
    members = batch.size if batch else 1
    size = size or members
    own_designs = batch is not None and batch.own_designs(traits.holds)
    one_design = batch is not None and not own_designs
    built_in = traits.second_order and traits.solver in PLANNED

    # A QR for each member is worth its launches only where nothing else finds the shortest θ.
    reduces = built_in and (machine.batched_qr or not own_designs or traits.absent)
    # On a large design that no batch shares, a QR costs as much as hundreds of products.
    unshared = not one_design and traits.n**2 * traits.d >= COSTLY_HESSIAN
    unique = traits.restrained and not (traits.warm or traits.last_resort or traits.solver)
    reduces &= not (unshared and unique)
    # A few products do not repay a transposed copy of X, but a batch of them on one design does.
    # Even one pass does if the batch's scores, which would be transposed twice, outweigh X.
    few_products = built_in and (not one_design or (traits.quadratic and 2 * size < traits.d))
    form = choose_form(
        traits, machine, row_space=reduces and is_wide(traits), few_products=few_products
    )
    linear_solver = choose_linear_solver(traits, unknowns(traits, form))

    shares = _shares_gram(traits, size if one_design else 1, form, linear_solver)
    products = (
        None if shares else by_products(traits, form, linear_solver, size if one_design else 1)
    )
    solvers: list[Solver | None]
    if built_in:
        own_weights = one_design and batch is not None and batch.varies("data.weights")
        exact = traits.quadratic and not own_weights
        solvers = [NonlinearCG() if _conjugates(traits) else SharedGram(exact)] if shares else []
        second_order = _second_order(traits, unknowns(traits, form), linear_solver)
        solvers += [products, *narrowed(traits, second_order[-1])] if products else []
        solvers += second_order
    else:
        solvers = [None if traits.solver else _first_order(traits)]
    stages = _stages(traits, solvers, form, linear_solver)
    first_stages = 1 if traits.eager else len(stages)

    design_bytes = prepared_bytes(traits, form, copied=traits.last_resort)
    member_bytes = newton_bytes(traits, form, linear_solver)
    machine.budget(traits.memory, design_bytes + member_bytes, _ADVICE)
    room = traits.memory - design_bytes if one_design else traits.memory
    if not one_design:
        member_bytes += design_bytes + traits.itemsize * traits.entries
        member_bytes = min(member_bytes, room)
    chunk, threads = machine.chunk_length(member_bytes, room), 1
    if traits.eager and members > chunk and member_bytes <= _LARGE_MEMBER and machine.threads != 1:
        threads = max(traits.memory // (chunk * member_bytes + one_design * design_bytes), 1)

    shared_chunk = path = None
    if (shares or products) and batch is not None and not own_designs:
        shared_chunk = machine.chunk_length(product_bytes(traits), room, _SHARED_CHUNK)
        path = (_path if shares else _chain)(traits, batch, size, machine)
        if products and machine.cache is not None:
            shared_chunk = min(shared_chunk, _PRODUCTS_WIDTH)
        # Few members go on to a Hessian, so the scratch memory that `jit` reserves stays small.
        chunk = min(chunk, max(_FINISH_BYTES // member_bytes, 1))
    route = Route(form, linear_solver, stages, not traits.checked, traits.last_resort)
    fallback = None
    # Inside `jit` it is compiled even if not needed, so only where rounding costs in first order.
    often = (traits.absent or traits.kinked) and traits.itemsize < 8
    affordable = traits.float64 or traits.eager or often
    differs = traits.itemsize < 8 or _starts_smooth(traits)
    if affordable and differs and may_use_float64(traits, machine) and not traits.last_resort:
        with contextlib.suppress(ValueError):  # It does not fit the budget.
            fallback = _plan(traits._replace(itemsize=8, last_resort=True), batch, machine, size)
    sizes = traits.n, members, first_stages, chunk, threads, shared_chunk
    return Plan(route, *sizes, path, fallback)


def may_use_float64(traits: Traits, machine: Machine) -> bool:
    return machine.float64 and traits.float64 is not False


def _stages(
    traits: Traits, solvers: list[Solver | None], form: Form, linear_solver: LinearSolver
) -> tuple[Stage, ...]:
    """Give the last solver the rare work. An eager call first tries it without."""
    *first, last = solvers
    # On wide data, only float64 can tell that the spare directions are exactly unseen.
    corrects = traits.eager or not form.row_space or traits.itemsize == 8
    corrector = choose_linear_solver(traits, traits.d + traits.intercept) if corrects else None
    full = Stage(last, _finishers(traits, form, linear_solver), corrector)
    second_order = traits.second_order and traits.solver in PLANNED
    if traits.eager and second_order and not (traits.absent or traits.last_resort):
        return *map(Stage, solvers), full._replace(repeats=True)
    return *map(Stage, first), full


def _shares_gram(traits: Traits, size: int, form: Form, linear_solver: LinearSolver) -> bool:
    if traits.last_resort:
        return False
    affordable = choose_linear_solver(traits._replace(outputs=1), unknowns(traits, form)).forms_gram
    if traits.solver is None:
        # Outputs share it as members do, unless a small Hessian ties them together for less.
        sharers = size * (traits.outputs if traits.quadratic or not linear_solver.forms_gram else 1)
        costly = traits.n * (traits.outputs * unknowns(traits, form)) ** 2 >= COSTLY_HESSIAN
        pays = sharers >= _SHARING_PAYS or (costly and _conjugates(traits))
        return traits.spectral and affordable and pays
    if traits.solver is Spectral and not affordable:
        raise ValueError(
            f"Spectral diagonalises a matrix of side {unknowns(traits, form)}, which is too large "
            f"for an X of shape {traits.n, traits.d}. Leave solver=None."
        )
    return traits.solver is Spectral


def _conjugates(traits: Traits) -> bool:
    """Tell whether the steps in a shared metric are conjugate gradients."""
    return traits.outputs > 1 and traits.plain_ridge and not (traits.quadratic or traits.solver)


def _chain(traits: Traits, batch: Batch, size: int, machine: Machine) -> Chain | None:
    """Plan warm starts for a first stage by products, where a few members fill the machine."""
    path = all(name.startswith("data.regularizer.") for name in batch.varying)
    serial = machine.cache is not None and machine.devices == 1 and size >= 2 * _CHAIN_WIDTH
    width = min(_PRODUCTS_WIDTH, max(size // 4, _CHAIN_WIDTH))
    return Chain(width, traits.constrained) if path and serial else None


def _second_order(traits: Traits, size: int, linear_solver: LinearSolver) -> list[Solver]:
    methods = [descent(traits)]
    tall = traits.n >= 4 * ROWS_PER_COLUMN * size and traits.n * size**2 >= COSTLY_HESSIAN
    only_rows_have_kinks = not (traits.smooth or traits.kinked or traits.constrained)
    if tall and only_rows_have_kinks and linear_solver.forms_gram and not traits.sparse:
        methods = [AugmentedLagrangian(), InteriorPoint(recentre=True)]
    if _starts_smooth(traits) and traits.last_resort:
        methods = [SmoothedStart(descent(traits._replace(smooth=True))), InteriorPoint()]
    # Vertices must be exact for zeros to be; in float64, so are kinks, for users to see.
    exact = traits.kinked or (traits.itemsize == 8 and not traits.smooth)
    return [Crossover(tuple(methods))] if exact else methods


def _starts_smooth(traits: Traits) -> bool:
    return traits.classifies and not traits.smooth and traits.solver in PLANNED


def descent(traits: Traits) -> Solver:
    inequalities = not traits.smooth or traits.kinked or traits.constrained
    return InteriorPoint() if inequalities else DampedNewton()


def _first_order(traits: Traits) -> Solver:
    if not traits.smooth:
        raise ValueError(
            "A regularizer without `terms` is fitted by ProjectedGradient, which needs a smooth "
            "loss. Smooth the loss (SmoothedHinge, Huber), or use a built-in regularizer."
        )
    return ProjectedGradient()


def _finishers(traits: Traits, form: Form, linear_solver: LinearSolver) -> tuple[Solver, ...]:
    """List the solvers for directions that nothing restrains.

    An eager call keeps them whatever its numbers, so that new ones never recompile its first stage.
    """
    free = traits.eager or not traits.restrained
    faint = traits.ridge and not form.row_space  # A ridge may be lost in rounding.
    stages: list[Solver] = []
    if (free or faint) and linear_solver.forms_gram and traits.has_terms:
        stages.append(MinimumNorm())
    if free and traits.endless:
        stages.append(Separation())
    return tuple(stages)


def _path(traits: Traits, batch: Batch, size: int, machine: Machine) -> Path | Chain | None:
    """Plan warm starts if the members differ in one scalar of the regularizer."""
    one_scalar = len(batch.varying) == 1 and batch.varies("data.regularizer") and traits.uniform
    # One step solves a quadratic loss from anywhere, so a warm start would gain nothing.
    if not one_scalar or traits.quadratic or traits.warm:
        return None
    if size < _SHORTEST_PATH:
        # The outputs of a few members fill a CPU's products, so that the others may wait.
        serial = machine.cache is not None and machine.devices == 1 and size >= 2 * _CHAIN_WIDTH
        return Chain(_CHAIN_WIDTH) if serial and _conjugates(traits) else None
    anchors = max(size // _MEMBERS_PER_ANCHOR, _FEWEST_ANCHORS)
    if machine.cache is None:
        return Path(anchors, size)
    return Path(*[min(anchors, _ANCHORS_IN_CACHE)] * 2)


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
    # A block's copy may take an eighth of the budget.
    block = min(max(traits.memory // (8 * (d + 1) * traits.itemsize), 1), n)
    if not machine.sequential_sums:
        return Form(machine, row_space, True, block, Summation.PRODUCT)
    row_major = block < n or (few_products and d > _FEW_COLUMNS and n * d > _FEW_ENTRIES)
    drifts = n > LONG_SUM and traits.itemsize == 4
    if row_major and block == n:
        summation = Summation.RUNS_OR_TREE if drifts else Summation.RUNS
    else:
        summation = Summation.TREE if drifts else Summation.PRODUCT
    return Form(machine, row_space, row_major, block, summation)
