"""Linear functions with several outputs."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import matmul, norm, times
from jaxerm._core.arrays import to_array
from jaxerm._core.checks import as_count, within
from jaxerm._core.module import Requirement, static
from jaxerm._designs.matrices import column_norms
from jaxerm.classes._base import Extent, FunctionClass, single_numbers
from jaxerm.classes._linear import SMALL_GRAM, operator_norm

_DUAL_NORMS = {
    "frobenius": lambda sums: norm(sums.ravel()),
    "group": lambda sums: norm(sums).max(),
    "nuclear": operator_norm,
}


class VectorLinear(FunctionClass):
    """The functions θᵀx with θ of shape (d, outputs) and of norm at most `radius`.

    Each row and output has a sign of its own, so the complexity is E sup (1/n) Σ σᵢₖ θₖ·xᵢ. Times
    √2 G, it bounds that of a G-Lipschitz loss of the scores (Maurer, 2016). The `norm` is
    "frobenius", "nuclear", or "group": the sum over the features of their l2 norms.

    >>> pair = je.classes.VectorLinear(2, 1.0)
    >>> round(float(je.rademacher(jax.random.key(0), pair, jnp.ones((1, 1))).value), 4)
    1.4142
    """

    outputs: int = static()
    radius: Any
    norm: str = static(default="frobenius")
    symmetric: ClassVar[bool] = True
    _takes_sparse: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        as_count("outputs", self.outputs)
        if self.norm not in _DUAL_NORMS:
            raise ValueError(f"norm must be one of {', '.join(_DUAL_NORMS)}, not {self.norm!r}.")
        return [*single_numbers(self), within("radius", self.radius, 0, ends="[]")]

    @property
    def _signs_per_row(self) -> int:
        return self.outputs

    def supremum(self, signs: Array, X: Array, y: Any) -> Array:
        """Take the signs output by output, as one vector."""
        sums = matmul(signs.reshape(self.outputs, -1), X).T
        return times(self.radius, _DUAL_NORMS[self.norm](sums))

    def extent(self, X: Array, y: Any) -> Extent:
        """Every one of these balls lies within Frobenius's."""
        (n, d), root = X.shape, math.sqrt(self.outputs)
        lengths = column_norms(X)
        total = norm(lengths)
        largest = operator_norm(to_array(X, "X")) if n * d * min(n, d) <= SMALL_GRAM else total
        ceiling = {
            "frobenius": root * total,
            "group": lengths.max() * (root + math.sqrt(2 * math.log(d))),
            "nuclear": math.sqrt(math.pi / 2) * (total + root * largest),
        }[self.norm]
        sizes = Extent(largest, root * total, jnp.minimum(ceiling, root * total))
        return jax.tree.map(lambda size: times(self.radius, size), sizes)

    def _seen(self, X: Array, y: Any) -> Any:
        return X

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        return 2 * n + 6 * d * self.outputs
