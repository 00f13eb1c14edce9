"""From a column of labels to y."""

from collections import Counter
from typing import Any

import numpy as np

from jaxerm.io._cells import clean, key, missing_among, to_number
from jaxerm.io._options import Options, Parsed, as_list, listing
from jaxerm.io._spelling import match, unify

_MOST_CLASSES = 30
"""Whole numbers with no more values than this, which repeat, may well be classes."""
_FEWEST_ROWS = 5
"""A command takes several words for classes unasked, unless one is rare enough to be a slip."""


def tidy(labels: np.ndarray, verbatim: bool) -> np.ndarray:
    """Return labels as floats if all are numbers and else as words. NaN or None is missing."""
    if labels.dtype != object:
        return labels
    gaps = missing_among(labels)
    counts = {cell: count for cell, count in Counter(labels).items() if cell not in gaps}
    words: dict[str, Any] = {cell: clean(cell) for cell in counts} if verbatim else unify(counts)
    words |= dict.fromkeys(gaps)
    numbers = {cell: to_number(word or "") for cell, word in words.items()}
    if any(np.isnan(numbers[cell]) for cell in words.keys() - gaps):
        return np.array([words[cell] for cell in labels], object)
    return np.array([numbers[cell] for cell in labels], float)


def encode(parsed: Parsed, options: Options) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return y and the names of its classes, or None for regression."""
    labels, is_text = parsed.labels, parsed.labels.dtype == object
    if options.task == "regression":
        if is_text:
            row = next(i for i, label in enumerate(labels) if np.isnan(to_number(label)))
            raise ValueError(
                f"{_cell(parsed, row)}: the label {labels[row]!r} is not a number, which "
                f"regression needs.{parsed.advice}"
            )
        return labels, None
    values: list[Any] = sorted(set(labels.tolist()), key=lambda v: (key(v), v) if is_text else v)
    names = [value if is_text else f"{value:.15g}" for value in values]
    position = {value: i for i, value in enumerate(values)}
    codes = np.array([position[label] for label in labels.tolist()])
    are_many = is_text and len(values) > 2 and np.bincount(codes).min() >= _FEWEST_ROWS
    undecided = options.task is None and options.positive is None
    if options.task == "multiclass" or (options.command and undecided and are_many):
        return codes, tuple(names)
    if options.positive is not None:
        chosen = {
            _find_class(wanted, names, parsed.label, options)
            for wanted in as_list(options.positive)
        }
    elif len(values) == 2:
        _refuse_stray(parsed, names, codes, options)
        chosen = {0} if names == ["+", "-"] else {1}
    elif len(values) == 1 and values[0] in (-1, 0, 1):
        chosen = {0} if values[0] == 1 else set()
    elif options.command and undecided and not is_text and _may_be_codes(values, codes):
        raise ValueError(
            f"The labels in column {parsed.label!r} are {len(values):,} whole numbers that repeat, "
            f"from {names[0]} to {names[-1]}, so they may be classes or quantities. For classes "
            f"pass {options.spell('task', 'multiclass')}, or {options.spell('positive')} to set "
            "one against the rest. For quantities pass "
            f"{options.spell('task', 'regression')}, or another regression loss.{parsed.advice}"
        )
    elif is_text or options.task or _may_be_classes(values, len(labels)):
        raise _not_two_classes(parsed, names, codes, options)
    else:
        return labels, None
    sides = (
        [name for i, name in enumerate(names) if (i in chosen) == side] for side in (False, True)
    )
    classes = tuple(" or ".join(side) if len(side) < 4 else "the others" for side in sides)
    return np.where(np.isin(codes, list(chosen)), 1.0, -1.0), classes


def _cell(parsed: Parsed, row: int) -> str:
    return f"{parsed.place(row)}, column {parsed.label!r}"


def _may_be_classes(values: list[float], size: int) -> bool:
    is_few = 2 < len(values) <= min(_MOST_CLASSES, 0.75 * size)
    return is_few and (all(value.is_integer() for value in values) or len(values) == 3 < size / 4)


def _may_be_codes(values: list[float], codes: np.ndarray) -> bool:
    """Tell whether whole numbers, however many, could number classes.

    A measurement in whole units has many values that occur once, and gaps in its range.
    """
    count, size = len(values), len(codes)
    if not (2 < count <= 0.75 * size and all(value.is_integer() for value in values)):
        return False
    most_repeat = size >= 3 * count and np.median(np.bincount(codes)) >= 2
    fill_their_range = count >= 0.8 * (values[-1] - values[0] + 1)
    return bool(count <= _MOST_CLASSES or most_repeat or fill_their_range)


def _find_class(wanted: Any, names: list[str], label: str, options: Options) -> int:
    text = clean(str(wanted))
    number = float(wanted) if isinstance(wanted, bool) else to_number(text)
    spelt = text if text in names else match({text: 1}, names)[text]
    for i, name in enumerate(names):
        if name == spelt or to_number(name) == number:
            return i
    given = options.spell("positive", text)
    raise ValueError(f"{given}: column {label!r} has no such class. It has {listing(names)}.")


def _refuse_stray(parsed: Parsed, names: list[str], codes: np.ndarray, options: Options) -> None:
    """A single word among equal numbers is a header or a slip, not a second class."""
    words = [i for i, name in enumerate(names) if np.isnan(to_number(name))]
    if len(words) == 1 and (codes == words[0]).sum() == 1 < len(codes) - 1:
        raise _not_two_classes(parsed, names, codes, options)


def _not_two_classes(
    parsed: Parsed, names: list[str], codes: np.ndarray, options: Options
) -> ValueError:
    counts = Counter(codes.tolist()).most_common()
    rarest = counts[-1][0]
    found = ", ".join(f"{names[code]!r} ({count})" for code, count in counts[:4])
    remedy = f" To set one class against the rest, name it with {options.spell('positive')}."
    if options.task is None:
        remedy += f" For all classes, pass {options.spell('task', 'multiclass')}."
    if parsed.labels.dtype != object:
        remedy += f" To predict numbers, pass {options.spell('task', 'regression')}."
    return ValueError(
        f"{_cell(parsed, int((codes == rarest).argmax()))}: the label is {names[rarest]!r}. There "
        f"must be two classes, but the column has {len(names)}: {found}"
        f"{' and more' * (len(names) > 4)}.{parsed.advice}{remedy}"
    )
