"""The simulation behind Propositions 4 and 5: draw, fit, and score against the population."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import mean_and_stderr
from jaxerm._core.caller import warn
from jaxerm._core.checks import as_count, as_flag, as_key, is_traced
from jaxerm._core.pathwise import refuse_derivative_through_jumps
from jaxerm._fitting import ConvergenceWarning, Status
from jaxerm._runtime.chunks import take
from jaxerm._runtime.compilation import Unoptimised
from jaxerm._runtime.machine import agree_on_memory, machine_of, refuse_oversized
from jaxerm._runtime.progress import in_parts
from jaxerm._studies._failures import failed_fits
from jaxerm._studies._grid import over_grid
from jaxerm._studies._guarantees import Constants, applies, constants_of, guarantees
from jaxerm._studies._replicates import (
    POPULATION,
    Replicates,
    Trial,
    result_bytes,
    simulate,
    working_bytes,
)
from jaxerm._studies._result import BALL_PROPOSITION, PENALTY_PROPOSITION, Study
from jaxerm._studies._samples import padded_rows
from jaxerm._studies._setting import Setting, as_sizes, read_population, read_setting
from jaxerm._studies._theory import with_theory
from jaxerm.distributions import Distribution, Optimum
from jaxerm.distributions._base import blank_unless
from jaxerm.distributions._optimum import warn_unless_found
from jaxerm.distributions._sampled import is_sampler
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._base import is_constraint

_KEPT_BYTES = 40
"""The most that a study keeps of each replicate: five numbers."""


def excess_risk(
    key: Array,
    distribution: Distribution,
    loss: str | Loss,
    regularizer: Regularizer | None,
    sizes: Any,
    *,
    replicates: int = 256,
    intercept: bool = False,
    bounds: bool = True,
    predict: bool | None = None,
    solver: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    memory: float | None = None,
    progress: bool = False,
) -> Study:
    """Measure the expected excess risk of ERM at each size, beside bounds and a prediction.

    Each replicate draws a sample, fits it, and takes its population risk.
    A ball gives Proposition 4 of Bach (2020), and an l2 or elastic-net penalty Proposition 5.
    The numbers for one size depend on the key and that size only. Fits that stop short of `tol`
    stay in the means, with their gaps. Those with no minimiser make the means at their size NaN.
    Both are counted in `failed`, and `notes` gives the cause.

    Args:
        key: The source of all samples.
        distribution: The population, from `jaxerm.distributions`.
        loss: A convex loss or its name. The softmax and log links need an `Empirical` or a
            `Sampler`.
        regularizer: A ball, a penalty or None. A vector of radii or strengths is a grid, whose
            members see the same samples and give every field a first axis. For strengths that
            differ by feature use the penalty's `weights`, or a grid of shape (members, d).
        sizes: The sample sizes, as concrete integers.
        replicates: How many samples to draw at each size.
        intercept: Whether to fit an unpenalised intercept. The theory assumes none, so the bounds
            are then infinite and the predictions NaN.
        bounds: Whether to insist on a Lipschitz constant. If False, a loss that has none is
            accepted, and its bounds are infinite.
        predict: Whether to add `predict_excess_risk` and the fast bound, where they apply. By
            default they are left out for several hundred coefficients or more.
        solver: Passed to `fit`.
        tol: Passed to `fit`.
        max_steps: Passed to `fit`.
        memory: The working budget in bytes on each device. Samples are drawn chunk by chunk.
        progress: Whether to show a progress bar for each size.

    >>> coin = je.distributions.BiasedCoin(0.2)
    >>> study = je.excess_risk(jax.random.key(0), coin, "hinge", je.L2Ball(1.0), [1, 25])
    >>> print(study.bound, study.excess < study.bound / 5)
    [2.  0.4] [ True  True]
    """
    population, key, sizes = read_population(distribution), as_key(key), as_sizes(sizes)
    if predict not in (None, True, False):
        raise ValueError(f"predict must be True, False or None, but it is {predict!r}.")
    sampler = distribution if is_sampler(distribution) else None
    options: dict[str, Any] = {
        "intercept": as_flag("intercept", intercept),
        "solver": solver,
        "tol": tol,
        "max_steps": max_steps,
        "memory": memory,
    }
    replicates = as_count("replicates", replicates, least=2)

    def at(regularizer: Regularizer | None) -> Study:
        setting = read_setting(population, loss, regularizer)
        study, best = measure(key, setting, sizes, replicates, bounds, progress, sampler, **options)
        return with_theory(study, distribution, setting, sizes, predict, best)

    return over_grid(at, regularizer, population, replicates * len(sizes) * _KEPT_BYTES)


def measure(
    key: Array,
    setting: Setting,
    sizes: list[int],
    replicates: int,
    bounds: bool = False,
    progress: bool = False,
    sampler: Distribution | None = None,
    *,
    intercept: bool = False,
    solver: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    memory: float | None = None,
) -> tuple[Study, Optimum]:
    """Simulate a study. Also return the population's optimum, whose θ is None if it is long."""
    distribution, loss, regularizer, valid = setting
    replicates = as_count("replicates", replicates, least=2)
    agree_on_memory()
    layouts = {n: padded_rows(distribution, n) for n in sizes}
    refuse_oversized(
        f"A study of {replicates:,} replicates for each size",
        replicates * (result_bytes(setting) + len(sizes) * _KEPT_BYTES),
        "Use fewer replicates.",
    )
    needed = working_bytes(distribution, layouts[max(sizes)])
    if memory is None:
        refuse_oversized(f"Fitting a sample of {max(sizes):,} rows", needed, "Use smaller sizes.")
    machine_of(distribution).budget(memory, needed)
    if sampler is None and is_traced(distribution):
        refuse_derivative_through_jumps(
            lambda key: distribution.sample(key, 2),
            type(distribution).__name__,
            "Differentiate predict_excess_risk, or take finite differences.",
        )
    constants = constants_of(distribution, loss, regularizer, intercept)
    insists = bounds and not intercept and not is_traced(constants)
    if insists and applies(constants) and np.isinf(constants.G):
        raise ValueError(
            f"{type(loss).__name__} has no finite Lipschitz constant here, so the bounds do not "
            "apply. Use a ball and a distribution with bounded features and targets, or a "
            'Lipschitz loss such as "logistic", or pass bounds=False to simulate without them.'
        )
    options = {"solver": solver, "tol": tol, "max_steps": max_steps, "memory": memory}
    trial = Trial(key, setting, constants, sampler, options | {"intercept": intercept})
    # Where a sample is a weighting of atoms, so is the population. It then joins the batch, which
    # saves compiling a fit for it alone.
    at_defaults = solver is None and tol is None and max_steps is None
    joins = {n: rows is None and at_defaults for n, rows in layouts.items()}
    alone = None if all(joins.values()) else distribution._best(loss, regularizer, valid, intercept)

    def at_size(n: int) -> dict[str, Any]:
        members = np.arange(POPULATION if joins[n] else 0, replicates, dtype=np.int32)
        run = functools.partial(simulate, trial, np.int32(n), layouts[n])
        outcomes = in_parts(run, members, progress=progress, label=f"n = {n}")
        apart = None if joins[n] else alone
        return _summarize(setting, constants, np.int32(n), outcomes, apart)

    parts = [at_size(n) for n in sizes]
    study, best = _join(replicates, intercept, parts, setting, constants)
    warn_unless_found(best)
    if notes := failed_fits(study):
        warn("\n".join(notes), ConvergenceWarning)
    return study, best


