"""Model selection, resampling and standard errors."""

from jaxerm._selection.coverage import Conformal, conformal
from jaxerm._selection.inference import StandardErrors, standard_errors
from jaxerm._selection.leave_out import leave_one_out, leave_one_out_scores
from jaxerm._selection.refits import influence
from jaxerm._selection.replicates import bootstrap
from jaxerm._selection.resampling import (
    CrossValidation,
    Procedure,
    cross_validate,
    cross_validate_batch,
    validate_many,
    validate_one,
)

__all__ = [
    "Conformal",
    "CrossValidation",
    "Procedure",
    "StandardErrors",
    "bootstrap",
    "conformal",
    "cross_validate",
    "cross_validate_batch",
    "influence",
    "leave_one_out",
    "leave_one_out_scores",
    "standard_errors",
    "validate_many",
    "validate_one",
]
