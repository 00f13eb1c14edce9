"""The simulation behind Propositions 4 and 5: draw, fit, and score against the population."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import matmul, mean_and_stderr
from jaxerm._core.checks import as_count, as_key, is_staged, is_traced
from jaxerm._fitting import Batch, ConvergenceWarning, Fit, read_call, solve
from jaxerm._runtime.chunks import map_members, map_parts
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.machine import machine_of
from jaxerm._runtime.progress import in_parts
from jaxerm._studies._guarantees import Constants, applies, constants_of, enclosing_ball, guarantees
from jaxerm._studies._result import Study
from jaxerm._studies._samples import SIGN_DRAWS, draw, padded_rows
from jaxerm.distributions import Distribution
from jaxerm.distributions._base import (
    blank_unless,
    checked_regularizer,
    require_trainable,
    warn_unless_found,
)
from jaxerm.distributions._finite import Atoms
from jaxerm.losses import Loss
from jaxerm.regularizers import Ball, Regularizer

_POPULATION = -1
"""The member whose weights are the population's own."""
_HELD_BYTES = 2**27
"""On a CPU, the samples that are held at once. More would gain nothing."""


class _Setting(NamedTuple):
    """What all replicates share."""

    distribution: Distribution
    loss: Loss
    regularizer: Regularizer
    constants: Constants
    valid: Any


class _Outcome(NamedTuple):
    """What one replicate yields."""

    risk: Array
    penalty: Array
    train_objective: Array
    gap: Array
    converged: Array
    rademacher: Any = None


