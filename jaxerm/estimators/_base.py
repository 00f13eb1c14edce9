"""What the estimators share: parameters, input checks, and the attributes that a fit leaves."""

import dataclasses
import pickle
from numbers import Integral
from typing import Any, NamedTuple, Self

import jax
import joblib
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxerm
from jaxerm import losses
from jaxerm._core.caller import warn
from jaxerm._core.checks import finite, require, weight_requirements, within
from jaxerm._core.module import Module
from jaxerm._core.names import (
    Names,
    are_positions,
    by_name,
    check_categories,
    check_rows,
    listed,
    names_of,
)
from jaxerm._core.tensors import from_tensors
from jaxerm._designs.reading import on_host
from jaxerm._fitting import Batch, Fit, FitOptions, read_call
from jaxerm._fitting.targets import rounded_targets
from jaxerm._runtime.machine import machine_of
from jaxerm.regularizers import GroupL1Penalty, L1Penalty, L2Penalty, Regularizer
from jaxerm.solvers import Optax

PENALTIES: dict[str, Any] = {"l2": L2Penalty, "l1": L1Penalty, "group": GroupL1Penalty}
_INPUT: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class _ConvergenceWarning(jaxerm.ConvergenceWarning, ConvergenceWarning):
    """A failure that the filters of both libraries catch."""


class Sample(NamedTuple):
    """Checked training data. `targets` holds the y of each problem along its first axis."""

    X: Any
    y: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    loss: losses.Loss
    names: Names | None
    """Those of the targets, if they have any."""
    offset: np.ndarray | None


