"""What the experiments share: the command line, the output files and a few problems."""

import argparse
import dataclasses
import inspect
import textwrap
from pathlib import Path

import jax
import numpy as np
from matplotlib import cycler, rc_context
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer, load_digits
from tqdm import tqdm

import jaxerm as je

STYLE = {"axes.prop_cycle": cycler(color=je.plots.SERIES), "pdf.fonttype": 42}
"""Lines with no colour of their own never take one of `je.plots.COLORS`, which have meanings."""

SURROGATES = ("quadratic", "logistic", "hinge", "squared_hinge")
LOSS_COLORS = dict(zip([*SURROGATES, "exponential"], je.plots.SERIES, strict=False))

EASY = je.distributions.ShiftedSphere(0.6 * np.eye(20)[0], radius=0.8, flip=0.1)
"""Two noisy classes in 20 dimensions, with R = 1."""


def main(run, draw, add_arguments=lambda add: None):
    """Call `run(key, quick)` in float64, print and save its results, and `draw(results, figure)`.

    `run` also gets the script's own arguments, by name.
    """
    name = Path(inspect.getfile(run)).stem
    parser = argparse.ArgumentParser(
        description=run.__globals__["__doc__"].replace("%", " per cent")
    )
    parser.add_argument("--seed", type=int, default=0, help="the source of all randomness")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results"),
        help=f"the folder for {name}.json, .png and .pdf",
    )
    add_arguments(parser.add_argument)
    own = vars(parser.parse_args())
    seed, quick, folder = map(own.pop, ("seed", "quick", "out"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out cannot be made a folder: {error}")

    with jax.enable_x64(True), rc_context(STYLE):
        results = jax.device_get(run(jax.random.key(seed), quick, **own))
        settings = {"experiment": name, "quick": quick} | {k: v for k, v in own.items() if v}
        je.io.save(folder / f"{name}.json", results, seed=seed, settings=settings)
        show(results)
        figure = Figure(figsize=(11, 5.4), layout="constrained")
        figure.suptitle(parser.description.splitlines()[0].rstrip("."), fontweight="bold")
        draw(results, figure)
        for ax in figure.axes:  # The minor labels of a short logarithmic axis run together.
            ax.tick_params(axis="x", which="minor", labelbottom=False)
        for kind in ("png", "pdf"):
            je.io.save_figure(folder / f"{name}.{kind}", figure)
    print(f"Wrote {folder / name}.json, .png and .pdf")


def show(results, indent=""):
    """Print a nest of dicts, with the middle of each long array left out."""
    for name, value in results.items():
        if isinstance(value, dict):
            print(f"{indent}{name}:")
            show(value, f"{indent}  ")
        elif dataclasses.is_dataclass(value):
            print(f"{indent}{name}:", textwrap.indent(str(value), f"{indent}  "), sep="\n")
        else:
            digits = {"float_kind": "{:.4g}".format, "str_kind": str}
            text = np.array2string(np.asarray(value), 120, threshold=64, formatter=digits)
            print(f"{indent}{name}: {text}")


def progress(items, label):
    """Iterate under a progress bar, which shows only on a terminal."""
    return tqdm(items, desc=label, leave=False, disable=None)


def each(**jobs):
    """Call functions under a progress bar, and return their results by name."""
    return {name: job() for name, job in progress(jobs.items(), ", ".join(jobs))}


def budget(quick):
    """Return the usual sample sizes and number of replicates."""
    return (np.array([16, 64, 256]), 64) if quick else (2 ** np.arange(4, 11), 256)


def tosses(quick):
    """Return the number of replicates for a coin, whose fits are cheap and noisy."""
    return 1024 if quick else 4096


def join(studies):
    """Merge one-size studies whose problems differ. Constants become one value per size."""
    studies = [study.replace(notes=studies[0].notes) for study in studies]
    if any(study.variance is None for study in studies):
        studies = [study.replace(variance=None) for study in studies]
    return jax.tree.map(lambda *values: np.concatenate(list(map(np.atleast_1d, values))), *studies)


def slope(sizes, values):
    """Return the exponent of the power of n that fits the values best."""
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])


def breast_cancer():
    """Return scikit-learn's Wisconsin breast-cancer data: rows, ±1 labels and column names."""
    data = load_breast_cancer()
    return data.data, 2.0 * data.target - 1, data.feature_names.tolist()


def digits():
    """Return scikit-learn's 8×8 images of digits, with pixels from 0 to 1, and their labels."""
    X, y = load_digits(return_X_y=True)
    return X / 16, y
