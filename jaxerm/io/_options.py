"""What the readers of all formats share: their options, and what they hand on."""

import dataclasses
import math
import numbers
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxerm._core.arrays import cheaper_dense, check_dense_size, dense_limit, format_bytes
from jaxerm._core.names import listed
from jaxerm.io._cells import key

Column = str | int
TEXT_OPTIONS = ("header", "skip", "delimiter", "decimal", "encoding")
_NONZERO_BYTES, _COLUMN_BYTES = 12, 128
_CHOICES: dict[str, tuple[Any, ...]] = {
    "task": (None, "classification", "multiclass", "regression"),
    "missing": ("error", "drop"),
    "decimal": (None, ".", ","),
    **dict.fromkeys(["header", "row_names", "zero_based", "sparse"], (None, True, False)),
}


class Schema(NamedTuple):
    """What it takes to read more rows into the same features."""

    format: str
    """"table", "LIBSVM" or "NPZ"."""
    width: int
    """The number of the file's columns; of its features, unless it is a table."""
    categories: dict[str, list[str]]
    """All values of each text column. Of two values, the first has no feature."""
    verbatim: list[str]
    """The text columns that were taken as written."""
    decimal: str = "."
    base: int = 1
    """The index of a LIBSVM file's first feature."""
    encoding: str | None = None
    delimiter: str | None = None
    """These two, if they were given."""

    def columns(self, features: Sequence[str]) -> list[str]:
        """Name the column that each feature came from."""
        owners = {f"{name}={s}": name for name, levels in self.categories.items() for s in levels}
        return [owners.get(feature, feature) for feature in features]

    def absent(self, features: Sequence[str], shares: Any) -> dict[str, list[str]]:
        """List the categories that no row has, given the share of rows with each feature."""
        share, found = dict(zip(features, shares, strict=True)), {}
        for name, levels in self.categories.items():
            rest = 1 - sum(share.get(f"{name}={level}", 0) for level in levels)
            found[name] = [level for level in levels if share.get(f"{name}={level}", rest) == 0]
        return {name: levels for name, levels in found.items() if levels}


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
    sheet: Column | None = None
    zero_based: bool | None = None
    limit: float | None = None
    sparse: bool | None = False
    aside: Column | Sequence[Column] = ()
    command: bool = False
    """Whether the caller is a command, whose options are flags and which takes many classes."""
    run: Schema | None = None
    """How the data of a stored run were read, if these are new rows for it."""

    def __post_init__(self) -> None:
        for name, values in _CHOICES.items():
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
        try:
            "".encode(self.encoding or "ascii")
        except LookupError:
            raise ValueError(f"There is no text encoding called {self.encoding!r}.") from None

    def spell(self, name: str, value: Any = None) -> str:
        """Write an option as its caller would, for a message."""
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not self.command:
            return f"{name}={'' if value is None else repr(value)}"
        if name == "task":
            return f"--loss {'square' if value == 'regression' else 'softmax'}"
        words = [] if value is None or isinstance(value, bool) else map(str, as_list(value))
        return shlex.join(["--" + "no-" * (value is False) + name.replace("_", "-"), *words])

    def stays_sparse(self, source: str, shape: tuple[int, int], nonzeros: int) -> bool:
        """Choose how to store the features, and refuse them if they pass the limit that way."""
        limit = self.limit or dense_limit()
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
            if as_list(getattr(self, name)) != as_list(getattr(Options, name)):
                option = "A column set aside" if name == "aside" else self.spell(name)
                raise ValueError(f"{option} does not apply to {form} files.")

    def find(self, option: str, names: Sequence[str], counted: bool = True) -> list[int]:
        """Find an option's columns by name, Python index or, if `counted`, a number as text."""

        def places(item: Any) -> list[int]:
            text = str(item).strip()
            found = matching(text, names)
            if isinstance(item, numbers.Integral):
                found = [int(item) % len(names)] if -len(names) <= int(item) < len(names) else []
            elif not found and "," in text:
                return [j for part in text.split(",") for j in places(part)]
            elif not found and counted:
                number = {"first": "1", "last": "-1"}.get(text, text)
                if number.removeprefix("-").isdecimal() and 1 <= abs(int(number)) <= len(names):
                    found = [int(number) - 1 if int(number) > 0 else len(names) + int(number)]
            given = repr(item) if option == "aside" else self.spell(option, item)
            if len(found) > 1:
                both = listed([j + 1 for j in found])
                raise ValueError(f"{given}: columns {both} all have that name. Give one's number.")
            if not found:
                hint = f" Give a name, or a number from 1 to {len(names)}." if counted else ""
                kind = "sheet" if option == "sheet" else "column"
                raise ValueError(
                    f"{given}: there is no such {kind}, only {listed(names, 20)}.{hint}"
                )
            return found

        return [j for item in as_list(getattr(self, option)) for j in places(item)]


class Guess(str):
    """A note of a decision that may be wrong, of which `load` warns."""


class Parsed(NamedTuple):
    """The rows of one or more files, stacked. NaN marks a missing value."""

    X: Any
    """A NumPy array, or a SciPy CSR array."""
    features: list[str]
    labels: Any
    """Floats, or a pandas Categorical of text, as are the columns in `aside`."""
    label: str
    files: np.ndarray
    """The index of the file that each row came from."""
    place: Callable[[int], str]
    """Names the file and line of a row."""
    schema: Schema
    aside: dict[str, Any]
    advice: str = ""
    """What else to try, should the labels turn out not to be classes."""


def as_list(value: Any) -> list[Any]:
    """Take one value or several as a list."""
    return list(value) if isinstance(value, list | tuple | set | range | np.ndarray) else [value]


def matching(name: str, names: Sequence[str]) -> list[int]:
    """Find a name as it is written, or else in any letter case."""
    exact = [j for j, other in enumerate(names) if other == name]
    return exact or [j for j, other in enumerate(names) if key(other) == key(name)]
