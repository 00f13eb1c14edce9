"""The slow rate that Proposition 5 gives for the unpenalised risk.

To reach the best unpenalised risk, λ must shrink as 1/√n, and the guarantee slows from 1/n to 1/√n.
A coin whose bias shrinks with n attains that.
"""

import harness
import numpy as np

import jaxerm as je
from jaxerm.plots import COLORS


def with_shrinking_penalty(key, populations, loss, sizes, replicates):
    """Measure L(θ̂) - L(θ*) at the λ that minimises its bound."""
    rows = []
    for population, n in zip(harness.progress(populations, loss), sizes, strict=True):
        best = population.minimizer(loss, je.L2Penalty(1e-7))
        problem = {"G": 1, "R": 1, "theta_norm": np.linalg.norm(best.theta), "n": n}
        penalty = je.L2Penalty(float(je.bounds.best_penalty(**problem)))
        study = je.excess_risk(key, population, loss, penalty, [n], replicates=replicates)
        bound = je.bounds.best_penalty_excess_risk(**problem)
        rows.append([study.risk[0] - best.risk, study.stderr[0], bound, study.failed[0]])
    return dict(zip(("excess", "stderr", "bound", "failed"), np.array(rows).T, strict=True))


def run(key, quick):
    sizes, replicates = harness.budget(quick)
    spheres = [harness.EASY] * len(sizes)
    coins = [je.distributions.BiasedCoin(0.75 / n**0.5) for n in sizes.tolist()]
    return {
        "sizes": sizes,
        "laws": {
            "shifted sphere": with_shrinking_penalty(key, spheres, "logistic", sizes, replicates),
            "biased coin": with_shrinking_penalty(
                key, coins, "hinge", sizes, harness.tosses(quick)
            ),
        },
    }


def draw(results, figure):
    figure.set_figwidth(7)
    ax, n = figure.subplots(), results["sizes"]
    for (name, found), style in zip(results["laws"].items(), ("o-", "s--"), strict=True):
        label, color = f"{name}: slope {harness.slope(n, found['excess']):.2f}", COLORS["measured"]
        ax.errorbar(n, found["excess"], 2 * found["stderr"], fmt=style, color=color, label=label)
        label, color = f"{name}: √2 GR‖θ*‖/√n", COLORS["sharp_bound"]
        ax.plot(n, found["bound"], style[1:], color=color, label=label)
    ax.set(xscale="log", yscale="log", xlabel="sample size n", ylabel="L(θ̂) − L(θ*)")
    ax.set_title("λ = √2 GR/(‖θ*‖√n)")
    je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw)
