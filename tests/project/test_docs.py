"""The manual's examples run, its links resolve, and its lists leave nothing out."""

import importlib.util
import inspect
import re
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))


def examples(page):
    """Yield each Python block, padded so that a traceback gives its line in the page."""
    for block in re.finditer(r"(?ms)^```python\n(.*?)^```", TEXT[page]):
        yield "\n" * TEXT[page].count("\n", 0, block.start(1)) + block[1]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", TEXT[page])


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose(page)))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    with jax.enable_x64(False):  # As a reader has it.
        for source in examples(page):
            if "import torch" not in source or importlib.util.find_spec("torch"):
                exec(compile(source, page, "exec", dont_inherit=True), namespace)
    plt.close("all")


def test_links_resolve():
    found = [(page, link) for page in PAGES for link in links(page) if "://" not in link]
    broken = []
    for page, link in found:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert found
    assert broken == []


def test_the_scripts_and_tests_that_are_named_exist():
    manual = "".join(TEXT.values())
    named = re.findall(r"(?<![\w/])(?:scripts|tests|experiments|\.ci)/[\w.-]*\w", manual)
    assert "scripts/run" in named
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\|[^|]*\| \[.*?\]\((docs/.*?)\)", TEXT[README])
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_api_reference_is_current():
    current = TEXT[REFERENCE["PAGE"]] == REFERENCE["render"]()
    assert current, "docs/api.md is stale: run scripts/api_reference.py"


def test_every_public_name_has_a_docstring():
    public = {}
    for module, members in REFERENCE["namespaces"]().items():
        for name, value in members.items():
            if callable(value):
                public[f"{module}.{name}"] = value
            if inspect.isclass(value):
                methods = REFERENCE["methods"](value)
                public |= {f"{module}.{name}.{key}": method for key, method in methods.items()}
    assert {"je.fit", "je.Fit.converged", "je.losses.Loss.lipschitz"} <= set(public)
    assert [name for name, value in public.items() if not REFERENCE["docstring"](value)] == []
