"""Propositions 4 and 5, on an easy problem and on a hard one.

In a ball the excess risk is at most 2GRD/√n. On an easy problem it falls faster, and on a coin
whose bias shrinks as 0.75/√n it keeps pace. With an ℓ2 penalty it is at most 32G²R²/(λn), but is
usually negative, so the figure shows the excess objective. On a fair coin that is G²R²/(2λn).
"""

import functools

import harness

import jaxerm as je
from jaxerm.distributions import BiasedCoin


def run(key, quick):
    sizes, replicates = harness.budget(quick)
    easy = functools.partial(je.excess_risk, key, harness.EASY, "logistic", replicates=replicates)

    def toss(mean, regularizer, sizes):
        coin, count = BiasedCoin(mean), harness.tosses(quick)
        return je.excess_risk(key, coin, "hinge", regularizer, sizes, replicates=count)

    return harness.each(
        easy_ball=lambda: easy(je.L2Ball(2), sizes),
        hard_ball=lambda: harness.join([toss(0.75 / n**0.5, je.L2Ball(1), [n]) for n in sizes]),
        easy_penalty=lambda: easy(je.L2Penalty(0.05), sizes),
        hard_penalty=lambda: toss(0.0, je.L2Penalty(1), sizes),
    )


def draw(results, figure):
    figure.set_figheight(10)
    titles = {
        "easy_ball": "Shifted sphere, in a ball",
        "hard_ball": "Worst biased coin, in a ball",
        "easy_penalty": "Shifted sphere, λ = 0.05",
        "hard_penalty": "Fair coin, λ = 1",
    }
    for ax, (name, title) in zip(figure.subplots(2, 2).flat, titles.items(), strict=True):
        study = results[name]
        slope = harness.slope(study.sizes, study.objective_excess)
        factor = (study.bound / study.objective_excess).mean()
        je.plots.study(study, ax).set_title(f"{title}: slope {slope:.2f}, {factor:.0f}× below")


if __name__ == "__main__":
    harness.main(run, draw)
