"""Least squares and ridge regression on polynomials of degree 5.

After figures 3.2 and 3.3 of Bach's "Learning Theory from First Principles": y = x² - ½ plus noise,
with x uniform on [-1, 1]. Here x lies on a fine grid and the noise is ±σ, so every risk is an exact
sum. The closed forms are those of a fixed design, and depend on the noise only through σ².
"""

import harness
import numpy as np

import jaxerm as je
from jaxerm.plots import COLORS

GRID = np.linspace(-1, 1, 1001)
TRUTH = np.array([-0.5, 0, 1, 0, 0, 0])
LOW_NOISE, HIGH_NOISE, RIDGE_ROWS = 0.25, 1.0, 300


def powers(x):
    return np.vander(x.ravel(), len(TRUTH), increasing=True)


def parabola(noise):
    x, signs = np.tile(GRID, 2), np.repeat([1, -1], len(GRID))
    return je.distributions.Empirical(x[:, None], x**2 - 0.5 + noise * signs).map(powers)


def ridge_formulas(lams):
    """Return λ²θᵀΣ(Σ + λ)⁻²θ/2 and σ² tr[Σ²(Σ + λ)⁻²]/(2n), Bach's proposition 3.7 halved."""
    spectrum, axes = np.linalg.eigh(powers(GRID).T @ powers(GRID) / len(GRID))
    kept = spectrum[None] / np.add.outer(lams, spectrum)
    return {
        "bias": (1 - kept) ** 2 @ (spectrum * (TRUTH @ axes) ** 2) / 2,
        "variance": HIGH_NOISE**2 * np.sum(kept**2, 1) / (2 * RIDGE_ROWS),
    }


def run(key, quick):
    sizes = np.array([10, 100, 1000]) if quick else np.geomspace(10, 1e5, 9).round().astype(int)
    lams = np.geomspace(1e-6, 100, 5 if quick else 25)
    options = {"replicates": 256 if quick else 1024, "bounds": False, "predict": not quick}
    plain = je.excess_risk(key, parabola(LOW_NOISE), "square", None, sizes, **options)
    grid = je.L2Penalty(lams)
    return {
        "least_squares": plain,
        # The true coefficients have the Bayes risk on every sample, since the noise is ±σ.
        "in_sample": plain.bayes_risk - plain.train_risk,
        "in_sample_formula": len(TRUTH) * LOW_NOISE**2 / (2 * sizes),
        "ridge": je.excess_risk(key, parabola(HIGH_NOISE), "square", grid, [RIDGE_ROWS], **options),
        "ridge_formulas": ridge_formulas(lams),
    }


def draw(results, figure):
    left, right = figure.subplots(1, 2)
    plain, ridge = results["least_squares"], results["ridge"]
    formula = {"color": COLORS["reference"], "linestyle": ":"}
    left.plot(plain.sizes, results["in_sample"], "s", label="excess on the sample's own x")
    left.plot(plain.sizes, results["in_sample_formula"], label="its closed form 3σ²/n", **formula)
    je.plots.study(plain, left, show=["measured", "predicted"])
    left.set(ylabel="excess risk", title=f"Least squares, σ = {LOW_NOISE}")
    for name, values in results["ridge_formulas"].items():
        right.plot(ridge.grid, values, label="closed forms" if name == "bias" else None, **formula)
    je.plots.study(ridge, right, band=None)
    right.set(ylim=(1e-4, 0.1), title=f"Ridge regression, n = {RIDGE_ROWS}, σ = {HIGH_NOISE:g}")


if __name__ == "__main__":
    harness.main(run, draw)
