"""From a path to bytes, and from bytes to lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from pathlib import Path

from jaxerm._core.arrays import check_dense_size
from jaxerm.io._options import Options

_COMPRESSED = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ": lzma}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK = 2**24
_TEXT_PER_BYTE = 4
"""A number of 8 bytes takes at most about 32 as text, so more text cannot be within the limit."""


def read_bytes(path: str, options: Options) -> bytes:
    """Read a file, decompressing it if its first bytes say so. Stop once it is too large."""
    blocks: list[bytes] = []
    with Path(path).expanduser().open("rb") as file:
        codec = next((c for mark, c in _COMPRESSED.items() if re.match(mark, file.peek())), None)
        stream = codec.open(file) if codec else file
        try:
            while block := stream.read(_BLOCK):
                least = len(blocks) * _BLOCK // _TEXT_PER_BYTE // 8
                check_dense_size(f"The first part of {path}", (least,), 8, options.limit)
                blocks.append(block)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error}).") from None
    return b"".join(blocks)


def to_lines(path: str, content: bytes, options: Options, notes: list[str]) -> list[str]:
    """Decode and split at any line end. Lines to skip become blank, so that numbers stay true."""
    encoding = options.encoding or _detect_encoding(content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding}: there is no such text encoding.") from None
    except UnicodeError as error:
        if encoding != "utf-8" or options.encoding:
            raise ValueError(f"{path} is not {encoding} text ({error}). Set --encoding.") from None
        text = content.decode("cp1252", "backslashreplace")
        notes.append(f"{path} is not UTF-8, so it was read as Windows-1252 (see --encoding).")
    start = text[:4096]
    if len(re.findall(r"[\x00-\x08\x0e-\x1a]", start)) > len(start) / 20:
        raise ValueError(
            f"{path} is a binary file of a kind that jaxerm does not read. Save it as CSV, TSV, "
            "LIBSVM or NPZ."
        )
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
    lines = [line.rstrip("\n") for line in io.StringIO(text, newline=None)]
    lines = ["" if i < options.skip or s.startswith("```") else s for i, s in enumerate(lines)]
    if not any(line.strip() for line in lines):
        raise ValueError(f"{path} is empty{' after --skip' if options.skip else ''}.")
    return lines


def _detect_encoding(content: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    if re.match(rb"([\t-~]\x00){4}", content):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\x00[\t-~]){4}", content) else "utf-8"
