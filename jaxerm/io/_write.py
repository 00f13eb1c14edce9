"""Writing files, so that a reader finds the old content or the new and never a part."""

import contextlib
import csv
import io
import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import jax
import numpy as np

from jaxerm.io._cells import is_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace a file in one step, keeping its permissions and making its folder.

    Of many processes only the first writes.
    """
    if jax.process_index() != 0:
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with _create(draft, path.stat() if path.exists() else None) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _create(path: Path, like: os.stat_result | None) -> BinaryIO:
    """Open a new file with the mode and group of another, and never with wider permissions."""
    if like is None:
        return path.open("wb")
    path.touch(0o600)
    file = path.open("wb")
    with contextlib.suppress(OSError):  # Only a member of a group may give it a file.
        if sys.platform != "win32":
            os.chown(path, -1, like.st_gid)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(stat.S_IMODE(like.st_mode))
    return file


def save_figure(path: PathLike, figure: "Figure", *, dpi: float = 150) -> None:
    """Write a matplotlib figure atomically, in the format that the file's extension names."""
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:].lower() or "png", dpi=dpi)
    write_atomically(path, image.getvalue())


def save_table(path: PathLike, columns: Mapping[str, Any]) -> None:
    """Write equally long columns atomically as CSV; `result.columns()` gives such a mapping.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
    rows = [columns, *zip(*(array.ravel().tolist() for array in arrays), strict=True)]
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    write_atomically(path, text.getvalue().encode())


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not is_number(cell) else cell
