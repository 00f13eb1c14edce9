"""Whether the derivatives of a fit can be trusted."""

import functools
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import epsilon
from jaxerm._core.result import Result
from jaxerm._core.tolerances import DERIVATIVE_ERROR
from jaxerm._fitting.call import read_call
from jaxerm._fitting.options import FitOptions, takes_fit_options
from jaxerm._fitting.result import Fit
from jaxerm._fitting.task import Data
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla.derivative_plan import DerivativePlan, derivative_plans
from jaxerm._fitting.xla.solution import Solution
from jaxerm._problem.active_set import identify
from jaxerm._problem.conditioning import condition, curvature_jumps
from jaxerm._problem.problem import Problem
from jaxerm._runtime.compilation import Program
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.solvers._refinement import Refined

_NEAR_KINK_POWER = 0.7
"""A solution within ε to this power of a kink, in relative terms, counts as on it."""
_NOISE_UNITS = 64


class Diagnosis(Result):
    """What stands between a solution and its derivatives.

    Attributes:
        degenerate: The solution is at a kink, up to rounding: a row, a coefficient or a ball is
            about to join or leave the active set. Derivatives there are one-sided.
        condition: An estimate of the condition number of the Hessian on the active set, with
            columns scaled alike. It is near 1/eps or beyond when the solution is not unique.
        error: An estimate of the relative error that rounding leaves in derivatives. It is
            infinite when the active set could not be identified.
    """

    degenerate: Array
    condition: Array
    error: Array

    @property
    def reliable(self) -> Array:
        """Whether the derivatives exist, and are good to about three digits or more."""
        return ~self.degenerate & (self.error <= DERIVATIVE_ERROR)

    def columns(self) -> dict[str, Any]:
        names = "reliable", "degenerate", "condition", "error"
        return {name: getattr(self, name) for name in names}


@takes_fit_options
def diagnose(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    **options: Unpack[FitOptions],
) -> Diagnosis:
    """Fit as `fit` does, and examine the system that the derivatives come from.

    >>> X = jnp.array([[1.0, 1.0], [1.0, -1.0]])
    >>> y = X @ jnp.array([2.0, 0.25])  # The second coefficient enters at lam = 0.25.
    >>> [bool(je.diagnose(X, y, "square", je.L1Penalty(lam)).degenerate) for lam in (0.5, 0.25)]
    [False, True]
    """
    call = read_call("fit", X, y, loss, regularizer, **options)
    task = lax.stop_gradient(call.task)
    plan = derivative_plans(Traits.of(task), task.machine)[-1]
    return _diagnose(plan, task.data, call._replace(task=task).fit())


@functools.partial(Program, static=1)
def _diagnose(plan: DerivativePlan, data: Data, fit: Fit) -> Diagnosis:
    near = epsilon(data.y) ** _NEAR_KINK_POWER

    def examine(data: Data, fit: Fit) -> Diagnosis:
        problem, exists, exact = Solution.near(plan, data, fit)
        amplification, _ = condition(problem, exact.active, exact.point)
        error = jnp.where(exact.settled & exists, exact.error, jnp.inf)
        return Diagnosis(_is_degenerate(problem, exact, near), amplification, error)

    return plan.call(examine, data, fit)


def _is_degenerate(problem: Problem, exact: Refined, near: float) -> Array:
    x, _, multipliers = exact.point
    multipliers = jnp.where(
        multipliers > _NOISE_UNITS * problem.eps * problem.baseline, multipliers, 0
    )
    more, fewer = (identify(problem, x, exact.best.duals, multipliers, t)[0] for t in (near, -near))
    u = problem.loss_inputs(x)
    reach = near * (jnp.abs(u) + jnp.abs(problem.shift))
    return ~more.same_as(fewer) | curvature_jumps(problem, u, reach).any()
