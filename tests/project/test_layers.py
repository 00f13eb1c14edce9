"""Imports point down the layers that docs/architecture.md lists, and heavy ones wait until used."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import jaxerm as je

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("\n## ")[1]
LAYERS = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"\n\| \w+ \| (`.*?) \|", SECTION)]
DEPTH = {module: depth for depth, layer in enumerate(LAYERS) for module in layer}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph():
    """Map each module of the package to what it imports: `jaxerm`'s own modules, or packages."""
    graph = {}
    for path in (ROOT / "jaxerm").rglob("*.py"):
        module = path.relative_to(ROOT / "jaxerm").parts[0].removesuffix(".py")
        if module.startswith("__"):
            continue
        graph.setdefault(module, set())
        for name in imported_names(path):
            package, _, rest = name.partition(".")
            inner = rest.partition(".")[0]
            own = package == "jaxerm" and inner and inner != "__version__"
            graph[module] |= {je._HOMES.get(inner, inner) if own else f"<{package}>"} - {module}
    return graph


GRAPH = import_graph()


def test_every_module_has_one_layer():
    assert sorted(module for layer in LAYERS for module in layer) == sorted(GRAPH)


def test_imports_point_down_and_form_no_cycle():
    edges = [(user, used) for user in GRAPH for used in GRAPH[user] if used in GRAPH]
    assert ("_fitting", "solvers") in edges
    assert [(user, used) for user, used in edges if DEPTH[used] < DEPTH[user]] == []
    graphlib.TopologicalSorter(GRAPH).prepare()


def test_only_the_edges_use_figures_scikit_learn_or_the_whole_package():
    users = {m for m, used in GRAPH.items() if used & {"<matplotlib>", "<sklearn>", "<jaxerm>"}}
    assert "cli" in users
    assert users <= set(LAYERS[0])


def test_fitting_loads_no_heavy_package():
    script = """
import sys, jaxerm as je
assert "jax" not in sys.modules
fit = je.fit([[1.0], [2.0]], [1.0, 2.0], "square", je.L2Penalty(0.1))
assert "1 of 1 converged" in repr(fit)
for name in set(je.__all__) - {"io", "plots", "estimators"}:
    getattr(je, name)
print(*{"matplotlib", "pandas", "sklearn", "tqdm"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == []
