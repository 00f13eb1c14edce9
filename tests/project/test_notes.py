"""The tables of the theory pages name only what exists, and leave nothing out."""

import functools
import re
from pathlib import Path

import pytest

import jaxerm as je

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def test_every_name_and_script_in_the_table_of_the_notes_exists():
    names = re.findall(r"`je\.([\w.]+)`", page("notes"))
    scripts = re.findall(r"`(\w+\.py)`", page("notes"))
    assert names
    assert scripts
    for *path, last in (name.split(".") for name in names):
        owner = functools.reduce(getattr, path, je)
        assert hasattr(owner, last) or last in owner.__dataclass_fields__, (path, last)
    assert {path.name for path in (ROOT / "experiments").iterdir()} >= set(scripts)


def test_every_numbered_statement_has_a_row():
    numbers = {"Proposition": "12345", "Definition": "12", "Lemma": "14678", "Theorem": "15"}
    statements = {f"{kind} {number}" for kind in numbers for number in numbers[kind]}
    assert set(re.findall(r"[A-Z][a-z]+ \d", page("notes"))) >= statements | {"Example 1"}


@pytest.mark.parametrize(
    ("name", "module"),
    [("bounds", "bounds"), ("bounds", "calibration"), ("complexity", "classes")],
)
def test_each_page_covers_its_module(name, module):
    assert set(re.findall(r"[`.](\w+)", page(name))) >= set(getattr(je, module).__all__)
