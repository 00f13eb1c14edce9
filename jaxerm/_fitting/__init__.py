"""From arguments to a plan, through its stages, to a result with a derivative.

Besides the public calls, this exports what the layers above need to fit batches of their own.
"""

from jaxerm._fitting.api import explain, fit, fit_batch, sweep
from jaxerm._fitting.call import Call, read_call
from jaxerm._fitting.certification import duality_gap
from jaxerm._fitting.diagnosis import Diagnosis, diagnose
from jaxerm._fitting.driver import solve
from jaxerm._fitting.evaluation import check_scale, mean_loss, risk, targets_for, without_nan
from jaxerm._fitting.largest_penalty import largest_group_penalty, largest_l1_penalty
from jaxerm._fitting.members import refuse_oversized_results
from jaxerm._fitting.options import FitOptions, takes_fit_options
from jaxerm._fitting.result import Fit, fitted_values, linear_scores
from jaxerm._fitting.status import ConvergenceError, ConvergenceWarning, Status
from jaxerm._fitting.task import Batch, Data, Task
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla.derivative_plan import DerivativePlan, derivative_plans
from jaxerm._fitting.xla.plan import sweeps_at_once
from jaxerm._fitting.xla.solution import Solution

__all__ = [
    "Batch",
    "Call",
    "ConvergenceError",
    "ConvergenceWarning",
    "Data",
    "DerivativePlan",
    "Diagnosis",
    "Fit",
    "FitOptions",
    "Solution",
    "Status",
    "Task",
    "Traits",
    "check_scale",
    "derivative_plans",
    "diagnose",
    "duality_gap",
    "explain",
    "fit",
    "fit_batch",
    "fitted_values",
    "largest_group_penalty",
    "largest_l1_penalty",
    "linear_scores",
    "mean_loss",
    "read_call",
    "refuse_oversized_results",
    "risk",
    "solve",
    "sweep",
    "sweeps_at_once",
    "takes_fit_options",
    "targets_for",
    "without_nan",
]
