"""Linear probes of each layer of a small network.

A network is trained on scikit-learn's digits. A softmax probe then reads the digit from each layer,
before and after training, from a few labelled images. Each probe has its own cross-validated λ.
"""

import itertools

import harness
import jax
import jax.numpy as jnp
import network
import numpy as np
import optax

import jaxerm as je
from jaxerm.plots import COLORS

WIDTHS = 64, 64, 64, 64
TRAIN_ROWS, PROBE_ROWS = 900, 100
STRENGTHS = np.logspace(-1, -4, 7)
OPTIMIZER = optax.adam(3e-3)


@jax.jit
def step(layers, state, X, y):
    gradient = jax.grad(lambda p: je.losses.Softmax()(y, network.outputs(p, X)).mean())(layers)
    updates, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(layers, updates), state


def probe(key, layers, y):
    """Fit every layer on rows that the network never saw, and test on the rest of them."""
    layers = layers - layers[:, :PROBE_ROWS].mean(1, keepdims=True)
    layers /= jnp.sqrt(jnp.square(layers[:, :PROBE_ROWS]).sum((1, 2), keepdims=True) / PROBE_ROWS)
    labelled, penalties = (layers[:, :PROBE_ROWS], y[:PROBE_ROWS]), je.L2Penalty(STRENGTHS)
    chosen = je.cross_validate_batch(key, *labelled, "softmax", penalties, intercept=True)
    predictions = jax.vmap(je.Fit.predict)(chosen.fit, layers[:, PROBE_ROWS:])
    return {
        "error": jnp.mean(predictions != y[None, PROBE_ROWS:], 1),
        "strength": STRENGTHS[chosen.best],
        "failed": int(jnp.sum(~chosen.fit.converged)),
    }


def run(key, quick):
    order_key, start_key, fold_key = jax.random.split(key, 3)
    X, y = (a[jax.random.permutation(order_key, len(a))] for a in harness.digits())
    layers = untrained = network.initial(start_key, [X.shape[1], *WIDTHS, 10])
    state = OPTIMIZER.init(layers)
    for _ in harness.progress(range(150 if quick else 600), "training"):
        layers, state = step(layers, state, X[:TRAIN_ROWS], y[:TRAIN_ROWS])

    X, y, results = X[TRAIN_ROWS:], y[TRAIN_ROWS:], {}
    for name, probed in harness.progress([("untrained", untrained), ("trained", layers)], "probes"):
        hidden = itertools.accumulate(probed[:-1], network.hidden, initial=X)
        results[name] = probe(fold_key, jnp.stack(list(hidden)), y)
    wrong = network.outputs(layers, X).argmax(1) != y
    return {"probes": results, "network_error": wrong[PROBE_ROWS:].mean()}


def draw(results, figure):
    ax = figure.subplots()
    for name, probes in results["probes"].items():
        ax.plot(probes["error"], "o-", label=f"{name} network")
    ax.axhline(
        results["network_error"],
        color=COLORS["reference"],
        linestyle="--",
        label="the network's own",
    )
    ax.set_xticks(range(len(WIDTHS) + 1), ["pixels", *range(1, len(WIDTHS) + 1)])
    ax.set(xlabel="layer", ylabel="test error", title=f"Probes of {PROBE_ROWS} labelled images")
    ax.set_ylim(bottom=0)
    je.plots.legend(ax)


if __name__ == "__main__":
    harness.main(run, draw)
