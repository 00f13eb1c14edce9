"""What the estimators need to know of a function class."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.module import Module, Requirement
from jaxerm._runtime.chunks import map_chunks
from jaxerm.classes._heavy import count_for_sums, longest
from jaxerm.classes._signs import Signs
from jaxerm.regularizers import Ball

_ROWS_AT_ONCE = 256


class Extent(NamedTuple):
    """Upper bounds on the size of A, the set of vectors (f(x₁), ..., f(xₙ)). `.upper` uses them.

    Attributes:
        norm: Bounds ‖a‖₂ for every a in A.
        envelope: Bounds ‖b‖₂, where bᵢ = sup |aᵢ|.
        ceiling: Bounds E sup σ·a, both for signs and for standard normal σ.
    """

    norm: Any = math.inf
    envelope: Any = math.inf
    ceiling: Any = math.inf


class FunctionClass(Module):
    """A class of functions, known by its supremum against a sign vector.

    Define `supremum`. For `.upper` to be finite, also set `symmetric` or define `extent`.
    Annotated attributes become fields, which can be batched and differentiated.

    >>> class Bounded(je.classes.FunctionClass):  # Every function with |f| <= height.
    ...     height: float
    ...     def supremum(self, signs, X, y):
    ...         return self.height * jnp.abs(signs).sum()
    >>> float(je.rademacher(jax.random.key(0), Bounded(0.5), jnp.ones((4, 1))).value)
    0.5
    """

    symmetric: ClassVar[bool] = False
    """Whether -f is in the class whenever f is."""

    _takes_sparse: ClassVar[bool] = False
    """Whether X may be a `SparseMatrix`. If not, a sparse X is made dense."""

    @property
    def exact(self) -> bool:
        """Whether the suprema are exact. If they may fall short, the estimate is a lower one."""
        return True

    @property
    def default_draws(self) -> int:
        """The number of sign vectors when the caller names none."""
        return 4096

    def supremum(self, signs: Array, X: Array, y: Any) -> Array:
        """Return sup Σ signs[i] f(X[i], y[i]) over the class. y is None if it was not given."""
        raise NotImplementedError(f"{type(self).__name__} must define `supremum`.")

    def extent(self, X: Array, y: Any) -> Extent:
        """Bound the size of the class on this sample."""
        return Extent()

    def data_requirements(self, X: Array, y: Any) -> Iterable[Requirement]:
        """Raise on shapes that the class cannot take, and list its conditions on the values."""
        return ()

    @property
    def _signs_per_row(self) -> int:
        """The methods below take n to be the number of signs."""
        return 1

    def _seen(self, X: Array, y: Any) -> Any:
        """Return the part of a sample on which the suprema depend."""
        return X, y

    def _prepare(self, X: Array, y: Any) -> Any:
        """Do the work that all draws share."""
        return X, y

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        """Return the suprema of a block, up to terms of mean zero.

        A search may add an axis, which holds the best value after each restart.
        """
        return jax.vmap(lambda row: self.supremum(row, *prepared))(signs.matrix())

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        """Estimate the working memory of one draw; `fast` signs are never written out."""
        return 4 * n * d

    def _heavy_count(self, n: int, d: int, draws: int) -> int:
        """Count the rows that may need independent signs: all, if the signs are written out."""
        return n

    def _heavy_rows(self, prepared: Any, count: int, draws: int) -> Array:
        """Choose them, as `heaviest` does. It is called only if `count` is less than n."""
        raise NotImplementedError

    def _contraction(self, X: Array, y: Any) -> tuple[Array, "FunctionClass"] | None:
        """Return G and a class of predictors such that G times its complexity is above this one."""
        return None


class SupportClass(FunctionClass):
    """A class whose supremum is a function of Xᵀσ alone, and so can use the fast draws.

    Define `support`.

    >>> class Positive(je.classes.SupportClass):  # θ·x with θ >= 0 and ‖θ‖ <= 1.
    ...     def support(self, v):
    ...         return jnp.linalg.norm(jnp.maximum(v, 0))
    >>> float(je.rademacher(jax.random.key(0), Positive(), jnp.ones((1, 1))).value)
    0.5
    """

    def support(self, v: Array) -> Array:
        """Return the supremum, given the vector v = Xᵀσ."""
        raise NotImplementedError(f"{type(self).__name__} must define `support`.")

    def _seen(self, X: Array, y: Any) -> Any:
        return X

    def _suprema(self, signs: Signs, prepared: Any) -> Array:
        # A bad entry of X spoils its whole column of sums, so this check spares a pass over X.
        sums = signs.times(prepared[0])
        finite = jnp.isfinite(sums)
        suprema = jax.vmap(self.support)(jnp.where(finite, sums, 0))
        return jnp.where(finite.all(-1), suprema, jnp.nan)

    def _floats_per_draw(self, n: int, d: int, fast: bool) -> int:
        return 6 * d + (0 if fast else 2 * n)

    def _heavy_count(self, n: int, d: int, draws: int) -> int:
        return count_for_sums(d, draws)

    def _heavy_rows(self, prepared: Any, count: int, draws: int) -> Array:
        def width(x: Array) -> Array:
            """Measure a row as the class does, which may be blind to its largest entries."""
            return self.support(x) + self.support(-x) - 2 * self.support(jnp.zeros_like(x))

        widths = map_chunks(width, prepared[0], _ROWS_AT_ONCE)
        return longest(widths.astype(prepared[0].dtype)[:, None], count)


def single_numbers(module: Module) -> Iterable[Requirement]:
    """Refuse a batch of radii or the like, which would be mistaken for an axis of the data."""
    for path, leaf in jax.tree.leaves_with_path(module):
        if jnp.ndim(leaf):
            raise ValueError(
                f"{type(module).__name__}{jax.tree_util.keystr(path)} must be one number, but has "
                f"shape {jnp.shape(leaf)}. Use jax.vmap for a batch."
            )
    return ()


def ball_requirements(ball: Any) -> Iterable[Requirement]:
    """Require one norm ball."""
    if not isinstance(ball, Ball):
        raise ValueError(
            f"ball must be a norm ball such as jaxerm.L2Ball(1.0), but it is {ball!r}. A penalty "
            "does not define a class."
        )
    return [*single_numbers(ball), *ball.requirements()]
