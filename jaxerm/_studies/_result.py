"""What a simulation of the excess risk reports."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.checks import is_traced, namespace, require, within
from jaxerm._core.module import static
from jaxerm._core.result import Result, format_table

BALL_PROPOSITION, PENALTY_PROPOSITION = 4, 5
_TABLE_WIDTH = 100
_REPLICATES = {
    "objective_excess": "replicate_objective",
    "excess": "replicate_risk",
    "risk": "replicate_risk",
    "zero_one_risk": "replicate_zero_one_risk",
}


class Study(Result):
    """The result of `excess_risk`. Write L for the risk and F for L plus the penalty.

    Means are over all replicates. A fit that stopped short of `tol` counts as it is, with its gap.
    A fit with no minimiser or an invalid sample has no risk, so the means at its size are NaN.
    A bound that does not apply is infinite, and a prediction NaN. Fields that have no meaning for
    the problem are None, as are those that a stored study did not record.

    Attributes, with one entry per size:
        sizes: The sample sizes n.
        bayes_excess: The mean of L(θ̂) - L*, where L* is `bayes_risk`. This is the excess risk in
            its ordinary sense, and equals `bias` plus `variance`.
        bias: L(mean θ̂) - L*. For the square loss it is half the squared bias of the predictions.
        variance: The mean of L(θ̂), less L(mean θ̂). It is None past 4,096 coefficients.
        excess: The mean of L(θ̂) - inf F, the left side of Propositions 4 and 5. With a penalty
            it is usually negative.
        stderr: Its standard error. That of `bayes_excess` is the root of stderr² + risk_stderr².
        bound: The published bound on it: 2GRD/√n for a ball, 32G²R²/(λn) for a penalty.
            With K classes the first gains a factor √(2K), and `rademacher_bound` one of √2.
        sharp_bound: An analytic bound on it that includes the optimisation error. With a penalty
            it is `bounds.penalized_excess_risk_sharp`.
        rademacher_bound: An estimate of a bound on it: 2G times `rademacher`, plus the effect of
            the optimisation error. It is a Monte Carlo mean, and may fall below the true bound.
        objective_excess: The mean of F(θ̂) - inf F. For a ball it equals `excess`.
        objective_stderr: Its standard error.
        objective_bound: An analytic bound on it that includes the optimisation error. With a
            penalty it is `bounds.penalized_objective_excess`; for exact fits,
            `bounds.replace_one_excess` can be up to twice as sharp.
        rademacher: The measured expected complexity of the linear class that holds every θ̂.
        rademacher_stderr: Its standard error.
        optimization_error: The mean duality gap of the fits.
        risk: The mean of L(θ̂).
        train_risk: The mean loss of θ̂ on its own sample.
        failed: How many fits did not converge.
        fast_bound: A proved bound on `objective_excess` of order 1/n, for a ball too, or
            `objective_bound` where that is less. See `bounds.penalized_objective_excess_fast`.
        predicted: The heuristic prediction of `objective_excess`, from `predict_excess_risk`.
        asymptotic: The term in 1/n of `objective_excess`, by the sandwich formula.
        risk_stderr: For a `Sampler`, the error that its finite evaluation leaves in `risk`.
        zero_one_risk: The mean 0-1 risk of θ̂.
        zero_one_excess: That less the Bayes risk, if it is known.
        zero_one_bound: The calibration bound on it, at the measured `risk`.
        replicate_risk, replicate_objective, replicate_zero_one_risk, replicate_gap: L(θ̂), F(θ̂),
            the 0-1 risk and the duality gap of each replicate, along a last axis.
        replicate_status: Likewise the `Status` of each fit.

    Attributes shared by all sizes:
        G: The Lipschitz constant of the loss.
        R: The root of E‖x‖².
        D: The l2 radius that holds every θ̂: the ball's own, or the one that a penalty implies.
        lam: The least strength of the l2 penalty on any feature, weights included; 0 for a ball.
        bayes_risk: The least risk of any function of x, if the distribution knows it.
        optimum: inf F.
        optimum_gap: How far above the true infimum `optimum` may lie. A smaller excess is noise.
            If the search for it did not converge, and this is above the standard error, the excess
            is NaN.
        dimension: The number of features.
        grid: For a grid, each member's radius or strength.
        replicates: The number of samples drawn at each size.
        proposition: The number of the published bound in Bach (2020): 4 in a ball, 5 otherwise.
        intercept: Whether the fits have an intercept.
        notes: What failed, was left out or was estimated, in words.
    """

    sizes: Array
    excess: Array
    stderr: Array
    bound: Array
    sharp_bound: Array
    rademacher_bound: Array
    objective_excess: Array
    objective_stderr: Array
    objective_bound: Array
    rademacher: Array
    rademacher_stderr: Array
    optimization_error: Array
    risk: Array
    train_risk: Array
    failed: Array
    G: Array
    R: Array
    D: Array
    lam: Array
    optimum: Array
    optimum_gap: Array
    replicates: int = static()
    proposition: int = static()
    fast_bound: Array | None = None
    predicted: Array | None = None
    asymptotic: Array | None = None
    risk_stderr: Array | None = None
    zero_one_risk: Array | None = None
    zero_one_excess: Array | None = None
    zero_one_bound: Array | None = None
    replicate_risk: Array | None = None
    replicate_objective: Array | None = None
    replicate_zero_one_risk: Array | None = None
    replicate_gap: Array | None = None
    dimension: Array | None = None
    grid: Array | None = None
    notes: tuple[str, ...] = static(default=())
    replicate_status: Array | None = None
    variance: Array | None = None
    bayes_risk: Array | None = None
    intercept: bool = static(default=False)

    @property
    def bayes_excess(self) -> Array | None:
        """The mean risk less the Bayes risk, if that is known."""
        if self.bayes_risk is None:
            return None
        spare = (1,) * (np.ndim(self.risk) - np.ndim(self.bayes_risk))
        return self.risk - self.bayes_risk.reshape(self.bayes_risk.shape + spare)

    @property
    def bias(self) -> Array | None:
        """The risk of the mean coefficients less the Bayes risk, if that is known."""
        excess = self.bayes_excess
        return None if excess is None or self.variance is None else excess - self.variance

    @property
    def in_ball(self) -> bool:
        """Whether the fits were constrained to a ball, and not penalised."""
        return self.proposition == BALL_PROPOSITION

    def quantile(self, q: Any, of: str = "objective_excess") -> Array:
        """Return quantiles over the replicates at each size, with q's axes first.

        `of` is "objective_excess", "excess", "risk" or "zero_one_risk".
        """
        if of not in _REPLICATES:
            raise ValueError(f"of must be one of {', '.join(_REPLICATES)}, but it is {of!r}.")
        if (values := getattr(self, _REPLICATES[of])) is None:
            cause = "was stored in format 1" if self.replicate_risk is None else "is of regression"
            raise ValueError(f"The study has no {of} for each replicate, since it {cause}.")
        q = jnp.asarray(q, jnp.asarray(values).dtype) if is_traced(q) else np.asarray(q, float)
        require([within("q", q, 0, 1, "[]")])
        xp = namespace((values, q))
        if of.endswith("excess"):
            spare = tuple(range(np.ndim(self.optimum), values.ndim))
            values = values - xp.expand_dims(xp.asarray(self.optimum), spare)
        return xp.quantile(xp.asarray(values), q, axis=-1).astype(values.dtype)

    def heading(self) -> str:
        constants = {"G": self.G, "R": self.R}
        constants |= {"D": self.D} if self.in_ball else {"λ": self.lam}
        listed = "".join(f", {k} = {v:.4g}" for k, v in constants.items() if np.ndim(v) == 0)
        name = (
            f"Proposition {self.proposition}"
            if np.isfinite(self.bound).any()
            else "No published bound"
        )
        return f"{name}: {self.replicates} replicates{listed}"

    def columns(self) -> dict[str, Any]:
        names = ["excess", "stderr", "bound", "sharp_bound", "rademacher_bound"]
        if not self.in_ball:
            names += ["objective_excess", "objective_stderr", "objective_bound"]
        names += ["optimization_error", "failed"]
        names += ["fast_bound", "predicted", "asymptotic"]
        names += ["zero_one_risk", "zero_one_excess", "zero_one_bound"]
        return self._table([*names, "risk", "bayes_excess", "bias", "variance"])

    def _printed_columns(self) -> dict[str, Any]:
        """Take the columns that hold something, in order of importance, for as long as they fit."""
        first = "risk" if self.bayes_risk is None else "bayes_excess"
        names = [first, "stderr"]
        names += [name for name in ("risk_stderr", "failed") if np.any(getattr(self, name))]
        optional = ["excess" if self.in_ball else "objective_excess", "predicted", "fast_bound"]
        optional += ["bound", "zero_one_risk", "bias", "variance"]
        for name, column in self._table(optional).items():
            if name in optional and np.isfinite(column).any():
                if format_table(self._table([*names, name])).index("\n") > _TABLE_WIDTH:
                    break
                names.append(name)
        return self._table(names)

    def _table(self, names: list[str]) -> dict[str, Any]:
        columns = {"n": self.sizes} | {name: getattr(self, name) for name in names}
        if self.grid is not None:
            name = "D" if self.in_ball else "lam"
            columns = {name: np.asarray(self.grid)[..., None]} | columns
        return {name: column for name, column in columns.items() if column is not None}

    def _details(self) -> str:
        return "".join(f"\n{note}" for note in self.notes)
