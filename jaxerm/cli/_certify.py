"""`jaxerm certify`: one classifier, and three bounds on its error."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxerm as je
from jaxerm._core.arrays import is_sparse
from jaxerm._core.result import format_table
from jaxerm.certify._overlap import copied, row_keys
from jaxerm.cli import _matrices, _repeats
from jaxerm.cli._folder import Folder
from jaxerm.cli._inputs import describe, read_inputs
from jaxerm.plots import COLORS, legend

_HOLDOUT = 0.25
_FOLDS = 5
_STRENGTHS = np.logspace(-1, -5, 9)
_REPEATS = {
    False: "They may be copies, so equal rows are counted once.\n  If they are separate draws that "
    "repeat by chance, pass --independent-rows to count them all.",
    True: "All are counted as separate draws (--independent-rows).",
}


def run(args: argparse.Namespace) -> None:
    """Train and certify, with everything that a certificate takes as given fitted on other rows."""
    if args.test and args.holdout:
        raise ValueError("--test and --holdout both choose the held-out rows. Give one of them.")
    data, test, loss, settings = read_inputs(args, None)
    share = 0.0 if test else args.holdout or _HOLDOUT
    settings |= {"delta": args.delta, "lam": args.lam, "prior_share": args.prior_share}
    settings |= {"sparse": True} if is_sparse(data.X) else {}
    raw = _matrices.stacked([part.X for part in (data, test) if part], 0)
    y = np.concatenate([part.y for part in (data, test) if part]).astype(args.dtype)
    keys = row_keys(_repeats.without_counters(raw, len(data.y)) + 0)  # Adding 0 makes -0.0 0.0.
    if test and (found := copied(keys[: len(data.y)], keys[len(data.y) :])):
        raise ValueError(
            f"--test has the same rows as DATA in {found:,} of its {len(test.y):,}, so they would "
            "not be held out. Remove them from DATA."
        )
    counted = _repeats.distinct_rows(keys, len(data.y), args.seed)
    if repeated := len(y) - len(counted):
        settings |= {"independent_rows": args.independent_rows}
        print(f"  {repeated:,} rows have the features of another.", _REPEATS[args.independent_rows])
    counted = np.arange(len(y)) if args.independent_rows else counted
    left_out = np.setdiff1d(np.arange(len(y)), counted)
    folder = Folder(args, settings | {"holdout": share})
    prior_rows, bound_rows, held_rows = _split(args, counted, len(data.y), share, len(left_out))
    scaling = je.features.standardize(raw[prior_rows])
    mean, scale = scaling.mean, scaling.scale
    X = _matrices.with_constant(_matrices.on_host(scaling(raw))).astype(args.dtype)
    X = _matrices.on_host(je.features.unit_norm()(X))

    with folder.claim(args.overwrite):
        print(
            f"Split at random: {len(prior_rows):,} rows choose the scaling, λ and the PAC-Bayes "
            f"prior; {len(bound_rows):,} more are trained on too, and\ncarry the margin and "
            f"PAC-Bayes bounds; {len(held_rows):,} are held out.\n"
            f"Scaling: {_matrices.wording(X)}, a constant 1 added, each row scaled to norm 1."
        )
        lam, prior = _fit_prior(args, X[prior_rows], y[prior_rows], loss)
        trained = np.concatenate([prior_rows, bound_rows])
        fit = je.fit(X[trained], y[trained], loss, je.L2Penalty(lam), memory=args.memory)
        evidence = fit, X[bound_rows], y[bound_rows]
        certificates = {
            "margin": je.certify.margin(*evidence, delta=args.delta),
            "pac_bayes": je.certify.pac_bayes(*evidence, delta=args.delta, prior=prior),
            "holdout": je.certify.holdout(fit, X[held_rows], y[held_rows], delta=args.delta),
        }
        fit, certificates = (
            jax.device_get(fit),
            {k: jax.device_get(c) for k, c in certificates.items()},
        )
        if jax.process_index() != 0:
            return

        if len(left_out):
            wrong = np.where(X[left_out] @ fit.theta >= 0, 1, -1) != y[left_out]
            for name, certificate in certificates.items():
                certificates[name] = _repeats.allowing_for(certificate, wrong, len(y), args.delta)
        fields = {"bound": "value", "error": "empirical_error", "constant": "constant_error"}
        table: dict[str, Any] = {"certificate": list(certificates)}
        table["rows"] = [len(bound_rows), len(bound_rows), len(held_rows)]
        for name, field in (fields | {"beats_constant": "beats_constant"}).items():
            table[name] = [getattr(certificate, field) for certificate in certificates.values()]
        print(f"\nThe {settings['loss']} loss with λ = {lam:.3g}, in {args.dtype}:")
        print(format_table(table), _explain(certificates, args.delta, len(left_out)), sep="\n\n")
        theta = fit.theta[:-1] / scale  # A row's norm does not change the sign of its score.
        intercept = float(fit.theta[-1] - theta @ mean)
        results = {
            "data": describe(data, raw[trained]),
            "repeated_rows": repeated,
            "lam": lam,
            "coefficients": theta,
            "intercept": intercept,
            "standardized": {"mean": mean, "scale": scale},
            "rows": {"prior": prior_rows, "bound": bound_rows, "holdout": held_rows},
            "fit": fit,
            **certificates,
        }
        coefficients = {
            "feature": np.array(["(intercept)", *data.features], object),
            "coefficient": np.append(intercept, theta),
        }
        title = f"{Path(data.source).name}, {settings['loss']} loss, δ = {args.delta:g}"
        folder.finish(results, _draw(table, title), table=table, coefficients=coefficients)


def _split(
    args: argparse.Namespace, rows: np.ndarray, size: int, share: float, left_out: int
) -> list[np.ndarray]:
    """Deal out the rows without a look at their labels. Those from `size` on are a test file's."""
    own = np.random.default_rng(args.seed).permutation(rows[rows < size])
    training = len(own) - round(share * len(own))
    cuts = [round(args.prior_share * training), training]
    parts = np.split(np.append(own, rows[rows >= size]), cuts)
    least = 1 if args.lam else _FOLDS
    if len(parts[0]) < least or not all(map(len, parts)):
        remedy = (
            f"Only {len(rows):,} rows are distinct. If the {left_out:,} repeats are separate draws "
            "and not copies, pass --independent-rows."
            if left_out
            else "Use more rows, or change --prior-share or --holdout."
        )
        raise ValueError(
            f"The split leaves {len(parts[0])} rows for the prior, {len(parts[1])} for the bounds "
            f"and {len(parts[2])} held out, but needs {least}, 1 and 1. {remedy}"
        )
    return parts


