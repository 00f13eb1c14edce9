"""The programs of a GPU and a TPU, run and lowered on this machine; and how one is recognised."""

import dataclasses
import re
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Reference, sample
from sklearn.linear_model import Ridge

import jaxerm as je
from jaxerm._core import checks
from jaxerm._fitting.xla import engine
from jaxerm._runtime import fusion, machine
from jaxerm._runtime.machine import GPU, TPU, assume, machine_of

pytestmark = [pytest.mark.slow, pytest.mark.xla]

ACCELERATORS = pytest.mark.parametrize("profile", [GPU, TPU], ids=["gpu", "tpu"])
X, Y, _ = (a.astype("f4") for a in sample())
KEY = jax.random.key(0)
PROGRAMS = {
    "sweep": lambda X, y, t: (
        je.sweep(X, y, "logistic", je.L2Ball(t * jnp.ones(64, X.dtype)), intercept=True).theta
    ),
    "batch": lambda X, y, t: je.fit_batch(X[None], y[None], "hinge", je.L1L2Ball(t, t)).theta,
    "gradient steps": lambda X, y, t: (
        je.fit(X, y, "square", je.L1Penalty(t), solver=je.solvers.ProjectedGradient()).theta
    ),
    "wide": lambda X, y, t: je.fit(X[:3], y[:3], "logistic", je.L2Penalty(t)).theta,
    "cross-validation": lambda X, y, t: (
        je.cross_validate(KEY, X, y, "square", je.L1Penalty(t * jnp.ones(4, X.dtype))).loss
    ),
    "leave-one-out": lambda X, y, t: je.leave_one_out(X, y, "logistic", je.L2Penalty(t)),
    "rademacher": lambda X, y, t: je.rademacher(KEY, je.classes.Linear(je.L2Ball(t)), X).value,
}


@ACCELERATORS
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_lowering_for_accelerators(program, profile):
    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(40, 5), (40,), ()]]
    with jax.enable_x64(False), assume(profile):
        both = jax.jit(jax.value_and_grad(lambda *a: program(*a).sum(), (0, 2))).trace(*shapes)
        text = both.lower(lowering_platforms=("cuda" if profile is GPU else "tpu",)).as_text()
    assert "callback" not in text
    assert profile.float64 or "f64" not in text
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


def test_without_its_float64_stage_a_fit_stays_in_float32_with_x64_on():
    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(40, 5), (40,), ()]]

    def batch(X, y, t):
        return je.fit_batch(X[None], y[None], "hinge", je.L1L2Ball(t, t), float64=False).theta

    def sweep(X, y, t):
        radii = je.L2Ball(t * jnp.ones(64, X.dtype))
        return je.sweep(X, y, "logistic", radii, intercept=True, float64=False).theta

    for program in (sweep, batch):
        text = jax.jit(program).lower(*shapes).as_text()
        assert re.findall(r"tensor<[\dx]+xf64>", text) == []


@ACCELERATORS
def test_a_path_in_three_turns(profile):
    lams = np.random.default_rng(0).permutation(np.logspace(0, -4, 50, dtype="f4"))
    arguments = X, Y, "logistic", je.L2Penalty(lams)
    with assume(profile):
        assert "up to 50 at a time, started from a path" in je.explain(*arguments, intercept=True)
        path = je.sweep(*arguments, intercept=True).check()
    for k in (0, 17, lams.argmin()):
        Reference(X, Y, "logistic", je.L2Penalty(lams[k]), None, True).check(path.member(k), 1e-6)


@ACCELERATORS
def test_wide_members_with_kinks(profile):
    samples = [sample("hinge", 8, 20, seed) for seed in range(3)]
    designs, labels = (np.float32([s[part] for s in samples]) for part in (0, 1))
    arguments = designs, labels, "hinge", je.L2Penalty(0.1)
    with assume(profile):
        assert ("row space" in je.explain(*arguments)) == (profile is TPU)
        fits = je.fit_batch(*arguments).check()
    for k in range(3):
        Reference(designs[k], labels[k], *arguments[2:]).check(fits.member(k), 1e-6)


@ACCELERATORS
def test_folds_run_as_one_batch(profile):
    lams, y = np.logspace(1, -2, 4), sample("square")[1].astype("f4")
    with assume(profile):
        found = je.cross_validate(KEY, X, y, "square", je.L2Penalty(lams), folds=4, intercept=True)
    for f, k in np.ndindex(4, 4):
        out = np.asarray(found.fold) == f
        guesses = Ridge(30 * lams[k]).fit(X[~out], y[~out]).predict(X[out])
        assert found.fold_loss[f, k] == pytest.approx(np.mean((guesses - y[out]) ** 2) / 2, 2e-3)


@ACCELERATORS
def test_collinear_columns_and_a_derivative(profile):
    x = np.float32([1, 2, 3])

    def fit(y):
        return je.fit(np.c_[x, 2 * x], y, "square")

    with assume(profile):
        assert_allclose(fit(2 * x).theta, [0.4, 0.8], atol=1e-5)
        if not profile.float64:  # Nothing then tells these columns from nearly equal ones.
            with pytest.warns(je.ConvergenceWarning, match="collinear"):
                assert fit(np.float32([1, 0, 0])).gap > 0
            return
        slope = jax.grad(lambda y: fit(y).objective)(np.float32([1, 0, 0]))
    assert_allclose(slope, ([1, 0, 0] - x / 14) / 3, atol=1e-6)


