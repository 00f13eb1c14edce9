"""Standard errors of the coefficients, with their p-values and confidence intervals."""

from typing import Any, Literal, Unpack, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.chebyshev import chebinterpolate, chebval

from jaxerm._core.arrays import to_exact_array
from jaxerm._core.checks import as_flag, is_traced, require, within
from jaxerm._core.module import static
from jaxerm._core.names import check_rows, listed, numbered
from jaxerm._core.result import Result
from jaxerm._fitting import (
    Data,
    DerivativePlan,
    Fit,
    FitOptions,
    Traits,
    derivative_plans,
    read_call,
    solve,
    takes_fit_options,
)
from jaxerm._fitting.xla.solution import has_minimizer
from jaxerm._runtime.formula import eagerly
from jaxerm._selection.covariance import LEAST_FREEDOM, dependence, estimate
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer

WeightKind = Literal["sampling", "frequency", "precision"]

_MOST_COEFFICIENTS = 4096
_DEGREE = 48
"""A polynomial of this degree in 1/ν gives Student's quantiles to nine digits."""


def _quantile(level: float, freedom: Any) -> Any:
    """Return the q with P(|T| <= q) = level, for Student's T, or a normal T if freedom is None."""
    from scipy.special import ndtri, stdtrit

    tail = (1 - float(level)) / 2
    if freedom is None:
        return -float(ndtri(tail))
    if not is_traced(freedom):
        return -stdtrit(np.asarray(freedom, np.float64), tail).astype(freedom.dtype)
    # JAX has no such function, so interpolate SciPy's: log q is smooth in x = 1/ν - 1 ∈ [-1, 1].
    curve = chebinterpolate(lambda x: np.log(-stdtrit(1 / (x + 1), tail)), _DEGREE)
    return lax.exp(chebval(1 / freedom - 1, curve)).astype(freedom.dtype)


def _p_value(ratio: np.ndarray, freedom: Any) -> np.ndarray:
    from scipy.special import ndtr, stdtr

    below = -np.abs(ratio, dtype=np.float64)
    return 2 * (ndtr(below) if freedom is None else stdtr(freedom, below))


