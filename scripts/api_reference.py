"""Write docs/api.md from the docstrings. Run it after changing a public signature or docstring."""

import dataclasses
import enum
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxerm

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_PREFACE = """# API reference

Generated from the docstrings by `scripts/api_reference.py`. The examples run as tests, with float64
on, after `import jax, jax.numpy as jnp, numpy as np, jaxerm as je`. A method is listed under the
class that introduces it.

Losses, regularizers, solvers, classes, distributions and results are frozen dataclass pytrees, and
`.replace(**fields)` copies one with changes. Results print as a table, which `.to_frame()` gives as
a pandas DataFrame.

<!-- fmt: off -->"""


def namespaces() -> dict[str, dict[str, Any]]:
    """Map each public module to its public objects. One with two names appears in its submodule."""
    top = {name: getattr(jaxerm, name) for name in jaxerm.__all__}
    modules = {
        f"je.{name}": {member: getattr(module, member) for member in sorted(module.__all__)}
        for name, module in top.items()
        if inspect.ismodule(module)
    }
    below = [value for members in modules.values() for value in members.values()]
    own = {k: v for k, v in top.items() if not inspect.ismodule(v) and v not in below}
    return {"je": own, **modules}


def docstring(value: Any) -> str:
    """Return an object's own docstring, not one inherited or made up by `dataclass`."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def methods(cls: type) -> dict[str, Any]:
    """List the public methods and properties that no public base of the class has."""
    known = [v for members in namespaces().values() for v in members.values()]
    hidden = {"jaxerm._core.module", "jaxerm._core.result"}  # The preface covers these.
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        elsewhere = base in known or base.__module__ in hidden
        elsewhere = base is not cls and (elsewhere or not base.__module__.startswith("jaxerm"))
        for name in dir(base) if elsewhere else ():
            found[name] = None
        for name, value in vars(base).items():
            if isinstance(value, property | classmethod | staticmethod) or _is_ours(value):
                found.setdefault(name, getattr(cls, name))
    return {k: v for k, v in found.items() if v is not None and not k.startswith("_")}


def _is_ours(value: Any) -> bool:
    function = inspect.unwrap(value) if callable(value) else None
    return inspect.isfunction(function) and function.__module__.startswith("jaxerm")


def _signature(value: Any) -> str:
    """Write the parameters without annotations, and a function given as a default by its name."""
    if isinstance(value, property):
        return ""
    if inspect.isclass(value) and not dataclasses.is_dataclass(value):
        if not _is_ours(value.__init__):
            return ""
        value = value.__init__
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.default is not parameter.empty and callable(parameter.default):
            parameter = parameter.replace(default=_Named(parameter.default.__name__))
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters))


class _Named(str):
    __repr__ = str.__str__


def _markdown(text: str) -> Iterator[str]:
    for paragraph in text.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title.endswith(":") and re.match(r"    [\w, ]+: ", body):
            yield title
            yield re.sub(r"(?m)^([\w*, ]+?): ", r"- `\1`: ", textwrap.dedent(body))
        elif paragraph.startswith("    "):
            yield paragraph
        else:  # A star or a bracket outside code is mathematics, not markup.
            yield re.sub(r"`[^`]*`|([*\[])", lambda m: f"\\{m[1]}" if m[1] else m[0], paragraph)


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if isinstance(value, dict):
        yield f"A dict with the keys {', '.join(f'`{key}`' for key in value)}."
        return
    if not callable(value):
        yield f"The constant `{value!r}`."
        return
    if signature := _signature(value):
        yield f"`{name.rpartition('.')[2]}{signature}`"
    yield from _markdown(docstring(value))
    if isinstance(value, enum.EnumMeta):
        yield ", ".join(f"`{member.name}` = {member.value}" for member in value)
    elif inspect.isclass(value):
        for member, method in methods(value).items():
            yield from _markdown(f"`.{member}{_signature(method)}`: {docstring(method)}")


def render() -> str:
    """Return the text of the page."""
    modules = namespaces()
    blocks = [_PREFACE, " · ".join(f"[`{m}`](#{m.replace('.', '')})" for m in modules)]
    for module, members in modules.items():
        blocks.append(f"## {module}")
        blocks += _markdown(docstring(getattr(jaxerm, module[3:], jaxerm)))
        for name, value in members.items():
            blocks += _entry(f"{module}.{name}", value)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
