"""Logistic regression when d grows with n (Sur and Candès, 2019).

With Normal(0, 1/n) entries, d/n = 0.2 and Var(xᵀβ) = γ², each coefficient of the unpenalised
estimate is about Normal(αβ, σ²), with α well above 1. Past a threshold in d/n the classes are
separable and no minimiser exists (Cover, 1965; Candès and Sur, 2020), which the statuses report.
"""

import harness
import jax
import numpy as np
from scipy import optimize, special, stats

import jaxerm as je

RATIO = 0.2
PUBLISHED = {5: {"alpha": 1.50, "sigma": 4.75}, 9: {"alpha": 1.75, "sigma": 6.45}}
"""By γ². The second is from Zhao, Sur and Candès (2022)."""


def samples(key, signal, shape):
    """Draw problems whose coefficients are zero in the first half, and ± one size in the second."""
    _, n, d = shape
    beta = np.resize([1.0, -1.0], d) * (np.arange(d) >= d // 2)
    beta *= np.sqrt(signal * n / np.sum(beta**2))
    for_rows, for_labels = jax.random.split(key)
    X = np.asarray(jax.random.normal(for_rows, shape)) / n**0.5
    return X, np.asarray(jax.random.bernoulli(for_labels, special.expit(X @ beta))), beta


def inflation(key, signal, n, replicates):
    X, y, beta = samples(key, signal, (replicates, n, round(RATIO * n)))
    theta = np.asarray(je.fit_batch(X, y, "logistic").check().theta)
    alpha = theta @ beta / (beta @ beta)
    sigma = (theta - alpha[:, None] * beta).std(1)
    found = {"alpha": alpha, "sigma": sigma}
    return {
        **{name: values.mean() for name, values in found.items()},
        **{f"{name}_stderr": stats.sem(values) for name, values in found.items()},
        "published": PUBLISHED[signal],
        "beta": beta,
        "estimate": theta[0],
    }


def threshold(signal):
    """Return min_t E (tYV - Z)₊², the limit of the largest d/n at which a minimiser exists."""
    v, weights = np.polynomial.hermite_e.hermegauss(80)
    weights = 2 * weights / weights.sum() * special.expit(signal**0.5 * v)  # The law of YV.

    def mean(t):
        return weights @ (((t * v) ** 2 + 1) * special.ndtr(t * v) + t * v * stats.norm.pdf(t * v))

    return optimize.minimize_scalar(mean).fun


@jax.jit
def status_of(X, y, weights):
    """Many of these fits are meant to fail, and inside `jit` they do so without a warning."""
    return je.fit_batch(X, y, "logistic", weights=weights).status


def existence(key, signal, d, replicates):
    """Fit the first n rows of each sample, for n around the threshold, and read the statuses."""
    sizes = np.unique(np.round(d / threshold(signal) / np.linspace(0.75, 1.3, 9)).astype(int))
    X, y, _ = samples(key, signal, (replicates, 5 * d, d))
    statuses = []
    for n in harness.progress(sizes, f"existence, γ² = {signal}"):
        weights = np.broadcast_to(np.arange(5 * d) < n, y.shape)
        statuses.append(np.asarray(status_of(X, y, weights)))
    exists, separable = (
        np.array(statuses) == s for s in (je.Status.CONVERGED, je.Status.NO_MINIMIZER)
    )
    found = {"ratio": d / sizes, "exists": exists.mean(1), "threshold": threshold(signal)}
    exact = {} if signal else {"cover": stats.binom.sf(d - 1, sizes - 1, 0.5)}
    return found | exact | {"undecided": int(np.sum(~exists & ~separable))}


def run(key, quick):
    n, d = (750, 20) if quick else (4000, 100)
    keys = jax.random.split(key, 4)
    return {
        "n": n,
        "d": d,
        "inflation": {
            f"γ² = {signal}": inflation(own, signal, n, 12)
            for own, signal in zip(keys, harness.progress(PUBLISHED, "inflation"), strict=False)
        },
        "existence": {
            f"γ² = {signal}": existence(own, signal, d, 48 if quick else 100)
            for own, signal in zip(keys[2:], (0, 5), strict=True)
        },
    }


def draw(results, figure):
    figure.set_figwidth(13)
    one, both, phase = figure.subplots(1, 3)
    colors, (name, first) = je.plots.COLORS, next(iter(results["inflation"].items()))
    order = np.argsort(first["beta"], kind="stable")
    one.plot(first["estimate"][order], ".", color=colors["measured"], ms=2, label="estimate")
    one.plot(first["beta"][order], color=colors["reference"], label="truth β")
    predicted = first["published"]["alpha"] * first["beta"][order]
    one.plot(predicted, "--", color=colors["predicted"], label="asymptotic: αβ")
    one.set(xlabel="coefficient", title=f"One fit, n = {results['n']:,}, {name}")

    cases = [
        (f"{s}\n{n}", found, k)
        for k, s in [("alpha", "α"), ("sigma", "σ")]
        for n, found in results["inflation"].items()
    ]
    means, errors, published = np.array(
        [(found[k], found[f"{k}_stderr"], found["published"][k]) for _, found, k in cases]
    ).T
    names = [label for label, _, _ in cases]
    both.errorbar(names, means, 2 * errors, fmt="o", color=colors["measured"], label="measured")
    both.plot(
        names, published, "_", ms=24, color=colors["predicted"], label="asymptotic: published"
    )
    both.set(ylim=(0, None), xlim=(-0.5, 3.5), title="Inflation α and spread σ")

    for (name, found), color in zip(results["existence"].items(), je.plots.SERIES, strict=False):
        phase.plot(found["ratio"], found["exists"], "o", color=color, label=f"statuses, {name}")
        phase.axvline(found["threshold"], color=color, linestyle="--", label="its threshold")
        if "cover" in found:
            phase.plot(found["ratio"], found["cover"], color=color, label="Cover's exact count")
    phase.set(xlabel="d/n", ylabel="share with a minimiser", title=f"Existence, d = {results['d']}")
    for ax in figure.axes:
        je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw)
