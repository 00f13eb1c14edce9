"""Feature maps. Fit them on rows of their own, so that bounds and certificates stay valid.

>>> X, y = je.distributions.ShiftedSphere([0.5, 0.0]).sample(jax.random.key(0), 300)
>>> phi = je.features.standardize(X[:100]).then(je.features.unit_norm())
>>> phi(X[100:]).shape, float(phi.norm_bound)
((200, 2), 1.0)
"""

from jaxerm.features._base import Chain, FeatureMap
from jaxerm.features._encode import Encode, encode
from jaxerm.features._kernels import Nystrom, RandomFourier, nystrom, random_fourier
from jaxerm.features._scaling import Standardize, UnitNorm, standardize, unit_norm

__all__ = [
    "Chain",
    "Encode",
    "FeatureMap",
    "Nystrom",
    "RandomFourier",
    "Standardize",
    "UnitNorm",
    "encode",
    "nystrom",
    "random_fourier",
    "standardize",
    "unit_norm",
]
