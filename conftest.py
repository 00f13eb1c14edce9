"""Settings shared by the tests and the docstring examples.

XLA's optimisation is off, to save time. With JAXERM_XLA_DEFAULTS=1 it compiles as for users.
"""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxerm
from jaxerm._runtime import compilation

os.environ["JAXERM_NO_CACHE"] = "1"  # Commands must not touch the real cache folder.
jax.config.update("jax_enable_x64", True)
# The problems are tiny, so tracing and compiling are nearly all of the suite's time.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
if not os.environ.get("JAXERM_XLA_DEFAULTS"):
    jax.config.update("jax_disable_most_optimizations", True)
    compilation.CPU_OPTIONS["xla_backend_optimization_level"] = 0
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer knows.
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, je=jaxerm)


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker
    if marker("both_engines") and not (marker("xla") or marker("default_engine")):
        engines = ["", pytest.param("xla", marks=pytest.mark.slow)]
        metafunc.parametrize("_engine", engines, ids=["default", "xla"], indirect=True)


@pytest.fixture(autouse=True)
def _engine(request, monkeypatch):
    """Choose the engine by a test's marks, so that neither engine hides a fault of the other."""
    marked = "xla" if request.node.get_closest_marker("xla") else ""
    monkeypatch.setenv("JAXERM_ENGINE", getattr(request, "param", marked))


@pytest.fixture
def products_only(monkeypatch):
    """Solve linear systems by conjugate gradients, as for huge data, and give the shape to use.

    No other test may use that shape, because JAX would reuse a trace made for another route.
    """
    monkeypatch.setattr("jaxerm._fitting.xla.layout.LARGEST_FACTOR", 8)
    monkeypatch.setenv("JAXERM_ENGINE", "xla")
    return 31, 29


@pytest.fixture
def compiled():
    """Give a function that lists the programs which XLA compiled since it was last called."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"].removeprefix("jit(").removesuffix(")"))

    def drain():
        found, names[:] = names[:], []
        return found

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield drain
    jax.monitoring.unregister_event_duration_listener(listen)
