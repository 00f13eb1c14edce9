"""A user's call once it has been read, and the way from its solution back to the user's terms."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm._core.caller import warn
from jaxerm._core.checks import finite, is_staged, is_traced, namespace, require
from jaxerm._core.labels import Classes
from jaxerm._core.names import Names, names_of
from jaxerm._core.tolerances import default_tol
from jaxerm._designs import Compressed, Matrix, SparseMatrix
from jaxerm._fitting.arguments import Kind, read_task
from jaxerm._fitting.driver import solve
from jaxerm._fitting.members import read_batch
from jaxerm._fitting.native_scope import obstacle
from jaxerm._fitting.options import DEFAULTS, FitOptions
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Circumstances, ConvergenceWarning, Status, failure_report
from jaxerm._fitting.task import Batch, Data, Task, Unrounded
from jaxerm._fitting.traits import Traits
from jaxerm._runtime.devices import placed_like
from jaxerm._runtime.machine import agree_on_memory

_OUTLIER_RATIO, _SAMPLED_ROWS = 1e8, 256


class Call(NamedTuple):
    """What to solve, and what a `Fit` must remember of the arguments, which no solver sees."""

    task: Task
    batch: Batch | None
    classes: Classes | None
    feature_names: Names | None
    output_names: Names | None
    unrounded: Unrounded

    def solve(self, progress: bool = False) -> Fit:
        """Solve the task, and describe its solution."""
        return self.described(solve(self.task, self.batch, progress, unrounded=self.unrounded))

    def fit(self, progress: bool = False) -> Fit:
        """Solve the task, and warn of concrete failures."""
        fit = self.solve(progress)
        self.warn_of_failures(fit)
        return fit

    def described(self, fit: Fit) -> Fit:
        """Give a solution of the task its names and classes. Raise for a concrete bad X."""
        data = self.task.data
        # The solver has read X already, so the host searches it only when there may be a fault.
        if is_traced(fit.status) or np.any(np.asarray(fit.status) == Status.INVALID_INPUT):
            require([] if is_traced(data.X) else [finite("X", data.X)])
        if self.classes is not None:
            labels, names = self.classes
            shape = *fit.status.shape, *labels.shape[-1 - data.has_columns :]
            labels = namespace(labels).broadcast_to(labels, shape)
            labels = jnp.asarray(labels) if is_traced(fit) else placed_like(labels, fit.status)
            fit = fit.replace(labels=labels, label_names=names)
        return fit.replace(
            feature_names=self.feature_names,
            output_names=self.output_names,
            has_offset=data.offset is not None,
        )

    def failures(self, fit: Fit, status: Any = None) -> str:
        """Explain a fit's concrete failures, or else those in the `status` of earlier fits."""
        if is_traced(fit.status, status):
            return ""
        for codes in map(np.asarray, [fit.status] if status is None else [fit.status, status]):
            # The derivative rule warns by itself, when a derivative that it lacks is used.
            if np.any(failed := np.where(codes == Status.NO_DERIVATIVE, 0, codes)):
                return failure_report(failed, self._circumstances(fit))
        return ""

    def warn_of_failures(self, fit: Fit) -> None:
        if report := self.failures(fit):
            warn(report, ConvergenceWarning)

    def _circumstances(self, fit: Fit) -> Circumstances:
        task, data = self.task, self.task.data
        usual = data.X.dtype.type(default_tol(data.loss.smooth, data.X.dtype == np.float64))
        traits = Traits.of(task, self.batch)
        return fit._circumstances()._replace(
            has_outliers=_has_outliers(data.X),
            lacks_class=data.intercept and (traits.restrained or _lacks_a_class(data)),
            solver=None if task.solver is None else type(task.solver).__name__,
            strict=not is_traced(task.stop) and bool(task.stop.tol < usual),
            has_float64=task.machine.float64,
            may_widen=traits.float64 is False,
        )


def _has_outliers(X: Matrix) -> bool:
    """Tell whether some entry, such as a code for a missing value, dwarfs its column's median."""
    if is_traced(X) or isinstance(X, SparseMatrix | Compressed):
        return False
    sizes = np.abs(np.asarray(X))
    typical = np.median(sizes[..., :: max(sizes.shape[-2] // _SAMPLED_ROWS, 1), :], -2)
    return bool(np.any((typical > 0) & (sizes.max(-2) / _OUTLIER_RATIO > typical)))


def _lacks_a_class(data: Data) -> bool | None:
    """Tell whether some vector of targets has no row of a class, or no positive count."""
    if is_traced(data.y, data.weights):
        return None
    y, counted = np.asarray(data.y), np.asarray(data.row_weights()) > 0
    counted = counted[..., None, :] if data.has_columns else counted
    if data.loss._multiclass:
        wanted = [y == k for k in range(data.loss._scores)]
    elif data.loss.link == "sigmoid":
        wanted = [y > 0, y < 1]
    else:
        wanted = [y > 0, y <= 0] if data.loss._classifies else [y != 0]
    return not all((rows & counted).any(-1).all() for rows in wanted)


def read_call(
    kind: Kind, /, X: Any, y: Any, loss: Any, regularizer: Any, **options: Unpack[FitOptions]
) -> Call:
    """Read arguments as the call of this name does. "fit" has no batch."""
    if kind != "fit":
        agree_on_memory()
    call = read_to_solve(kind, X, y, loss, regularizer, **options)
    return call._replace(task=call.task.laid_out())


def read_to_solve(
    kind: Kind, /, X: Any, y: Any, loss: Any, regularizer: Any, **options: Unpack[FitOptions]
) -> Call:
    """Do as `read_call`, but leave a SciPy X as it is if the kernels will solve the task."""
    task, classes, unrounded = read_task(kind, X, y, loss, regularizer, **DEFAULTS | dict(options))
    task, batch = read_batch(task, kind)
    require(task.requirements())
    if isinstance(task.data.X, Compressed):
        is_direct = not is_staged(task) and task.machine.devices == 1
        if not is_direct or obstacle(task, Traits.of(task, batch)):
            task = task.laid_out()
    elif task.machine.platform != "cpu" and not is_staged(task):
        task = task.with_data(X=jax.device_put(task.data.X))  # Each program would upload it again.
    outputs = names_of(y) if task.data.has_columns else None
    return Call(task, batch, classes, names_of(X), outputs, unrounded)
