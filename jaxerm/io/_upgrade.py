"""What runs that were stored in formats 1 and 2 lack, recovered from what they hold."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxerm._core.caller import warn
from jaxerm.io._cells import key
from jaxerm.io._options import Schema
from jaxerm.losses import BY_NAME

_UNNAMED = "(a value whose name format 1 lacks)"


def with_complete_fits(results: Any, settings: dict[str, Any]) -> Any:
    """Give each fit its `link` and `has_offset`, which those formats hold only in the settings."""
    if settings.get("command") not in ("sweep", "certify") or "data_digest" not in settings:
        return results
    link = BY_NAME[settings["loss"].partition(":")[0]].link
    fields = {"link": link, "has_offset": "exposure" in settings}
    if settings["command"] == "certify":
        return results | {"fit": results["fit"].replace(**fields)}
    validation = results["cross_validation"]
    return results | {
        "path": results["path"].replace(**fields),
        "cross_validation": validation.replace(fit=validation.fit.replace(**fields)),
    }


def schema_of(about: dict[str, Any], columns: Collection[str] = ()) -> Schema:
    """Return a run's schema. Format 1 has none, but its features are called "column=value".

    A feature that is among the `columns` of the new rows is a number, whatever its name.
    """
    if "schema" in about:
        return Schema(**about["schema"])
    features, levels = about["features"], dict[str, list[str]]()
    for feature in (feature for feature in features if "=" in feature and feature not in columns):
        name = next((c for c in columns if feature.startswith(f"{c}=")), feature.partition("=")[0])
        levels.setdefault(name, []).append(feature[len(name) + 1 :])
    levels = {name: [_UNNAMED] * (len(found) == 1) + found for name, found in levels.items()}
    names = [*Schema("", 0, levels, []).columns(features), about["label"]]
    width = max((int(name) for name in names if name.isdecimal()), default=0)
    may_be_matrix = all(map(str.isdecimal, features)) and not about["label"].isdecimal()
    return Schema(
        "" if may_be_matrix else "table", width, levels, [], base=int("0" not in features)
    )


def with_unnamed(levels: list[str], words: Collection[str], column: str) -> list[str]:
    """Take the one new word of a column of two values for the value that format 1 left unnamed."""
    new = {key(word): word for word in words if key(word) != key(levels[-1])}
    if levels[0] != _UNNAMED or len(new) != 1:
        return levels
    (word,) = new.values()
    warn(
        f"The run, stored in format 1, names only the value {levels[1]!r} of column {column!r}. "
        f"{word!r} is taken to be its other value."
    )
    return [word, levels[1]]


def untrained(results: dict[str, Any], schema: Schema) -> dict[str, list[str]]:
    """List the categories without training rows. Their features were constant.

    Formats 1 and 2 do not list them, but such a feature has the scale 1 and no coefficient.
    """
    if "untrained" in (about := results["data"]):
        return about["untrained"]
    moments = results.get("standardized", {"mean": 0, "scale": 1})  # Not in format 1's certify.
    sizes = np.abs(results["coefficients"]).reshape(len(about["features"]), -1).max(1)
    is_constant = (moments["scale"] == 1) & (sizes < 1e-12)
    return schema.absent(about["features"], np.where(is_constant, moments["mean"], np.nan))
