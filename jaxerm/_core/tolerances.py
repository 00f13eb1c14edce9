"""The constants that the proof rests on. Any other constant can cost time, but never truth.

Throughout, ε is the spacing of floats at 1. docs/gap.md has the derivation.
"""

GRADIENT_UNITS = 4
"""An entry of Aᵀv is wrong by at most this many ε times that of |A|ᵀ|v|.

Centring, the product with a slope, its weight and the sum each round once, by ε/2 at most; twice
that leaves room for the growth of a sum that does not drift, and for balancing the intercept.
"""

SCORE_UNITS = 2
"""A loss input is wrong by at most this many ε times the sum of its terms' sizes.

Centring, the product, the sum and the subtraction of the target each round once.
"""

CURVATURE_PEAKS = (0.0, 1 - 1e-6)
"""Where a loss is probed for its largest curvature, which prices rounding without a pass over X.

Every built-in loss with bounded curvature peaks at u = 0 or just below the margin u = 1.
"""

PROBES, PROBE_MARGIN = 2, 4
"""The correction that an unknown error needs is taken as this many times the probes' in all.

Each probe has the size of the bound on that error, in every entry.
"""

RANK_PROBES, RESOLVED = 4, 1e-4
"""Columns are independent if inverse iteration shrinks so many normal vectors to this size.

Rounding cancels one vector's part along a dependence about once in a thousand times.
"""

NULL_UNITS = 8
"""Columns are collinear if a combination of them cancels to this many ε of their own dtype."""

LEAST_ENTRY = 2.0**-35
"""That test cannot see entries this far below their column's largest, and so is void there."""

FEASIBLE_UNITS = 64
"""Given coefficients meet a constraint if moving each by this many ε of its size would do so."""

# What counts as converged.

ROUNDING_SHARE, ROUNDING_SHARE_UNITS = 2.0**-10, 2**13
"""Rounding may add this share of the objective to the gap, up to this many ε of the baseline."""

SMOOTH_UNITS, KINK_UNITS = 4, 16
"""A gap below this many ε of the baseline is rounding. A kink passes a score's on undiminished."""

ZERO_SQUARED_UNITS = 2**8
"""A smooth loss of this many ε² of the baseline is as near to zero as steps can be asked to get."""

NOISE_UNITS = 32
"""A row fits exactly if errors of this many ε in the terms of its score explain its loss."""

ZERO_UNITS = 64
"""However the scores cancel, an objective above this many ε of the baseline is not zero."""

OUTLIER_RATIO = 16
"""A row's loss at θ = 0 counts towards the tolerance up to this many times the median."""

DERIVATIVE_ERROR = 1e-3
"""A derivative whose estimated relative error is larger than this is returned as NaN."""


def default_tol(smooth: bool, float64: bool) -> float:
    """Return the relative gap that counts as converged: some ten ε in float32."""
    return (1e-10 if float64 else 1e-6) * (1 if smooth else 100)