def test_a_design_is_uploaded_once_and_checked_where_it_lies(monkeypatch):
    designs, one_stage = [], engine._one_stage

    def watched(stage, batch, task, *others):
        designs.append(task.data.X)
        return one_stage(stage, batch, task, *others)

    monkeypatch.setattr(engine, "_one_stage", watched)
    with assume(GPU):
        je.cross_validate(KEY, X, Y, "logistic", je.L2Penalty([1, 0.1]), progress=True)
    assert len(designs) == 6 and isinstance(designs[0], jax.Array)
    assert all(design is designs[0] for design in designs)

    monkeypatch.setattr(checks, "_is_on_accelerator", lambda value: isinstance(value, jax.Array))
    assert checks.finite("X", designs[0]).holds.shape == ()
    with pytest.raises(ValueError, match=r"X\[3, 1\] is nan"):
        je.risk(np.ones(5), designs[0].at[3, 1].set(np.nan), Y, "logistic")


def test_estimators_do_not_ask_a_tpu_for_float64():
    y = sample("square")[1]
    with assume(TPU):
        model = je.estimators.ERMRegressor().fit(np.float64(X), y)
    assert model.coef_.dtype == np.float32
    assert_allclose(model.coef_, Ridge().fit(X, y).coef_, atol=1e-4)


@pytest.mark.parametrize(
    ("statistics", "budget"), [({"bytes_limit": 60 * 10**9}, 80 * 10**9 // 3), (None, 2**33 // 3)]
)
def test_the_budget_is_a_third_of_the_card(statistics, budget, monkeypatch):
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: statistics)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    monkeypatch.setattr(jax, "device_count", lambda backend: 1)
    assert machine._detect.__wrapped__("gpu").budget(None) == budget


@pytest.mark.parametrize(
    ("capability", "is_slow"), [("9.0", False), ("gfx942", False), ("8.9", True), ("12.0", True)]
)
def test_a_consumer_card_is_known_by_its_compute_capability(capability, is_slow, monkeypatch):
    card = types.SimpleNamespace(platform="gpu", memory_stats=dict, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    monkeypatch.setattr(jax, "device_count", lambda backend: 1)
    assert machine._detect.__wrapped__("gpu").slow_float64 == is_slow


def test_the_machine_is_where_the_arrays_are(monkeypatch):
    cpu = jax.devices("cpu")[0]
    committed, loose = jax.device_put(X, cpu), jax.device_put(X)
    monkeypatch.setattr(jax, "default_backend", lambda: "another")
    monkeypatch.setattr(machine, "_detect", lambda platform: platform)
    assert (machine_of(committed), machine_of(loose, X)) == ("cpu", "another")
    with jax.default_device(cpu):
        assert machine_of(X) == "cpu"


@pytest.mark.parametrize(
    ("membership", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_limit_on_an_outer_control_group_counts(membership, limit, tmp_path):
    files = {"proc/self/cgroup": membership, f"sys/fs/cgroup/{limit}": "12345\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine._host_memory(tmp_path) == 12345


def test_one_file_asks_what_the_hardware_is():
    asks = re.compile(r"default_backend|default_device|memory_stats|cpu_count|sched_getaffinity")
    sources = Path(je.__file__).parent.rglob("*.py")
    assert [p.name for p in sources if asks.search(p.read_text(encoding="utf-8"))] == ["machine.py"]


def test_the_installed_compiler_sums_a_shared_factor_rightly():
    """jaxlib 0.10.2 does not, and so gave a prediction's gradient the wrong sign."""
    random = np.random.default_rng(0)
    shared, batched = (random.uniform(size=s).astype("f4") for s in ((1, 3, 16385), (6, 3, 16385)))
    found = jax.jit(lambda a, b: (a * b).sum(1))(shared, batched)
    np.testing.assert_allclose(found, (shared * batched).sum(1), rtol=1e-5)


def test_a_compiler_known_to_be_wrong_is_named(monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version_info__", (0, 10, 2))
    with pytest.raises(RuntimeError, match=r"jaxlib 0.10.2 compiles some sums wrongly"):
        machine._detect.__wrapped__("cpu")


@pytest.mark.parametrize("n", [1, 819, 2503])
def test_sums_in_blocks_count_each_row_once(n):
    X = np.random.default_rng(0).normal(size=(n, 40))

    def sums(X):
        rows = fusion.reduce_rows(lambda part: (part * part).sum(1), X)
        return rows, fusion.reduce_columns(jnp.add, jnp.square, X)

    with assume(dataclasses.replace(machine.CPU, stores_summands=True, cache=1)):
        (rows, columns), pull = jax.vjp(sums, X)
        largest = fusion.reduce_columns(jnp.maximum, jnp.multiply, X, X[:, :1])
    assert_allclose(rows, (X**2).sum(1))
    assert_allclose(columns, (X**2).sum(0))
    assert_allclose(largest, (X * X[:, :1]).max(0))
    assert_allclose(pull((np.ones(n), np.ones(40)))[0], 4 * X)