def excess_risk(
    key: Array,
    distribution: Distribution,
    loss: str | Loss,
    regularizer: Regularizer | None,
    sizes: Any,
    *,
    replicates: int = 256,
    bounds: bool = True,
    solver: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    memory: float | None = None,
    progress: bool = False,
) -> Study:
    """Measure the expected excess risk of ERM at each sample size, beside its bounds.

    Each replicate draws a sample, fits it with no intercept, and takes the exact population risk.
    A ball gives Proposition 4 of Bach (2020), and an l2 or elastic-net penalty Proposition 5.
    The numbers for one size depend on the key and that size only. Fits that do not converge stay
    in the means, with their gaps, and are counted in `failed`.

    Args:
        key: The source of all samples.
        distribution: The population, from `jaxerm.distributions`.
        loss: A convex loss or its name.
        regularizer: One ball or penalty, or None.
        sizes: The sample sizes, as concrete integers.
        replicates: How many samples to draw at each size.
        bounds: Whether to insist on a Lipschitz constant. If False, a loss that has none is
            accepted, and its bounds are infinite.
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
    require_distribution(distribution)
    key, sizes = as_key(key), _as_sizes(sizes)
    replicates = as_count("replicates", replicates, least=2)
    distribution, loss, valid = distribution._checked_with(loss)
    require_trainable(loss)
    regularizer, allowed = checked_regularizer(regularizer, distribution)
    constants = constants_of(distribution, loss, regularizer)
    if bounds and not is_traced(constants) and applies(constants) and np.isinf(constants.G):
        raise ValueError(
            f"{type(loss).__name__} has no finite Lipschitz constant here, so the bounds do not "
            "apply. Use a ball and a distribution with bounded features and targets, or a "
            'Lipschitz loss such as "logistic", or pass bounds=False to simulate without them.'
        )
    setting = _Setting(distribution, loss, regularizer, constants, valid & allowed)
    options = {"solver": solver, "tol": tol, "max_steps": max_steps, "memory": memory}
    at_defaults = solver is None and tol is None and max_steps is None

    @functools.cache
    def population() -> _Outcome:
        best = distribution._best(loss, regularizer, setting.valid)
        penalty = best.objective - best.risk
        return _Outcome(best.risk, penalty, best.objective, best.gap, best.converged)

    def at_size(n: int) -> dict[str, Array]:
        rows = padded_rows(distribution, n)
        # Where a sample is a weighting of atoms, so is the population. It then joins the batch,
        # which saves compiling a fit for it alone.
        joins = rows is None and at_defaults
        members = np.arange(_POPULATION if joins else 0, replicates, dtype=np.int32)
        simulate = functools.partial(
            _simulate, key, setting, np.int32(n), rows, options, len(sizes)
        )
        outcomes = in_parts(simulate, members, progress=progress, label=f"n = {n}")
        return _summarize.sized(
            replicates, setting, np.int32(n), outcomes, None if joins else population()
        )

    study, found = _join.sized(len(sizes), replicates, [at_size(n) for n in sizes], setting)
    warn_unless_found(found, study.optimum_gap)
    if not is_traced(study) and (failed := int(np.sum(np.asarray(study.failed)))):
        warnings.warn(
            f"{failed} of {replicates * len(sizes)} fits did not converge. They are kept in the "
            "means and counted in `failed`. Raise max_steps, use float64, or regularize more.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return study


def require_distribution(distribution: Any) -> None:
    """Refuse anything but a distribution, with a hint for those who passed their data."""
    if not isinstance(distribution, Distribution):
        raise ValueError(
            f"distribution must come from jaxerm.distributions, but it is a "
            f"{type(distribution).__name__}. For a data set pass Empirical(X, y)."
        )


def _as_sizes(sizes: Any) -> list[int]:
    if is_traced(sizes):
        raise ValueError("sizes set the shapes of the samples, so they must be concrete.")
    array = np.atleast_1d(sizes)
    is_list = array.ndim == 1 and array.size > 0 and array.dtype.kind in "iuf"
    if not is_list or not np.all((array >= 1) & (array <= 2**30) & (array == np.round(array))):
        raise ValueError(f"sizes must be a list of whole numbers from 1 to 2**30, not {sizes!r}.")
    return [int(n) for n in array]


def _simulate(
    key: Array,
    setting: _Setting,
    n: Any,
    rows: int | None,
    options: dict[str, Any],
    repeats: int,
    members: Any,
) -> _Outcome:
    """Draw, fit and score these replicates, holding the samples of a few at a time."""
    distribution, loss, regularizer, _, _ = setting
    machine, memory = machine_of(distribution), options["memory"]
    entries = (
        (1 + SIGN_DRAWS) * distribution._count() if rows is None else rows * distribution.dimension
    )  # type: ignore[attr-defined]
    sample_bytes = 2 * entries * distribution._dtype.itemsize
    held = machine.budget(memory, 2 * sample_bytes) // 2
    held = (held if machine.cache is None else min(held, _HELD_BYTES)) * machine.devices

    def run(members: Any) -> _Outcome:
        X, y, counts, sums, probabilities = _draw(rows, memory, key, distribution, n, members)
        task, batch = read_call(
            "fit" if rows is None else "fit_batch",
            X,
            y,
            loss,
            regularizer.map_numbers(
                lambda number: number[None] if rows is not None and number.ndim else number
            ),
            **options,
        )
        varying = {"data.weights", *(batch.varying if batch else ())}
        task = task.with_data(weights=counts).replace(metric_weights=probabilities)
        return _score(
            memory,
            setting,
            solve(task, Batch(len(members), frozenset(varying)), repeats=repeats),
            sums,
        )

    staged = is_staged(key, setting, options["solver"], options["tol"])
    return map_parts(run, members, max(held // sample_bytes, 1), staged=staged)


@functools.partial(Program, static=2)
def _draw(
    rows: int | None, memory: Any, key: Array, distribution: Distribution, n: Array, members: Array
) -> tuple[Any, ...]:
    """Return X, y, the rows' counts, the means of signed rows, and any atoms' probabilities.

    Atoms are shared by the replicates, which differ in their counts alone.
    """
    atoms = distribution._atoms() if rows is None and isinstance(distribution, Atoms) else None

    def replicate(member: Array) -> tuple[Any, ...]:
        own_key = jax.random.fold_in(jax.random.fold_in(key, n), member)
        X, y, counts, signs = draw(own_key, distribution, n, rows)
        sums = matmul(signs, X) / n.astype(X.dtype)
        if atoms is None:
            return X, y, counts, sums
        return jnp.where(member == _POPULATION, atoms[2], counts), sums

    entries = 32 * len(atoms[1]) if atoms else (rows or 0) * (4 * distribution.dimension + 32)
    needed = min(entries * distribution._dtype.itemsize, machine_of().budget(memory))
    drawn = map_members(replicate, members, member_bytes=needed, memory=memory, spread=True)
    return (
        (*drawn, None) if atoms is None else (*atoms[:2], *drawn, jax.lax.stop_gradient(atoms[2]))
    )


@functools.partial(Program, static=1)
def _score(memory: Any, setting: _Setting, fits: Fit, sums: Array) -> _Outcome:
    distribution, loss, regularizer, constants, _ = setting
    ball = enclosing_ball(regularizer, constants)

    def replicate(member: tuple[Fit, Array]) -> _Outcome:
        fit, sums = member
        return _Outcome(
            risk=distribution._risk(fit.theta, fit.intercept, loss),
            penalty=regularizer.penalty(fit.theta),
            train_objective=fit.objective,
            gap=fit.gap,
            converged=fit.converged,
            rademacher=ball.support(sums).mean(),
        )

    needed = distribution._risk_size() * distribution._dtype.itemsize
    return map_members(replicate, (fits, sums), member_bytes=needed, memory=memory, spread=True)


@Program
def _summarize(
    setting: _Setting, n: Array, outcomes: _Outcome, best: _Outcome | None
) -> dict[str, Array]:
    """Average over the replicates. If `best` is None, it is the first of the outcomes."""
    if best is None:
        best = _Outcome(*(leaf[0] for leaf in outcomes))
        outcomes = _Outcome(*(leaf[1:] for leaf in outcomes))
    optimum = best.risk + best.penalty
    excess, stderr = mean_and_stderr(outcomes.risk - optimum)
    objective = mean_and_stderr(outcomes.risk + outcomes.penalty - optimum)
    rademacher, rademacher_stderr = mean_and_stderr(outcomes.rademacher)
    epsilon = jnp.maximum(outcomes.gap, 0).mean()
    is_ball = isinstance(setting.regularizer, Ball)
    summary = {
        "sizes": n,
        "excess": excess,
        "stderr": stderr,
        "objective_excess": objective[0],
        "objective_stderr": objective[1],
        "rademacher": rademacher,
        "rademacher_stderr": rademacher_stderr,
        "optimization_error": epsilon,
        "risk": outcomes.risk.mean(),
        "train_risk": jnp.mean(outcomes.train_objective - outcomes.penalty),
        "failed": jnp.sum(~(outcomes.converged & setting.valid), dtype=jnp.int32),
        "optimum": optimum,
        "optimum_gap": best.gap,
        "found": best.converged,
        **guarantees(setting.constants, is_ball, n, rademacher, epsilon),
    }
    return blank_unless(setting.valid, summary)


@functools.partial(Program, static=1)
def _join(replicates: int, parts: list[dict[str, Array]], setting: _Setting) -> tuple[Study, Array]:
    """Stack the sizes. Also tell whether the population's optimum was found."""
    columns = jax.tree.map(lambda *values: jnp.stack(values), *parts)
    found = columns.pop("found").all()
    shared = {"optimum": columns["optimum"].min(), "optimum_gap": columns["optimum_gap"].max()}
    shared |= blank_unless(setting.valid, setting.constants)._asdict()
    proposition = 4 if isinstance(setting.regularizer, Ball) else 5
    return Study(**columns | shared, replicates=replicates, proposition=proposition), found
