"""The replicates of a study at one size: draw the samples, fit them as a batch, and score them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import matmul
from jaxerm._core.checks import is_staged
from jaxerm._fitting import Batch, Fit, read_call, solve
from jaxerm._runtime.chunks import map_members, map_parts
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.machine import machine_of
from jaxerm._studies._guarantees import Constants, enclosing_ball
from jaxerm._studies._samples import SIGN_DRAWS, draw
from jaxerm._studies._sandwich import MOST_COEFFICIENTS
from jaxerm._studies._setting import Setting
from jaxerm.distributions import Distribution
from jaxerm.distributions._optimum import has_no_solution
from jaxerm.distributions._sampled import BLOCKS, Estimated, draw_each
from jaxerm.losses import ZeroOne

POPULATION = -1
"""The member whose weights are the population's own."""


class Trial(NamedTuple):
    """What all replicates share."""

    key: Array
    setting: Setting
    constants: Constants
    sampler: Distribution | None
    """The source of the samples, if that is not the setting's own distribution."""
    options: dict[str, Any]
    """The intercept, solver, tol, max_steps and memory of `fit`."""


class Replicates(NamedTuple):
    """What each replicate yields."""

    risk: Array
    penalty: Array
    train_objective: Array
    gap: Array
    status: Array
    rademacher: Any = None
    zero_one_risk: Any = None
    block_risks: Any = None
    theta: Any = None
    """Kept only if it is short enough to predict from."""
    intercept: Any = None


class _Samples(NamedTuple):
    X: Array
    y: Array
    counts: Array
    signed_means: Array
    """The mean of the rows under a few draws of random signs."""
    probabilities: Array | None
    """Those of the atoms, if these are the X and y of every replicate."""


def simulate(trial: Trial, n: Any, rows: int | None, members: Any) -> Replicates:
    """Run these replicates on samples of `padded_rows` rows, holding a few samples at a time."""
    key, setting, constants, sampler, options = trial
    (distribution, loss, regularizer, _), memory = setting, options["memory"]
    if rows is not None:  # A batch takes strengths for each feature as (1, d).
        rowed = regularizer.map_numbers(lambda a: a[None] if a.ndim else a)
        regularizer = rowed.replace(**regularizer._weight_fields())

    def run(members: Any) -> Replicates:
        given = None if sampler is None else _from_sampler(trial, n, rows, members)
        samples = _draw(rows, loss._scores, memory, key, distribution, n, members, given)
        call: Any = "fit" if rows is None else "fit_batch"
        task, batch, *_ = read_call(call, samples.X, samples.y, loss, regularizer, **options)
        task = task.with_data(weights=samples.counts).replace(metric_weights=samples.probabilities)
        varying = frozenset({"data.weights", *(batch.varying if batch else ())})
        fits = solve(task, Batch(len(members), varying))
        return _score(memory, setting, constants, fits, samples.signed_means)

    length = machine_of(distribution).holding_length(_sample_bytes(distribution, rows), memory)
    staged = is_staged(key, setting, options["solver"], options["tol"])
    return map_parts(run, members, length, staged=staged)


def _from_sampler(trial: Trial, n: Any, rows: Any, members: Any) -> Any:
    """Draw samples of exactly n rows, since a sampler's may be sorted, and pad them."""
    assert trial.sampler is not None
    X, y = draw_each(trial.sampler, _sampling_keys(trial.key, n, members), int(n))
    y = trial.setting.distribution._codes_of(y, trial.setting.loss)
    repeated = np.arange(rows) % n
    return X[:, repeated], y[:, repeated]


@Program
def _sampling_keys(key: Array, n: Array, members: Array) -> Array:
    return jax.vmap(lambda member: jax.random.split(_own_key(key, n, member))[0])(members)


def _own_key(key: Array, n: Array, member: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, n), member)


def _sample_bytes(distribution: Any, rows: int | None) -> int:
    """Count what one replicate's sample holds: its rows, or a count for each atom."""
    d = distribution.dimension
    entries = distribution._count() + SIGN_DRAWS * d if rows is None else rows * (d + 2)
    return entries * distribution._dtype.itemsize


def result_bytes(setting: Setting) -> int:
    """Count what is kept of one replicate until its size is summarised."""
    distribution, p = setting.distribution, setting.distribution.dimension * setting.loss._scores
    entries = len(Replicates._fields) + p * (p <= MOST_COEFFICIENTS)
    entries += BLOCKS * isinstance(distribution, Estimated)
    return entries * distribution._dtype.itemsize


def working_bytes(distribution: Any, rows: int | None) -> int:
    """Estimate what one replicate takes from start to end, to refuse it before it is drawn."""
    n, d = rows or distribution._count(), distribution.dimension
    sparse = rows is None and distribution._sparse_rows()
    entries = 32 * d if sparse else 4 * n * d + 4 * min(n, d) ** 2
    entries += 32 * n + distribution._risk_size()
    return entries * distribution._dtype.itemsize


@functools.partial(Program, static=3)
def _draw(
    rows: int | None,
    outputs: int,
    memory: Any,
    key: Array,
    distribution: Any,
    n: Array,
    members: Array,
    given: tuple[Array, Array] | None = None,
) -> _Samples:
    X, y, probabilities = distribution._atoms() if rows is None else (None, None, None)

    def replicate(own: tuple[Array, Any]) -> tuple[Array, ...]:
        member, rows_given = own
        sample = draw(_own_key(key, n, member), distribution, n, rows, outputs, rows_given)
        means = matmul(sample.signs, sample.X).reshape(SIGN_DRAWS, -1) / n.astype(sample.X.dtype)
        if probabilities is None:
            return sample.X, sample.y, sample.counts, means
        return jnp.where(member == POPULATION, probabilities, sample.counts), means

    needed = min(16 * _sample_bytes(distribution, rows), machine_of().budget(memory))
    drawn = map_members(
        replicate, (members, given), member_bytes=needed, memory=memory, spread=True
    )
    shared = () if probabilities is None else (X, y)
    return _Samples._make((*shared, *drawn, jax.lax.stop_gradient(probabilities)))


@functools.partial(Program, static=1)
def _score(
    memory: Any, setting: Setting, constants: Constants, fits: Fit, signed_means: Array
) -> Replicates:
    distribution, loss, regularizer, _ = setting
    errors = ZeroOne()._for_classes(loss._scores) if loss._multiclass else ZeroOne()
    ball = enclosing_ball(regularizer, constants)
    if loss._multiclass:
        regularizer = regularizer._for_outputs(distribution.dimension, loss._scores)

    def replicate(member: tuple[Fit, Array]) -> Replicates:
        fit, means = member
        predictor = fit.theta, fit.intercept
        # Adding NaN keeps the fit's own derivative, which selecting it would turn into 0.
        blank = jnp.where(has_no_solution(fit.status), jnp.nan, jnp.zeros_like(fit.gap))
        error = distribution._risk(*predictor, errors) + blank if loss._classifies else None
        return Replicates(
            risk=distribution._risk(*predictor, loss) + blank,
            penalty=regularizer.penalty(fit.theta.T.ravel()),
            train_objective=fit.objective + blank,
            gap=fit.gap,
            status=fit.status,
            rademacher=ball.support(means).mean(),
            zero_one_risk=error,
            block_risks=distribution._block_risks(*predictor, loss),
            theta=fit.theta if fit.theta.size <= MOST_COEFFICIENTS else None,
            intercept=fit.intercept,
        )

    needed = loss._scores * distribution._risk_size() * distribution._dtype.itemsize
    members = fits, signed_means
    return map_members(replicate, members, member_bytes=needed, memory=memory, spread=True)
