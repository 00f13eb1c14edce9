"""How a solution is refined and differentiated, and in what precision. It is plain Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxerm._designs import Form
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla import layout, plan
from jaxerm._problem.linear_solvers import LinearSolver
from jaxerm._runtime.machine import Machine
from jaxerm._runtime.precision import cast_floats, with_float64
from jaxerm.solvers import ProjectedGradient, Solver
from jaxerm.solvers._refinement import Refined, refine_and_probe, refine_smooth

_CHUNK, _RIGHT_SIDES = 64, 256
"""The least chunks of members and of right sides: fewer make slow matrix products on a CPU."""
_SPARE_BLOCKS = 16
_SMOOTH_ACCURACY, _KINKED_ACCURACY = 0.7, 0.85
"""An active set shows only at a smaller gap than a smooth refinement needs."""


class DerivativePlan(NamedTuple):
    """One attempt at a member's derivative.

    Attributes:
        widened: Whether float32 data are taken to float64 for it.
        form, linear_solver: Those of the KKT system, which is always in the user's features.
        descent: What first takes any solver's answer near the solution, unless it is there.
        reduced_solver: Its linear solver if it works in the row space, and otherwise None.
        accuracy: The descent goes on to a relative gap of ε to this power.
        refine: What then solves the KKT system.
        solves_once: Whether a derivative needs no iterative refinement. That holds for a Cholesky
            factor in float64 with no active set. `refine_smooth` estimates the error of that same
            solve, and the derivative is NaN if the error is too large.
        checks: As for a `Stage`.
        completes: Whether it takes the place of the fit's last stage, and so gives the status.
        chunk: How many members to factorise at a time.
        right_sides: How many right sides of one factorisation to take at a time.
        batch_chunk: How many members of a batch to differentiate at a time.
    """

    widened: bool
    form: Form
    linear_solver: LinearSolver
    descent: Solver | None
    reduced_solver: LinearSolver | None
    accuracy: float
    refine: Callable[..., Refined]
    solves_once: bool
    checks: plan.Checks
    completes: bool
    chunk: int
    right_sides: int
    batch_chunk: int

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function in the plan's precision. Its floats come back in that of the data."""

        def widened(*arguments: Any) -> Any:
            return cast_floats(function(*cast_floats(arguments, np.float64)), np.float32)

        return with_float64(widened, *arguments) if self.widened else function(*arguments)


def derivative_plans(
    traits: Traits, machine: Machine, completes: bool = False
) -> tuple[DerivativePlan, ...]:
    """List the attempts at a derivative. Each is for the members that the one before leaves.

    Float32 does not settle an active set, and for small data a second program would cost more than
    float64 does. So it gets a turn only on large smooth problems, or where nothing else can be had.
    """
    own, wide = _attempt(traits, machine, completes), traits.widened()
    if not plan.may_widen(traits, machine):
        return (own,)
    widened = _attempt(wide, machine, completes)
    copies = layout.prepared_bytes(wide, own.form)
    if copies + layout.newton_bytes(wide, widened.form, widened.linear_solver) > traits.memory:
        return (own,)
    large = traits.entries * min(traits.n, traits.d) >= layout.COSTLY_HESSIAN
    if not large or own.refine is not refine_smooth or (completes and traits.absent):
        return (widened,)
    own = _attempt(traits, machine, completes=False)
    # `jit` reserves scratch memory for the second attempt on every call, so it copies few rows.
    block = min(widened.form.rows_per_block, -(-traits.n // _SPARE_BLOCKS))
    return own, widened._replace(form=widened.form._replace(rows_per_block=block))


def _attempt(traits: Traits, machine: Machine, completes: bool) -> DerivativePlan:
    n, memory = traits.n, traits.memory
    # Reverse mode makes products of its own, which drift over many rows unless X is transposed.
    form = layout.choose_form(traits, machine, row_space=False, few_products=n <= layout.LONG_SUM)
    linear_solver = layout.choose_linear_solver(traits, traits.d + traits.intercept)
    kinked = traits.kinked or not (traits.smooth and traits.has_terms)
    has_barriers, finished = kinked or traits.constrained, traits.planned and traits.exhaustive
    descent: Solver | None = ProjectedGradient()
    if finished and traits.smooth and not completes:
        descent = None  # The fit's own zeros show the active set.
    elif traits.second_order:
        descent = plan.last_solver(traits._replace(solver=None), linear_solver)
    reduces = layout.is_wide(traits) and (machine.batched_qr or (completes and traits.absent))
    reduces &= not (traits.restrained and traits.is_copy and linear_solver.forms_gram)
    reduced = layout.choose_linear_solver(traits, n + traits.intercept) if reduces else None
    if completes and not (traits.restrained and traits.is_copy):
        checks = plan.choose_checks(
            traits, form._replace(row_space=reduces), reduced or linear_solver
        )
    else:  # A correction is needed only if the fit may have stopped short of a proof.
        checks = plan.Checks(corrector=None if finished or traits.restrained else linear_solver)
    product_bytes = layout.product_bytes(traits)
    return DerivativePlan(
        traits.is_copy,
        form,
        linear_solver,
        descent,
        reduced,
        _KINKED_ACCURACY if kinked else _SMOOTH_ACCURACY,
        refine_smooth if linear_solver.exact and not has_barriers else refine_and_probe,
        linear_solver.forms_gram and not has_barriers and traits.itemsize == 8,
        checks,
        completes,
        machine.chunk_length(min(layout.newton_bytes(traits, form, linear_solver), memory), memory),
        machine.chunk_length(min(product_bytes, memory), memory, _RIGHT_SIDES),
        machine.chunk_length(min(8 * product_bytes, memory), memory, _CHUNK),
    )
