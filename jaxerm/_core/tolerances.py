"""The constants that the proof rests on. Any other constant can cost time, but never truth.

Throughout, ε is the spacing of floats at 1.
"""

ROUNDING_UNITS = 4
"""Each column is taken as known to this many ε, relative to its size.

Centring, the product with a slope, its weight and the sum each round once, by ε/2 at most; twice
that leaves room for the growth of a sum that does not drift. The same number of ε times the
objective at θ = 0 is the gap that counts as zero, since scores carry that rounding.
"""

KINK_ROUNDING_UNITS = 4 * ROUNDING_UNITS
"""The gap that counts as zero at a kink, which passes a score's rounding on undiminished."""

QR_ROUNDING_UNITS = 2 * ROUNDING_UNITS
"""An entry of a row, written in a basis of the rows, is zero if within this many ε of its length.

Householder QR itself moves a row by about as much, so no more is lost by saying so.
"""

OUTLIER_RATIO = 256
OUTLIER_SHARE = 1 / 4
"""A column has outliers if this share of its nonzero entries is this far below the largest.

Without them, the root mean square of a column times that of the slopes is a fair measure of the
terms in their product. With them it may be far too large, and the terms are summed instead.
"""

SUMMED_TERMS_FACTOR = 4
"""Summed terms count this many times, which is what Cauchy-Schwarz adds on ordinary columns."""

GRAM_REACH = 1 / 64
"""How long a step the Gram matrix may certify, as a share of the root mean square residual.

Its entries are wrong by a few ε times the columns' scales. Over a step this short in the ℓ1 norm of
those scales, that moves the gradient by much less than `ROUNDING_UNITS` allows a pass over X.
"""

CURVATURE_PEAKS = (0.0, 1 - 1e-6)
"""Where a loss is probed for its largest curvature, which prices the noise in cancelling scores.

Every built-in loss with bounded curvature peaks at u = 0 or just below the margin u = 1.
"""


def default_tol(smooth: bool, float64: bool) -> float:
    """Return the relative gap that counts as converged: some ten ε in float32."""
    return (1e-10 if float64 else 1e-6) * (1 if smooth else 100)
