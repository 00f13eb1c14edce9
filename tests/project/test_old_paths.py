"""Pickles find jaxerm's classes by the paths that they had when the pickles were written."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import release

import jaxerm as je
from jaxerm._core.old_paths import HOMES

FORMATS = Path(__file__).parents[1] / "formats"
PACKAGE = Path(je.__file__).parent


@pytest.mark.parametrize("version", ["1", "2"])
def test_every_released_class_is_found(version):
    stored = pickle.loads((FORMATS / version / "pickles" / "classes.pickle").read_bytes())
    assert stored["public"].items() <= release.public_classes().items()
    assert {"NoPenalty", "Requirement"} <= stored["private"].keys()
    assert [kind.__name__ for kind in stored["private"].values()] == list(stored["private"])


def test_the_table_is_true_and_lists_every_public_class():
    for (module, name), home in HOMES.items():
        reference = f"c{module}\n{name}\n.".encode()  # The GLOBAL and STOP opcodes.
        assert pickle.loads(reference) is getattr(importlib.import_module(home), name)
    paths = {(kind.__module__, kind.__name__) for kind in release.public_classes().values()}
    unlisted = {path for path in paths - HOMES.keys() if "._" in path[0]}
    assert not unlisted, "Add these to PATHS in jaxerm/_core/old_paths.py."


def test_other_names_and_modules_are_still_missing():
    with pytest.raises(AttributeError, match="has no attribute 'Hinge'"):
        importlib.import_module("jaxerm._fitting.result").Hinge  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("jaxerm._fitting.never_released")


def test_pickles_open_after_the_classes_have_moved(tmp_path):
    """In a copy of the package, remove a module and a subpackage, and empty another module."""
    shutil.copytree(PACKAGE, tmp_path / "jaxerm", ignore=shutil.ignore_patterns("__pycache__"))
    emptied, subpackage = je.Fit.__module__, je.Study.__module__.rpartition(".")[0]
    for old in (emptied, je.losses.Hinge.__module__, subpackage):
        place, suffix = tmp_path / old.replace(".", "/"), ".py" * (old != subpackage)
        os.rename(f"{place}{suffix}", f"{place}_moved{suffix}")
        for path in tmp_path.rglob("*.py"):
            text = path.read_text(encoding="utf-8").replace(old, f"{old}_moved")
            if path == tmp_path / "jaxerm" / "__init__.py":
                short = old.removeprefix("jaxerm.")
                text = text.replace(f'"{short}"', f'"{short}_moved"')
            path.write_text(text, encoding="utf-8")
    (tmp_path / f"{emptied.replace('.', '/')}.py").touch()

    script = """
import pathlib, pickle, sys
stored = {p.stem: pickle.loads(p.read_bytes()) for p in map(pathlib.Path, sys.argv[1:])}
for found in stored["components"]["Hinge"], stored["fits"]["ridge"], stored["results"]["study"]:
    print(type(found).__module__)
"""
    files = [FORMATS / "2" / "pickles" / f"{n}.pickle" for n in ("results", "fits", "components")]
    command = [sys.executable, "-c", script, *files]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert ["_moved" in module for module in done.stdout.split()] == [True] * 3
