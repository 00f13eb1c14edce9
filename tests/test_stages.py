"""What is compiled, and when; and that neither stages nor padding change an answer."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Reference, sample

import jaxerm as je
from jaxerm._fitting import driver
from jaxerm._runtime import compilation
from jaxerm._runtime.machine import assume, machine_of

pytestmark = pytest.mark.xla
STAGES = ["_some_stages"]


@pytest.fixture(autouse=True)
def _nothing_compiled_yet(request):
    """A machine of its own makes each test's programs new, whatever ran before."""
    here = machine_of()
    with assume(dataclasses.replace(here, memory=here.memory - hash(request.node.name) % 10**6)):
        yield


def ridge(X, y, lam):
    return np.linalg.solve(X.T @ X + lam * len(y) * np.eye(X.shape[1]), X.T @ y)


def test_new_numbers_and_nearby_sizes_reuse_the_first_program(compiled):
    X, y, _ = sample("square", n=64)
    je.fit(X[:40], y[:40], "square", je.L2Penalty(0.1))
    assert compiled() == STAGES
    for n, lam, tol in [(40, 0.2, None), (33, np.float32(0.5), 1e-12), (64, 1, None)]:
        fit = je.fit(X[:n], y[:n], "square", je.L2Penalty(lam), tol=tol)
        assert_allclose(fit.theta, ridge(X[:n], y[:n], lam))
    assert compiled() == []


def test_nearby_batch_sizes_share_a_program(compiled):
    X, y, _ = sample("square")
    for size in (5, 6, 8):
        lams = np.linspace(0.1, 1, size)
        path = je.sweep(X, y, "square", je.L2Penalty(lams))
        assert_allclose(path.theta, [ridge(X, y, lam) for lam in lams], atol=1e-7)
        assert isinstance(path.theta, jax.Array)
    assert compiled() == STAGES


def test_later_stages_are_compiled_on_need_and_take_only_those_in_need(compiled, monkeypatch):
    X, y, _ = sample()
    separable = np.c_[X, y]
    designs, labels = np.stack([np.c_[X, X[:, 0] ** 2]] * 7 + [separable]), np.stack([y] * 8)
    assert je.fit_batch(designs, labels, "logistic", je.L2Penalty(np.full(8, 0.1))).check()
    assert compiled() == STAGES

    taken, map_calls = [], driver.map_calls

    def watched(build, static, shared, items, threads):
        taken.append(sorted({int(index) for indices, _ in items for index in indices}))
        return map_calls(build, static, shared, items, threads)

    monkeypatch.setattr(driver, "map_calls", watched)
    penalty = je.L2Penalty(np.array([0.1, 0.1, 0, 0.1, 0.1, 0.1, 0.1, 0]))
    with pytest.warns(je.ConvergenceWarning, match=r"1 of 8 members \(7\) had no minimiser"):
        fits = je.fit_batch(designs, labels, "logistic", penalty)
    assert (compiled(), taken) == (STAGES, [[2, 7]])
    Reference(designs[2], y, "logistic", None).check(fits.member(2), 1e-9)

    together = jax.jit(lambda penalty: je.fit_batch(designs, labels, "logistic", penalty))(penalty)
    assert_array_equal(together.status, fits.status)
    assert_allclose(together.theta[:7], fits.theta[:7], rtol=1e-9)


@pytest.mark.parametrize(
    "call", ["cross_validate", "bootstrap", "excess_risk", "estimator", "grad"]
)
def test_other_calls_compile_only_a_first_stage(call, compiled):
    X, y, _ = sample()
    key, ridges = jax.random.key(0), je.L2Penalty(np.logspace(0, -2, 4))
    population = je.distributions.Empirical(X, y)
    calls = {
        "cross_validate": lambda: je.cross_validate(key, X, y, "logistic", ridges),
        "bootstrap": lambda: je.bootstrap(key, X, y, "logistic", je.L2Penalty(0.1), replicates=8),
        "excess_risk": lambda: je.excess_risk(
            key, population, "logistic", je.L2Penalty(0.1), [9, 20]
        ),
        "estimator": lambda: je.estimators.ERMClassifier().fit(X, np.arange(40) % 3),
        "grad": lambda: jax.grad(lambda t: je.fit(X, y, "logistic", je.L2Penalty(t)).objective)(
            0.1
        ),
    }
    calls[call]()
    fits = [name for name in compiled() if name.endswith("_stages")]
    assert fits == STAGES * (2 if call == "cross_validate" else 1)  # That refits its best member.


def test_a_small_job_is_optimised_once_it_repeats(compiled, monkeypatch):
    X, y, _ = sample("square", n=2000)
    lams = np.logspace(0, -2, 32)
    builds = []
    for _ in range(3):
        path = je.sweep(X, y, "square", je.L2Penalty(lams))
        assert_allclose(path.theta[-1], ridge(X, y, lams[-1]), atol=1e-7)
        builds.append(compiled().count(*STAGES))
    assert builds == ([1, 1, 0] if machine_of().slow_compiler else [1, 0, 0])
    monkeypatch.setenv("JAXERM_ALWAYS_OPTIMIZE", "1")
    first, second = (je.sweep(X[:, :3], y, "square", je.L2Penalty(lams)) for _ in range(2))
    assert compiled() == STAGES
    assert_array_equal(first.theta, second.theta)


class Found(Exception):
    pass


@pytest.mark.parametrize(
    ("regularizer", "most", "routines"),
    [(je.L2Penalty(0.1), 1150, {"potrf", "trsm"}), (je.L2Penalty(np.ones(8)), 930, {"syevd"})],
    ids=["fit", "sweep"],
)
def test_the_size_of_the_first_program(regularizer, most, routines, monkeypatch):
    """Compile time follows the number of operations. Raise a limit only with a benchmark."""

    def lower(arguments, quick_calls):
        raise Found(driver._some_stages.optimised.lower(*arguments).as_text())

    monkeypatch.setattr(driver._some_stages, "build_for", lower)
    X, y, _ = sample(n=500, d=30)
    call = je.sweep if np.ndim(regularizer.lam) else je.fit
    with pytest.raises(Found) as caught:
        call(X.astype("f4"), y, "logistic", regularizer, intercept=True)
    text = caught.value.args[0]
    assert 100 < len(re.findall(r"stablehlo\.(?!constant|broadcast|return)", text)) <= most
    if machine_of().platform == "cpu":
        assert set(re.findall(r"lapack_s(\w+?)_ffi", text)) == routines


MANY_SHAPES = """
import jax, numpy as np, jaxerm as je
from jaxerm._runtime import compilation

def maps():
    return len(open("/proc/self/maps").readlines())

def work(d):
    X = np.random.default_rng(d).normal(size=(40, d))
    fit = lambda X: je.fit(X, X[:, 0], "square", je.L2Penalty(1e-3))
    assert abs((jax.jit(fit) if d % 2 else fit)(X).theta[0] - 1) < 0.01
    return maps()

limit = int(open("/proc/sys/vm/max_map_count").read())
work(2)
compilation._CROWDED = (work(3) + 1) / limit
print(*[work(d) for d in (4, 5, 6, 7, 8)])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux limits memory maps.")
def test_compiled_code_is_released_before_the_memory_maps_run_out():
    assert compilation._CROWDED < 0.9
    done = subprocess.run([sys.executable, "-c", MANY_SHAPES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert min(np.diff([int(count) for count in done.stdout.split()])) < 0
