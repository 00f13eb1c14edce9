"""The choice of a plan's first solver, which is the quickest that usually settles a member."""

from jaxerm._designs import Form
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla.layout import COSTLY_HESSIAN, choose_linear_solver, unknowns
from jaxerm._problem.linear_solvers import ConjugateGradients, LinearSolver
from jaxerm.solvers import Newton, ProjectedGradient, Solver, Spectral
from jaxerm.solvers._first_order import PlainGradient
from jaxerm.solvers._metric import DiagonalMetric
from jaxerm.solvers._multipliers import Multipliers
from jaxerm.solvers._nonlinear_cg import NonlinearCG
from jaxerm.solvers._semismooth_newton import ROWS_PER_COLUMN, SemismoothNewton
from jaxerm.solvers._working_set import WorkingSet

_SHARING_PAYS = 4
"""The least batch for which one Gram matrix beats a Hessian for each member."""
_LEAST_CAPACITY = 64
_COPIES, _COLUMN_COST = 4, 4
"""A working set is dense, so it holds at most so many times the numbers of a step on all of X."""


def choose_first_solver(
    traits: Traits, form: Form, linear_solver: LinearSolver, sharers: int
) -> Solver | None:
    """Choose for so many members on one design. None stands for the caller's own solver."""
    if not traits.planned:
        return solver_without_terms(traits)
    size = unknowns(traits, form)
    if _shares_gram(traits, size, linear_solver, sharers):
        return NonlinearCG() if _conjugates(traits) else Spectral()
    if solver := _by_products(traits, form, linear_solver, sharers):
        return solver
    tall = traits.n >= 4 * ROWS_PER_COLUMN * size and traits.n * size**2 >= COSTLY_HESSIAN
    only_rows_have_kinks = not (traits.smooth or traits.kinked or traits.constrained)
    affordable = linear_solver.forms_gram and not traits.sparse
    if tall and only_rows_have_kinks and affordable and traits.solver is None:
        return SemismoothNewton()
    return Newton()


def solver_without_terms(traits: Traits) -> Solver | None:
    """Return the solver where Newton's method does not follow, or None for the caller's."""
    if traits.solver is None and not traits.smooth:
        raise ValueError(
            "A regularizer without `terms` is fitted by ProjectedGradient, which needs a smooth "
            "loss. Smooth the loss (SmoothedHinge, Huber), or use a built-in regularizer."
        )
    return None if traits.solver else ProjectedGradient()


def _shares_gram(traits: Traits, size: int, linear_solver: LinearSolver, sharers: int) -> bool:
    affordable = choose_linear_solver(traits._replace(outputs=1), size).forms_gram
    if traits.solver is None:
        # Outputs share it as members do, unless a small Hessian ties them together for less.
        sharers *= traits.outputs if traits.quadratic or not linear_solver.forms_gram else 1
        costly = traits.n * (traits.outputs * size) ** 2 >= COSTLY_HESSIAN
        pays = sharers >= _SHARING_PAYS or (costly and _conjugates(traits))
        return traits.spectral and affordable and pays
    if traits.solver is Spectral and not affordable:
        raise ValueError(
            f"Spectral diagonalises a matrix of side {size}, which is too large for an X of shape "
            f"{traits.n, traits.d}. Leave solver=None."
        )
    return traits.solver is Spectral


def _conjugates(traits: Traits) -> bool:
    """Tell whether the steps in a shared metric are conjugate gradients."""
    return traits.outputs > 1 and traits.plain_ridge and not (traits.quadratic or traits.solver)


def _by_products(
    traits: Traits, form: Form, linear_solver: LinearSolver, sharers: int
) -> Solver | None:
    """Return a solver that forms no matrix, if Hessians are costly."""
    if traits.solver is not None or traits.absent:
        return None
    costly = traits.sparse or isinstance(linear_solver, ConjugateGradients)
    costly |= traits.isotropic and not (form.row_space or linear_solver.forms_gram)
    if not traits.smooth:
        inner = _by_products(traits._replace(smooth=True), form, linear_solver, sharers)
        return Multipliers(inner) if inner and costly else None
    if traits.plain_ridge:
        return NonlinearCG(DiagonalMetric) if costly else None
    if not (costly or (traits.selects and not linear_solver.forms_gram)):
        return None
    return WorkingSet(PlainGradient(), capacities(traits, sharers), pooled=sharers > 1)


def capacities(traits: Traits, sharers: int) -> tuple[int, ...]:
    """List the sizes of working sets. A lasso keeps at most n features, but members differ."""
    affordable = _COPIES * (traits.entries + _COLUMN_COST * traits.d) // traits.n
    largest = min((8 if sharers > 1 else 2) * traits.n, traits.d // 3, affordable)
    sizes = largest // 16, largest // 4, largest
    return tuple(size for size in sizes if size >= _LEAST_CAPACITY and traits.selects)
