"""What every distribution offers: checks, batching and compilation around a few formulas."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxerm import losses
from jaxerm._core.arithmetic import epsilon
from jaxerm._core.arrays import to_array
from jaxerm._core.checks import as_count, as_key, cast, finite, is_traced, require, with_dtype
from jaxerm._core.module import Module, Requirement
from jaxerm._core.names import by_name, names_of
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._core.predictors import has_classes, labels_for, read_predictor
from jaxerm._core.tensors import from_tensors
from jaxerm._designs import SparseMatrix
from jaxerm._fitting import Status, check_scale
from jaxerm._runtime.chunks import map_members
from jaxerm._runtime.compilation import Program
from jaxerm.distributions._checks import (
    aligned_regularizer,
    checked_regularizer,
    refuse_oversized_sample,
    require_trainable,
)
from jaxerm.distributions._nodes import Nodes
from jaxerm.distributions._optimum import (
    Optimum,
    blank_if_absent,
    minimize_smooth,
    warn_unless_found,
)
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer


class Distribution(Module):
    """A law of (x, y). Its numbers are leaves: they can be differentiated and vmapped."""

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """Draw n independent rows, as X of shape (n, d) and y of shape (n,).

        >>> X, y = je.distributions.GaussianClasses([1.0, 0.0]).sample(jax.random.key(0), 5)
        >>> X.shape, y.shape
        ((5, 2), (5,))
        """
        ready, valid = self._checked()
        refuse_oversized_sample(n := as_count("n", n), ready.dimension, ready._dtype)
        return _call(ready, "_sample", valid, as_key(key), n=n)

    def risk(self, theta: Any, loss: str | Loss) -> Array:
        """Return E loss(y, θᵀx), for a `Fit` or a theta, or a batch of either.

        Continuous laws integrate between the loss's kinks, to rounding. If your own loss has a
        kink or a jump in curvature other than at -1, 0, 1, a corner of its `lines`, or ±c and
        1 - c for one of its fields c, give it a method `knots()` that lists such points.

        >>> gaussians = je.distributions.GaussianClasses([1.0, 0.0])
        >>> print(gaussians.risk([[0.0, 0.0], [2.0, 0.0]], "zero_one").round(4))
        [0.5    0.1587]
        """
        return self._for_each("_risk", theta, loss)

    def risk_stderr(self, theta: Any, loss: str | Loss) -> Array:
        """Return the standard error of `risk`, which is 0 unless this is a `Sampler`."""
        return self._for_each("_risk_stderr", theta, loss)

    def _for_each(self, formula: str, theta: Any, loss: str | Loss) -> Array:
        loss = losses.get(loss)
        check_scale(loss, getattr(theta, "link", None))
        vector = loss._multiclass or has_classes(theta)
        theta = by_name(theta, names_of(self._frame()), "theta", "the distribution")
        predictor, (theta, intercept) = theta, read_predictor(theta, self.dimension, vector=vector)
        law = self._coded_as(predictor, loss, theta.shape[-1] if vector else None)
        loss = loss._for_classes(theta.shape[-1]) if vector else loss
        ready, loss, valid = law._checked_with(loss, theta)
        if intercept is None:
            intercept = np.zeros(np.delete(theta.shape, -1 - vector))
        if not is_traced(theta) and theta.ndim == 1 + vector:  # A bad member must not sink a batch.
            require([finite("theta", theta)])
        theta, intercept = cast(theta, ready._dtype), cast(intercept, ready._dtype)
        risks = _call(ready, "_risks", valid, theta, intercept, loss, formula=formula)
        return ready._with_true_derivative(risks, loss, (theta, intercept))

    def bayes_risk(self, loss: str | Loss = "zero_one") -> Array:
        """Return the least risk over all functions of x, linear or not.

        For a surrogate loss this is the optimal surrogate risk L*_Φ.

        >>> sphere = je.distributions.ShiftedSphere([0.5, 0.0], flip=0.125)
        >>> float(sphere.bayes_risk()), round(float(sphere.bayes_risk("hinge")), 6)
        (0.125, 0.25)
        """
        law, loss = self._coded(losses.get(loss))
        ready, loss, valid = law._checked_with(loss)
        return _call(ready, "_bayes_risk", valid, loss, *ready._bayes_arguments(loss))

    def minimizer(
        self, loss: str | Loss, regularizer: Regularizer | None = None, *, intercept: bool = False
    ) -> Optimum:
        """Return the linear predictor with the least population risk plus regularizer.

        >>> gaussians = je.distributions.GaussianClasses([1.0, 0.0])
        >>> print(gaussians.minimizer("logistic", je.L2Ball(5.0)).theta.round(6))
        [2. 0.]
        """
        law, loss = self._coded(losses.get(loss))
        ready, loss, valid = law._checked_with(loss)
        require_trainable(loss, ready)
        regularizer = aligned_regularizer(regularizer, self, grid=False)
        regularizer, allowed = checked_regularizer(regularizer, ready)
        best = ready._best(loss, regularizer, valid & allowed, intercept)
        warn_unless_found(best)
        return best

    def map(self, features: Callable[[Any], Any]) -> "Distribution":
        """Return the law of (features(x), y), for a feature map or a function of X, row by row.

        An `Empirical` gives another, whose risks are exact. Any other law gives a `Sampler`, whose
        risks are estimated. That keeps the Bayes risk of x itself, so a study's `bayes_excess`
        includes whatever the features lose. An `Empirical` passes its X as you gave it, so a frame
        stays a frame.

        >>> line = je.distributions.GaussianRegression([1.0], noise=0.5)
        >>> cubic = line.map(lambda X: X ** jnp.arange(4)[None])
        >>> cubic.dimension, round(float(cubic.bayes_risk("square")), 6)
        (4, 0.125)
        """
        if not callable(features):
            raise ValueError(f"features must be a function of X, but it is {features!r}.")
        return self._mapped(features)

    def _mapped(self, features: Callable[[Any], Any]) -> "Distribution":
        from jaxerm.distributions._sampled import Mapped  # A subclass of this class.

        return Mapped(self, features if isinstance(features, Module) else Partial(features))

    def feature_scale(self) -> Array:
        """Return R, the root of E‖x‖², which is what bounds in expectation need."""
        ready, valid = self._checked()
        return _call(ready, "_feature_scale", valid)

    def feature_bound(self) -> Array:
        """Return the almost sure bound on ‖x‖, which is infinite if there is none."""
        ready, valid = self._checked()
        return _call(ready, "_feature_bound", valid)

    def target_bound(self) -> Array:
        """Return the almost sure bound on |y|, which is infinite if there is none."""
        ready, valid = self._checked()
        return _call(ready, "_target_bound", valid)

    @property
    def dimension(self) -> int:
        """The number of features."""
        raise NotImplementedError(self._lacks("dimension"))

    # The formulas. They see checked arrays of one dtype, and run under jit.

    _continuous: ClassVar[bool] = False
    """Whether the scores have a density, which smooths a loss's kinks."""

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        raise NotImplementedError(self._lacks("sample"))

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        raise NotImplementedError(self._lacks("risk"))

    def _risk_stderr(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        return 0 * self._risk(theta, intercept, loss)

    def _block_risks(self, theta: Array, intercept: Array, loss: Loss) -> Array | None:
        """If the risk is estimated, return independent estimates whose mean it is."""
        return None

    def _with_true_derivative(self, risks: Array, loss: Loss, predictors: Any) -> Array:
        """Make the derivative of these risks NaN, if it is not that of the law."""
        return risks

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        """List nodes for functions of loss'(θᵀx + shift), with any kinks blurred to this width."""
        raise NotImplementedError(self._lacks("predictions"))

    def _node_count(self) -> int:
        """Say about how many nodes there are."""
        return 1024

    def _bayes_risk(self, loss: Loss, *arguments: Any) -> Array:
        raise NotImplementedError(self._lacks("bayes_risk"))

    def _feature_scale(self) -> Array:
        raise NotImplementedError(self._lacks("feature_scale"))

    def _feature_bound(self) -> Array:
        return jnp.asarray(jnp.inf, self._dtype)

    def _target_bound(self) -> Array:
        return jnp.ones((), self._dtype)

    def _minimizer(self, loss: Loss, regularizer: Regularizer, intercept: bool) -> Optimum:
        zero = jnp.zeros(self.dimension, self._dtype)
        risk_at = functools.partial(self._risk, loss=loss)
        best = minimize_smooth(risk_at, regularizer, zero, intercept, self._whitened)
        separated = jnp.any(regularizer.unrestrained()) & (best.risk < 64 * epsilon(zero))
        separated &= loss._escape(zero[0]) != 0
        return best.replace(status=jnp.where(separated, Status.NO_MINIMIZER.value, best.status))

    def _whitened(self, gradient: Array) -> Array:
        """Take a gradient in θ to coordinates in which the features have unit covariance."""
        return gradient / self._feature_scale()

    def _risk_size(self) -> int:
        """Count the numbers that one evaluation of the risk holds at once."""
        return 8192 + 2 * self.dimension

    def _risks(self, theta: Array, intercept: Array, loss: Loss, formula: str) -> Array:
        outputs = theta.shape[-1:] if loss._multiclass else ()
        members = theta.reshape(-1, self.dimension, *outputs), intercept.reshape(-1, *outputs)
        size = self._risk_size() * loss._scores * theta.itemsize
        evaluate = getattr(self, formula)
        risks = map_members(lambda at: evaluate(*at, loss), members, member_bytes=size)
        return risks.reshape(theta.shape[: -1 - len(outputs)])

    def _best(
        self, loss: Loss, regularizer: Regularizer, valid: Any, intercept: bool = False
    ) -> Optimum:
        return _find_best(self, loss, regularizer, valid, intercept)

    # The checks. They run before jit, so that concrete mistakes raise.

    def _coded(self, loss: Loss) -> tuple["Distribution", Loss]:
        """Return the law with its labels coded for a loss, and the loss for that many classes."""
        return self, loss

    def _coded_as(self, predictor: Any, loss: Loss, outputs: int | None) -> "Distribution":
        """Return the law with its labels coded as a predictor's, which must know them all."""
        if loss._classifies:
            labels_for(predictor, np.array([-1, 1]))
        return self

    def _check_loss(self, loss: Loss) -> None:
        """Refuse a loss that the formulas do not cover."""
        if loss._by_row:
            raise ValueError(
                f"{type(self).__name__} has formulas for losses of a margin or a residual alone. "
                "For any other, pass Empirical(X, y)."
            )

    def _loss_requirements(self, loss: Loss) -> Iterable[Requirement]:
        return ()

    def _bayes_arguments(self, loss: Loss) -> tuple[Any, ...]:
        """Prepare what `_bayes_risk` needs from the host, or refuse the loss."""
        if not loss._classifies:
            raise ValueError(
                f"The Bayes risk of {type(self).__name__} needs a margin loss, but loss is "
                f"{type(loss).__name__}."
            )
        return ()

    @property
    def _dtype(self) -> Any:
        numbers = jax.tree.leaves(self)
        return numbers[0].dtype if numbers else jnp.result_type(float)

    def _frame(self) -> Any:
        """Return the rows as the user gave them, for any names of their columns."""
        return None

    def _defines(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Distribution, name)

    def _lacks(self, *names: str) -> str:
        """Say which formulas a user's subclass is without, and what will do in their place."""
        return (
            f"{type(self).__name__} has no built-in formula for {', '.join(names)}. Subclass "
            "jaxerm.distributions.Sampler, which estimates what it can from `sample`."
        )

    def _for_sampling(self) -> Self:
        """Check the fields, and return a copy that `jit` can take. A user's own stay as given."""
        if self._defines("_sample"):
            return self._checked()[0]
        require(self.requirements())
        return self

    def _checked(self, *others: Any) -> tuple[Self, Any]:
        """Return a copy with arrays of one dtype, and whether its traced numbers are valid."""
        arrays, typed = {}, list(others)
        for field in dataclasses.fields(self):
            if not field.metadata and (value := getattr(self, field.name)) is not None:
                if isinstance(value, SparseMatrix):
                    continue
                arrays[field.name] = array = to_array(value, field.name)
                if jnp.issubdtype(getattr(from_tensors(value), "dtype", np.int32), jnp.floating):
                    typed.append(array)
        dtype = self._common_dtype(typed)
        ready = self.replace(**{name: cast(array, dtype) for name, array in arrays.items()})
        return ready, require(ready.requirements())

    def _common_dtype(self, arrays: list[Any]) -> Any:
        """Choose the dtype from the floating arrays given; lists and Python numbers follow."""
        floating = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
        return jnp.promote_types(jnp.result_type(*floating, float), jnp.float32)

    def _checked_with(self, loss: Loss, *others: Any) -> tuple[Self, Loss, Any]:
        if self._defines("_sample") and self._defines("sample"):
            raise ValueError(
                f"{type(self).__name__} replaces the `sample` of a built-in law, so that law's "
                "formulas for the risk no longer hold. Subclass jaxerm.distributions.Sampler."
            )
        ready, valid = self._checked(*others)
        ready._check_loss(loss)
        loss = with_dtype(loss, ready._dtype)
        if any(leaf.ndim for leaf in jax.tree.leaves(loss)):
            raise ValueError("The loss's numbers must be scalars. Use jax.vmap for a batch.")
        return ready, loss, valid & require([*loss.requirements(), *ready._loss_requirements(loss)])


def _call(distribution: Distribution, method: str, valid: Any, *args: Any, **options: Any) -> Any:
    return _compiled(method, tuple(options.items()), distribution, valid, args)


@functools.partial(Program, static=2)
def _compiled(method: str, options: Any, distribution: Distribution, valid: Any, args: Any) -> Any:
    """Compile a formula, and blank its results where a traced number was invalid."""
    results = getattr(distribution, method)(*args, **dict(options))
    return blank_unless(valid, results, (distribution, args))


@functools.partial(jax.jit, static_argnames="intercept")
def _find_best(
    distribution: Distribution, loss: Loss, regularizer: Regularizer, valid: Any, intercept: bool
) -> Optimum:
    return blank_if_absent(distribution._minimizer(loss, regularizer, intercept), valid)


def blank_unless(valid: Any, results: Any, inputs: Any) -> Any:
    """Turn numbers into NaN and flags into False unless `valid`. Counts stay.

    The derivatives of such numbers in the `inputs` are NaN too.
    """
    source = total(inputs)

    def blank(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return nan_unless(valid, leaf, source)
        return leaf & valid if leaf.dtype == bool else leaf

    return jax.tree.map(blank, results)


def signs(key: Array, probability: Any, n: int, dtype: Any) -> Array:
    """Draw n labels, each +1 with the given probability and -1 otherwise."""
    return jnp.where(jax.random.uniform(key, (n,), dtype) < probability, 1, -1).astype(dtype)
