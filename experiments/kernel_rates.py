"""Kernel ridge regression: the rate depends on the smoothness of the target and of the kernel.

After figure 7.3 of Bach's "Learning Theory from First Principles". x is uniform on [0, 1], the
noise is 0.2, and λ is the best for each n. A target with t square-integrable
derivatives is learnt at the rate n^(-2t/(2t + 1)). A jump has t = ½. Ridge regression with a kernel
of Sobolev order s gains nothing from t > 2s, and the exponential kernel has s = 1.
"""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np

import jaxerm as je
from jaxerm.plots import COLORS

NOISE, BANDWIDTH = 0.2, 0.1
STRENGTHS = np.geomspace(1, 1e-10, 41)
GRID = (np.arange(4096) + 0.5) / 4096
"""Where the risk is integrated."""
KERNELS = {
    "exponential": lambda r: jnp.exp(-r),
    "Matérn 3/2": lambda r: (1 + 3**0.5 * r) * jnp.exp(-(3**0.5) * r),
    "Gaussian": lambda r: jnp.exp(-(r**2) / 2),
}
TARGETS = {
    "smooth": lambda x: np.sin(4 * np.pi * x),
    "jumps": lambda x: np.sign(np.sin(4 * np.pi * x)),
}
RATES = {"smooth": -0.8, "jumps": -0.5}
"""The exponents for the exponential kernel. Smoother kernels approach -1 on the smooth target."""


def similarity(profile, a, b):
    return profile(jnp.abs(a[0] - b[0]) / BANDWIDTH)


def replicate(key, kernel, n):
    """Return the excess risk at each λ, and whether each fit failed, for each target."""
    random = np.random.default_rng(jax.random.key_data(key).tolist())
    x, noise = random.uniform(size=(n, 1)), NOISE * random.normal(size=n)
    features = je.features.nystrom(key, x, n, kernel=kernel)  # Exact, with every row a landmark.
    rows, everywhere, found = features(x), features(GRID[:, None]), {}
    for name, target in TARGETS.items():
        fits = je.sweep(rows, target(x[:, 0]) + noise, "square", je.L2Penalty(STRENGTHS))
        errors = fits.theta @ everywhere.T - target(GRID)[None]
        found[name] = np.mean(np.square(errors), 1) / 2, ~np.asarray(fits.converged)
    return found


def run(key, quick):
    sizes = np.array([64, 256]) if quick else 2 ** np.arange(4, 11)
    keys = jax.random.split(key, 12 if quick else 24)
    results = {"sizes": sizes} | {target: {} for target in TARGETS}
    for name, profile in harness.progress(KERNELS.items(), "kernels"):
        kernel = functools.partial(similarity, profile)
        found = [[replicate(own, kernel, n) for own in keys] for n in sizes.tolist()]
        for target in TARGETS:
            excess, failed = np.moveaxis([[one[target] for one in row] for row in found], 2, 0)
            least = excess.mean(1).min(1)
            slope = harness.slope(sizes[-3:], least[-3:])
            results[target][name] = {"excess": least, "slope": slope, "failed": int(failed.sum())}
    return results


def draw(results, figure):
    n = results["sizes"]
    titles = {"smooth": "sin 4πx", "jumps": "the sign of sin 4πx"}
    for ax, (target, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, found in results[target].items():
            ax.loglog(n, found["excess"], "o-", label=f"{name}: slope {found['slope']:.2f}")
        known = results[target]["exponential"]["excess"][-1] * (n / n[-1]) ** RATES[target]
        ax.plot(n, known, ":", color=COLORS["reference"], label=f"slope {RATES[target]}")
        ax.set(xlabel="sample size n", ylabel="excess risk at the best λ", title=title)
        je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw)
