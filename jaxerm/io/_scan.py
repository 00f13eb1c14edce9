"""Reading the cells of tables a block at a time, so that only their numbers stay in memory."""

import array
import collections
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, vstack

from jaxerm._core.arrays import check_dense_size
from jaxerm.io import _cells
from jaxerm.io._columns import Column
from jaxerm.io._layout import Layout
from jaxerm.io._options import listing

_BLOCK_CELLS = 2**15
_SWAPPED_MARKS = str.maketrans(".,", ",.")


class Cells(NamedTuple):
    """Some columns by their index, the file and line of each row, and the decimal mark."""

    columns: dict[int, Column]
    files: np.ndarray
    lines: np.ndarray
    decimal: str


class Table:
    """Files read as one, with their columns matched by name where they have names."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.headings = next((layout.names for layout in layouts if layout.names), None)
        self.layouts = [self._aligned(layout, layouts[0]) for layout in layouts]
        self.options, self.semicolons = layouts[0].options, ";" in [s.delimiter for s in layouts]
        headings = self.headings or [""] * len(layouts[0].places)
        self.names = [heading or str(j + 1) for j, heading in enumerate(headings)]

    def _aligned(self, layout: Layout, first: Layout) -> Layout:
        keys, wanted = (list(map(_cells.key, s or [])) for s in (layout.names, self.headings))
        if len(layout.places) != len(first.places) or (keys and sorted(keys) != sorted(wanted)):
            odd = sorted(set(keys) ^ set(wanted)) if keys else []
            raise ValueError(
                f"{layout.file.name} has {len(layout.places)} columns and {first.file.name} has "
                f"{len(first.places)}"
                + (f"; only one of them has {listing(odd)}." if odd else ", and they must match.")
            )
        if not (layout.names and self.headings):
            return layout
        own, theirs = (
            sorted(range(len(names)), key=[(_cells.key(name), name) for name in names].__getitem__)
            for names in (layout.names, self.headings)
        )
        return layout._replace(places=[layout.places[own[k]] for k in np.argsort(theirs)])

    def _blocks(self, used: list[int], notes: list[str]) -> Iterator[tuple[int, list, np.ndarray]]:
        """Yield the index of a file, some of its lines, and their cells."""
        for index, layout in enumerate(self.layouts):
            rows, places = layout.rows(notes), [layout.places[j] for j in used]
            while block := list(itertools.islice(rows, _BLOCK_CELLS // layout.width + 1)):
                cells = np.array([row.cells[: layout.width] for row in block], object)
                yield index, [row.line for row in block], cells[:, places]

    def _decimal(self, used: list[int], verbatim: bool) -> str:
        """Take the decimal mark from the first cells that can be read in one way only."""
        doubt = None
        for index, lines, cells in self._blocks(used, []):
            marked = [cell for cell in cells.ravel() if "." in cell or "," in cell]
            point, comma = (_as_numbers(np.array(marked, object), mark) for mark in ".,")
            lead = np.isnan(comma).sum() - np.isnan(point).sum()
            # Points alone, as in 12.345.678, do not show that commas are decimal.
            may_be_comma = self.semicolons or verbatim or re.search(r"\d,\d", " ".join(marked))
            if (np.isnan(comma) != np.isnan(point)).any() and (lead >= 0 or may_be_comma):
                return "." if lead >= 0 else ","
            differ = (abs(point) > abs(comma)) | (self.semicolons & (abs(point) < abs(comma)))
            if doubt is None and differ.any():
                row, j = np.argwhere(cells == marked[(k := differ.argmax())])[0]
                doubt = (
                    f"{self.layouts[index].file.name}, line {lines[row]}, column "
                    f"{self.names[used[j]]!r}: {marked[k]!r} may be {point[k]:g} or {comma[k]:g}."
                )
        if doubt:
            choices = " or ".join(self.options.spell("decimal", mark) for mark in ".,")
            raise ValueError(f"{doubt} Name the decimal mark with {choices}")
        return "."

    def scan(self, used: list[int], verbatim: Collection[int], notes: list[str]) -> Cells:
        """Read some columns. In the `verbatim` ones, numbers count as words."""
        decimal = self.options.decimal or self._decimal(
            [j for j in used if j not in verbatim], bool(verbatim)
        )
        if decimal == ",":
            notes.append("Numbers were read with a decimal comma, so any point marks thousands.")
        numeric, paths = ~np.isin(used, list(verbatim)), [s.file.name for s in self.layouts]
        numbers, files, lines, coded = array.array("d"), array.array("i"), array.array("q"), []
        words: dict[str, int] = collections.defaultdict(itertools.count(1).__next__)
        for index, own, cells in self._blocks(used, notes):
            values, codes = np.full(cells.shape, np.nan), np.zeros(cells.shape, np.int32)
            values[:, numeric] = _as_numbers(cells[:, numeric], decimal)
            codes[np.isnan(values)] = [words[cell] for cell in cells[np.isnan(values)]]
            coded.append(csr_array(codes))
            numbers.frombytes(values.tobytes())
            files.extend([index] * len(own))
            lines.extend(own)
            shape = len(lines), len(used) - 1
            check_dense_size(f"The first part of {paths[index]}", shape, 8, self.options.limit)

        def place(row: int) -> str:
            return f"{paths[files[row]]}, line {lines[row]}"

        matrix, columns = np.asarray(numbers).reshape(len(lines), -1), {}
        texts, vocabulary = vstack(coded).tocsc(), ["", *words]
        for k, j in enumerate(used):
            part = slice(*texts.indptr[k : k + 2])
            seen, order = np.unique(texts.data[part], return_inverse=True)
            found = [vocabulary[code] for code in seen]
            columns[j] = Column(
                self.names[j], matrix[:, k], texts.indices[part], order, found, place
            )
        return Cells(columns, np.asarray(files), np.asarray(lines), decimal)


def _as_numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    """Return each cell as a float, or NaN where it is not a number."""
    codes, distinct = pd.factorize(cells.ravel())
    plain = np.array(
        [s.translate(_SWAPPED_MARKS) for s in distinct] if decimal == "," else distinct, object
    )
    is_plain = ~np.isnan(pd.to_numeric(plain, errors="coerce").astype(float))
    values = np.empty(len(plain))
    values[is_plain] = plain[is_plain].astype(float)  # Unlike pandas, this rounds correctly.
    values[~is_plain] = [_cells.to_number(_cells.clean(s), decimal) for s in distinct[~is_plain]]
    return values[codes].reshape(cells.shape)
