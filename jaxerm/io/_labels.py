"""From a column of labels to y."""

from typing import Any

import numpy as np

from jaxerm._core.names import listed
from jaxerm.io._cells import as_text, clean, match, to_number
from jaxerm.io._options import Options, Parsed, as_list

_MOST_CLASSES = 30
"""Whole numbers with no more values than this, which repeat, may well be classes."""
_FEWEST_ROWS = 5
"""A command takes several words for classes unasked, unless one is rare enough to be a slip."""


def encode(parsed: Parsed, options: Options) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return y and the names of its classes, or None for regression."""
    labels, is_text = parsed.labels, parsed.labels.dtype.kind != "f"
    undecided = options.task is None and options.positive is None
    if not is_text and (
        options.task == "regression" or (undecided and _is_amount(labels, options))
    ):
        return labels, None
    found, codes = np.unique(labels.codes if is_text else labels, return_inverse=True)
    names = list(labels.categories[found]) if is_text else [f"{value:.15g}" for value in found]
    counts, words = np.bincount(codes), [i for i, s in enumerate(names) if np.isnan(to_number(s))]

    def cell(code: Any) -> str:
        place = parsed.place(int((codes == code).argmax()))
        return f"{place}, column {parsed.label!r}: the label is {names[code]!r}"

    if options.task == "regression":
        word = min(words, key=codes.tolist().index, default=0) if len(words) < 100 else codes[0]
        raise ValueError(f"{cell(word)}, not a number as regression needs.{parsed.advice}")
    are_many = is_text and len(names) > 2 and counts.min() >= _FEWEST_ROWS
    if options.task == "multiclass" or (options.command and undecided and are_many):
        return codes, tuple(names)
    # A single word among equal numbers is a header or a slip, and not a second class.
    is_stray = len(words) == 1 and counts[words[0]] == 1 < len(codes) - 1
    if options.positive is not None:
        chosen = {_find_class(s, names, parsed.label, options) for s in as_list(options.positive)}
    elif len(names) == 2 and not is_stray:
        chosen = {0} if names == ["+", "-"] else {1}
    elif names in (["-1"], ["0"], ["1"]):
        chosen = {0} if names == ["1"] else set()
    else:
        spell = options.spell
        most = ", ".join(f"{names[k]!r} ({counts[k]})" for k in np.argsort(-counts)[:4])
        raise ValueError(
            f"{cell(counts.argmin())}, and there must be two classes. The column has "
            f"{len(names):,}: {most}{' and more' * (len(names) > 4)}.{parsed.advice} To set "
            f"one class against the rest, name it with {spell('positive')}."
            + f" For all classes, pass {spell('task', 'multiclass')}." * (options.task is None)
            + f" To predict numbers, pass {spell('task', 'regression')}." * (not is_text)
        )
    sides = ([s for i, s in enumerate(names) if (i in chosen) == side] for side in (False, True))
    classes = tuple(" or ".join(side) if len(side) < 4 else "the others" for side in sides)
    return np.where(np.isin(codes, list(chosen)), 1, -1).astype(parsed.X.dtype), classes


def _is_amount(labels: np.ndarray, options: Options) -> bool:
    """Tell whether numbers are a quantity, and cannot well be the codes of classes.

    A command must choose a loss, and so asks about any number of whole numbers. A measurement in
    whole units has many values that occur once, and gaps in its range.
    """
    if len(first := np.unique(labels[:1000])) > 3 and np.any(first % 1):  # This spares a long sort.
        return True
    values, counts = np.unique(labels, return_counts=True)
    count, size = len(values), len(labels)
    if count <= 2:
        return count == 1 and values[0] not in (-1, 0, 1)
    if count > 0.75 * size or np.any(values % 1):
        return not count == 3 < size / 4
    most_repeat = size >= 3 * count and np.median(counts) >= 2
    fill_their_range = count >= 0.8 * (values[-1] - values[0] + 1)
    return count > _MOST_CLASSES and not (options.command and (most_repeat or fill_their_range))


def _find_class(wanted: Any, names: list[str], label: str, options: Options) -> int:
    text = clean(as_text(wanted))
    number, spelt = to_number(text), match([text], names)[text]
    for i, name in enumerate(names):
        if name == spelt or to_number(name) == (wanted if isinstance(wanted, bool) else number):
            return i
    given = options.spell("positive", text)
    raise ValueError(f"{given}: column {label!r} has no such class. It has {listed(names)}.")