def _fit_prior(args: argparse.Namespace, X: Any, y: Any, loss: Any) -> tuple[float, Any]:
    if args.lam:
        return args.lam, je.fit(X, y, loss, je.L2Penalty(args.lam), memory=args.memory)
    key, penalty = jax.random.key(args.seed), je.L2Penalty(_STRENGTHS)
    chosen = je.cross_validate(key, X, y, loss, penalty, folds=_FOLDS, memory=args.memory)
    return float(_STRENGTHS[int(chosen.best)]), jax.device_get(chosen.fit)


def _explain(certificates: dict[str, Any], delta: float, left_out: int) -> str:
    rows = "distinct rows" if left_out else "rows"
    lines = [
        f"{name}: " + ", ".join(f"{term} {value:.4g}" for term, value in certificate.terms.items())
        for name, certificate in certificates.items()
    ]
    return "\n".join(lines) + (
        "\n\nerror is the classifier's on those rows, constant that of always naming one class.\n"
        "beats_constant compares the bound with a lower confidence limit on the latter.\n"
        f"If the {rows} are independent draws, each bound on the error for a new draw holds with\n"
        f"probability {1 - delta:g}, and the least of the three with probability "
        f"{max(1 - 3 * delta, 0):g}.\nTrying other seeds or options and keeping the "
        "best spends δ again each time."
    )


def _draw(table: dict[str, Any], title: str) -> Figure:
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    ax, methods = figure.subplots(), ("margin", "PAC-Bayes", "hold-out")
    names = [f"{name}\n≤ {bound:.3f}" for name, bound in zip(methods, table["bound"], strict=True)]
    ax.barh(names, table["bound"], height=0.6, color=COLORS["bound"], alpha=0.4, label="bound")
    ax.plot(table["error"], names, "o", color=COLORS["measured"], label="error on its rows")
    ax.plot(table["constant"], names, "D", color=COLORS["reference"], label="constant classifier")
    ax.set(xlabel="probability of error", xlim=(0, 1.15 * max(*table["bound"], *table["constant"])))
    ax.set_title(title, parse_math=False)
    ax.invert_yaxis()
    legend(ax)
    return figure
