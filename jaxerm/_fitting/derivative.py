"""The derivative rule of a fit: that of the exact minimiser, or else NaN."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.checks import is_traced
from jaxerm._core.control import select, vary_together, when_any
from jaxerm._core.nan_derivative import total, with_derivative
from jaxerm._fitting.derivative_warning import warning_once, watched
from jaxerm._fitting.implicit import Known, sparse_jvp
from jaxerm._fitting.native_derivative import NativePlan
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Circumstances, Status, failure_report
from jaxerm._fitting.task import Batch, Data
from jaxerm._fitting.xla.solution import XlaPlan, has_minimizer
from jaxerm._runtime.chunks import map_marked
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import partitioned

Plan = NativePlan | XlaPlan
Plans = tuple[Plan, ...]
"""The attempts at a derivative. Each is for the members that the one before leaves."""


class _Attempt(NamedTuple):
    fit: Fit
    """The values to return."""
    moving: tuple[Array, Array, Array]
    """θ, the intercept and the objective, as functions of the data."""
    known: Known


Attached = tuple[Fit, Array]
"""A fit, and whether the derivative of its objective is known. Its status says that of θ."""


def attach(plans: Plans, batch: Batch | None, data: Data, fit: Fit, tol: Array) -> Attached:
    """Make a solver's answer depend on the data. Nothing runs unless a derivative is taken."""
    return _attach(plans, batch, data, fit, lax.stop_gradient(tol))


def with_warning(attached: Attached) -> Fit:
    """Return the fit, which warns if an eager call uses a derivative that is not known."""
    fit, objective_known = attached
    status, objective_known = lax.stop_gradient((fit.status, objective_known))
    # Members with any other failing status get the warning of a plain call.
    if is_traced(status) or not (unknown := np.asarray(status) == Status.NO_DERIVATIVE).any():
        return fit
    lacking = np.where(unknown, status, Status.CONVERGED)
    warn = warning_once(failure_report(lacking, Circumstances(fit.theta.dtype, fit.link)))
    return fit.replace(
        theta=watched(fit.theta, unknown, warn),
        intercept=watched(fit.intercept, unknown, warn),
        objective=watched(fit.objective, unknown & ~np.asarray(objective_known), warn),
    )


@functools.partial(Program, static=2)
def _attach(plans: Plans, batch: Batch | None, data: Data, fit: Fit, tol: Array) -> Attached:
    def attach(arguments: tuple[Data, Fit, Array]) -> Attached:
        return _member(plans, *arguments) if batch is None else _members(plans, batch, *arguments)

    found, known = partitioned(attach, vary_together((data, fit.replace(history=None), tol)))
    return found.replace(history=fit.history), known


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _members(plans: Plans, batch: Batch, data: Data, fit: Fit, tol: Array) -> Attached:
    return fit, fit.converged


def _members_jvp(plans: Plans, batch: Batch, primals: Any, tangents: Any) -> Any:
    fit, tol = lax.stop_gradient(primals[1:])

    def mapped(data: Data) -> Attached:
        return map_marked(
            lambda member: _member(plans, *member),
            (data, fit, tol),
            (batch.marks(data, "data"), jax.tree.map(lambda _: True, fit), False),
            plans[-1].batch_chunk,
            plans[-1].machine,
        )

    return sparse_jvp(mapped, primals[0], tangents[0])


_members.defjvp(_members_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _member(plans: Plans, data: Data, fit: Fit, tol: Array) -> Attached:
    return fit, fit.converged


def _member_jvp(plans: Plans, primals: Any, tangents: Any) -> Any:
    fit, tol = lax.stop_gradient(primals[1:])
    exists = has_minimizer(fit)

    def at_exact_solution(data: Data) -> Attached:
        def again(plan: Plan, last: _Attempt) -> _Attempt:
            return select(last.known.coefficients, last, _attempt(plan, data, fit, tol))

        last = _attempt(plans[0], data, fit, tol)
        for plan in plans[1:]:
            last = when_any(exists & ~last.known.coefficients, functools.partial(again, plan), last)
        found, (theta, intercept, objective), known = last
        lacking, source = found.converged & ~known.coefficients, total(data)
        found = found.replace(
            theta=with_derivative(found.theta, theta, known.coefficients, source),
            intercept=with_derivative(found.intercept, intercept, known.coefficients, source),
            objective=with_derivative(found.objective, objective, known.objective, source),
            status=jnp.where(lacking, Status.NO_DERIVATIVE.value, found.status),
        )
        return found, known.objective

    return sparse_jvp(at_exact_solution, primals[0], tangents[0])


_member.defjvp(_member_jvp, symbolic_zeros=True)


def _attempt(plan: Plan, data: Data, fit: Fit, tol: Array) -> _Attempt:
    """Find the exact solution once, so that no derivative has to go over that search again."""
    end, exact, known = plan.search(lax.stop_gradient(data), fit, tol)
    # The fit gives way to its refinement, so that what is computed from it, and multiplies the
    # derivative in the chain rule, is as accurate as the derivative.
    rise = jnp.maximum(end.objective - fit.objective, 0)
    gains = fit.converged & (end.converged | (rise <= fit.gap))
    is_open = fit.status == Status.STALLED.value
    gains = (known.coefficients & (gains | is_open)) | (is_open & plan.completes)
    refined = fit.replace(
        theta=end.theta,
        intercept=end.intercept,
        objective=end.objective,
        gap=jnp.where(fit.converged, jnp.fmin(end.gap, fit.gap + rise), end.gap),
        steps=jnp.where(is_open & plan.completes, end.steps, fit.steps),
        status=jnp.where(end.converged | (is_open & plan.completes), end.status, fit.status),
    )
    return _Attempt(select(gains, refined, fit), plan.moving(data, exact), known)
