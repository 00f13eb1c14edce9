"""Results stored as JSON, with what is needed to trace them and to load them back."""

import dataclasses
import functools
import importlib.metadata
import json
import math
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxerm
from jaxerm._core.module import Module
from jaxerm.io._upgrade import with_complete_fits
from jaxerm.io._write import PathLike, write_atomically
from jaxerm.regularizers._groups import Groups

FORMAT_VERSION = 3
"""Each version adds classes, and fields with defaults, which an earlier reader would not know."""
_PACKAGES = ("jax", "jaxlib", "optax", "numpy", "scipy")


@dataclasses.dataclass(frozen=True)
class Record:
    """The content of a results file: what was saved, and where it came from."""

    results: Any
    seed: int | None
    settings: dict[str, Any]
    versions: dict[str, str]
    device: dict[str, Any]
    format_version: int = 1


_version_of = functools.cache(importlib.metadata.version)


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that the numbers depend on."""
    found = {name: _version_of(name) for name in _PACKAGES}
    return {"python": platform.python_version(), "jaxerm": jaxerm.__version__, **found}


def save(
    path: PathLike,
    results: Any,
    *,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Write results atomically as strict JSON, with the format version, versions and device.

    `results` is any nest of dicts, lists, tuples, numbers, text, arrays and jaxerm objects.
    Under `jax.distributed` only process 0 writes.

    >>> path = getfixture("tmp_path") / "ball.json"
    >>> je.io.save(path, {"ball": je.L2Ball(2.0)}, seed=0)
    >>> je.io.restore(path).results
    {'ball': L2Ball(radius=2.0)}
    """
    types: dict[str, str] = {}
    first = jax.devices()[0]
    document = {
        "format_version": FORMAT_VERSION,
        "seed": _encode(seed, "/seed", {}),
        "versions": versions(),
        "device": {
            "platform": first.platform,
            "kind": first.device_kind,
            "count": jax.device_count(),
            "processes": jax.process_count(),
        },
        "settings": _encode(settings or {}, "/settings", types),
        "results": _encode(results, "/results", types),
        "types": types,
    }
    write_atomically(path, (_lay_out(document) + "\n").encode())


def restore(path: PathLike) -> Record:
    """Load a file written by `save` or by the command line back into jaxerm objects.

    Arrays come back as NumPy arrays of their old dtype. Nothing in the file is run or imported.
    """
    try:
        document = json.loads(Path(path).read_bytes())
        version = document["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format version {version}, and this jaxerm reads versions 1 to "
                f"{FORMAT_VERSION}; upgrade jaxerm"
            )
        types = document.pop("types")
        fields = {key: _decode(value, f"/{key}", types) for key, value in document.items()}
        if version < 3:
            fields["results"] = with_complete_fits(fields["results"], fields["settings"])
        return Record(**fields)
    except KeyError as error:
        raise ValueError(f"{path} is not a jaxerm results file: it has no {error}.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as jaxerm results: {error}.") from None


def _inside(place: str, key: Any) -> str:
    """Extend a JSON pointer (RFC 6901)."""
    return f"{place}/{str(key).replace('~', '~0').replace('/', '~1')}"


def _encode(value: Any, place: str, types: dict[str, str]) -> Any:
    """Return plain JSON, noting in `types` each place where that loses the type."""
    value = value.labels if isinstance(value, Groups) else value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            types[place] = array.dtype.name
        return _encode(array.tolist(), place, {})
    if isinstance(value, float) and not math.isfinite(value):
        types[place] = "float"
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Module):
        types[place] = type(value).__name__
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(k): _encode(v, _inside(place, k), types) for k, v in value.items()}
    if isinstance(value, list | tuple):
        if isinstance(value, tuple):
            types[place] = "tuple"
        return [_encode(item, f"{place}/{i}", types) for i, item in enumerate(value)]
    raise TypeError(f"Cannot save the {type(value).__name__} at {place} as JSON.")


def _decode(value: Any, place: str, types: dict[str, str]) -> Any:
    kind = types.get(place)
    if isinstance(value, dict):
        fields = {k: _decode(v, _inside(place, k), types) for k, v in value.items()}
        return fields if kind is None else _class_named(kind)(**fields)
    if kind == "float":
        return float(value)
    if kind not in (None, "tuple"):
        return np.array(value, kind)
    if isinstance(value, list):
        items = [_decode(item, f"{place}/{i}", types) for i, item in enumerate(value)]
        return tuple(items) if kind else items
    return value


def _class_named(name: str) -> type:
    """Find a jaxerm class, or else a subclass that the user has already defined."""
    everything = set(dir(jaxerm)) - {"estimators", "plots"}
    for public in [name] if name in everything else everything:
        getattr(jaxerm, public)  # A class exists only once its module is loaded.
    matches = [kind for kind in _descendants(Module) if kind.__name__ == name]
    if not matches:
        raise ValueError(f"it holds a {name}; define or import that class first")
    return min(reversed(matches), key=lambda kind: not kind.__module__.startswith("jaxerm."))


def _descendants(kind: type[Module]) -> Iterator[type[Module]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _lay_out(value: Any, indent: str = "") -> str:
    """Write JSON with one line a key, where the standard indentation has one line a number."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value, allow_nan=False)
    lines = [f"{indent}  {json.dumps(k)}: {_lay_out(v, indent + '  ')}" for k, v in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
