"""From the arguments to the data and the loss."""

import argparse
import dataclasses
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxerm import io, losses
from jaxerm._core.arrays import dense_limit, is_sparse
from jaxerm._core.checks import require
from jaxerm.cli import _hosts
from jaxerm.cli._parser import MARGIN_LOSSES, READING, REGRESSION_LOSSES
from jaxerm.io._options import Options
from jaxerm.io._read import read_files

_DIGESTED_ENTRIES = 2**20
_MEASURES = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"),
    *("concave points", "symmetry", "fractal dimension"),
)


class Inputs(NamedTuple):
    """The data, any test rows, the loss, and settings that identify all three."""

    data: io.Dataset
    test: io.Dataset | None
    loss: losses.Loss
    settings: dict[str, Any]


def read_inputs(args: argparse.Namespace, default_for_numbers: str | None) -> Inputs:
    """Read the data and say what was read. Without a default for numbers, only classes will do."""
    task = None if default_for_numbers else "classification"
    if args.loss is not None:
        loss = parse_loss(args.loss)[0]
        if task and not isinstance(loss, losses.MarginLoss):
            raise ValueError(f"This command needs a classification loss: {MARGIN_LOSSES}.")
        task = (
            "regression"
            if not loss._classifies
            else "multiclass"
            if loss._multiclass
            else "classification"
        )
    data, *tests = _hosts.together(lambda: _read(args, task))
    print(data, *(dataclasses.replace(test, notes=()) for test in tests), sep="\n")
    if data.y.min() == data.y.max():
        raise ValueError(f"Every row has the same {data.label!r}. Name the label with --target.")
    if data.classes and data.y.dtype.kind == "i":
        for code in np.setdiff1d(np.arange(len(data.classes)), data.y):
            raise ValueError(
                f"The class {data.classes[code]!r} has no row in {data.source}, so it cannot be "
                "learnt. Add such rows, or remove them from the --test file."
            )
    default = default_for_numbers if data.classes is None else "logistic"
    loss, name = parse_loss(args.loss or ("softmax" if data.y.dtype.kind == "i" else str(default)))
    loss = losses.Softmax(len(data.classes or ())) if loss._multiclass else loss
    for part in (data, *tests) if loss.link in ("log", "sigmoid") else ():
        required = loss._target_requirement(part.y)
        require([required._replace(name=f"{part.source}: {part.label}")])
    digest = hashlib.sha256(json.dumps([data.features, data.label, data.classes]).encode())
    for part in (data, *tests):
        for content in _as_bytes(part, args.limit):
            digest.update(content)
        for column in part.aside.values():
            digest.update(json.dumps(column.tolist()).encode())
    settings = {"data_digest": digest.hexdigest()[:16], "loss": name}
    return Inputs(data, tests[0] if tests else None, loss, settings)


def parse_loss(text: str) -> tuple[losses.Loss, str]:
    """Build the loss that NAME or NAME:NUMBER stands for, and give its one true spelling."""
    name, number = [*re.split("[:=(]", text.strip().removesuffix(")"), maxsplit=1), ""][:2]
    name = name.lower().replace("-", "_")
    kind = losses.BY_NAME.get(name)
    if kind is None or not kind.trainable:
        raise ValueError(
            f"--loss {text}: choose from {MARGIN_LOSSES}, softmax, {REGRESSION_LOSSES}."
        )
    fields = [field.name for field in dataclasses.fields(kind) if not field.metadata]
    try:
        numbers = [float(number.rpartition("=")[2])] if number else []
        loss = kind(**dict(zip(fields, numbers, strict=True)))
    except (TypeError, ValueError):
        example = 1.5 if name == "tweedie" else 0.5
        needs = f"its {fields[0]}, as in --loss {name}:{example}" if fields else "no number"
        raise ValueError(f"--loss {text}: the {name} loss needs {needs}.") from None
    require(loss.requirements())
    return loss, ":".join([name, *map(repr, numbers)])


def _as_bytes(data: io.Dataset, limit: float | None) -> Iterator[bytes]:
    """Give the same bytes for dense and sparse rows, wherever both can be read."""
    X, (n, d) = data.X, data.X.shape
    if is_sparse(X) and 8 * n * d > (limit or dense_limit()):
        yield from (part.astype("<f8").tobytes() for part in (X.indptr, X.indices, X.data, data.y))
        return
    for rows in np.array_split(np.arange(n), n * d // _DIGESTED_ENTRIES + 1):
        block = X[rows].toarray() if is_sparse(X) else X[rows]
        yield np.column_stack([block, data.y[rows]]).astype("<f8").tobytes()


def describe(data: io.Dataset, trained: Any = None) -> dict[str, Any]:
    """Return what results.json says of the data, given the rows of X that trained a predictor."""
    names = ("source", "label", "classes", "features", "notes")
    about = {"rows": len(data.y), **{name: getattr(data, name) for name in names}}
    if data.schema:
        about["schema"] = data.schema._asdict()
    if data.schema and trained is not None:
        shares = (trained != 0).sum(0) / trained.shape[0]
        about["untrained"] = data.schema.absent(data.features, shares)
    return about


def reading_options(args: argparse.Namespace, **more: Any) -> Options:
    defaults: dict[str, Any] = {"sparse": None, "command": True}
    return Options(**defaults | _given(args) | more)


def log_exposure(name: str, exposure: np.ndarray, source: str) -> np.ndarray:
    """Return the offset that makes a log link's mean proportional to a column."""
    if exposure.dtype == object:
        raise ValueError(f"--exposure {name}: the column must hold numbers.")
    if (bad := np.flatnonzero(exposure <= 0)).size:
        raise ValueError(
            f"{source}: the exposure {name!r} must be positive, but is not in {len(bad):,} rows, "
            f"the first being row {bad[0] + 1} of the data. Remove those rows."
        )
    return np.log(exposure)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in READING if (value := getattr(args, name, None)) is not None}


def _read(args: argparse.Namespace, task: str | None) -> list[io.Dataset]:
    if args.data is not None:
        tests = [args.test] if getattr(args, "test", None) else []
        aside = [name for flag in ("exposure", "groups") if (name := getattr(args, flag, None))]
        return read_files([args.data, *tests], reading_options(args, task=task, aside=aside))
    if options := _given(args):
        raise ValueError(f"--{next(iter(options)).replace('_', '-')} needs a DATA file before it.")
    return [_breast_cancer()]


def _breast_cancer() -> io.Dataset:
    """Read scikit-learn's file, since its loader takes seconds to import, with SciPy and pandas."""
    package = importlib.util.find_spec("sklearn")
    origin = package.origin if package else None
    if origin and (path := Path(origin).parent / "datasets/data/breast_cancer.csv").is_file():
        table = np.loadtxt(path, delimiter=",", skiprows=1)
        X, y = np.ascontiguousarray(table[:, :-1]), table[:, -1]
    else:  # The file's place is no part of scikit-learn's interface.
        from sklearn.datasets import load_breast_cancer

        X, y = load_breast_cancer(return_X_y=True)
    names = tuple(form.format(m) for form in ("mean {}", "{} error", "worst {}") for m in _MEASURES)
    source = "scikit-learn's breast-cancer set"
    return io.Dataset(X, 2.0 * y - 1, names, "class", ("malignant", "benign"), source)
