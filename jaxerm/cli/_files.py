"""Which files a run wrote, and which it read. The second kind is never replaced or deleted."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxerm import io

_PNG = (b"\x89PNG",)
_STARTS = {
    "results.json": (b'{\n  "format_version"',),
    "table.csv": (b"proposition,n,", b"lam,cv_loss,", b"certificate,rows,"),
    "coefficients.csv": (b"feature,coefficient", b"feature,class,coefficient"),
    **{f"{command}.png": _PNG for command in ("study", "sweep", "certify")},
}
"""How each file of a run starts, in every format version."""
_PARTS = "part-proposition-*.json"


def outputs_of(command: str) -> list[str]:
    """Name the files that a command writes when it finishes."""
    tables = ["table.csv"] if command == "study" else ["table.csv", "coefficients.csv"]
    return ["results.json", f"{command}.png", *tables]


def parts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"parts/{_PARTS}"))


def drafts_in(folder: Path) -> list[Path]:
    """List the temporary files that a killed run was writing."""
    patterns = [*(f".{name}" for name in _STARTS), f"parts/.{_PARTS}"]
    return [draft for pattern in patterns for draft in folder.glob(f"{pattern}.[0-9]*.tmp")]


def is_output(path: Path) -> bool:
    """Tell whether a file starts as a command's output of that name does, even if cut short."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        found = file.read(64)
    starts = _STARTS.get(path.name, ())
    return any(found.startswith(start) or start.startswith(found) for start in starts)


def inputs_of(args: argparse.Namespace) -> list[str]:
    """Return the absolute paths of DATA and of any test file."""
    names = [args.data, getattr(args, "test", None)]
    return [os.path.realpath(os.path.expanduser(name)) for name in names if name]


def belonging_to(path: Path, record: io.Record) -> list[Path]:
    """List the files of the stored run at `path`, and the places where its data may be."""
    results: dict[str, Any] = record.results
    folder = path.resolve().parent
    own = [folder / name for name in outputs_of(record.settings["command"])]
    # The path as it was typed still finds the data if they have moved together with the run.
    typed = Path(results["data"]["source"]).expanduser()
    moved = [place / typed for place in (Path.cwd(), folder, *folder.parents)]
    return [path, *own, *map(Path, results.get("inputs", ())), *moved]


def is_among(path: Path, others: Iterable[str | Path]) -> bool:
    """Tell whether a file is one of the others, under any name or link."""
    return os.path.exists(path) and any(os.path.exists(o) and path.samefile(o) for o in others)
