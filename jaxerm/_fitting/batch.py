"""Solving many tasks at once, with all the work on a shared design done once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxerm._batching import budget, chunked, map_marked, map_members, split_marked
from jaxerm._fitting.free_directions import lacks_a_class, loose_features, settle
from jaxerm._fitting.path import along_path, is_path
from jaxerm._fitting.result import Fit
from jaxerm._fitting.solving import begin, conclude, is_tuned, solve_alone, solve_problem
from jaxerm._fitting.task import UNFINISHED, Task
from jaxerm._problem.design import Design
from jaxerm._problem.problem import Problem
from jaxerm._problem.systems import method
from jaxerm.solvers import Optax, Spectral
from jaxerm.solvers._base import Progress, Stop
from jaxerm.solvers._metric import Metric
from jaxerm.solvers._spectral import approach, finish

_SHARING_PAYS = 4
"""The least batch for which one Gram matrix beats a Hessian for each member."""


def solve(task: Task) -> Fit:
    """Solve one task. Under `vmap` this becomes `solve_batch`."""
    needed = task.data.design_bytes() + task.data.newton_bytes()
    budget(task.data.memory, needed)
    if isinstance(task.solver, Optax):  # An optimiser may close over traced numbers.
        return solve_alone(task)
    return chunked(solve_alone, needed, task.data.memory, solve_batch)(task)


class _Shared(NamedTuple):
    merge: Partial
    design: Design
    common: Problem | None
    """The problem, if the members differ in nothing but the regularizer."""

    def prepare(self, member: list[Array]) -> tuple[Task, Problem]:
        task = self.merge(member)
        if self.common is None:
            return task, task.data.problem(self.design)
        return task, self.common.replace(regularizer=task.data.regularizer)


def solve_batch(task: Task, marks: Task, spread: bool = False) -> Fit:
    """Solve the tasks that the marked leaves' leading axes hold."""
    members, merge = split_marked(task, marks)
    first = merge([leaf[0] for leaf in members])
    data, size = first.data, len(members[0])
    budget(data.memory, data.design_bytes() + data.newton_bytes())
    if marks.data.X:
        needed = min(data.lone_bytes(), data.memory)
        options: dict[str, Any] = {"member_bytes": needed, "memory": data.memory, "spread": spread}
        return map_marked(solve_alone, task, marks, **options)

    shares = task.data.shares().mean(0) if marks.data.weights else data.shares()
    shares = shares if first.typical is None else first.typical
    design = data.design(
        shares, narrow=is_tuned(task), briefly=is_tuned(task) and data.loss.quadratic
    )
    own_sample = any(jax.tree.leaves(marks.data.replace(regularizer=None)))
    shared = _Shared(merge, design, None if own_sample else data.problem(design))
    own_metric = not marks.data.weights and first.typical is None
    room = data.memory - data.design_bytes()
    over = functools.partial(map_members, spread=spread)

    def run(metric: Metric, batch: Any, starts: Array | None, stop: Stop | None) -> Progress:
        one = Partial(functools.partial(_approach, own=own_metric), shared, metric, stop)
        return over(one, (batch, starts), member_bytes=data.product_bytes(), memory=room, least=128)

    if not shares_metric(first, size):
        started = None
    elif shared.common is not None and is_path(task, marks):
        started = along_path(run, shared.common, members[0], task.stop)
    else:
        started = run(Metric.build(design, shares, data.regularizer.isotropic), members, None, None)

    # Each Hessian copies X, so few are formed at once: scratch memory stays of order batch × n.
    needed = data.newton_bytes() if task.thorough or started is None else data.product_bytes()
    room = min(room, max(needed, size * data.product_bytes(), 2**22))
    return over(Partial(_complete, shared), (members, started), member_bytes=needed, memory=room)


def shares_metric(task: Task, size: int) -> bool:
    """Tell whether so many members on one design start with steps that share a Gram matrix."""
    if task.solver is not None:
        return isinstance(task.solver, Spectral)
    suited = Spectral.takes(task.data.loss, task.data.regularizer)
    pays = size >= _SHARING_PAYS or task.typical is not None
    return suited and pays and method(task.data.X.shape[-2], task.data.columns) == "columns"


def _approach(
    shared: _Shared, metric: Metric, stop: Stop | None, pair: Any, *, own: bool
) -> Progress:
    member, guess = pair
    task, problem = shared.prepare(member)
    start = begin(task.replace(stop=stop or task.stop), problem, guess)
    return approach(problem, metric, *start, own=own)


def _complete(shared: _Shared, pair: Any) -> Fit:
    member, progress = pair
    task, problem = shared.prepare(member)
    if progress is None:
        return solve_problem(task, problem)
    _, stop = begin(task, problem)
    if task.thorough:
        return conclude(task, problem, *settle(problem, finish(problem, progress, stop), stop))
    fit = conclude(task, problem, progress, lacks_a_class(problem))
    unfinished = stop.going(problem, progress) | loose_features(problem).any()
    return fit.replace(status=jnp.where(unfinished, UNFINISHED, fit.status))