class StandardErrors(Result):
    """A fit, and the spread that its coefficients would have from one sample to the next.

    The table has z = estimate/stderr, its two-sided p-value, and a 95% interval.

    Attributes:
        fit: The fit.
        stderr: The standard error of each entry of θ, in its shape.
        intercept_stderr: That of the intercept, or 0 if none was fitted.
        covariance: The covariance of `theta.ravel()`, followed by any intercept.
        robust: Whether it is the sandwich estimate.
        degrees_of_freedom: Those of Student's t, from which p-values and intervals come: the rows
            less the coefficients, or the clusters less one. None means the normal law, where no
            variance was estimated.
        deviance: Twice the weighted sum of the losses, or None if the loss is no likelihood.
        log_likelihood: That of the fitted model, with all its constants. It is None under sampling
            weights, for the Tweedie loss, and where the deviance is.
        aic: Akaike's criterion 2k - 2·log_likelihood, for k coefficients, or under a penalty their
            effective number. As in statsmodels, k does not count a dispersion.
        clustered: Whether the errors allow for dependence within clusters.
    """

    fit: Fit
    stderr: Array
    intercept_stderr: Array
    covariance: Array
    robust: bool = static(default=False)
    degrees_of_freedom: Array | None = None
    deviance: Array | None = None
    log_likelihood: Array | None = None
    aic: Array | None = None
    clustered: bool = static(default=False)

    @property
    def _freedom(self) -> Any:
        """The degrees of freedom, with axes to broadcast against θ."""
        freedom, axes = self.degrees_of_freedom, 2 if self.fit.outputs else 1
        return None if freedom is None else eagerly(lambda a: a[..., *[None] * axes], freedom)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the ends of a confidence interval for each entry of θ."""
        if np.ndim(level):
            raise ValueError("level must be a scalar.")
        require([within("level", level, 0, 1, "()")])

        def ends(errors: StandardErrors) -> tuple[Array, Array]:
            reach = _quantile(level, errors._freedom) * errors.stderr
            return errors.fit.theta - reach, errors.fit.theta + reach

        return eagerly(ends, self)

    def columns(self) -> dict[str, Any]:
        fit, axis = self.fit, -2 if self.fit.outputs else -1
        names = [*(fit.feature_names or range(fit.theta.shape[axis])), "intercept"]

        def joined(own: Any, last: Any) -> Any:
            parts = [own] if fit.through_origin else [own, np.expand_dims(last, axis)]
            return np.concatenate(parts, axis)

        estimate = joined(fit.theta, fit.intercept)
        stderr = joined(self.stderr, self.intercept_stderr)
        place = np.indices(estimate.shape)
        terms = {"term": np.fromiter(names, object)[place[axis]]}
        if fit.outputs:
            terms["output"] = np.fromiter(fit.output_names or range(fit.outputs), object)[place[-1]]
        with np.errstate(all="ignore"):
            z, reach = estimate / stderr, _quantile(0.95, self._freedom) * stderr
        tests = {"z": z, "p": _p_value(z, self._freedom)}
        ends = {"lower": estimate - reach, "upper": estimate + reach}
        return terms | {"estimate": estimate, "stderr": stderr} | tests | ends

    def heading(self) -> str:
        kind = "Clustered" if self.clustered else "Robust" if self.robust else "Model-based"
        law = "the normal law" if self.degrees_of_freedom is None else "Student's t"
        if self.degrees_of_freedom is not None and not np.ndim(self.degrees_of_freedom):
            law += f" with {round(float(self.degrees_of_freedom), 1):,.10g} degrees of freedom"
        return f"{kind} standard errors, and 95% intervals from {law}"

    def _details(self) -> str:
        named = {"deviance": self.deviance, "log-likelihood": self.log_likelihood, "AIC": self.aic}
        known = [f"{k} {v:.6g}" for k, v in named.items() if v is not None and not np.ndim(v)]
        return "\n" * bool(known) + ", ".join(known)


@takes_fit_options
def standard_errors(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    robust: bool = False,
    *,
    weight_kind: WeightKind | None = None,
    clusters: Any = None,
    **options: Unpack[FitOptions],
) -> StandardErrors:
    """Fit as `fit` does, and estimate the covariance H⁻¹MH⁻¹, with H the objective's Hessian.

    Model-based errors take M and the loss's part of H from Fisher's information. They need the
    square, logistic, softmax, binomial or a log-link loss. For the square, gamma and Tweedie losses
    they are scaled by Pearson's dispersion, over the residual degrees of freedom. `robust` errors
    take M from the rows' gradients (Huber, 1967; White's HC0), and serve any smooth loss.

    Under an l2 penalty the errors measure the spread, and not the bias. Nothing else may restrain
    θ. They are NaN if the fit fails. Collinear columns or too few rows raise `ValueError`, or give
    NaN inside `jit` and `vmap`.

    Args:
        weight_kind: What the `weights` mean; needed if and only if there are some. "sampling"
            weights are inverse probabilities of selection, at any scale, and always give robust
            errors. "frequency" weights count repeated rows. "precision" weights divide each row's
            variance, as in weighted least squares. Rows of weight zero never count. The trials of
            the binomial loss are "precision" weights.
        clusters: A label for each row. Rows that share one may depend on each other. The errors are
            then robust, with M from the sums of the gradients in each of the G clusters, times
            G/(G - 1) · (n - 1)/(n - k) (Liang and Zeger, 1986).

    >>> X, y = jnp.ones((4, 1)), jnp.array([1.0, 1.0, 3.0, 3.0])
    >>> je.standard_errors(X, y, "square").stderr.round(4).tolist()
    [0.5774]
    """
    robust = as_flag("robust", robust)
    call = read_call("fit", X, y, loss, regularizer, **options)
    data, traits = call.task.data, Traits.of(call.task)
    _check_weight_kind(weight_kind, data.weights is not None)
    check_rows(X, y=y, clusters=clusters)
    clusters, repeated = _read_clusters(clusters, data), weight_kind == "frequency"
    robust = robust or weight_kind == "sampling" or clusters is not None
    _refuse_meaningless(data, traits, robust)
    fit = solve(call.task, unrounded=call.unrounded)
    plan = derivative_plans(traits, call.task.machine)[-1]
    weight = _total_weight(options.get("weights"), data)
    found = estimate(plan, robust, weight_kind, data, fit, weight, clusters)
    fit = call.described(fit)
    # Collinear columns may also be why the solver stopped short, so this comes before its warning.
    undetermined = eagerly(lambda fit, known: has_minimizer(fit) & ~known, fit, found.determined)
    if not is_traced(undetermined) and undetermined:
        raise ValueError(_why_undetermined(plan, repeated, *lax.stop_gradient((data, fit, weight))))
    call.warn_of_failures(fit)
    freedom = found.degrees_of_freedom if robust or data.loss._dispersed else None
    errors = found.stderr, found.intercept_stderr, found.covariance
    statistics = found.deviance, found.log_likelihood, found.aic
    return StandardErrors(fit, *errors, robust, freedom, *statistics, clusters is not None)


def _read_clusters(clusters: Any, data: Data) -> Any:
    """Number each row's cluster from 0."""
    if clusters is None:
        return None
    if np.shape(clusters) != (shape := data.X.shape[:1]):
        raise ValueError(f"clusters must have shape {shape}, but has shape {np.shape(clusters)}.")
    if is_traced(clusters):
        return jnp.unique(clusters, return_inverse=True, size=shape[0])[1].astype(np.int32)
    index = numbered(clusters, "clusters")[1].astype(np.int32)
    counted = index if is_traced(data.weights) else index[np.asarray(data.row_weights()) > 0]
    if len(np.unique(counted)) < 2:
        raise ValueError("clusters must have at least two values, in rows of positive weight.")
    return index


