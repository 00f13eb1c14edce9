"""A table's cells as a pandas frame: from delimited text, ARFF, Excel or Parquet."""

import collections
import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from numpy.lib import NumpyVersion

from jaxerm._core.arrays import check_dense_size
from jaxerm._core.names import listed
from jaxerm.io._cells import MISSING, as_text, clean, is_number
from jaxerm.io._header import SAMPLE_ROWS, Row, find_header, usual_width
from jaxerm.io._open import File, damage_named
from jaxerm.io._options import TEXT_OPTIONS, Guess

_SAMPLE_CELLS, _CHUNK_CELLS, _CHUNK_ROWS = 4000, 2**19, 256
_GAPS = {form for mark in MISSING - {"-"} for form in (mark, mark.upper())} | {"NaN"}
_EXACT: Any = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}
"""Before 3.1, pandas' default parser may get the last digit wrong."""
_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(\{?)""")


class Table(NamedTuple):
    """A file's columns, which are at `places` among the cells of its rows."""

    file: File
    headings: list[str] | None
    places: list[int]
    read: Callable[[Collection[int], str | None], pd.DataFrame]
    """From the places to leave as text and the decimal mark, to cells by line and by place."""
    sample: Sequence[Row] = ()
    declared: Collection[int] = ()
    """The places of the columns that the file itself declares as text or categories."""
    comma_likely: bool = False


def open_table(file: File, notes: list[str], known: Collection[str] = ()) -> Table:
    """Find a file's columns. A row that has names which are `known` is its header."""
    file.options.refuse(file.form, "zero_based", *["sheet"] * (file.form != "Excel"))
    return {"text": _text, "Excel": _sheet, "Parquet": _parquet}[file.form](file, notes, known)


def _parquet(file: File, notes: list[str], known: Collection[str]) -> Table:
    file.options.refuse("Parquet", *TEXT_OPTIONS)
    with damage_named(file.name, "Parquet"):
        import pyarrow.parquet

        source = pyarrow.parquet.ParquetFile(file.path)
    schema = source.schema_arrow
    check_dense_size(file.name, (source.metadata.num_rows, len(schema) - 1), 8, file.options.limit)
    with source, damage_named(file.name, "Parquet"):
        frame = source.read().to_pandas(integer_object_nulls=True)
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    headings, places = [clean(str(name)) for name in frame], list(range(frame.shape[1]))
    frame = frame.set_axis(places, axis=1).set_axis(frame.index + 1)
    kinds = [pd.api.types.infer_dtype(frame[j]) for j in places]
    for j in (j for j in places if kinds[j] in ("mixed", "bytes")):
        frame[j] = frame[j].map(str, "ignore")  # Lists and the like, which cannot be compared.
    saved = (schema.pandas_metadata or {}).get("columns", ())
    coded = {column["name"] for column in saved if column["pandas_type"] == "categorical"}
    declared = [j for j in places if kinds[j] in ("string", "categorical") or headings[j] in coded]
    return Table(file, headings, places, lambda *_: frame, declared=declared)


def _sheet(file: File, notes: list[str], known: Collection[str]) -> Table:
    (options := file.options).refuse("Excel", "delimiter", "encoding")
    with damage_named(file.name, "Excel"), file.path.open("rb") as content:
        sheets = pd.read_excel(content, None, header=None, dtype=object, na_filter=False)
    names = [name for name, sheet in sheets.items() if sheet.size]
    if options.sheet is not None:
        names = [[*sheets][j] for j in options.find("sheet", [*sheets])]
    if len(names) > 1:
        choose = f"Choose one with {options.spell('sheet')}."
        raise ValueError(f"{file.name} has the sheets {listed(names)}. {choose}")
    frame = sheets[names[0]] if names else pd.DataFrame()
    frame = frame.set_axis(frame.index + 1)[options.skip :].pipe(lambda f: f[(f != "").any(axis=1)])
    cells = frame[:SAMPLE_ROWS].itertuples(name=None)
    sample = [Row(line, [clean(as_text(cell)) for cell in row]) for line, *row in cells]
    headings, places, rows = _layout(file, sample, notes, known)
    frame = frame.loc[rows[0].line :]
    places = [j for j in frame if j in places or (frame[j] != "").any()]
    return Table(file, headings and [headings[j] for j in places], places, lambda *_: frame)


def _layout(
    file: File, sample: list[Row], notes: list[str], known: Collection[str]
) -> tuple[list[str] | None, list[int], list[Row]]:
    """Return all headings, the places that are not just padding, and the first rows of data."""
    if not sample:
        raise ValueError(
            f"{file.name} is empty{' after the skipped lines' * bool(file.options.skip)}."
        )
    headings, rows = find_header(file, sample, notes, known)
    if not rows:
        raise ValueError(f"{file.name} has a header but no rows of data.")
    width = usual_width(sample)
    full = [headings or [""] * width, *(row.cells for row in rows if len(row.cells) == width)]
    places = [j for j, column in enumerate(zip(*full, strict=True)) if any(column)] or [0]
    # Without a header, a gap between columns is missing data.
    return headings, places if headings else list(range(places[0], places[-1] + 1)), rows


def _text(file: File, notes: list[str], known: Collection[str]) -> Table:
    options, attributes = file.options, []
    filled = ((i, s.strip()) for i, s in file.lines() if s.strip()[:1] not in "%")
    start, first = next(filled, (0, ""))
    if sep := re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*', first):
        options = dataclasses.replace(options, skip=start, delimiter=options.delimiter or sep[1])
    elif first.lower().startswith("@relation"):
        above = itertools.takewhile(lambda line: line[1][:5].lower() != "@data", filled)
        attributes = [found for _, line in above if (found := _ATTRIBUTE.match(line))]
        if (line := next(filled, (0, "{")))[1].startswith("{"):
            raise ValueError(f"{file.name} is ARFF, but sparse or with no @data. Save it as CSV.")
        options = dataclasses.replace(options, skip=line[0] - 1, header=False)
    file = file._replace(options=options)
    delimiter = options.delimiter or _detect_delimiter(file, narrow=bool(options.run) or not first)
    width = usual_width(sample := _sample(file, delimiter))
    headings, places, rows = _layout(file, sample, notes, known)
    names = [clean(found[1]) for found in attributes]
    if names and len(names) != width:
        raise ValueError(f"{file.name} declares {len(names)} attributes, but has {width} columns.")
    if names and not (options.run and set(known).isdisjoint(names)):  # A run may have numbers.
        headings = names
    text = _Text(file, delimiter, rows, width, {*range(width)} - {*places}, bool(names), notes)
    declared = [j for j, found in enumerate(attributes) if found[2]]
    rows, headings = [*filter(text.holds_data, rows)], headings and [headings[j] for j in places]
    return Table(file, headings, places, text.read, rows, declared, delimiter == ";")


def _records(file: File, lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """Split lines by the csv module, which unlike pandas tells where each record starts."""
    held: list[tuple[int, str]] = []
    dialect: Any = {"delimiter": delimiter, "skipinitialspace": True}

    def texts() -> Iterator[str]:
        for number, line in lines:
            line = line.replace("\t", " ").strip() if delimiter == " " else line.removesuffix("\n")
            held.append((number, line + "\n"))
            yield line + "\n"
        if held:
            raise csv.Error("the file ends inside a cell")

    try:
        for cells in csv.reader(texts(), **dialect):
            if len(held) > 1:  # Two stray quotes would make one cell of the rows between them.
                next(csv.reader((line for _, line in held), **dialect, strict=True))
            yield Row(held[0][0], cells)
            held.clear()
    except csv.Error as error:
        raise ValueError(f"{file.name}, line {held[0][0]}: {error}. Is a quote open?") from None


def _sample(file: File, delimiter: str) -> list[Row]:
    sample: list[Row] = []
    for line, cells in _records(file, file.lines(), delimiter):
        sample += [Row(line, cells)] if any(cells := [*map(clean, cells)]) else []
        if len(sample) >= max(12, min(SAMPLE_ROWS, _SAMPLE_CELLS // (len(cells) + 1))):
            break
    return sample


def _detect_delimiter(file: File, narrow: bool) -> str:
    """Choose the delimiter that gives the most numbers, and then rows, of one width."""
    scores, errors, run = {}, [], file.options.run
    for delimiter in ((run and run.delimiter) or "") + "\t;|, ":
        try:
            sample = _sample(file, delimiter)
        except ValueError as error:  # Under a wrong delimiter, quotes need not pair up.
            errors.append(error)
            continue
        is_decimal = (
            delimiter == file.options.decimal
            and narrow
            and not any(delimiter in cell for row in sample for cell in row.cells)
        )
        if sample and not is_decimal and (width := usual_width(sample)) > 1:
            rows = [row.cells for row in sample if len(row.cells) == width]
            words = [cell for cells in rows for cell in cells if not is_number(cell)]
            if delimiter != " " or 2 * sum(bool(re.search("[,;|]", s)) for s in words) < len(rows):
                scores[delimiter] = (width * len(rows) - len(words), len(rows))
    if not scores and (errors or not narrow):
        option = file.options.spell("delimiter")
        message = f"No comma, semicolon, tab, bar or space divides {file.name}. Set {option}."
        raise errors[0] if errors else ValueError(message)
    return max(scores, key=scores.__getitem__, default=";" if file.options.decimal == "," else ",")


class _Text(NamedTuple):
    """The rows of a text file, which start with `sample` and have `width` cells each."""

    file: File
    delimiter: str
    sample: list[Row]
    width: int
    padding: set[int]
    is_arff: bool
    notes: list[str]

    def holds_data(self, row: Row) -> bool:
        """Tell data from a blank or a comment, and refuse a row whose cells may be shifted."""
        (line, cells), spell = row, self.file.options.spell
        is_comment = len(cells) != self.width and row.is_comment
        if not any(map(clean, cells)) or (cells[0][:1] == "%" if self.is_arff else is_comment):
            return False
        spare = [*self.padding, *range(self.width, len(cells))]
        if len(cells) < self.width:
            fault = f"{len(cells) + 1} is absent"
        elif not (
            fault := next(
                (f"{j + 1} is extra, or else empty" for j in spare if clean(cells[j])), ""
            )
        ):
            return True
        raise ValueError(
            f"{self.file.name}, line {line}: the row has {len(cells)} fields where most have "
            f"{self.width}, and column {fault}. Mend the row, or set {spell('delimiter')}, or "
            f"{spell('skip')} if the table starts further down."
        )

    def read(self, texts: Collection[int], decimal: str | None) -> pd.DataFrame:
        """Parse by pandas, and then check the rows that it may have padded or joined."""
        file, start = self.file, self.sample[0].line
        (count, has_cr), widest = file.count_lines(), max(len(row.cells) for row in self.sample)
        check_dense_size(
            file.name, (count := count - start + 1, self.width - 1), 8, file.options.limit
        )
        frame: Any = None if has_cr else self._like_sample(widest + 1, texts, decimal)
        lines = file.lines(start)
        if is_by_line := frame is not None and len(frame) == count:
            last = frame[max(set(range(self.width)) - self.padding)]
            spare = frame[[*self.padding, *range(self.width, widest + 1)]].notna().any(axis=1)
            unsure = spare | last.isna() | (last == "") | self.is_arff
            lines = itertools.compress(lines, unsure.tolist()) if unsure.any() else iter(())
        starts, others = [], []
        for row in _records(file, lines, self.delimiter):
            starts.append(row.line)
            others += [] if self.holds_data(row) else [row]
            widest = max(widest, len(row.cells))
        if comments := [row.line for row in others if row.is_comment and not self.is_arff]:
            self.notes.append(Guess(f"Passed over comments, on line {listed(comments)}."))
        frame = frame if is_by_line else self._in_chunks(widest + 1, texts, decimal)
        frame.index = frame.index + start if is_by_line else pd.Index(starts)
        return frame.drop([row.line for row in others]) if others else frame

    def _like_sample(self, width: int, texts: Collection[int], decimal: str | None) -> Any:
        """Parse on all cores, if each column is throughout what it is in the sample."""
        rows, plain = (
            [row.cells for row in self.sample[:12]],
            re.compile(rf"[-+\deE{decimal or ''}]*"),
        )
        words = {
            j
            for cells in rows
            for j, s in enumerate(cells)
            if not plain.fullmatch(s) and s not in _GAPS
        }
        kinds = collections.defaultdict(
            lambda: "float64", dict.fromkeys({*words, *texts}, "category")
        )
        gaps = _GAPS & {"", "NA", *itertools.chain(*rows)}  # pandas pays for each, by column.
        encoding, skip = self.file.encoding.replace("ascii", "utf-8"), self.sample[0].line - 1
        with contextlib.suppress(ValueError):
            how = self._dialect(width, texts, decimal, gaps) | {"compression": None, "dtype": kinds}
            return pd.read_csv(self.file.path.resolve(), encoding=encoding, skiprows=skip, **how)
        return None

    def _in_chunks(self, width: int, texts: Collection[int], decimal: str | None) -> pd.DataFrame:
        """Let each chunk have its own types, so that one odd cell makes few others text."""
        how = self._dialect(width, texts, decimal, _GAPS) | {"dtype": dict.fromkeys(texts, object)}
        with self.file.text() as text:
            collections.deque(itertools.islice(text, self.sample[0].line - 1), 0)
            rows = max(_CHUNK_CELLS // width, _CHUNK_ROWS)
            return pd.concat(pd.read_csv(text, low_memory=False, chunksize=rows, **how))

    def _dialect(self, width: int, texts: Collection[int], decimal: Any, gaps: set) -> dict:
        return _EXACT | {
            "sep": r"\s+" if self.delimiter == " " else self.delimiter,
            "decimal": decimal or "\x01",  # Until the mark is known, fractions stay text.
            "names": range(width),
            "index_col": False,
            "na_values": {j: gaps if j < self.width else "" for j in {*range(width)} - {*texts}},
            "keep_default_na": False,
            "skipinitialspace": True,
            "skip_blank_lines": False,
        }
