"""Showing each warning of a command as one line."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_MISSING_GLYPH = re.compile("Glyph .* missing from font")


@contextlib.contextmanager
def as_lines() -> Iterator[None]:
    """Print each different warning once. Filters added meanwhile, by imports too, are removed."""
    before, previous, shown = list(warnings.filters), warnings.showwarning, set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if (text := str(message)) not in shown and not _MISSING_GLYPH.match(text):
            shown.add(text)
            print_warning(text)

    # Python would otherwise hide a warning that an earlier command in this process gave.
    warnings.filterwarnings("always", "(?s).*", UserWarning)
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = previous
        filters: Any = warnings.filters
        filters[:] = [entry for entry in filters if entry in before]


def print_warning(text: str) -> None:
    tqdm.write(f"warning: {' '.join(text.split())}", file=sys.stderr)
