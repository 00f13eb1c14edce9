"""Figures of fits, paths and losses."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import jaxerm
from jaxerm.losses import MarginLoss
from jaxerm.plots._style import COLORS, SERIES, axes, legend
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._base import is_constraint

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Loss = str | MarginLoss
_DRAWN_FEATURES = 2000
"""More lines would run together, and take minutes to draw."""
_LONGEST_NAME = 36
_DASHES = "-", "--", "-.", ":"


def path(
    regularizer: Regularizer,
    fit: Any,
    ax: "Axes | None" = None,
    *,
    names: Sequence[str] | None = None,
    colors: Sequence[Any] = SERIES,
) -> "Axes":
    """Draw each coefficient of a `sweep` against the regularizer's strength.

    Those that grow largest get the `colors`, and are labelled as plain text with `names`, which are
    by default the fit's own. Beyond the 2,000 largest, one band covers the rest.
    """
    theta, outputs = np.asarray(fit.theta), getattr(fit, "outputs", None)
    if theta.ndim != (3 if outputs else 2):
        raise ValueError(f"fit must come from a sweep, but its theta has shape {theta.shape}.")
    names = getattr(fit, "feature_names", None) if names is None else names
    names = [f"θ[{j}]" for j in range(theta.shape[1])] if names is None else list(map(str, names))
    if len(names) != theta.shape[1]:
        raise ValueError(f"There are {len(names)} names for {theta.shape[1]} features.")
    if outputs:
        names = [f"{name}: {k}" for name in names for k in fit.output_names or range(outputs)]
        theta = theta.reshape(len(theta), -1)
    ax, strengths = _strength_axes(ax, regularizer, len(theta))
    order = np.argsort(-np.nanmax(np.abs(theta), axis=0, initial=0), kind="stable")
    named, others = order[: len(colors)], order[len(colors) : _DRAWN_FEATURES]
    if (rest := theta[:, order[_DRAWN_FEATURES:]]).size:
        ax.fill_between(strengths, rest.min(1), rest.max(1), color="0.8", linewidth=0)
    ax.plot(strengths, theta[:, others], color="0.8", linewidth=0.7)
    lines = [ax.plot(strengths, theta[:, j], color=colors[k])[0] for k, j in enumerate(named)]
    ax.set(ylabel="coefficient")
    return legend(ax, lines, [_shorten(names[j]) for j in named])


def cross_validation(
    regularizer: Regularizer,
    result: Any,
    ax: "Axes | None" = None,
    *,
    label: str = "held-out loss ± 1 standard error",
    color: Any = COLORS["measured"],
) -> "Axes":
    """Draw the held-out loss of `cross_validate` with its standard error, and mark the best."""
    loss, stderr = np.asarray(result.loss), np.asarray(result.stderr)
    if loss.ndim != 1:
        raise ValueError(f"result must be of one target, but its loss has shape {loss.shape}.")
    ax, strengths = _strength_axes(ax, regularizer, len(loss))
    ax.plot(strengths, loss, label=label, color=color)
    ax.fill_between(strengths, loss - stderr, loss + stderr, color=color, alpha=0.2)
    best = strengths[int(result.best)]
    ax.axvline(best, color=COLORS["reference"], linestyle=":", label=f"best: {best:.3g}")
    ax.set(ylabel="cross-validated loss")
    return legend(ax)


def calibration(
    losses: _Loss | Sequence[_Loss] | Mapping[str, _Loss],
    ax: "Axes | None" = None,
    *,
    colors: Sequence[Any] = SERIES,
) -> "Axes":
    """Draw ψ for each loss: the least excess surrogate risk at each excess 0-1 risk.

    The keys of a mapping become the labels.
    """
    if not isinstance(losses, Sequence | Mapping) or isinstance(losses, str):
        losses = [losses]
    if not isinstance(losses, Mapping):
        losses = {str(loss).removesuffix("()"): loss for loss in losses}
    ax, t = axes(ax), np.linspace(0, 1, 201)
    lines = [
        ax.plot(t, jaxerm.calibration.psi(loss, t), _DASHES[i % 4], color=colors[i % len(colors)])[
            0
        ]
        for i, loss in enumerate(losses.values())  # Dashes keep equal curves visible.
    ]
    ax.set(xlabel="excess 0-1 risk t", ylabel="least excess surrogate risk ψ(t)")
    return legend(ax, lines, list(losses))


def convergence(fits: Any, ax: "Axes | None" = None, *, colors: Sequence[Any] = SERIES) -> "Axes":
    """Draw how far each step is from the optimum at most, for a fit made with `history=True`.

    That is the step's objective minus the final lower bound, `objective - gap`. `fits` is one
    `Fit`, batched or not, or a mapping from labels to fits.
    """
    labelled = fits if isinstance(fits, Mapping) else {"": fits}
    if any(fit.history is None for fit in labelled.values()):
        raise ValueError("The fit has no history. Pass history=True when fitting.")
    ax, lines = axes(ax), []
    for i, fit in enumerate(labelled.values()):
        history = np.asarray(fit.history, np.float64)
        above = history - np.asarray(fit.objective)[..., None] + np.asarray(fit.gap)[..., None]
        taken = np.arange(history.shape[-1]) <= np.asarray(fit.steps)[..., None]
        curves = np.where(taken & (above > 0), above, np.nan).reshape(-1, history.shape[-1])
        lines.append(ax.plot(curves.T, color=colors[i % len(colors)], marker=".", markersize=3)[0])
    ax.set(yscale="log", xlabel="step", ylabel="objective − certified lower bound")
    return legend(ax, lines, list(labelled)) if labelled is fits else ax


def _strength_axes(
    ax: "Axes | None", regularizer: Regularizer, size: int
) -> tuple["Axes", np.ndarray]:
    """Put the number that a sweep varies on the horizontal axis."""
    numbers = jax.tree.leaves(regularizer._unweighted().map_numbers(np.asarray))
    swept = [number.ravel() for number in numbers if number.shape in [(size,), (size, 1)]]
    if not swept:
        raise ValueError(
            f"regularizer must be the one that was swept, with {size} strengths along one axis, "
            f"but its numbers have shapes {[number.shape for number in numbers]}."
        )
    strengths = max(swept, key=lambda number: len(np.unique(number)))
    ax = axes(ax)
    ax.set_xscale("log" if (strengths > 0).all() else "linear")
    ax.set_xlabel("radius" if is_constraint(regularizer) else "penalty strength λ")
    return ax, strengths


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:20]}…{name[21 - _LONGEST_NAME :]}"
