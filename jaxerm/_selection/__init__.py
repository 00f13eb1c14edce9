"""Model selection, resampling and standard errors."""

from jaxerm._selection.inference import StandardErrors, standard_errors
from jaxerm._selection.leave_out import leave_one_out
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
    "CrossValidation",
    "Procedure",
    "StandardErrors",
    "bootstrap",
    "cross_validate",
    "cross_validate_batch",
    "leave_one_out",
    "standard_errors",
    "validate_many",
    "validate_one",
]
