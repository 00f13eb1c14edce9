"""`jaxerm sweep`: a cross-validated regularisation path."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxerm as je
from jaxerm._core.arrays import is_sparse
from jaxerm._core.names import listed
from jaxerm._core.result import format_table
from jaxerm.cli._folder import Folder
from jaxerm.cli._inputs import describe, log_exposure, read_inputs
from jaxerm.cli._matrices import on_host

_PENALTIES: dict[str, Any] = {
    "l2": je.L2Penalty,
    "l1": je.L1Penalty,
    "group": je.GroupL1Penalty,
    "elastic_net": lambda lam: je.ElasticNetPenalty(lam / 2, lam / 2),
}
_SPARSE_TOL = 1e-6
"""Rare words make nearly equal columns, among which the last digits of a lasso take minutes."""
_USABLE_GAP = 1e-4
"""A chosen fit that missed its tolerance is still reported if its relative gap is below this."""
_SHOWN_STRENGTHS = 12
_SHOWN_COEFFICIENTS = 20


def run(args: argparse.Namespace) -> None:
    """Cross-validate the penalty on standardised columns, and report in the original units."""
    args.loss = args.loss or ("poisson" if args.exposure else None)
    data, test, loss, settings = read_inputs(args, "square")
    if args.exposure and loss.link != "log":
        raise ValueError(
            "--exposure needs a loss with a log link, such as poisson, gamma or tweedie:POWER."
        )
    roles = [role for role in ("exposure", "groups") if getattr(args, role)]
    if len(data.aside) != len(roles):
        raise ValueError("--exposure and --groups must each name one column of its own.")
    aside = dict(zip(roles, data.aside, strict=True))
    offsets = [
        log_exposure(aside["exposure"], part.aside[aside["exposure"]], part.source)
        if args.exposure
        else None
        for part in (data, test or data)
    ]
    if args.groups and (count := len(set(data.aside[aside["groups"]]))) < args.folds:
        raise ValueError(f"--groups has only {count} values, so --folds must be at most that.")
    for role, name in aside.items():
        print(f"  Column {name!r} gives the {role}, and is no feature.")
    ends = sorted(args.range) if args.range else None
    settings |= {"penalty": args.penalty, "folds": args.folds, "count": args.count, "range": ends}
    folder = Folder(args, settings | aside)
    scaling = je.features.standardize(data.X)
    mean, scale = scaling.mean, scaling.scale
    is_residual = isinstance(loss, je.losses.RegressionLoss)
    offset = float(np.median(data.y)) if is_residual else 0.0  # The intercept absorbs it.
    X, y = on_host(scaling(data.X)).astype(args.dtype), (data.y - offset).astype(args.dtype)
    with folder.claim(args.overwrite):
        print(
            f"Fitting the {settings['loss']} loss in {args.dtype}, with an intercept and the "
            f"{args.penalty} penalty on standardised columns: {args.count} strengths in "
            f"{args.folds} folds."
        )
        model = {"intercept": True, "offset": offsets[0]}
        groups = _groups(data) if args.penalty == "group" else ()
        low, high = ends or _default_ends(X, y, loss, args.penalty, groups, model)
        strengths = np.geomspace(high, low, args.count).astype(args.dtype)
        penalty = _PENALTIES[args.penalty](strengths, *groups)
        options = {**model, "memory": args.memory, "progress": sys.stderr.isatty()}
        if is_sparse(X) and args.penalty != "l2":
            options["tol"] = _SPARSE_TOL
        key = jax.random.key(args.seed)
        folds = {
            "folds": args.folds,
            "groups": data.aside[aside["groups"]] if args.groups else None,
        }
        validation = je.cross_validate(key, X, y, loss, penalty, **folds, **options)
        validation, path = jax.device_get((validation, je.sweep(X, y, loss, penalty, **options)))
        if jax.process_index() != 0:
            return

        best = int(validation.best)
        _require_solved(path.member(best), strengths[best])
        theta = (path.theta[best].T / scale).T
        intercept = (path.intercept[best] + np.float64(offset) - mean @ theta).tolist()
        table = {"lam": strengths, "cv_loss": validation.loss, "stderr": validation.stderr}
        table |= {
            "nonzero": np.count_nonzero(path.theta.reshape(args.count, -1), axis=1),
            "gap": path.gap,
        }
        table |= {"failed": validation.failed + ~path.converged}
        coefficients = _coefficients(data, intercept, theta, path.theta[best])
        _print_path(table, best)
        _print_coefficients(coefficients, data)
        about = describe(data, data.X)
        for name, levels in about.get("untrained", {}).items():
            print(f"\nNo training row has {listed(levels)} in {name!r}, so predict refuses that.")
        results = {
            "data": about,
            "lam": float(strengths[best]),
            "coefficients": theta,
            "intercept": intercept,
            "test": test and _score(test, test.X @ theta + intercept, offsets[1], loss),
            "standardized": {"mean": mean, "scale": scale, "label_offset": offset},
            "regularizer": penalty,
            "cross_validation": validation,
            "path": path,
        }
        figure = Figure(figsize=(12, 6), layout="constrained")
        title = f"{Path(data.source).name}, {settings['loss']} loss, {args.penalty} penalty"
        figure.suptitle(title, parse_math=False)
        left, right = figure.subplots(1, 2)
        axis = je.L2Penalty(strengths)  # Only its strengths are drawn.
        je.plots.cross_validation(axis, validation, left)
        je.plots.path(axis, path.replace(output_names=data.classes), right, names=data.features)
        right.axvline(strengths[best], color=je.plots.COLORS["reference"], linestyle=":")
        right.set_ylabel("coefficient per standard deviation")
        folder.finish(results, figure, table=table, coefficients=coefficients)


def _require_solved(fit: je.Fit, lam: float) -> None:
    """Refuse to report, and store for `predict`, coefficients that are not near a minimiser."""
    if fit.status == je.Status.NO_MINIMIZER:
        raise ValueError(
            "The loss has no minimiser, since the intercept can lower it without end. Check that "
            "the labels suit --loss."
        )
    if not (fit.converged or fit.gap <= _USABLE_GAP * abs(fit.objective)):
        remedy = "--dtype float64" if fit.theta.dtype == np.float32 else "a higher --range LOW HIGH"
        raise ValueError(
            f"The fit at the best λ = {lam:.4g} did not converge: its objective "
            f"{fit.objective:.4g} may be {fit.gap:.2g} too high. Pass {remedy}."
        )


def _groups(data: je.io.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Group the features by their column, with the root of a group's size as its weight."""
    assert data.schema is not None
    columns = data.schema.columns(data.features)
    _, groups, sizes = np.unique(columns, return_inverse=True, return_counts=True)
    return groups, np.sqrt(sizes)


