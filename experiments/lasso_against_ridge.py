"""Lasso against ridge as irrelevant features are added.

After figure 8.2 of Bach's "Learning Theory from First Principles". Four of d Gaussian features have
coefficients ±1, the noise is 2, and n = 64. Each method is shown at the λ with the least mean
in-sample error. When the features are rotated, no coefficient is zero, and the lasso loses its
advantage. Least squares has the error σ² min(d, n)/n exactly.
"""

import functools
import time

import harness
import jax
import jax.numpy as jnp
import numpy as np

import jaxerm as je

N, NOISE, TRUTH = 64, 2.0, np.array([1.0, -1.0, 1.0, -1.0])
WIDTHS = np.array([32, 64, 128, 256])
"""Columns of zeros fill d up to one of these, so that few shapes are compiled."""
METHODS = {"lasso": (je.L1Penalty, 4, 0.02), "ridge": (je.L2Penalty, 100, 0.01)}


@functools.partial(jax.jit, static_argnames="width")
def paths(keys, penalty, d, rotated, width):
    """Return the in-sample error, the relative gap and the status of each seed at each λ."""
    used = jnp.arange(width) < d

    def path(key):
        for_rows, for_noise, for_rotation = jax.random.split(key, 3)
        X = jax.random.normal(for_rows, (WIDTHS[-1], N))[:width].T * used[None]
        # Normal features have the same law when rotated, so it is enough to rotate the truth.
        dense = jax.random.normal(for_rotation, (width,)) * used
        dense *= np.linalg.norm(TRUTH) / jnp.linalg.norm(dense)
        truth = jnp.where(rotated, dense, jnp.zeros(width).at[: len(TRUTH)].set(TRUTH))
        y = X @ truth + NOISE * jax.random.normal(for_noise, (N,))
        fits = je.sweep(X, y, "square", penalty)
        error = jnp.mean(jnp.square((fits.theta - truth[None]) @ X.T), 1)
        return error, fits.gap / fits.objective, fits.converged

    # One path fills a CPU's cache, while an accelerator wants them all at once.
    return jax.lax.map(path, keys) if jax.default_backend() == "cpu" else jax.vmap(path)(keys)


def at_best_strength(keys, method, dimensions, count, rotated):
    penalty, strongest, weakest = METHODS[method]
    strengths, start, rows = np.geomspace(strongest, weakest, count), time.perf_counter(), []
    for d in harness.progress(dimensions, method):
        width = int(WIDTHS[np.searchsorted(WIDTHS, d)])
        rows.append(jax.device_get(paths(keys, penalty(strengths), d, rotated, width)))
    errors, gaps, converged = map(np.array, zip(*rows, strict=True))
    best = errors.mean(1).argmin(1)
    chosen = errors[np.arange(len(dimensions)), :, best]
    return {
        "error": chosen.mean(1),
        "stderr": chosen.std(1, ddof=1) / len(keys) ** 0.5,
        "lam": strengths[best],
        "fits": converged.size,
        "failed": int(np.sum(~converged)),
        "largest_relative_gap": gaps.max(),
        "seconds": time.perf_counter() - start,
    }


def run(key, quick):
    dimensions = np.array([4, 12, 32]) if quick else np.geomspace(4, 256, 19).round().astype(int)
    keys, count = jax.random.split(key, 32 if quick else 64), 9 if quick else 41
    results = {"d": dimensions, "least_squares": NOISE**2 * np.minimum(dimensions, N) / N}
    for name, rotated in {"sparse": False, "rotated": True}.items():
        results[name] = {m: at_best_strength(keys, m, dimensions, count, rotated) for m in METHODS}
    return results


def draw(results, figure):
    d, reference = results["d"], {"color": je.plots.COLORS["reference"], "linestyle": ":"}
    titles = {"sparse": "Four relevant features", "rotated": "The same features, rotated"}
    for ax, (name, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for method, found in results[name].items():
            label = f"{method}: {found['fits']:,} fits, {found['failed']} failed"
            ax.errorbar(d, found["error"], 2 * found["stderr"], label=label)
        ax.plot(d, results["least_squares"], label="least squares: σ² min(d, n)/n", **reference)
        ax.set(xscale="log", xlabel="dimension d", ylabel="‖X(θ̂ − θ*)‖²/n", title=title)
        je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw)
