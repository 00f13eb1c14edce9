"""The options of `fit`, for the calls that pass them on."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar

from jaxerm.solvers import Solver

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


class FitOptions(TypedDict, total=False):
    """The keyword arguments of `fit`, which documents them."""

    weights: Any
    offset: Any
    intercept: bool
    lower: Any
    upper: Any
    solver: Solver | None
    tol: Any
    max_steps: Any
    init: Any
    history: bool
    memory: float | None
    float64: bool | None
    engine: Literal["native", "xla"] | None


DEFAULTS: dict[str, Any] = dict.fromkeys(FitOptions.__annotations__) | {
    "intercept": False,
    "history": False,
}


def takes_fit_options(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Spell `**options` out in a function's signature, and refuse a keyword that is not in it."""
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    own = {k: p for k, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
    parameters = own | {
        name: inspect.Parameter(name, keyword, default=DEFAULTS[name], annotation=annotation)
        for name, annotation in FitOptions.__annotations__.items()
        if name not in own
    }

    @functools.wraps(function)
    def checked(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        if unknown := options.keys() - parameters.keys():
            option = min(unknown)
            known = [name for name, p in parameters.items() if p.default is not p.empty]
            close = difflib.get_close_matches(option, parameters, 1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(
                f"{option!r} is not an option of {function.__name__}().{guess} They are: "
                f"{', '.join(known)}."
            )
        return function(*arguments, **options)

    checked.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    return checked
