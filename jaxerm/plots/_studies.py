"""Figures of studies of the excess risk."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxerm.plots._style import COLORS, axes, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AXES: dict[str, tuple[Any, str, str]] = {
    "n": ("sizes", "sample size n", "n"),
    "D": (lambda s: s.D if s.grid is None else s.grid, "radius D", "D"),
    "lam": (lambda s: s.lam if s.grid is None else s.grid, "penalty strength λ", "λ"),
    "d": ("dimension", "dimension d", "d"),
}
_LABELLED_TICKS = 8


class _Curve(NamedTuple):
    field: str
    label: str
    color: str
    style: str


def study(
    result: Any,
    ax: "Axes | None" = None,
    *,
    against: str | None = None,
    zero_one: bool = False,
    band: tuple[float, float] | None = (0.1, 0.9),
    show: Collection[str] | None = None,
    labels: Mapping[str, str | None] | None = None,
    colors: Mapping[str, Any] | None = None,
) -> "Axes":
    """Draw a result of `excess_risk` beside its bounds and predictions, on log-log axes.

    Bars span two standard errors each way. With a penalty the excess risk is usually negative,
    so the excess objective is drawn instead; it is larger, and the published bound covers it too.
    Against λ the figure is instead the excess over the Bayes risk, with its bias and variance, or
    the risk itself where the Bayes risk is unknown.

    Args:
        result: A `Study`, of a grid or not, or a list of studies.
        ax: Where to draw.
        against: "n", "D", "lam" or "d". By default the first of these that varies.
        zero_one: Whether to draw the 0-1 excess and its calibration bound instead.
        band: The quantiles of the replicates to shade between, or None.
        show: The curves to draw, of "measured", "bound", "sharp_bound", "rademacher_bound",
            "fast_bound", "predicted" and "asymptotic". With "bias" or "variance", "measured" is
            the excess over the Bayes risk, and the others cannot be drawn.
        labels: Other labels for those curves, or for "band". None leaves one out of the legend.
        colors: Other colours for them.
    """
    studies = list(result) if isinstance(result, Sequence) else [result]
    if len({study.in_ball for study in studies}) != 1:
        raise ValueError("result must hold studies in a ball, or with a penalty, and not both.")
    against, x, groups = _abscissa(studies, against)
    splits = against == "lam" if show is None else bool({"bias", "variance"} & set(show))
    if splits and not zero_one:
        name, curves = _bias_and_variance(studies[0])
    else:
        name, curves = _curves(studies[0].in_ball, zero_one)
    known = {*_curves(True, False)[1], "bias", "variance", "band"}
    for option, keys in {"show": show, "labels": labels, "colors": colors}.items():
        allowed = {*curves, "band"} if splits and option == "show" else known
        if unknown := sorted(set(keys or ()) - allowed):
            raise ValueError(f"{option} has {unknown[0]!r}, which is none of {', '.join(curves)}.")
    if zero_one and studies[0].zero_one_excess is None:
        raise ValueError("The study has no 0-1 excess, which needs classes and a known Bayes risk.")
    labels, colors = dict(labels or {}), dict(colors or {})
    ax = axes(ax)
    handles: dict[str, tuple[Any, str]] = {}
    for key, curve in curves.items():
        y, color = _values(studies, curve.field), colors.get(key, COLORS[curve.color])
        twin = (
            {"sharp_bound": "bound", "predicted": "asymptotic"}.get(key) if show is None else None
        )
        repeats = twin and np.allclose(y, _values(studies, twin), rtol=1e-4, atol=0)
        if key not in (curves if show is None else show) or repeats or not np.isfinite(y).any():
            continue
        if key == "measured":
            shade = band, colors.get("band", color)
            handles |= _measured(ax, studies, curve, x, groups, color, *shade)
            continue
        for points in groups.values():
            marker = "." if len(points) == 1 else None
            (line,) = ax.plot(x[points], y[points], curve.style, color=color, marker=marker)
        estimated = np.any(_values(studies, "risk_stderr") > 0)
        handles[key] = (
            line,
            curve.label.replace("proved", "estimated") if estimated else curve.label,
        )
    ax.set(xscale="log", xlabel=_AXES[against][1], ylabel=name)
    if any(np.any(np.asarray(line.get_ydata(), float) > 0) for line in ax.lines):
        ax.set_yscale("log")
    if len(ticks := np.unique(x)) <= _LABELLED_TICKS and against in ("n", "d"):
        ax.set_xticks(ticks, [f"{tick:.0f}" for tick in ticks])
    ax.tick_params(axis="x", which="minor", labelbottom=False, bottom=against not in ("n", "d"))
    entries: list[Any] = [
        (handle, labels.get(key, label)) for key, (handle, label) in handles.items()
    ]
    entries = [*zip(*ax.get_legend_handles_labels(), strict=True), *entries]
    entries = [(handle, label) for handle, label in entries if label is not None]
    return legend(ax, *zip(*entries, strict=True)) if entries else ax


def _curves(is_ball: bool, zero_one: bool) -> tuple[str, dict[str, _Curve]]:
    if zero_one:
        return "excess 0-1 risk", {
            "bound": _Curve("zero_one_bound", "calibration bound", "bound", "-"),
            "measured": _Curve("zero_one_excess", "measured excess 0-1 risk", "measured", ""),
        }
    name = "excess risk" if is_ball else "excess objective"
    published = "2GRD/√n" if is_ball else "32G²R²/(λn)"
    sharp = "with optimisation error" if is_ball else "sharper constant"
    measured = _Curve(
        "rademacher_bound", "estimated: from the complexity", "rademacher_bound", "-."
    )
    return name, {
        "bound": _Curve("bound", f"proved: published {published}", "bound", "-"),
        "sharp_bound": _Curve("objective_bound", f"proved: {sharp}", "sharp_bound", "--"),
        **({"rademacher_bound": measured} if is_ball else {}),
        "fast_bound": _Curve("fast_bound", "proved: fast bound", "fast_bound", "-"),
        "asymptotic": _Curve("asymptotic", "asymptotic: sandwich formula", "reference", ":"),
        "predicted": _Curve("predicted", "heuristic: prediction", "predicted", "--"),
        "measured": _Curve("objective_excess", f"measured {name}", "measured", ""),
    }


def _bias_and_variance(study: Any) -> tuple[str, dict[str, _Curve]]:
    is_known = study.bayes_risk is not None
    name, field = ("excess over the Bayes risk", "bayes_excess") if is_known else ("risk", "risk")
    return name, {
        "bias": _Curve("bias", "bias", "bias", "--"),
        "variance": _Curve("variance", "variance", "variance", "-."),
        "measured": _Curve(field, f"measured {name}", "measured", ""),
    }


def _values(studies: list[Any], field: Any) -> np.ndarray:
    """List a field, or a function of a study, at every size of every member. None gives NaN."""

    def one(study: Any) -> np.ndarray:
        value = field(study) if callable(field) else getattr(study, field)
        value, shape = np.asarray(np.nan if value is None else value, float), np.shape(study.sizes)
        return np.broadcast_to(
            value[..., None] if value.ndim < len(shape) else value, shape
        ).ravel()

    return np.concatenate(list(map(one, studies)))


def _abscissa(
    studies: list[Any], against: str | None
) -> tuple[str, np.ndarray, dict[str, np.ndarray]]:
    """Choose what to draw against, and sort the points into curves by all else that varies."""
    names = ["n", "D" if studies[0].in_ball else "lam", "d"]
    values = {name: _values(studies, _AXES[name][0]) for name in names}
    varying = [name for name in names if np.ptp(values[name]) > 0]
    against = against or [*varying, "n"][0]
    if against not in values or np.isnan(values[against]).any():
        known = ", ".join(repr(name) for name in names if not np.isnan(values[name]).any())
        raise ValueError(f"against must be one of {known} for this study, but it is {against!r}.")
    x = values[against]
    # What changes along with x, as λ may with n, makes no curves of its own.
    others = [name for name in varying if name != against and len(np.unique(x)) < len(x)]
    keys = [", ".join(f"{_AXES[n][2]} = {values[n][i]:.4g}" for n in others) for i in range(len(x))]
    order = np.argsort(x, kind="stable")
    return against, x, {key: order[np.array(keys)[order] == key] for key in dict.fromkeys(keys)}


def _measured(
    ax: "Axes",
    studies: list[Any],
    curve: _Curve,
    x: np.ndarray,
    groups: dict[str, np.ndarray],
    color: Any,
    band: tuple[float, float] | None,
    band_color: Any,
) -> dict[str, tuple[Any, str]]:
    mean, failed = _values(studies, curve.field), _values(studies, "failed") > 0
    shown = np.where(mean > 0, mean, np.nan)
    stderr = _values(studies, lambda s: _stderr(s, curve.field))
    label = curve.label + " (where positive)" * bool(np.isnan(shown).any())
    low, high = (
        _values(studies, lambda s, q=q: _quantile(s, q, curve.field)) for q in band or (None,) * 2
    )
    handles: dict[str, tuple[Any, str]] = {}
    ends = next(iter(groups)), next(reversed(groups))  # More names would run together.
    for name, at in groups.items():
        bars = ax.errorbar(x[at], shown[at], 2 * stderr[at], fmt="o-", ms=3, capsize=2, color=color)
        handles["measured"] = bars, label
        if band and np.any(high[at] > 0):
            # A log axis cannot reach a quantile that is zero but for rounding.
            floor = np.maximum(low[at], 1e-2 * np.nanmin(shown, initial=np.nanmax(high)))
            shade = ax.fill_between(
                x[at], floor, np.maximum(high[at], floor), color=band_color, alpha=0.2, linewidth=0
            )
            handles["band"] = shade, f"{band[0]:.0%} to {band[1]:.0%} of the replicates"
        if name and name in ends:
            end = x[at][-1], shown[at][-1]
            ax.annotate(
                name, end, (4, 0), textcoords="offset points", fontsize="x-small", va="center"
            )
    if failed.any():
        (marks,) = ax.plot(x[failed], shown[failed], "x", markersize=11, color=color)
        handles["failed"] = marks, "has unconverged fits"
    return handles


def _quantile(study: Any, q: float | None, field: str) -> Any:
    if q is None or study.replicate_risk is None:
        return None
    of = {"zero_one_excess": "zero_one_risk", "bayes_excess": "risk"}.get(field, field)
    return study.quantile(q, of) + (getattr(study, field) - getattr(study, of))


def _stderr(study: Any, field: str) -> Any:
    if field == "zero_one_excess":
        return np.std(study.replicate_zero_one_risk, -1, ddof=1) / study.replicates**0.5
    if field == "objective_excess":
        return study.objective_stderr
    return np.hypot(study.stderr, 0 if study.risk_stderr is None else study.risk_stderr)
