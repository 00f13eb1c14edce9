"""Which tasks the native engine serves."""

import functools
import logging

import jax

from jaxerm import _native, losses
from jaxerm._core.arrays import format_bytes
from jaxerm._core.checks import is_staged, is_traced
from jaxerm._fitting.native import MOST_UNKNOWNS, coupled_outputs, is_narrow, unknowns
from jaxerm._fitting.task import Data, Task
from jaxerm._fitting.traits import Traits
from jaxerm.regularizers import (
    ElasticNetPenalty,
    GroupL1Penalty,
    L1Ball,
    L1Penalty,
    L2Ball,
    L2Penalty,
)
from jaxerm.regularizers._penalties import NoPenalty

_MOST_OUTPUTS = 1024
_LOSSES = frozenset(getattr(losses, name) for name in _native.LOSSES)
"""Subclasses may override any formula, so only these very types count."""
_REGULARIZERS = NoPenalty, L2Penalty, L1Penalty, ElasticNetPenalty, GroupL1Penalty, L2Ball, L1Ball
_NOT_BUILT = "its CPU kernels were not built"
_say_once = functools.cache(logging.getLogger("jaxerm").warning)


def serves(task: Task, traits: Traits) -> bool:
    """Tell whether the native engine takes a task. Raise if it was asked for and cannot."""
    if (reason := obstacle(task, traits)) and task.engine == "native":
        raise ValueError(f"The native engine cannot serve this call, because {reason}.")
    if reason == _NOT_BUILT:
        _say_once(
            f"jaxerm's fits will wait for a compiler, because {reason}. To get them, install a "
            "C++20 compiler and then jaxerm again. JAXERM_ENGINE=xla turns this message off."
        )
    return reason is None


def obstacle(task: Task, traits: Traits) -> str | None:
    """Say why the native engine does not take a task, or return None if it does."""
    data, machine = task.data, task.machine
    loss, regularizer = type(data.loss), type(data.regularizer)
    in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    may_be_sharded = machine.devices > 1 and not in_shard_map and is_staged(task)
    reasons = [
        (task.engine == "xla", "the XLA engine was asked for"),
        (machine.platform != "cpu", f"the call runs on a {machine.platform}"),
        (traits.sharded or may_be_sharded, "its arrays may be divided among devices"),
        (task.solver is not None, "a solver was given"),
        (task.history_length is not None, "it keeps no history"),
        (task.float64 is False, "it computes in float64"),
        (loss not in _LOSSES, f"it has no kernel for {loss.__name__}"),
        (regularizer not in _REGULARIZERS, f"it has no kernel for {regularizer.__name__}"),
    ]
    for holds, reason in reasons + _limits_of_size(task, traits):
        if holds:
            return reason
    if _least_memory(data, traits) > task.memory:
        return f"its working memory does not fit the budget of {format_bytes(task.memory)}"
    return _NOT_BUILT if _native.kernels() is None else None


def differentiates(data: Data) -> bool:
    """Tell whether the kernels also solve for the derivative of a fit that they serve."""
    if is_narrow(data):
        return unknowns(data) <= MOST_UNKNOWNS
    return data.loss.smooth and not isinstance(data.regularizer, L1Ball | L2Ball)


def _limits_of_size(task: Task, traits: Traits) -> list[tuple[bool, str]]:
    """List what the kernels cannot do without a dense Hessian of all the coefficients."""
    data, narrow = task.data, is_narrow(task.data)
    if narrow and unknowns(data) <= MOST_UNKNOWNS:
        return []
    size = "X is sparse" if traits.sparse else "there are many coefficients"
    # A traced strength may turn out to be zero. The fit then fails, and says so in its status.
    is_trusted = is_traced(data.regularizer) and (narrow or task.engine == "native")
    has_groups = isinstance(data.regularizer, GroupL1Penalty)
    is_linear_program = isinstance(data.regularizer, L1Ball) and not data.loss.smooth
    return [
        (not (traits.restrained or is_trusted), f"{size}, and a feature may have no penalty"),
        (has_groups and data.bounds is not None, f"{size}, and groups have bounds"),
        (is_linear_program, f"{size}, and a loss with kinks is in an L1Ball"),
        (coupled_outputs(data) > _MOST_OUTPUTS, f"over {_MOST_OUTPUTS} outputs are tied together"),
    ]


def _least_memory(data: Data, traits: Traits) -> int:
    """Estimate the bytes for one member on one thread.

    Those are its rows' numbers, and either four matrices, or a copy of X and the columns' numbers.
    """
    outputs, (n, d) = coupled_outputs(data), data.X.shape[-2:]
    if is_narrow(data):
        numbers = 7 * outputs if data.loss.smooth else 24
        return 8 * numbers * n + 4 * 64 * min(unknowns(data), MOST_UNKNOWNS) ** 2
    copies = (2 if data.loss.smooth else 4) if traits.sparse else 1
    return copies * traits.entries * traits.itemsize + 192 * outputs * (n + d)