class LinearModel(BaseEstimator):
    """Fits linear functions, which become the rows of `coef_`."""

    _names: Names | None = None
    """The columns that were fitted. scikit-learn keeps them only if they are all text."""
    _link: str | None = None
    """That of the loss that was fitted."""
    _has_offset: bool = False

    def __init__(
        self,
        loss: Any,
        regularizer: str | Regularizer | None,
        lam: Any,
        penalty_weights: Any,
        fit_intercept: bool,
        solver: Any,
        tol: float | None,
        max_steps: int | None,
    ) -> None:
        self.loss = loss
        self.regularizer = regularizer
        self.lam = lam
        self.penalty_weights = penalty_weights
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.tol = tol
        self.max_steps = max_steps

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; if `deep`, also the fields of objects, such as `loss__delta`."""
        params = super().get_params(deep)
        return params | {
            f"{name}__{field}": getattr(part, field)
            for name, part in params.items()
            for field in (_fields(part) if deep else ())
        }

    def set_params(self, **params: Any) -> Self:
        """Set parameters. One such as `loss__delta` replaces the object by a changed copy."""
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        for key in (key for key in params if "__" in key):
            name, _, field = key.partition("__")
            part = self.get_params(deep=False).get(name)
            if part is None or field not in _fields(part):
                raise ValueError(
                    f"Invalid parameter {key!r}: {name} is {part!r}, which has no field {field!r}. "
                    "Pass an object that has it, such as jaxerm.losses.Huber(1.0) for loss__delta."
                )
            setattr(self, name, part.replace(**{field: params[key]}))
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(self.solver, Optax):  # Its optimiser is made of closures.
            by_value = joblib.wrap_non_picklable_objects(self.solver, keep_wrapper=False)
            state["solver"] = pickle.dumps(by_value)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "penalty_weights" not in state:  # Before it existed, a vector lam went by feature.
            by_feature = {"lam": 1.0, "penalty_weights": state.get("lam")}
            state = state | (
                by_feature if np.ndim(state.get("lam", 0)) else {"penalty_weights": None}
            )
        super().__setstate__(state)
        if isinstance(self.solver, bytes):
            self.solver = pickle.loads(self.solver)

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> tuple:
        """Check the training data, and remember the columns."""
        is_whole = isinstance(self.fit_intercept, Integral | np.bool_)
        if not is_whole or self.fit_intercept not in (0, 1):
            raise ValueError(f"fit_intercept must be True or False, not {self.fit_intercept!r}.")
        check_categories(X)
        design, targets = validate_data(self, on_host(X), from_tensors(y), **options, **_INPUT)
        check_rows(X, y=y, sample_weight=sample_weight, offset=offset)
        self._names = names_of(X)
        weights = _sample_weights(sample_weight, len(targets))
        return design, targets, weights, _offset(offset, len(targets))

    def _regularizer(self, name: str, strength: Any, default: Any) -> Regularizer | None:
        """Give the object, or build the named penalty from the parameter called `name`."""
        if self.regularizer is None or isinstance(self.regularizer, Regularizer):
            for given, value in ((name, strength), ("penalty_weights", self.penalty_weights)):
                if value is not None:
                    raise ValueError(
                        f"{given} applies to regularizer='l2', 'l1' or 'group', not to "
                        f"{self.regularizer!r}. Put it in the regularizer, or leave it at None."
                    )
            return self.regularizer and self._by_names(self.regularizer)
        if not isinstance(self.regularizer, str) or self.regularizer not in PENALTIES:
            raise ValueError(
                "regularizer must be 'l2', 'l1', 'group', None or an object such as "
                f"jaxerm.L2Ball(1.0), but it is {self.regularizer!r}."
            )
        strength = default if strength is None else strength
        return PENALTIES[self.regularizer](strength, weights=self._penalty_weights())

    def _penalty_weights(self) -> Any:
        weights = by_name(self.penalty_weights, self._names, "penalty_weights")
        if weights is not None and np.shape(weights) != (self.n_features_in_,):
            raise ValueError(
                f"penalty_weights must have one entry for each of the {self.n_features_in_} "
                f"features, but has shape {np.shape(weights)}."
            )
        return None if weights is None else np.asarray(weights)

    def _by_names(self, regularizer: Regularizer) -> Regularizer:
        if not regularizer.separable:
            return regularizer._aligned(self._names)
        return regularizer.map_numbers(lambda a: by_name(a, self._names, "regularizer"))

    def _options(self, sample: Sample) -> FitOptions:
        return FitOptions(
            weights=sample.weights / sample.weights.max(),
            offset=sample.offset,
            intercept=bool(self.fit_intercept),
            solver=self.solver,
            tol=self.tol,
            max_steps=self.max_steps,
        )

    def _solve(self, sample: Sample) -> tuple[Fit, str]:
        """Return the fit of each target, and the report of any failures."""
        X, targets, lams = sample.X, sample.targets, self._lams(sample)
        first = self.lam if lams is None else lams[0]
        regularizer = self._regularizer("lam", first, 1 / sample.weights.sum())
        call = read_call("fit", X, targets[0], sample.loss, regularizer, **self._options(sample))
        if len(targets) > 1:
            task, varying = call.task.with_data(y=rounded_targets(targets, X.dtype)), {"data.y"}
            if lams is not None:
                penalties = task.data.regularizer.replace(lam=lams.astype(X.dtype))
                task, varying = (
                    task.with_data(regularizer=penalties),
                    {*varying, "data.regularizer.lam"},
                )
            batch, exact = Batch(len(targets), frozenset(varying)), np.asarray(targets, np.float64)
            call = call._replace(task=task, batch=batch, unrounded=call.unrounded | {"y": exact})
        fit = call.solve()
        return fit, call.failures(fit)

    def _lams(self, sample: Sample) -> np.ndarray | None:
        """Return a strength for each problem, or None if `lam` is not a vector."""
        if not np.ndim(self.lam):
            return None
        problems, lam = len(sample.targets), self.lam
        if (index := names_of(lam)) is not None and not are_positions(index):
            if sample.names is None or set(index) != set(sample.names):
                raise ValueError(
                    f"lam has one strength for each target, but its index, {listed(index)}, does "
                    "not name the targets. Numbers for the features go in penalty_weights."
                )
            lam = by_name(lam, sample.names, "lam", "y", "targets")
        if (lams := np.asarray(lam, np.float64)).shape != (problems,):
            wanted = f"a scalar, or have one entry for each of the {problems} targets"
            raise ValueError(
                f"lam must be {wanted if problems > 1 else 'a scalar for this one problem'}, but "
                f"has shape {lams.shape}. Numbers for the features go in penalty_weights."
            )
        require([within("lam", lams, 0)])
        return lams

    def _learn(self, sample: Sample, **options: Any) -> None:
        """Fit, and set the attributes, with one entry for each row of `coef_`."""
        with jax.enable_x64(sample.X.dtype == np.float64 and machine_of().float64):
            fit, failures = self._solve(sample, **options)
            fit = jax.device_get(fit)
        if failures:
            warn(failures, _ConvergenceWarning)
        theta = fit._by_feature()
        self.coef_ = theta.reshape(-1, theta.shape[-1]).copy()
        self.intercept_, self.gap_, self.converged_, self.n_iter_ = (
            np.resize(part, len(self.coef_))
            for part in (fit.intercept, fit.gap, fit.converged, fit.steps)
        )
        self._link, self._has_offset = fit.link, sample.offset is not None

    def _keep_first(self, rows: Any) -> None:
        for name in ("coef_", "intercept_", "gap_", "converged_", "n_iter_"):
            setattr(self, name, getattr(self, name)[rows])

    def _scores(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        if self._has_offset and offset is None:
            raise ValueError(
                "This model was fitted with an offset, so its predictions need one too. Pass "
                "offset= for these rows, or offset=0 for the part without it."
            )
        check_categories(X)
        check_rows(X, offset=offset)
        if not hasattr(self, "feature_names_in_"):
            X = by_name(X, self._names, "X", "the model")
        X = validate_data(self, on_host(X), reset=False, **_INPUT)
        scores = X @ self.coef_.T + self.intercept_
        return scores if offset is None else (scores.T + _offset(offset, X.shape[0])).T


def _offset(offset: Any, size: int) -> Any:
    if offset is None:
        return None
    if (offset := np.asarray(from_tensors(offset), np.float64)).shape not in ((), (size,)):
        raise ValueError(f"offset must have shape ({size},), but has shape {offset.shape}.")
    require([finite("offset", offset)])
    return np.broadcast_to(offset, size)


def _fields(part: Any) -> list[str]:
    fields = dataclasses.fields(part) if isinstance(part, Module) else ()  # type: ignore[arg-type]
    return [field.name for field in fields]


def _sample_weights(weights: Any, size: int) -> np.ndarray:
    weights = np.asarray(1.0 if weights is None else from_tensors(weights), np.float64)
    if weights.shape not in ((), (size,)):
        raise ValueError(f"sample_weight must have shape ({size},), but has shape {weights.shape}.")
    if not weights.any():
        raise ValueError("sample_weight is zero everywhere. Give some row a positive weight.")
    weights = np.broadcast_to(weights, size)
    require(weight_requirements(weights))
    return weights
