"""The LIBSVM format: a label, then index:value pairs."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxerm.io._cells import DATE, clean, is_number
from jaxerm.io._open import File
from jaxerm.io._options import Options, Parsed, Schema

_ROW = re.compile(r"([^\s,;]+|\d+(,\d+)+)(\s+(qid|-?\d+):[^\s,;:|]*(,\d+)?)+")
_FLOAT = re.compile(r"(?ai)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)")
_LARGEST_INDEX = 2**31 - 2
_EXAMINED_LINES = 10_000


def _content(line: str) -> str:
    return "" if line.startswith("```") else line.partition("#")[0].strip().strip("\x1a")


def recognises(file: File) -> bool:
    """Tell whether most of the first lines that have several words are rows of this format."""
    lines = (_content(line) for _, line in itertools.islice(file.lines(), _EXAMINED_LINES))
    rows = list(itertools.islice((line for line in lines if len(line.split()) > 1), 20))
    matches = sum(bool(_ROW.fullmatch(row) and not DATE.fullmatch(row.split()[0])) for row in rows)
    return 2 * matches >= len(rows) > 0 and file.options.delimiter is None


def _rows(files: Sequence[File], labelled: bool) -> Iterator[tuple[int, int, str, str]]:
    """Yield each row's file, line, label and pairs. Unless `labelled`, a label may be absent."""
    for index, file in enumerate(files):
        for number, line in file.lines():
            label, pairs = [*(content := _content(line)).split(None, 1), "", ""][:2]
            if ":" in label and not labelled:
                yield index, number, "", content
            elif ":" in label or "," in label or (label and not (pairs or is_number(clean(label)))):
                raise ValueError(
                    f"{file.name}, line {number}: a row must start with one label, but this starts "
                    f"with {label!r}."
                )
            elif label:
                yield index, number, label, pairs


def parse(files: Sequence[File], options: Options, notes: list[str]) -> Parsed:
    """Read files together, so that they share one index base and one width."""
    from scipy.sparse import csr_array
    from sklearn.datasets import load_svmlight_file

    from jaxerm.io._columns import interpreted

    for_tables = "target", "categorical", "header", "row_names", "decimal", "sheet", "aside"
    options.refuse("LIBSVM", *for_tables)
    indices, numbers, labels, pairs = zip(*_rows(files, options.run is None), strict=True)

    def place(row: int) -> str:
        return f"{files[indices[row]].name}, line {numbers[row]}"

    try:  # The labels are read apart, since they may be words.
        text = "".join(f"0 {line}\n" for line in pairs)
        sparse = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)[0]
    except (ValueError, OverflowError) as error:
        faults = (
            f"{place(i)}: {fault}." for i, s in enumerate(pairs) if (fault := _fault(s, options))
        )
        raise ValueError(next(faults, f"{files[0].name}: {error}.")) from None

    has_zero = bool((sparse.indices == 0).any())
    if has_zero and options.zero_based is False:
        row = int(sparse[:, [0]].tocoo().row[0])
        raise ValueError(f"{place(row)}: there is an index 0, but indices were to count from 1.")
    if has_zero and options.zero_based is None and _is_kernel(sparse[: indices.count(0)]):
        raise ValueError(
            f"{files[0].name} is a LIBSVM precomputed kernel, whose index 0 numbers the rows, and "
            f"not features. If it does hold features, pass {options.spell('zero_based', True)}."
        )
    base = 0 if has_zero or options.zero_based else 1
    shape = (sparse.shape[0], sparse.shape[1] - base)
    sparse.eliminate_zeros()
    stays = options.stays_sparse(" and ".join(file.name for file in files), shape, sparse.nnz)
    features = [str(j) for j in range(base, sparse.shape[1])]
    X = csr_array(sparse[:, base:]) if stays else sparse[:, base:].toarray()
    if dropped := set(options.find("drop", features, counted=False)):
        kept = [j for j in range(len(features)) if j not in dropped]
        X, features = X[:, kept], [features[j] for j in kept]
    notes.append(f"LIBSVM format, with indices counted from {base}.")
    schema, y = Schema("LIBSVM", shape[1], {}, [], base=base), interpreted(np.array(labels, object))
    return Parsed(X, features, y, "label", np.array(indices), place, schema, {})


def _is_kernel(X: Any) -> bool:
    n, serial = X.shape[0], X[:, [0]].toarray().ravel()
    is_full = X.shape[1] == n + 1 or X.nnz == n * X.shape[1] > 8 * n
    return n > 1 and is_full and np.array_equal(serial, np.arange(1, n + 1))


def _fault(pairs: str, options: Options) -> str | None:
    """Say what is wrong with the pairs of one row, since scikit-learn does not say where."""
    last = -1
    for position, pair in enumerate(pairs.split()):
        index, _, value = pair.partition(":")
        if index == "qid" and position == 0:
            continue
        if not (index.isascii() and index.isdecimal() and _FLOAT.fullmatch(value)):
            skip = options.spell("skip")
            return f"{pair!r} is not of the form index:number ({skip} passes over a title)"
        if int(index) > _LARGEST_INDEX:
            return f"index {index} is too large"
        if int(index) <= last:
            return f"index {index} follows index {last}, but the indices of a row must rise"
        last = int(index)
    return None
