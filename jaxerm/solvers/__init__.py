"""Solvers. All return the same `Fit`, with the same certificate.

`solver=None` picks `Spectral` for many smooth problems on one design, and `Newton` otherwise.
`jaxerm.explain` names the algorithms that then run.
"""

from jaxerm.solvers._base import Solver
from jaxerm.solvers._first_order import Optax, ProjectedGradient
from jaxerm.solvers._newton import Newton
from jaxerm.solvers._spectral import Spectral

__all__ = ["Newton", "Optax", "ProjectedGradient", "Solver", "Spectral"]
