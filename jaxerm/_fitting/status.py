"""How a fit ended, and the message that names the cause of a failure and its remedy."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """How a member's fit ended. `Fit.status` holds these values as integers."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NO_MINIMIZER = 3
    INVALID_INPUT = 4
    NO_DERIVATIVE = 5


class ConvergenceWarning(UserWarning):
    """Some members of a call made outside `jit` did not converge."""


class ConvergenceError(RuntimeError):
    """`Fit.check` found members that did not converge."""


class Circumstances(NamedTuple):
    """What is known of a call, which narrows down why it failed.

    Attributes:
        dtype, link: Those of the fit.
        overflowed: Whether an objective is not finite.
        has_outliers: Whether an entry of X is many orders of magnitude above its column's others.
        lacks_class: Whether the intercept alone can lower the loss for ever; None if unknown.
        solver: The name of the caller's own solver, if there is one.
        strict: Whether `tol` is below its default.
        has_float64: Whether the device computes in float64.
        may_widen: Whether the caller turned off the stage in float64; None if unknown.
    """

    dtype: Any
    link: str | None
    overflowed: bool = False
    has_outliers: bool = False
    lacks_class: bool | None = None
    solver: str | None = None
    strict: bool = False
    has_float64: bool = True
    may_widen: bool | None = None


def failure_report(status: ArrayLike, known: Circumstances) -> str:
    """Say which members failed, why, and what to do. Empty if none did."""
    codes = np.asarray(status)
    lines = []
    for kind in (kind for kind in Status if kind != Status.CONVERGED):
        if places := np.argwhere(codes == kind).tolist():
            listed = ", ".join(str(p[0] if len(p) == 1 else tuple(p)) for p in places[:8])
            listed += ", ..." if len(places) > 8 else ""
            who = f"{len(places)} of {codes.size} members ({listed})" if codes.ndim else "The fit"
            lines.append(f"{who} {_explanation(kind, known)}")
    return "\n".join(lines)


def _explanation(kind: Status, known: Circumstances) -> str:
    match kind:
        case Status.MAX_STEPS:
            other = f", or leave solver=None in place of {known.solver}" if known.solver else ""
            return f"ran out of steps before the gap met tol. Raise max_steps{other}."
        case Status.STALLED:
            return f"stalled before the gap met tol, because {_why_stalled(known)}"
        case Status.NO_MINIMIZER:
            return f"had no minimiser, because {_why_unbounded(known)}"
        case Status.INVALID_INPUT:
            return (
                "had invalid input while traced, and so NaN results. Make the same call outside "
                "jit and vmap, where the error names the entry."
            )
    return (
        "converged, but had NaN for a derivative, because the minimiser is not unique or rounding "
        "hides how it moves. Add an l2 penalty, or mask such members with jnp.where."
    )


def _why_stalled(known: Circumstances) -> str:
    if known.solver:
        return f"{known.solver} made no more progress. Leave solver=None."
    if known.overflowed:
        return f"the objective overflowed {known.dtype}. Scale X and y down."
    if known.has_outliers:
        return "entries of X that dwarf the rest of their column hide it. Drop huge entries."
    if known.strict:
        return f"that tol asks for more digits than {known.dtype} has. Raise tol."
    if known.dtype == np.float64 or not known.has_float64:
        return (
            "the columns are nearly collinear or far apart in scale. Standardise them, or "
            "regularise more."
        )
    if known.may_widen is None:
        return (
            "rounding in float32 hides the rest. Pass float64=True if you turned that off, or else "
            "use float64 data, with JAX_ENABLE_X64=1."
        )
    if known.may_widen:
        return "rounding in float32 hides the rest. Pass float64=True, or use float64 data."
    return "float32 cannot hold the answer. Use float64 data, with JAX_ENABLE_X64=1."


def _why_unbounded(known: Circumstances) -> str:
    if known.link == "log":
        whole = "the targets are all zero, so the intercept falls for ever. Drop the intercept."
        part = "the targets are all zero along a direction that nothing penalises. Add a penalty."
    elif known.link in ("sign", "logit", "softmax", "sigmoid"):
        whole = (
            "a class has no rows, so the intercept falls for ever. Merge rare classes, or drop the "
            "intercept."
        )
        part = "the classes are separable along a direction that nothing penalises. Add a penalty."
    else:
        whole = "the loss falls for ever as the intercept grows. Drop the intercept."
        part = "the loss falls for ever along a direction that nothing penalises. Add a penalty."
    if known.lacks_class is None:
        return f"{part} If it has one, then {whole}"
    return whole if known.lacks_class else part