def _check_weight_kind(kind: Any, weighted: bool) -> None:
    if not weighted and kind is not None:
        raise ValueError(f"weight_kind={kind!r} describes weights, but weights= was not given.")
    if weighted and kind not in get_args(WeightKind):
        raise ValueError(
            f"Standard errors depend on what the weights mean, and weight_kind is {kind!r}. Pass "
            "weight_kind='sampling' for survey or inverse-probability weights, 'frequency' for "
            "counts of repeated rows, or 'precision' for inverse variances."
        )


def _total_weight(given: Any, data: Data) -> Any:
    """Add up the weights as they were given, since those of `data` may have been rescaled."""
    weights = data.row_weights() if given is None else to_exact_array(given, "weights")
    if is_traced(weights):
        return weights.astype(data.X.dtype).sum()
    with np.errstate(over="ignore"):
        return np.sum(np.asarray(weights), dtype=np.float64).astype(data.X.dtype)


def _refuse_meaningless(data: Data, traits: Traits, robust: bool) -> None:
    loss, size = type(data.loss).__name__, traits.outputs * (traits.d + traits.intercept)
    if traits.kinked or traits.constrained or not traits.has_terms:
        limit = type(data.regularizer).__name__ if data.bounds is None else "lower= or upper="
        raise ValueError(
            f"Standard errors have no meaning under {limit}, which may hold coefficients in place. "
            "Use no regularizer or an L2Penalty, or look at the spread of `bootstrap`."
        )
    if not traits.smooth:
        raise ValueError(f"{loss} has a kink, and so no curvature to give errors. Use `bootstrap`.")
    if not robust and data.loss._dispersed is None:
        raise ValueError(f"{loss} is not known to be a likelihood. Pass robust=True.")
    if size > _MOST_COEFFICIENTS:
        raise ValueError(
            f"{size:,} coefficients are too many: the limit is {_MOST_COEFFICIENTS:,}."
        )


def _why_undetermined(
    plan: DerivativePlan, repeated: bool, data: Data, fit: Fit, weight: Array
) -> str:
    """Name the one reason why a fit has no standard errors, and its remedy."""
    found, rows = jax.device_get(dependence(plan, data)), np.count_nonzero(data.row_weights())
    names = fit.feature_names or range(len(found.features))
    columns = [names[j] for j in np.flatnonzero(found.features)]
    # The softmax spends a set of coefficients on each class but one.
    sets = fit.theta.shape[-1] - 1 if data.loss._multiclass and not columns else 1
    size, spent = sets * (len(names) + data.intercept), sets * found.coefficients + LEAST_FREEDOM
    if repeated and weight <= spent:
        return (
            f"The frequency weights add up to {weight:.6g} rows, too few for {size} coefficients. "
            "If they are not counts, pass weight_kind='sampling' or 'precision'."
        )
    if rows <= spent and (columns or not repeated):
        counted = "rows" if data.weights is None else "rows of positive weight"
        return (
            f"Standard errors need more rows than coefficients, but there are {rows} {counted} "
            f"for {size} coefficients. Use fewer columns, or a stronger L2Penalty."
        )
    if len(columns) == 1 and not found.intercept:
        return f"Column {columns[0]!r} is zero in every row that counts, so drop it."
    if columns:
        return (
            f"Column{'s' * (len(columns) > 1)} {listed(columns)}"
            f"{' and the intercept' * bool(found.intercept)} are collinear, so the data do not "
            "determine their coefficients. Drop one column of each collinear set, such as one "
            "level of each category, or add an L2Penalty."
        )
    return (
        f"{type(data.loss).__name__} has no curvature at the solution on too many rows, so the "
        "Hessian is singular. Add an L2Penalty, or use `bootstrap`."
    )
