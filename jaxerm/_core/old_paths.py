"""The paths under which pickles name jaxerm's classes, kept valid when the classes move.

A pickle stores a class as its module and its name. `pickle.loads` imports that module, and so
`jaxerm` first, which puts `OldPaths` on `sys.meta_path`. A listed module that is gone then imports
as an empty one, and a listed name that a module lacks is looked up where the class is today.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# {where to import a class from today: {module below `jaxerm` that pickles name: the classes}}.
# Never remove a path. A new class needs a line, and so does a class in a new module.
PATHS = {
    "jaxerm": {
        "_complexity._results": "Complexity LowerEstimate ExpectedComplexity FixedPoint",
        "_designs.sparse_matrix": "SparseMatrix",
        "_fitting.diagnosis": "Diagnosis",
        "_fitting.result": "Status ConvergenceWarning ConvergenceError Fit",
        "_fitting.status": "Status ConvergenceWarning ConvergenceError",
        "_selection.coverage": "Conformal",
        "_selection.inference": "StandardErrors",
        "_selection.resampling": "CrossValidation",
        "_selection.validation": "CrossValidation",
        "_studies._decomposition": "Decomposition",
        "_studies._prediction": "Prediction",
        "_studies._result": "Study",
    },
    "jaxerm.certify": {
        "certify._certificate": "Certificate",
        "certify._compression": "Compression",
        "certify._pac_bayes": "Centre",
        "certify._posterior": "Posterior",
    },
    "jaxerm.classes": {
        "classes._base": "Extent FunctionClass SupportClass",
        "classes._kernel": "Kernel",
        "classes._linear": "Linear Sparse Finite",
        "classes._local": "Local",
        "classes._losses": "LossClass Parametric",
        "classes._ordered": "Thresholds Intervals Stumps",
        "classes._vector": "VectorLinear",
    },
    "jaxerm.distributions": {
        "distributions._base": "Distribution",
        "distributions._finite": "Empirical BiasedCoin Memorizer",
        "distributions._gaussian": "GaussianClasses GaussianDesign GaussianRegression",
        "distributions._optimum": "Optimum",
        "distributions._sampled": "Sampler",
        "distributions._sphere": "ShiftedSphere",
    },
    "jaxerm.estimators": {
        "estimators._classifier": "ERMClassifier",
        "estimators._cross_validated": "ERMClassifierCV ERMRegressorCV",
        "estimators._regressor": "ERMRegressor",
    },
    "jaxerm.features": {
        "features._base": "FeatureMap Chain",
        "features._encode": "Encode",
        "features._kernels": "RandomFourier Nystrom",
        "features._scaling": "Standardize UnitNorm",
    },
    "jaxerm.io": {"io._read": "Dataset", "io._records": "Record"},
    "jaxerm.losses": {
        "losses._base": "Loss MarginLoss RegressionLoss",
        "losses._binomial": "Binomial NegativeBinomial",
        "losses._log_link": "Poisson Gamma Tweedie",
        "losses._margin": "Quadratic Logistic Hinge SquaredHinge Exponential ModifiedHuber "
        "SmoothedHinge Perceptron ZeroOne Ramp",
        "losses._regression": "Square Absolute Huber Pinball EpsilonInsensitive",
        "losses._score": "ScoreLoss",
        "losses._softmax": "Softmax",
    },
    "jaxerm.regularizers": {
        "regularizers._balls": "Ball L2Ball L1Ball LpBall L1L2Ball",
        "regularizers._base": "Regularizer",
        "regularizers._groups": "GroupL1Penalty",
        "regularizers._penalties": "Penalty L2Penalty L1Penalty ElasticNetPenalty",
    },
    "jaxerm.solvers": {
        "solvers._base": "Solver",
        "solvers._first_order": "ProjectedGradient Optax",
        "solvers._newton": "Newton",
        "solvers._spectral": "Spectral",
    },
    # Private classes that public objects hold or return.
    "jaxerm._core.module": {"_core.module": "Requirement", "_module": "Requirement"},
    "jaxerm._designs.pieces": {"_designs.pieces": "Pieces"},
    "jaxerm.classes._losses": {"classes._losses": "_Projection"},
    "jaxerm.distributions._sampled": {"distributions._sampled": "_Function"},
    "jaxerm.estimators._base": {"estimators._base": "_ConvergenceWarning"},
    "jaxerm.io._options": {"io._options": "Guess Schema"},
    "jaxerm.regularizers._groups": {"regularizers._groups": "Groups"},
    "jaxerm.regularizers._penalties": {"regularizers._penalties": "NoPenalty"},
    "jaxerm.regularizers._terms": {"regularizers._base": "Terms", "regularizers._terms": "Terms"},
}
HOMES = {
    (f"jaxerm.{module}", name): home
    for home, modules in PATHS.items()
    for module, names in modules.items()
    for name in names.split()
}
_MODULES = {module for module, _ in HOMES}
_PACKAGES = {module.rpartition(".")[0] for module in _MODULES}


def _find_class(module: str, name: str) -> Any:
    home = HOMES.get((module, name), module)
    if home == module:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(home), name)


class OldPaths:
    """The finder and loader of the modules in `PATHS`, and of the packages that hold them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES and name not in _PACKAGES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, OldPaths))
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None) or ModuleSpec(name, None, is_package=True)
        spec.loader, spec.loader_state = self, spec.loader  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make the module object."""

    def exec_module(self, module: Any) -> None:
        """Run the module's code, if it still has any, and then add the look-up of old names."""
        if (loader := module.__spec__.loader_state) is not None:
            module.__loader__ = module.__spec__.loader = loader
            loader.exec_module(module)
        vars(module).setdefault("__getattr__", functools.partial(_find_class, module.__name__))
