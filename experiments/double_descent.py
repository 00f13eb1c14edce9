"""Double descent in random features.

The target is linear in 100 normal features, and the fit sees m random orthonormal combinations of
them. With no penalty the fit is the shortest minimiser, whose risk peaks at m = n and then falls
again. Belkin, Hsu and Xu (2020) give its closed form. A penalty removes the peak.
"""

import functools

import harness
import jax
import numpy as np

import jaxerm as je
from jaxerm.plots import COLORS

D, N, NOISE, LAM = 100, 40, 0.2, 0.3


def closed_form(coefficients, m):
    """Return the excess risk of the shortest minimiser on the first m of these features."""
    seen, unseen = np.sum(coefficients[:m] ** 2), np.sum(coefficients[m:] ** 2)
    if abs(m - N) < 2:
        return np.inf
    noise = (unseen + NOISE**2) * min(m, N) / (abs(m - N) - 1)
    return (seen * max(1 - N / m, 0) + unseen + noise) / 2


def run(key, quick):
    for_features, for_samples = jax.random.split(key)
    rotation, truth = np.asarray(jax.random.orthogonal(for_features, D)), np.eye(D)[0]
    law = je.distributions.GaussianRegression(truth, noise=NOISE)
    widths = (
        [10, 34, 50, 100] if quick else [1, *range(4, 36, 4), 36, 38, 42, 44, *range(48, D, 6), D]
    )
    options = {"replicates": 64 if quick else 256, "bounds": False, "predict": False}
    studies = {"no penalty": [], f"λ = {LAM}": []}
    for m in harness.progress(widths, "widths"):
        # Columns of zeros stand for the features left out, so that one shape is compiled.
        mapped = law.map(functools.partial(project, rotation * (np.arange(D) < m)[None]))
        for found, penalty in zip(studies.values(), (None, je.L2Penalty(LAM)), strict=True):
            found.append(je.excess_risk(for_samples, mapped, "square", penalty, [N], **options))
    return {
        "widths": np.array(widths),
        "closed_form": np.array([closed_form(truth @ rotation, m) for m in widths]),
        "studies": {name: harness.join(found) for name, found in studies.items()},
    }


def project(columns, X):
    return np.asarray(X) @ columns


def draw(results, figure):
    figure.set_figwidth(7)
    ax, m = figure.subplots(), results["widths"]
    ax.plot(m, results["closed_form"], ":", color=COLORS["reference"], label="closed form")
    for name, study in results["studies"].items():
        ax.errorbar(m, study.bayes_excess, 2 * study.stderr, fmt="o", ms=3, label=name)
    ax.set(yscale="log", xlabel="random features m", ylabel="excess risk", title=f"n = {N}")
    je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw)
