"""Model selection, resampling and standard errors."""

from jaxerm._selection.coverage import Conformal, conformal
from jaxerm._selection.cross_validation import cross_validate, cross_validate_batch
from jaxerm._selection.inference import StandardErrors, standard_errors
from jaxerm._selection.leave_out import leave_one_out, leave_one_out_scores
from jaxerm._selection.many_problems import validate_many
from jaxerm._selection.refits import influence
from jaxerm._selection.replicates import bootstrap
from jaxerm._selection.validation import CrossValidation, Procedure, validate_one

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
