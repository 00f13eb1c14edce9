"""`jaxerm predict`: a stored sweep or certified classifier, applied to new rows."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from jaxerm import io
from jaxerm._core.caller import warn
from jaxerm._core.names import listed
from jaxerm._fitting import fitted_values
from jaxerm.cli import _files
from jaxerm.cli._inputs import log_exposure, parse_loss, reading_options
from jaxerm.cli._matrices import on_host
from jaxerm.features import Standardize
from jaxerm.io._cells import match, to_number
from jaxerm.io._like import read_like
from jaxerm.losses import Loss


def run(args: argparse.Namespace) -> None:
    """Read the rows as the run read its own, and write a line for each."""
    path = Path(args.run).expanduser()
    path = path / "results.json" if path.is_dir() else path
    record = io.restore(path)
    if (command := record.settings.get("command")) not in ("sweep", "certify"):
        held = f"a run of `jaxerm {command}`" if command else "no run of a command"
        raise ValueError(f"{path} holds {held}. Only those of sweep and certify hold a predictor.")
    out = _destination(args, [*_files.inputs_of(args), *_files.belonging_to(path, record)])
    results, about = record.results, record.results["data"]
    loss, classes = parse_loss(record.settings["loss"])[0], about["classes"]
    exposure = record.settings.get("exposure")
    options = reading_options(args, aside=[exposure] if exposure else [])
    notes: list[str] = []
    rows, copied = read_like(args.data, results, options, args.keep, notes)
    print(f"Read {args.data}: {len(rows.labels):,} rows.", *notes, sep="\n  ")

    scores = rows.X @ results["coefficients"] + results["intercept"]
    if exposure:
        scores += log_exposure(exposure, rows.aside[exposure], args.data)
    is_scaled = command == "sweep" or "standardized" in results
    if not is_scaled:
        warn(
            "This run was stored in format 1, without the columns' means. So each score is that of "
            "its coefficients, not divided by the row's norm, and there are no probabilities. Run "
            "certify again for those."
        )
    elif command == "certify":
        standardized = on_host(Standardize(**results["standardized"])(rows.X))
        scores /= np.sqrt((standardized * standardized).sum(1) + 1)
    if not np.isfinite(scores).all():
        raise ValueError(
            f"{rows.place(int(np.argwhere(~np.isfinite(scores))[0, 0]))}: the score overflows."
        )

    columns = _outputs(scores, loss, classes, is_scaled)
    if loss.link == "sign":
        print(f"  The {record.settings['loss']} loss gives no probabilities.")
    labels = np.array(list(map(_as_text, rows.labels)), object)
    if (known := labels != "").any():
        columns["label"] = labels
        print(
            _assessment(
                np.asarray(rows.labels)[known],
                columns["prediction"][known],
                scores[known],
                loss,
                classes,
            )
        )
    if clash := [name for name in [*args.keep, *list(copied)[1:]] if name in [*columns, "row"]]:
        raise ValueError(f"--keep {clash[0]}: the output has a column of that name already.")
    io.save_table(out, copied | columns)
    print(f"Wrote {args.out}")


def _destination(args: argparse.Namespace, inputs: list[str | Path]) -> Path:
    """Return the file that --out leads to, if it may be written."""
    out = Path(os.path.realpath(os.path.expanduser(args.out)))
    if _files.is_among(out, inputs):
        raise ValueError(
            f"--out {args.out} is an input: DATA, a file of the run, or the data that the run was "
            "fitted on. It is never replaced, so name another file."
        )
    if out.exists() and not out.is_file():
        raise ValueError(f"--out {args.out} is not a regular file. Name the CSV file to write.")
    if out.exists() and not args.overwrite:
        raise ValueError(f"--out {args.out} exists. Name another file, or pass --overwrite.")
    return out


def _outputs(scores: np.ndarray, loss: Loss, classes: Any, is_scaled: bool) -> dict[str, Any]:
    if classes is None:
        return {"prediction": np.asarray(fitted_values(loss.link, scores)), "score": scores}
    if scores.ndim == 2:
        chosen, chances = scores.argmax(1), softmax(scores, 1).T
        columns = {f"score:{name}": column for name, column in zip(classes, scores.T, strict=True)}
    else:
        chosen, chances, columns = (
            (scores >= 0).astype(int),
            expit([-scores, scores]),
            {"score": scores},
        )
    if loss.link != "sign" and is_scaled:
        columns |= {f"probability:{name}": p for name, p in zip(classes, chances, strict=True)}
    return {"prediction": np.array(classes, object)[chosen], **columns}


def _as_text(label: Any) -> str:
    return (
        label
        if isinstance(label, str)
        else ""
        if label is None or np.isnan(label)
        else f"{label:.15g}"
    )


def _assessment(labels: Any, predictions: Any, scores: Any, loss: Loss, classes: Any) -> str:
    """Compare with the labels that the rows have."""
    start = f"On the {len(labels):,} rows with a label:"
    if classes is None:
        if labels.dtype == object:
            return f"{start} no loss, since some labels are not numbers."
        return f"{start} mean loss {float(loss(labels, scores).mean()):.4g}."
    words = list(map(_canonical, map(_as_text, labels)))
    sides = {_canonical(word): name for name in classes for word in name.split(" or ")}
    sides |= {_canonical(name): name for name in classes}
    rest = "the others" if list(classes).count("the others") == 1 else None
    found = {w: sides[known] if known else rest for w, known in match(set(words), sides).items()}
    if unseen := sorted(word for word, side in found.items() if side is None):
        return f"{start} no error rate, since the run has no class {listed(unseen)}."
    return (
        f"{start} error {np.mean(np.array([found[w] for w in words], object) != predictions):.4g}."
    )


def _canonical(label: str) -> str:
    """Give equal numbers, such as 1 and +1.0, one spelling."""
    return label if np.isnan(number := to_number(label)) else _as_text(number)
