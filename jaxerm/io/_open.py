"""From a path to a file of a known format, unpacked. Its content is not held in memory."""

import contextlib
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from jaxerm._core.arrays import check_dense_size
from jaxerm.io._options import Guess, Options, as_list

_ENCODINGS = ["ascii", "cp1252", "utf-8", "utf-8-sig"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
"""Given more, the detector takes many Windows-1252 files for something else."""
_SIGNATURES = {b"PAR1": "Parquet", b"\xd0\xcf\x11\xe0": "Excel", b"PK\3\4": "zip", b"PK\5\6": "zip"}
_BLOCK = 2**20
_TEXT_PER_NUMBER = 64
"""A number takes at most about this many bytes, as XML, so more cannot be within the limit."""


class File(NamedTuple):
    """A file under the name that the user gave, and the place of its unpacked content."""

    name: str
    path: Path
    form: str
    """"text", "NPZ", "Parquet" or "Excel"."""
    options: Options
    encoding: str = ""

    @contextlib.contextmanager
    def text(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding=self.encoding) as text:
                if text.read(1) != "\ufeff":  # A named encoding leaves a byte-order mark in.
                    text.seek(0)
                yield text
        except UnicodeError as error:
            remedy = f"Set {self.options.spell('encoding')}."
            raise ValueError(
                f"{self.name} is not {self.encoding} text ({error}). {remedy}"
            ) from None

    def lines(self, start: int = 1) -> Iterator[tuple[int, str]]:
        """Yield the lines from `start` that are not to be skipped, with their numbers."""
        with self.text() as text:
            yield from itertools.islice(enumerate(text, 1), max(start - 1, self.options.skip), None)

    def count_lines(self) -> tuple[int, bool]:
        """Count the lines, and tell whether one ends in CR alone. Refuse a NUL character.

        pandas would silently end a cell at a NUL, and may drop a delimiter after a lone CR.
        """
        count, last = 0, b"\n"
        with self.text() as text:
            while block := text.read(_BLOCK // 8).encode():
                if (place := block.find(0)) >= 0:
                    line = count + block.count(b"\n", 0, place) + 1
                    raise ValueError(f"{self.name} is damaged: line {line} has a NUL character.")
                count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                last = block[-1:]
            return count + (last != b"\n"), "\r" in as_list(text.newlines)


def open_file(name: str, copy: Path, options: Options, notes: list[str]) -> File:
    """Tell the format from the content. What is compressed, or a pipe, is unpacked into `copy`."""
    import chardet

    with (path := _unpacked(name, copy, options)).open("rb") as content:
        start, blocks = content.read(_BLOCK), iter(lambda: content.read(_BLOCK), b"")
        if form := _SIGNATURES.get(start[:4]):
            return File(
                name, path, _in_zip(name, path, options) if form == "zip" else form, options
            )
        if options.encoding:
            return File(name, path, "text", options, options.encoding)
        sample = next((b for b in blocks if not b.isascii()), start) if start.isascii() else start
    found = chardet.detect(sample, max_bytes=_BLOCK, include_encodings=_ENCODINGS)["encoding"]
    see = options.spell("encoding")
    if found in (None, "Windows-1252") and options.run and options.run.encoding:
        found = options.run.encoding
    elif found is None:
        raise ValueError(f"{name} is a binary file of no known format. If it is text, set {see}.")
    elif found == "Windows-1252":
        notes.append(Guess(f"{name} is not Unicode, so it was read as {found} (see {see})."))
    return File(name, path, "text", options, found)


def _check_size(name: str, size: int, options: Options) -> None:
    least = max(size - 4 * _BLOCK, 0) // _TEXT_PER_NUMBER
    check_dense_size(f"The first part of {name}", (least,), 8, options.limit)


def _unpacked(name: str, copy: Path, options: Options) -> Path:
    from xopen import xopen

    with (
        (path := Path(name).expanduser()).open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as raw,  # xopen would trust a name's extension.
        xopen(raw, "rb", threads=0) as stream,
        copy.open("wb") as out,
    ):
        if stream is raw and path.is_file():
            _check_size(name, path.stat().st_size, options)
            return path
        while True:
            try:
                if not (block := stream.read(_BLOCK)):
                    return copy
            except Exception as error:  # Each codec has errors of its own.
                raise ValueError(f"{name} is damaged or cut short ({error}).") from None
            _check_size(name, out.tell(), options)
            out.write(block)


def _in_zip(name: str, path: Path, options: Options) -> str:
    with damage_named(name, "zip"), zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    if any(member.endswith(".npy") for member in sizes):
        return "NPZ"
    if sizes.keys().isdisjoint(["xl/workbook.xml", "xl/workbook.bin", "content.xml"]):
        raise ValueError(f"{name} is a zip archive, and neither NPZ nor a spreadsheet. Unpack it.")
    _check_size(name, sum(sizes.values()), options)
    return "Excel"


@contextlib.contextmanager
def damage_named(name: str, form: str) -> Iterator[None]:
    """Turn a library's own errors, and its absence, into messages that name the file."""
    try:
        yield
    except ImportError as error:
        extra = f'pip install ".[{form.lower()}]" in the folder of jaxerm'
        raise ValueError(f"{name} is a {form} file, which needs {extra}. {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{name} is a damaged or encrypted {form} file ({error}).") from None
