"""`jaxerm study`: ERM in a ball and with a penalty, with a data set as the population."""

import argparse
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxerm as je
from jaxerm._core.arrays import is_sparse
from jaxerm._core.result import format_table
from jaxerm._studies import measure, read_setting, with_theory
from jaxerm.cli._folder import Folder
from jaxerm.cli._inputs import describe, read_inputs
from jaxerm.cli._matrices import on_host, with_constant, wording

_SIZES = [2**k for k in range(4, 11)]
_FEWEST_SIZES = 4
_COSTLIEST_FIT = 2e7
"""A default size is left out once the operations of one Newton step pass this."""

_LEGEND = """\
bayes_excess      mean risk of the fit, minus the least risk of any function of the features
excess            mean risk of the fit, minus the least risk in the ball
objective_excess  mean of risk plus penalty, minus the least value of that sum
predicted         a heuristic prediction of the column before it; not a bound
fast_bound        a proved bound on that column, of order 1/n
bound             the proved bound in Bach's notes
table.csv has further bounds, the bias and variance, the duality gaps and the counts of failures."""


def run(args: argparse.Namespace) -> None:
    """Simulate both propositions, one stored part for each size, and report them."""
    data, _, loss, settings = read_inputs(args, "absolute")
    rank = min(data.X.shape[1] + (not args.raw), len(data.y))
    sizes = sorted(set(itertools.chain(*args.sizes))) if args.sizes else _sizes_for(rank)
    settings |= {"sizes": sizes, "replicates": args.replicates, "radius": args.radius}
    folder = Folder(args, settings := settings | {"lam": args.lam, "raw": args.raw})
    if is_sparse(data.X) and args.sparse is None and folder.is_begun():
        data = dataclasses.replace(data, X=data.X.toarray())  # It goes on with its own scaling.
    elif is_sparse(data.X):
        folder = Folder(args, settings | {"sparse": True})
    X, y, scaling = (data.X, data.y, "none") if args.raw else _scale(data, loss)
    if X.shape[1] > rank and not is_sparse(X):  # A rotation changes no score and no l2 norm.
        X = np.linalg.qr(X.T).R.T
    population = je.distributions.Empirical(X.astype(args.dtype), y.astype(args.dtype))
    regularizers = {4: je.L2Ball(args.radius), 5: je.L2Penalty(args.lam)}
    problems = {k: read_setting(population, loss, own) for k, own in regularizers.items()}
    optima: dict[int, Any] = {}

    def simulate(k: int, n: int) -> je.Study:
        key = jax.random.key(args.seed)
        found = measure(key, problems[k], [n], args.replicates, memory=args.memory)
        study, optima[k] = jax.device_get(found)
        return study

    jobs = {_name(k, n): functools.partial(simulate, k, n) for k in problems for n in sizes}
    with folder.claim(args.overwrite):
        print(f"Scaling: {scaling}.")
        print(
            f"Fitting {len(jobs) * args.replicates:,} samples drawn from these rows, with the "
            f"{settings['loss']} loss in {args.dtype}.\nThe first size of each table takes "
            "longest, since it compiles the solver."
        )
        parts = folder.resume(jobs)
        if jax.process_index() != 0:
            return
        ball, penalty = (
            jax.device_get(
                with_theory(
                    _join([parts[_name(k, n)] for n in sizes]),
                    population,
                    problem,
                    sizes,
                    best=optima.get(k),
                )
            )
            for k, problem in problems.items()
        )
        print(f"\n{_report(ball)}\n\n{_report(penalty)}\n\n{_LEGEND}")
        results = {"proposition4": ball, "proposition5": penalty}
        figure = _draw(ball, penalty, f"{Path(data.source).name}, {settings['loss']} loss")
        about = describe(data) | {"scaling": scaling}
        folder.finish({"data": about, **results}, figure, table=_table(ball, penalty))


def _name(proposition: int, n: int) -> str:
    return f"Proposition {proposition}, n = {n}"


def _sizes_for(d: int) -> list[int]:
    affordable = sum(n * d * min(n, d) <= _COSTLIEST_FIT for n in _SIZES)
    return _SIZES[: max(affordable, _FEWEST_SIZES)]


def _scale(data: je.io.Dataset, loss: je.losses.Loss) -> tuple[Any, np.ndarray, str]:
    """Scale to R = 1. The rows are the population, so their moments are not estimates."""
    X = with_constant(_standardized(data.X))
    length = math.sqrt((X * X).sum(1).mean())
    words = f"{wording(X)}, a constant 1 added, all divided by {length:.4g} so that R = 1"
    if data.classes is None and loss.link == "identity":
        return X / length, _standardized(data.y[:, None])[:, 0], f"{words}; labels standardised"
    return X / length, data.y, words


def _standardized(X: Any) -> Any:
    return on_host(je.features.standardize(X)(X))


def _join(parts: Sequence[je.Study]) -> je.Study:
    """Put studies of one size each together. Their scalars are the same.

    What a part stored in an earlier format lacks is NaN.
    """
    fullest = max(parts, key=lambda part: len(jax.tree.leaves(part)))

    def joined(like: Any, *own: Any) -> Any:
        if np.ndim(like) == 0:
            return like
        return np.concatenate([like * np.nan if part is None else part for part in own])

    return jax.tree.map(joined, fullest, *parts, is_leaf=lambda leaf: leaf is None)


def _ball_constants(study: je.Study) -> str:
    return f"G = {study.G:.4g}, R = {study.R:.4g}, D = {study.D:.4g}"


def _penalty_constants(study: je.Study) -> str:
    return f"G = {study.G:.4g}, R = {study.R:.4g}, λ = {study.lam:.4g}"


def _report(study: je.Study) -> str:
    if study.in_ball:
        heading = f"ERM in a ball (Proposition 4: excess ≤ 2GRD/√n), with {_ball_constants(study)}"
    else:
        heading = "Penalised ERM (Proposition 5: excess ≤ 32G²R²/(λn))"
        heading += f", with {_penalty_constants(study)}"
    lines = [heading, format_table(study._printed_columns()) + study._details()]
    if np.isinf(study.G):
        lines.append("This loss is not Lipschitz here, so the published bound is infinite.")
    return "\n".join(lines)


def _table(*studies: je.Study) -> dict[str, np.ndarray]:
    """Stack the studies, under the columns of the last, which has them all."""
    names = [name for name in studies[-1].columns() if name != "n"]

    def column(study: je.Study, name: str) -> Any:
        return np.nan * study.sizes if (found := getattr(study, name)) is None else found

    return {
        "proposition": np.concatenate([np.full(len(s.sizes), s.proposition) for s in studies]),
        "n": np.concatenate([study.sizes for study in studies]),
        **{name: np.concatenate([column(study, name) for study in studies]) for name in names},
    }


def _draw(ball: je.Study, penalty: je.Study, title: str) -> Figure:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2)
    je.plots.study(ball, left).set_title(f"In a ball: {_ball_constants(ball)}")
    je.plots.study(penalty, right).set_title(f"With a penalty: {_penalty_constants(penalty)}")
    return figure
