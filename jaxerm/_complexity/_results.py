"""What the estimators of complexity return."""

from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxerm import bounds
from jaxerm._core.arrays import to_array
from jaxerm._core.checks import cast
from jaxerm._core.module import static
from jaxerm._core.result import Result


class Estimate(Result):
    """An estimate of a complexity.

    Attributes:
        value: The mean supremum over the draws, divided by n.
        stderr: Its standard error: 0 if every sign vector was used, infinite after one draw.
        kind: "exact" if every sign vector was used, "unbiased" if they were sampled, and "lower"
            if the suprema came from a local search.
        draws: The number of sign vectors.
        signs: How they were drawn: "all", "hadamard", "independent" or "gaussian".
    """

    value: Array
    stderr: Array
    kind: str = static()
    draws: int = static()
    signs: str = static()

    def heading(self) -> str:
        name = "Gaussian" if self.signs == "gaussian" else "Rademacher"
        return f"{name} complexity ({self.kind}, {self.draws} draws)"

    def columns(self) -> dict[str, Any]:
        return {"value": self.value, "stderr": self.stderr}


class Complexity(Estimate):
    """An estimate from exact suprema, which has a rigorous upper confidence limit.

    Attributes:
        norm, envelope, ceiling: The class's `Extent` on the sample, divided by n. `ceiling` is
            thus an analytic upper bound on the complexity, or infinite if none is known.
        symmetric: Whether -f is in the class whenever f is.
    """

    norm: Array
    envelope: Array
    ceiling: Array
    symmetric: bool = static()

    def upper(self, delta: ArrayLike = 0.05) -> Array:
        """Bound the complexity on this sample from above, with probability 1 - delta over the key.

        It is the least of `ceiling`, `value` plus `bounds.monte_carlo_radius` and, for a symmetric
        class, `value` times `bounds.monte_carlo_factor`, each in the form that suits the draws.
        The events are nested, so delta is not split. Inside a risk bound, add this delta to the
        one for the data. Rounding is not covered.
        """
        delta = cast(to_array(delta, "delta"), self.value.dtype)
        draws = {"draws": self.draws, "delta": delta, "independent": self.signs != "hadamard"}
        factor = bounds.monte_carlo_factor(**draws)
        if self.kind == "exact":
            return jnp.where(jnp.isnan(factor), jnp.nan, self.value)
        norm, envelope = _infinite_if_nan(self.norm), _infinite_if_nan(self.envelope)
        if self.signs == "gaussian":  # The supremum is norm-Lipschitz, and so concentrates.
            envelope = jnp.minimum(envelope, norm)
        limit = self.value + bounds.monte_carlo_radius(norm=norm, envelope=envelope, **draws)
        if self.symmetric:
            usable = ~jnp.isinf(factor)
            scaled = self.value * jnp.where(usable, factor, 1)
            limit = jnp.where(usable, jnp.minimum(limit, scaled), limit)
        return jnp.minimum(limit, self.ceiling)


def _infinite_if_nan(size: Array) -> Array:
    return jnp.where(jnp.isnan(size), jnp.inf, size)


class LowerEstimate(Estimate):
    """An estimate from suprema that a local search found, which may fall short. It has no `upper`.

    Attributes:
        by_restarts: Entry k is the value that the first k + 1 restarts give. If it still rises at
            the end, more restarts would find more.
        contraction: For a `LossClass`, the estimate of G times the complexity of its linear
            predictors, which lies above the true value and does have an `upper`. Otherwise None.
    """

    by_restarts: Array
    contraction: Complexity | None

    @property
    def upper(self) -> NoReturn:
        """Refuse: a search cannot show that nothing better exists."""
        raise AttributeError(
            "A lower estimate has no upper limit, since a local search may miss the supremum. For "
            "a LossClass, use .contraction.upper(delta)."
        )

    def columns(self) -> dict[str, Any]:
        above = {} if self.contraction is None else {"contraction": self.contraction.value}
        return super().columns() | above


class ExpectedComplexity(Estimate):
    """A complexity averaged over fresh samples. `stderr` covers both the samples and the signs.

    Attributes:
        by_sample: The estimate on each sample.
    """

    by_sample: Array

    def heading(self) -> str:
        return f"Expected {super().heading()} over {self.by_sample.shape[-1]} samples"


class FixedPoint(Result):
    """The r that solves r = factor * Rad(`Local`(radius, r)).

    Attributes:
        value: The solution for the estimated complexity.
        stderr: Its standard error, to first order.
        bound: `bounds.local_fixed_point`, which is above the true solution.
    """

    value: Array
    stderr: Array
    bound: Array

    def heading(self) -> str:
        return "Fixed point of the local complexity"

    def columns(self) -> dict[str, Any]:
        return {"value": self.value, "stderr": self.stderr, "bound": self.bound}