@Unoptimised
def _summarize(
    setting: Setting, constants: Constants, n: Array, outcomes: Replicates, apart: Optimum | None
) -> dict[str, Any]:
    """Average over the replicates. The optimum was solved `apart`, or is the first outcome."""
    distribution, loss, regularizer, valid = setting
    if apart is None:
        best, outcomes = take(outcomes, 0), take(outcomes, slice(1, None))
    else:
        blocks = distribution._block_risks(apart.theta, apart.intercept, loss)
        numbers = apart.risk, apart.objective - apart.risk, apart.objective, apart.gap
        best = Replicates(*numbers, apart.status, block_risks=blocks, theta=apart.theta)
    optimum, objectives = best.risk + best.penalty, outcomes.risk + outcomes.penalty
    excess, stderr = mean_and_stderr(outcomes.risk - optimum)
    objective_excess, objective_stderr = mean_and_stderr(objectives - optimum)
    risk_stderr = jnp.zeros_like(stderr)
    if best.block_risks is not None:
        blocks = outcomes.block_risks.mean(0)
        # The optimum is fitted to the rows that estimate it, which is a sample of that size.
        optimism = objective_excess * n.astype(stderr.dtype) / distribution._count()
        error = jnp.hypot(mean_and_stderr(blocks - best.block_risks)[1], optimism)
        stderr, objective_stderr = jnp.hypot(stderr, error), jnp.hypot(objective_stderr, error)
        risk_stderr = mean_and_stderr(blocks)[1]
    found = best.status == Status.CONVERGED.value
    # An error in the optimum shifts every excess, and the standard error does not show it.
    blank = jnp.where(found | (best.gap <= objective_stderr), jnp.zeros_like(excess), jnp.nan)
    excess, objective_excess = excess + blank, objective_excess + blank
    statuses = jnp.where(valid, outcomes.status, Status.INVALID_INPUT.value)
    rademacher, rademacher_stderr = mean_and_stderr(outcomes.rademacher)
    epsilon = jnp.maximum(outcomes.gap, 0).mean()
    variance = None
    if outcomes.theta is not None:
        mean_fit = outcomes.theta.mean(0), outcomes.intercept.mean(0)
        variance = outcomes.risk.mean() - distribution._risk(*mean_fit, loss)
    summary = {
        "sizes": n,
        "excess": excess,
        "stderr": stderr,
        "objective_excess": objective_excess,
        "objective_stderr": objective_stderr,
        "rademacher": rademacher,
        "rademacher_stderr": rademacher_stderr,
        "optimization_error": epsilon,
        "risk": outcomes.risk.mean(),
        "risk_stderr": risk_stderr,
        "variance": variance,
        "zero_one_risk": outcomes.zero_one_risk.mean() if loss._classifies else None,
        "train_risk": jnp.mean(outcomes.train_objective - outcomes.penalty),
        "failed": jnp.sum(statuses != Status.CONVERGED.value, dtype=jnp.int32),
        "replicate_risk": outcomes.risk,
        "replicate_objective": objectives,
        "replicate_zero_one_risk": outcomes.zero_one_risk,
        "replicate_gap": outcomes.gap,
        "replicate_status": statuses,
        "optimum": optimum,
        "optimum_gap": best.gap,
        "best": Optimum(best.theta, 0 * optimum, best.risk, optimum, best.gap, found, best.status),
        **guarantees(constants, is_constraint(regularizer), loss._scores, n, rademacher, epsilon),
    }
    return blank_unless(valid, summary, setting)


@functools.partial(Unoptimised, static=2)
def _join(
    replicates: int,
    intercept: bool,
    parts: list[dict[str, Any]],
    setting: Setting,
    constants: Constants,
) -> tuple[Study, Optimum]:
    """Stack the sizes. Also return the population's optimum."""
    columns = jax.tree.map(lambda *values: jnp.stack(values), *parts)
    optima = columns.pop("best")
    best = take(optima, 0).replace(converged=optima.converged.all(), status=optima.status.max())
    shared = {"optimum": columns["optimum"].min(), "optimum_gap": columns["optimum_gap"].max()}
    shared |= blank_unless(setting.valid, constants, setting)._asdict()
    shared["dimension"] = jnp.int32(setting.distribution.dimension)
    proposition = BALL_PROPOSITION if is_constraint(setting.regularizer) else PENALTY_PROPOSITION
    if intercept:
        columns |= {name: columns[name] + jnp.inf for name in columns if name.endswith("bound")}
    settings = {"replicates": replicates, "proposition": proposition, "intercept": intercept}
    return Study(**columns | shared | settings), best
