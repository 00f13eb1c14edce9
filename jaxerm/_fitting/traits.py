"""What is known of a task before anything is compiled."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxerm._core.checks import is_traced
from jaxerm._core.tolerances import default_tol
from jaxerm._designs import Compressed, SparseMatrix
from jaxerm._designs.matrices import partial_sums, stored_entries
from jaxerm._fitting.task import Batch, Task
from jaxerm._runtime.chunks import split_marked
from jaxerm._runtime.devices import is_sharded
from jaxerm.regularizers._base import is_semismooth, terms_of, without_ridge
from jaxerm.regularizers._terms import Terms
from jaxerm.solvers import Newton, Solver, Spectral

_ENTRIES_WORTH_SHARDING = 2**24


class Traits(NamedTuple):
    """The facts about one member from which the plan chooses."""

    n: int
    d: int
    outputs: int
    itemsize: int
    intercept: bool
    memory: int
    entries: int
    """How many numbers a product with X reads."""
    partial_sums: int
    dense_columns: int
    sparse: bool

    smooth: bool
    quadratic: bool
    lacks_minimum: bool
    """Whether the loss may fall for ever."""

    has_terms: bool
    """Whether the regularizer lists its ℓ1 and ℓ2 strengths and its balls, by `terms`."""
    second_order: bool
    """Whether Newton's method takes it: it has `terms`, or is a group penalty or has bounds."""
    ridge: bool
    constrained: bool
    kinked: bool
    selects: bool
    """Whether it is made to hold most features at zero."""
    isotropic: bool
    uniform: bool
    """Whether those of its numbers that vary in the batch are the same for all features."""
    absent: bool
    """Whether there is no regularizer."""
    restrained: bool
    """Whether every feature is known to have a positive penalty or a finite ball."""
    lacks_ridge: bool
    """Whether some feature is known to have no ℓ2 strength, so that minimisers may be many."""
    sampled: bool
    """Whether the weights are a study's draws from a population, and so hold no rows out."""
    fixes_features: bool
    """Whether infinite weights may hold features at zero."""
    spectral: bool
    """Whether `Spectral` takes the loss with the regularizer."""

    solver: type[Solver] | None
    warm: bool
    """Whether there is a starting point."""
    exhaustive: bool
    """Whether `tol` and `max_steps` are known to be no laxer than the defaults."""
    checked: bool
    """Whether all values but X's were concrete, and so have been checked."""
    sharded: bool
    """Whether some array is divided among devices."""
    split_rows: bool
    """Whether one large X is, or inside `jit` may be, divided among devices by its rows."""
    float64: bool | None
    """Whether to fall back on a float64 copy of X. Rows that are split have no room for one."""
    given_itemsize: int
    """That of the user's X."""
    rounded: bool = False
    """Whether the caller's arrays were float64, and the task's are their roundings."""
    is_copy: bool = False
    """Whether these are the traits of a float64 copy of a float32 task."""

    @property
    def planned(self) -> bool:
        """Whether the plan chooses the solvers, and ends with Newton's method."""
        return self.second_order and self.solver in (None, Newton, Spectral)

    def own_designs(self, batch: Batch) -> bool:
        """Tell whether the members of a batch must each prepare a design.

        They must if they differ in X, or in which columns are held at zero. So must members that
        differ in their weights and may have many minimisers: a shared design would let the rows of
        weight zero decide which minimiser is found.
        """
        zeros_differ = self.fixes_features and batch.varies("data.regularizer.weights")
        holds_out = batch.varies("data.weights") and not self.sampled
        return batch.varies("data.X") or zeros_differ or (self.lacks_ridge and holds_out)

    def widened(self) -> Self:
        return self._replace(itemsize=8, is_copy=True)

    @property
    def plain_ridge(self) -> bool:
        """Whether the regularizer is one ℓ2 strength for all features, and nothing else."""
        return self.ridge and self.isotropic and not (self.kinked or self.constrained)

    @classmethod
    def of(cls, task: Task, batch: Batch | None = None) -> Self:
        """Read the traits off a task."""
        data, stop, X = task.data, task.stop, task.data.X
        loss, regularizer = data.loss, data.regularizer
        varying: list[Any] = []
        if batch is not None:  # Only the shapes of one member's numbers matter.
            marks = batch.marks(regularizer, "data.regularizer")
            regularizer = jax.tree.map(lambda a, mark: np.zeros(a.shape[mark:]), regularizer, marks)
            varying, _ = split_marked(regularizer, marks)
        regularizer = data.with_bounds(regularizer)
        spelt_out, float64 = terms_of(regularizer), data.X.dtype == np.float64
        terms, has_terms = spelt_out or Terms(), spelt_out is not None
        known = (second_order := is_semismooth(regularizer)) and not is_traced(data.regularizer)
        members = data.regularizer.map_numbers(np.asarray) if known else data.regularizer
        members = batch.by_member_and_feature(members) if batch else members
        free, no_ridge = members.unrestrained() if known else True, without_ridge(members)
        exhaustive = not is_traced(stop) and bool(
            np.asarray(stop.tol) <= data.X.dtype.type(default_tol(loss.smooth, float64))
            and np.asarray(stop.max_steps) >= Newton.default_steps
        )
        is_large = batch is None and stored_entries(X) >= _ENTRIES_WORTH_SHARDING
        split_rows = is_large and task.machine.devices > 1 and (is_traced(X) or is_sharded(X))
        return cls(
            n=data.X.shape[-2],
            d=data.X.shape[-1],
            outputs=data.outputs or 1,
            itemsize=data.X.dtype.itemsize,
            given_itemsize=data.X.dtype.itemsize,
            intercept=data.intercept,
            memory=task.memory,
            entries=stored_entries(X),
            partial_sums=partial_sums(X),
            dense_columns=(X._full if isinstance(X, SparseMatrix) else X).shape[-1],
            sparse=isinstance(X, SparseMatrix | Compressed),
            smooth=loss.smooth,
            quadratic=loss.quadratic,
            lacks_minimum=loss._by_row or (loss._classifies and loss.smooth and not loss.quadratic),
            has_terms=has_terms,
            second_order=second_order,
            ridge=terms.l2 is not None,
            constrained=bool(terms.limits),
            kinked=terms.kinked or (second_order and not has_terms),
            selects=regularizer._selects,
            isotropic=regularizer.isotropic,
            uniform=all(number.ndim == 0 for number in varying),
            absent=has_terms and terms.l1 is None and terms.l2 is None and not terms.limits,
            restrained=not is_traced(free) and not np.any(free),
            lacks_ridge=not is_traced(no_ridge) and bool(np.any(no_ridge)),
            sampled=task.metric_weights is not None,
            fixes_features=data.holds,
            spectral=Spectral.takes(loss, regularizer),
            solver=None if task.solver is None else type(task.solver),
            warm=task.init is not None,
            exhaustive=exhaustive,
            sharded=is_sharded(task),
            split_rows=split_rows,
            float64=False if split_rows and task.float64 is None else task.float64,
            checked=not is_traced(task.with_data(X=None)),
        )
