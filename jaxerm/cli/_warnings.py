"""Showing each warning of a command as one line."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

_MISSING_GLYPH = re.compile("Glyph .* missing from font")


@contextlib.contextmanager
def as_lines() -> Iterator[None]:
    """Print each different warning once. Filters added meanwhile, by imports too, are removed."""
    before, shown = list(warnings.filters), set()

    def show(text: str) -> bool:
        if text not in shown and not _MISSING_GLYPH.match(text):
            shown.add(text)
            print_warning(text)
        return True

    # Python would otherwise hide a warning that an earlier command in this process gave.
    warnings.filterwarnings("always", "(?s).*", UserWarning)
    try:
        with intercepted(show):
            yield
    finally:
        filters: Any = warnings.filters
        filters[:] = [entry for entry in filters if entry in before]


@contextlib.contextmanager
def intercepted(handle: Callable[[str], bool]) -> Iterator[None]:
    """Give each warning's text to `handle`, which returns False to have it shown as before."""
    previous = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not handle(str(message)):
            previous(message, *details, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = previous


def print_warning(text: str) -> None:
    tqdm.write(f"warning: {' '.join(text.split())}", file=sys.stderr)