def _coefficients(data: je.io.Dataset, intercept: Any, theta: Any, per_std: Any) -> dict[str, Any]:
    """List a row for each feature and, with many classes, each class."""
    classes = np.size(intercept)
    names = np.array(["(intercept)", *data.features], object)
    return {
        "feature": np.repeat(names, classes),
        **(
            {"class": np.tile(np.array(data.classes, object), len(names))} if theta.ndim > 1 else {}
        ),
        "coefficient": np.append(intercept, theta),
        "per_std": np.append(np.full(classes, np.nan), per_std),
    }


def _default_ends(
    X: Any, y: np.ndarray, loss: Any, penalty: str, groups: tuple, model: dict[str, Any]
) -> tuple[float, float]:
    """Run from where θ is zero, or nearly so, to where the penalty hardly matters."""
    largest: Any = je.largest_group_penalty if groups else je.largest_l1_penalty
    slope = float(largest(X, y, loss, *groups, **model))
    if not slope > 0:
        raise ValueError("No feature improves on a constant, so there is no path. Set --range.")
    if penalty == "l2":  # θ is about slope/λ there, and scores should be on the labels' scale.
        high = 100 * slope / (float(y.std()) if isinstance(loss, je.losses.RegressionLoss) else 1)
        return high * 1e-6, high
    high = 2 * slope if penalty == "elastic_net" else slope
    return high * (1e-4 if X.shape[0] > X.shape[1] else 1e-2), high


def _print_path(table: dict[str, np.ndarray], best: int) -> None:
    count = len(table["lam"])
    rows = np.union1d(np.linspace(0, count - 1, _SHOWN_STRENGTHS).round().astype(int), [best])
    shown = {name: column[rows] for name, column in table.items()}
    print("", format_table(shown | {"": np.where(rows == best, "<- best", "")}), sep="\n")
    print(
        f"\nBest λ = {table['lam'][best]:.4g}, with a cross-validated loss of "
        f"{table['cv_loss'][best]:.4g} ± {table['stderr'][best]:.2g}."
    )
    if best in (0, count - 1):
        print("That is an end of the path; --range LOW HIGH extends it.")


def _print_coefficients(coefficients: dict[str, np.ndarray], data: je.io.Dataset) -> None:
    first = len(coefficients["feature"]) // (len(data.features) + 1)
    sizes = np.abs(coefficients["per_std"][first:])
    largest = np.argsort(-sizes, kind="stable")[:_SHOWN_COEFFICIENTS]
    if len(sizes) > _SHOWN_COEFFICIENTS:
        largest = largest[sizes[largest] > 0]
    rows = np.append(np.arange(first), first + np.sort(largest))
    meaning = f"; a positive score means {data.classes[1]!r}" if data.classes and first == 1 else ""
    part = (
        f" (the {len(largest)} of {len(sizes)} with the largest per_std)"
        if len(largest) < len(sizes)
        else ""
    )
    shown = {name: column[rows].astype(object) for name, column in coefficients.items()}
    shown["per_std"][:first] = ""
    print(f"\nCoefficients in the original units{part}{meaning}:", format_table(shown), sep="\n")


def _score(test: je.io.Dataset, scores: np.ndarray, offset: Any, loss: Any) -> dict[str, float]:
    scores = scores if offset is None else scores + offset
    measures = {"loss": float(loss(test.y, scores).mean())}
    if test.classes:
        chosen = scores.argmax(1) if scores.ndim > 1 else np.where(scores >= 0, 1, -1)
        measures["error"] = float(np.mean(chosen != test.y))
    listed = ", ".join(f"{name} {value:.4g}" for name, value in measures.items())
    print(f"\nOn {test.source}: {listed}.")
    return measures
