"""Published PAC-Bayes certificates beside ours.

Biggs and Guedj (2023) bound the risk of a randomised classifier, and learn no prior. They scale
the features of all rows to [-1, 1], and fit a logistic regression with an intercept and λ = 0.01 to
80% of the rows. The first two bars follow that protocol. The others bound a classifier itself.
Scaling on all rows is part of their protocol; a strict certificate needs a scale fixed beforehand.
"""

import re
from pathlib import Path

import harness
import jax
import numpy as np

import jaxerm as je

DELTA = 0.05
PUBLISHED = {"banknote": 0.129, "spambase": 0.324, "mushroom|agaricus": 0.055, "adult|a9a": 0.234}
"""By a pattern for the data's name."""


def add_arguments(add):
    add("data", nargs="?", help="a file with two classes (default: the breast-cancer set)")
    add("--target", help="the label's column (default: the last)")
    add("--train", type=float, help="the share of the rows to train on (default: 0.8)")
    add("--name", help="the name under which to look up a published value (default: the file's)")


def one_split(key, X, y, rows):
    """Return each bound, and the error of its classifier on any rows that are left."""
    train, test = np.split(np.asarray(jax.random.permutation(key, len(y))), [rows])
    early, late = ((X[part], y[part]) for part in np.split(train, [2 * rows // 5]))
    options = {"loss": "logistic", "regularizer": je.L2Penalty(0.01), "intercept": True}
    on_all, on_early = je.fit(X[train], y[train], **options), je.fit(*early, **options)
    plain = je.certify.pac_bayes(on_all, X[train], y[train], delta=DELTA)
    trained = je.certify.pac_bayes_posterior(on_all, X[train], y[train], delta=DELTA)
    batch = rows // 800 + 1
    picked = je.certify.compression(*late, **options, delta=DELTA, initial=early, batch=batch)
    found = {
        "randomised, around the fit": (plain.randomized_value, on_all),
        "randomised, optimised": (trained.randomized_value, trained.centre),
        "centre of the optimised": (trained.value, trained.centre),
        "Pick-to-Learn": (picked.value, picked.fit),
        "hold-out": (je.certify.holdout(on_early, *late, delta=DELTA).value, on_early),
    }
    return {
        name: {
            "bound": bound,
            "test_error": je.risk(fit, X[test], y[test], "zero_one") if len(test) else np.nan,
        }
        for name, (bound, fit) in found.items()
    }


def run(key, quick, data, target, train, name):
    if data is None:
        (X, y, _), name = harness.breast_cancer(), name or "breast cancer"
    else:
        print(read := je.io.read(data, target=target, task="classification", sparse=False))
        X, y, name = read.X, read.y, name or Path(data).name
    low, high = X.min(0), X.max(0)
    X = (2 * X - low - high) / np.where(high > low, high - low, 1)
    rows = int(len(y) * (0.8 if train is None else train))
    keys = jax.random.split(key, 1 if quick else 5)
    splits = [one_split(own, X, y, rows) for own in harness.progress(keys, "splits")]
    published = next((v for k, v in PUBLISHED.items() if re.search(k, name, re.IGNORECASE)), None)
    ours = jax.tree.map(lambda *values: np.mean(values), *splits)
    return {"name": name, "rows": rows, "published": published, "ours": ours}


def draw(results, figure):
    figure.set_figwidth(8)
    ax, colors = figure.subplots(), je.plots.COLORS
    names = sorted(results["ours"], key=lambda name: (not name.startswith("randomised"), name))
    bounds, errors = ([results["ours"][n][what] for n in names] for what in ("bound", "test_error"))
    for part, alpha, label in [
        (slice(2), 0.3, "bound on the randomised classifier"),
        (slice(2, None), 0.7, "bound on the classifier itself"),
    ]:
        bars = ax.barh(names[part], bounds[part], color=colors["bound"], alpha=alpha, label=label)
        ax.bar_label(bars, fmt="%.3f", padding=3)
    ax.plot(errors, names, "o", color=colors["measured"], label="test error of the classifier")
    if published := results["published"]:
        label = f"published, randomised: {published} (Biggs and Guedj)"
        ax.axvline(published, color=colors["reference"], linestyle="--", label=label)
    ax.set_title(f"{results['name']}, {results['rows']:,} rows, δ = {DELTA}", parse_math=False)
    ax.set_xlabel("0-1 risk")
    ax.margins(x=0.1)
    ax.invert_yaxis()
    je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw, add_arguments)
