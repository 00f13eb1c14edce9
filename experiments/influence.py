"""The influence of each training row on a validation loss.

`je.influence` predicts from one fit what leaving out each row would do. It is checked
against refitting, and it exposes the rows of the breast-cancer data whose labels were flipped.
"""

import harness
import jax
import numpy as np

import jaxerm as je
from jaxerm.plots import COLORS


def run(key, quick):
    X, y, _ = harness.breast_cancer()
    n = 100 if quick else 300
    train, held = np.split(np.asarray(jax.random.permutation(key, len(y))), [n])
    X = np.asarray(je.features.standardize(X[train])(X))
    flipped = np.arange(n) < n // 20
    labels = np.where(flipped, -y[train], y[train])

    problem = X[train], labels, "logistic", je.L2Penalty(0.1)

    def validation_loss(fit):
        return je.risk(fit, X[held], y[held], "logistic")

    fit = je.fit(*problem, intercept=True)
    refits = je.fit_batch(*problem, weights=1 - np.eye(n), intercept=True)
    return {
        "predicted": je.influence(*problem, of=validation_loss, intercept=True),
        "refitted": validation_loss(refits) - validation_loss(fit),
        "flipped": flipped,
        "failed": int(np.sum(~refits.converged)),
    }


def draw(results, figure):
    left, right = figure.subplots(1, 2)
    predicted, flipped = results["predicted"], results["flipped"]
    rank = np.argsort(np.argsort(predicted)) + 1
    for rows, style, label in [(~flipped, ".", "label kept"), (flipped, "x", "label flipped")]:
        left.plot(predicted[rows], results["refitted"][rows], style, label=label)
        right.plot(rank[rows], predicted[rows], style)
    left.axline((0, 0), slope=1, color=COLORS["reference"], linewidth=0.8)
    left.set(xlabel="predicted by the gradient", ylabel="found by refitting")
    left.set_title("Change in validation loss when a row is left out")
    je.plots.legend(left)
    found = np.sum(flipped & (rank <= flipped.sum()))
    right.set(xscale="log", xlabel="rank, most harmful first", ylabel="predicted change")
    right.set_title(f"{found} of the {flipped.sum()} most harmful rows have flipped labels")


if __name__ == "__main__":
    harness.main(run, draw)
