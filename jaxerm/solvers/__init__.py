"""Solvers. All return the same `Fit`, with the same certificate.

Naming one selects the XLA engine. `solver=None` picks the engine and its algorithms, which
`jaxerm.explain` names.
"""

from jaxerm.solvers._base import Solver
from jaxerm.solvers._first_order import Optax, ProjectedGradient
from jaxerm.solvers._newton import Newton
from jaxerm.solvers._spectral import Spectral

__all__ = ["Newton", "Optax", "ProjectedGradient", "Solver", "Spectral"]
