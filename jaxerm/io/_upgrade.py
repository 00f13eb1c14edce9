"""Completing the fits in runs that the commands stored in formats 1 and 2."""

from typing import Any

from jaxerm.losses import BY_NAME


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
