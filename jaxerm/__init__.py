"""Differentiable, certified empirical risk minimisation in JAX."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING

from jaxerm._core.old_paths import OldPaths as _OldPaths

__version__ = "0.1.0"

_sys.meta_path.insert(0, _OldPaths())

# Names load on first use, so that `jaxerm --help` does not wait for JAX. Each public name has a
# line in this table, which Python reads, and a line below it, which type checkers read.
_HOMES = {
    "CrossValidation": "_selection",
    "bootstrap": "_selection",
    "cross_validate": "_selection",
    "cross_validate_batch": "_selection",
    "standard_errors": "_selection",
    "StandardErrors": "_selection",
    "leave_one_out": "_selection",
    "Conformal": "_selection",
    "conformal": "_selection",
    "influence": "_selection",
    "leave_one_out_scores": "_selection",
    "Complexity": "_complexity",
    "ConvergenceError": "_fitting",
    "ConvergenceWarning": "_fitting",
    "Decomposition": "_studies",
    "Diagnosis": "_fitting",
    "ElasticNetPenalty": "regularizers",
    "ExpectedComplexity": "_complexity",
    "Fit": "_fitting",
    "FixedPoint": "_complexity",
    "GroupL1Penalty": "regularizers",
    "L1Ball": "regularizers",
    "L1L2Ball": "regularizers",
    "L1Penalty": "regularizers",
    "L2Ball": "regularizers",
    "L2Penalty": "regularizers",
    "LowerEstimate": "_complexity",
    "LpBall": "regularizers",
    "Prediction": "_studies",
    "SparseMatrix": "_designs",
    "Status": "_fitting",
    "Study": "_studies",
    "bounds": "bounds",
    "calibration": "calibration",
    "certify": "certify",
    "classes": "classes",
    "decompose_risk": "_studies",
    "diagnose": "_fitting",
    "distributions": "distributions",
    "duality_gap": "_fitting",
    "excess_risk": "_studies",
    "estimators": "estimators",
    "explain": "_fitting",
    "expected_rademacher": "_complexity",
    "features": "features",
    "fit": "_fitting",
    "fit_batch": "_fitting",
    "gaussian_complexity": "_complexity",
    "io": "io",
    "largest_l1_penalty": "_fitting",
    "largest_group_penalty": "_fitting",
    "local_fixed_point": "_complexity",
    "losses": "losses",
    "plots": "plots",
    "predict_excess_risk": "_studies",
    "rademacher": "_complexity",
    "regularizers": "regularizers",
    "risk": "_fitting",
    "solvers": "solvers",
    "sparse": "_designs",
    "sweep": "_fitting",
}

if TYPE_CHECKING:
    from jaxerm import bounds as bounds
    from jaxerm import calibration as calibration
    from jaxerm import certify as certify
    from jaxerm import classes as classes
    from jaxerm import distributions as distributions
    from jaxerm import estimators as estimators
    from jaxerm import features as features
    from jaxerm import io as io
    from jaxerm import losses as losses
    from jaxerm import plots as plots
    from jaxerm import regularizers as regularizers
    from jaxerm import solvers as solvers
    from jaxerm._complexity import Complexity as Complexity
    from jaxerm._complexity import ExpectedComplexity as ExpectedComplexity
    from jaxerm._complexity import FixedPoint as FixedPoint
    from jaxerm._complexity import LowerEstimate as LowerEstimate
    from jaxerm._complexity import expected_rademacher as expected_rademacher
    from jaxerm._complexity import gaussian_complexity as gaussian_complexity
    from jaxerm._complexity import local_fixed_point as local_fixed_point
    from jaxerm._complexity import rademacher as rademacher
    from jaxerm._designs import SparseMatrix as SparseMatrix
    from jaxerm._designs import sparse as sparse
    from jaxerm._fitting import ConvergenceError as ConvergenceError
    from jaxerm._fitting import ConvergenceWarning as ConvergenceWarning
    from jaxerm._fitting import Diagnosis as Diagnosis
    from jaxerm._fitting import Fit as Fit
    from jaxerm._fitting import Status as Status
    from jaxerm._fitting import diagnose as diagnose
    from jaxerm._fitting import duality_gap as duality_gap
    from jaxerm._fitting import explain as explain
    from jaxerm._fitting import fit as fit
    from jaxerm._fitting import fit_batch as fit_batch
    from jaxerm._fitting import largest_group_penalty as largest_group_penalty
    from jaxerm._fitting import largest_l1_penalty as largest_l1_penalty
    from jaxerm._fitting import risk as risk
    from jaxerm._fitting import sweep as sweep
    from jaxerm._selection import Conformal as Conformal
    from jaxerm._selection import CrossValidation as CrossValidation
    from jaxerm._selection import StandardErrors as StandardErrors
    from jaxerm._selection import bootstrap as bootstrap
    from jaxerm._selection import conformal as conformal
    from jaxerm._selection import cross_validate as cross_validate
    from jaxerm._selection import cross_validate_batch as cross_validate_batch
    from jaxerm._selection import influence as influence
    from jaxerm._selection import leave_one_out as leave_one_out
    from jaxerm._selection import leave_one_out_scores as leave_one_out_scores
    from jaxerm._selection import standard_errors as standard_errors
    from jaxerm._studies import Decomposition as Decomposition
    from jaxerm._studies import Prediction as Prediction
    from jaxerm._studies import Study as Study
    from jaxerm._studies import decompose_risk as decompose_risk
    from jaxerm._studies import excess_risk as excess_risk
    from jaxerm._studies import predict_excess_risk as predict_excess_risk
    from jaxerm.regularizers import ElasticNetPenalty as ElasticNetPenalty
    from jaxerm.regularizers import GroupL1Penalty as GroupL1Penalty
    from jaxerm.regularizers import L1Ball as L1Ball
    from jaxerm.regularizers import L1L2Ball as L1L2Ball
    from jaxerm.regularizers import L1Penalty as L1Penalty
    from jaxerm.regularizers import L2Ball as L2Ball
    from jaxerm.regularizers import L2Penalty as L2Penalty
    from jaxerm.regularizers import LpBall as LpBall
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = _importlib.import_module(f"{__name__}.{_HOMES[name]}")
        globals()[name] = home if name == _HOMES[name] else getattr(home, name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
