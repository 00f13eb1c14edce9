"""Pointing warnings at the call that the user made, however deep they arise."""

import inspect
import itertools
import traceback
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, blaming the line that called the library."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = itertools.takewhile(
        lambda frame: frame.f_globals.get("__name__", "").startswith("jaxerm."), frames
    )
    warnings.warn(message, category, stacklevel=len(list(own)) + 1)
