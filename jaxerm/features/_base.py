"""What all feature maps share: names, checks and chaining."""

import math
from typing import Any

import jax
from jax import Array

from jaxerm._core.checks import as_design, finite, is_traced, require, with_dtype
from jaxerm._core.module import Module
from jaxerm._core.named import named
from jaxerm._core.names import Names, by_name, index_of, names_of


class FeatureMap(Module):
    """A function of each row alone. Call it on X of shape (n, d).

    A map that was fitted on a frame matches the columns of another by name. Where its features
    have names, it returns a NumPy or SciPy array that has them as `feature_names`, and a fit on
    that array takes them over.
    """

    @property
    def norm_bound(self) -> Any:
        """A bound on ‖φ(x)‖ for every x, seen or not. It is infinite where there is none."""
        return math.inf

    def then(self, other: "FeatureMap") -> "Chain":
        """Return the map that applies this one and then `other`."""
        if not isinstance(other, FeatureMap):
            raise ValueError(f"then needs a map such as unit_norm(), but got {other!r}.")
        return Chain(self, other)

    def __call__(self, X: Any) -> Any:
        X = self._matched(X)
        features, names = self._transform(X), self._output_names(names_of(X))
        if names is None or is_traced(features):
            return features
        return named(features, names, index_of(X))

    def _matched(self, X: Any) -> Any:
        return by_name(X, names_of(self), "X", "the map")

    def _output_names(self, input_names: Names | None) -> Names | None:
        return None

    def _transform(self, X: Any) -> Any:
        X = as_rows(X)
        return _apply(with_dtype(self, X.dtype), X)

    def _apply(self, X: Array) -> Array:
        raise NotImplementedError


@jax.jit
def _apply(feature_map: FeatureMap, X: Array) -> Array:
    return feature_map._apply(X)


class Chain(FeatureMap):
    """One map after another. See `FeatureMap.then`."""

    first: FeatureMap
    second: FeatureMap

    @property
    def norm_bound(self) -> Any:
        return self.second.norm_bound

    def __call__(self, X: Any) -> Any:
        return self.second(self.first(X))


def as_rows(X: Any) -> Array:
    X = as_design(X)
    require([finite("X", X)])  # A traced row that is not finite spoils only itself.
    return X


def require_width(X: Any, width: int) -> None:
    if X.shape[1] != width:
        raise ValueError(f"The map was fitted on {width} columns, but X has {X.shape[1]}.")
