"""What the readers of all formats share: their options, and what they hand on."""

import dataclasses
import math
import numbers
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxerm._core.arrays import cheaper_dense, check_dense_size, dense_limit, format_bytes
from jaxerm.io._cells import key

Column = str | int
_NONZERO_BYTES, _COLUMN_BYTES = 12, 128
_LOSSES = {"regression": "square", "multiclass": "softmax"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `read`, which documents them."""

    target: Column | None = None
    positive: Any = None
    drop: Column | Sequence[Column] = ()
    task: str | None = None
    categorical: Column | Sequence[Column] = ()
    missing: str = "error"
    header: bool | None = None
    row_names: bool | None = None
    skip: int = 0
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    zero_based: bool | None = None
    limit: float | None = None
    sparse: bool | None = False
    aside: Column | Sequence[Column] = ()
    command: bool = False
    """Whether the caller is a command, whose options are flags and which takes many classes."""

    def spell(self, name: str, value: Any = None) -> str:
        """Write an option as its caller would, for a message."""
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not self.command:
            return f"{name}={'' if value is None else repr(value)}"
        if name == "task":
            return f"--loss {_LOSSES[value]}"
        flag = "--" + "no-" * (value is False) + name.replace("_", "-")
        return (
            flag
            if value is None or isinstance(value, bool)
            else f"{flag} {shlex.join(map(str, as_list(value)))}"
        )

    def check(self) -> None:
        """Refuse a value that an option does not have."""
        allowed: dict[str, tuple[Any, ...]] = {
            "task": (None, "classification", "multiclass", "regression"),
            "missing": ("error", "drop"),
            "decimal": (None, ".", ","),
            **dict.fromkeys(["header", "row_names", "zero_based", "sparse"], (None, True, False)),
        }
        for name, values in allowed.items():
            value = getattr(self, name)
            if not any(type(value) is type(other) and value == other for other in values):
                raise ValueError(f"{name} must be one of {values}, but it is {value!r}.")
        if not isinstance(self.skip, numbers.Integral) or self.skip < 0:
            raise ValueError(f"skip must be a number of lines, but it is {self.skip!r}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one character, but it is {self.delimiter!r}.")
        if self.limit is not None and not 0 < self.limit <= math.inf:
            raise ValueError(f"limit must be a positive number of bytes, but it is {self.limit}.")
        if self.positive is not None and self.task in ("regression", "multiclass"):
            option = self.spell("positive")
            raise ValueError(f"{option} picks one of two classes, but the task is {self.task}.")

    def stays_sparse(self, source: str, shape: tuple[int, int], nonzeros: int) -> bool:
        """Choose how to store the features, and refuse them if they pass the limit that way."""
        limit = dense_limit() if self.limit is None else self.limit
        needed = _NONZERO_BYTES * nonzeros + _COLUMN_BYTES * shape[1]
        if self.sparse and needed > limit:
            raise ValueError(
                f"{source} has shape {shape} and would take {format_bytes(needed)} as a sparse "
                f"array with its columns' names, above the limit of {format_bytes(limit)}. Select "
                f"fewer rows or columns, or pass {self.spell('limit', needed)}."
            )
        dense = cheaper_dense(shape, nonzeros) and 8 * math.prod(shape) <= limit
        if self.sparse or (self.sparse is None and not dense and needed <= limit):
            return True
        check_dense_size(source, shape, 8, limit)
        return False

    def refuse(self, form: str, *names: str) -> None:
        """Raise if one of these options is set, since this format has no use for it."""
        for name in names:
            if getattr(self, name) not in (getattr(Options(), name), []):
                raise ValueError(f"{self.spell(name)} does not apply to {form} files.")


class Guess(str):
    """A note that the reader's own judgement left out rows or columns."""


class Parsed(NamedTuple):
    """The rows of one or more files, stacked. NaN in X marks a missing value."""

    X: Any
    """A NumPy array, or a SciPy CSR array."""
    features: list[str]
    labels: np.ndarray
    """Floats, or text with None where a label is missing."""
    label: str
    files: np.ndarray
    """The index of the file that each row came from."""
    place: Callable[[int], str]
    """Names the file and line of a row."""
    notes: list[str]
    schema: "Schema"
    aside: dict[str, np.ndarray]
    advice: str = ""
    """What else to try, should the labels turn out not to be classes."""


class Schema(NamedTuple):
    """What it takes to read more rows into the same features."""

    format: str
    """"table", "LIBSVM" or "NPZ"."""
    width: int
    """The number of the file's columns; of its features, unless it is a table."""
    categories: dict[str, list[str]]
    """All values of each text column, one of which may have no feature."""
    verbatim: list[str]
    """The text columns that were taken as written."""
    decimal: str = "."
    base: int = 1
    """The index of a LIBSVM file's first feature."""

    def columns(self, features: Sequence[str]) -> list[str]:
        """Name the column that each feature came from."""
        owners = {f"{name}={s}": name for name, levels in self.categories.items() for s in levels}
        return [owners.get(feature, feature) for feature in features]

    def absent(self, features: Sequence[str], shares: Any) -> dict[str, list[str]]:
        """List the categories that no row has, given the share of rows with each feature."""
        share, found = dict(zip(features, shares, strict=True)), {}
        for name, levels in self.categories.items():
            own = [share.get(f"{name}={level}") for level in levels]
            rest = 1 - sum(s for s in own if s is not None)  # The share of a level with no feature.
            found[name] = [
                level
                for level, s in zip(levels, own, strict=True)
                if (rest if s is None else s) == 0
            ]
        return {name: levels for name, levels in found.items() if levels}


def as_list(value: Any) -> list[Any]:
    """Take one value or several as a list."""
    return list(value) if isinstance(value, list | tuple | set | range | np.ndarray) else [value]


def listing(values: Sequence[Any], most: int = 8) -> str:
    """Quote the first few values."""
    return ", ".join(map(repr, values[:most])) + (", ..." if len(values) > most else "")


def find_columns(
    options: Options, option: str, names: Sequence[str], counted: bool = True, wanted: Any = None
) -> list[int]:
    """Find an option's columns by name, by Python index, or if `counted` by a number as text."""
    found: list[int] = []
    for item in as_list(getattr(options, option) if wanted is None else wanted):
        given = repr(item) if option == "aside" else options.spell(option, item)
        text = str(item).strip()
        named = [j for j, name in enumerate(names) if name == text] or [
            j for j, name in enumerate(names) if key(name) == key(text)
        ]
        if isinstance(item, numbers.Integral):
            named = [int(item) % len(names)] if -len(names) <= int(item) < len(names) else []
        elif not named and "," in text:
            found += find_columns(options, option, names, counted, text.split(","))
            continue
        elif not named and counted:
            number = {"first": "1", "last": "-1"}.get(text, text)
            if number.removeprefix("-").isdecimal() and 1 <= abs(int(number)) <= len(names):
                named = [int(number) - 1 if int(number) > 0 else len(names) + int(number)]
        if len(named) > 1:
            raise ValueError(
                f"{given}: columns {listing([j + 1 for j in named])} all have that "
                "name. Give the number of the one you mean."
            )
        if not named:
            numbered = f" Give a name, or a number from 1 to {len(names)}." if counted else ""
            raise ValueError(
                f"{given}: there is no such column. The columns are {listing(names, 20)}.{numbered}"
            )
        found += named
    return found
