"""What is compiled, and when; and that stages do not change an answer."""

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
from jaxerm._fitting.xla import engine
from jaxerm._runtime import compilation
from jaxerm._runtime.machine import assume, machine_of
from jaxerm.solvers import _interior_point

pytestmark = pytest.mark.xla
STAGES = ["_one_stage"]


@pytest.fixture(autouse=True)
def _nothing_compiled_yet(request):
    """A machine of its own makes each test's programs new, whatever ran before."""
    here = machine_of()
    with assume(dataclasses.replace(here, memory=here.memory - hash(request.node.name) % 10**6)):
        yield


def ridge(X, y, lam):
    return np.linalg.solve(X.T @ X + lam * len(y) * np.eye(X.shape[1]), X.T @ y)


def test_new_numbers_reuse_the_first_program_and_repeats_give_the_same_bits(compiled):
    X, y, _ = sample("square")
    first = je.fit(X, y, "square", je.L2Penalty(0.1))
    assert compiled() == STAGES
    for lam, tol in [(0.2, None), (np.float32(0.5), 1e-12), (1, None)]:
        assert_allclose(je.fit(X, y, "square", je.L2Penalty(lam), tol=tol).theta, ridge(X, y, lam))
    assert_array_equal(je.fit(X, y, "square", je.L2Penalty(0.1)).theta, first.theta)
    assert compiled() == []


def test_later_stages_are_compiled_on_need_and_take_only_those_in_need(compiled, monkeypatch):
    X, y, _ = sample()
    separable = np.c_[X, y]
    designs, labels = np.stack([np.c_[X, X[:, 0] ** 2]] * 7 + [separable]), np.stack([y] * 8)
    assert je.fit_batch(designs, labels, "logistic", je.L2Penalty(np.full(8, 0.1))).check()
    assert compiled() == STAGES

    taken, one_stage = [], engine._one_stage

    def watched(stage, batch, task, chosen, last):
        taken.append(None if chosen is None else sorted(set(chosen.tolist())))
        return one_stage(stage, batch, task, chosen, last)

    monkeypatch.setattr(engine, "_one_stage", watched)
    penalty = je.L2Penalty(np.array([0.1, 0.1, 0, 0.1, 0.1, 0.1, 0.1, 0]))
    with pytest.warns(je.ConvergenceWarning, match=r"1 of 8 members \(7\) had no minimiser"):
        fits = je.fit_batch(designs, labels, "logistic", penalty)
    assert (compiled(), taken) == (STAGES, [None, [2, 7]])
    Reference(designs[2], y, "logistic", None).check(fits.member(2), 1e-9)

    together = jax.jit(lambda penalty: je.fit_batch(designs, labels, "logistic", penalty))(penalty)
    assert_array_equal(together.status, fits.status)
    assert_allclose(together.theta[:7], fits.theta[:7], rtol=1e-9)


@pytest.mark.parametrize("call", ["cross_validate", "bootstrap", "excess_risk", "estimator"])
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
    }
    calls[call]()
    fits = [name for name in compiled() if name.endswith("_stage")]
    assert fits == STAGES * (2 if call == "cross_validate" else 1)  # That refits its best member.


@pytest.mark.parametrize(("loss", "penalty"), [("logistic", je.L1Penalty), ("hinge", je.L2Penalty)])
def test_a_gradient_traces_one_solver(loss, penalty, monkeypatch):
    X, y, _ = sample(loss, 37, 6)
    descents, step = [], _interior_point.step
    monkeypatch.setattr(_interior_point, "step", lambda *a: descents.append(1) or step(*a))
    jax.make_jaxpr(jax.grad(lambda X: je.fit(X, y, loss, penalty(0.1)).theta.sum()))(X.astype("f4"))
    assert descents == [1]


class Found(Exception):
    pass


@pytest.mark.parametrize(
    ("regularizer", "most", "routines"),
    [(je.L2Penalty(0.1), 1200, {"potrf", "trsm"}), (je.L2Penalty(np.ones(8)), 1020, {"syevd"})],
    ids=["fit", "sweep"],
)
def test_the_size_of_the_first_program(regularizer, most, routines, monkeypatch):
    """Compile time follows the number of operations. Raise a limit only with a benchmark."""

    def lower(*arguments):
        raise Found(one_stage._plain.lower(*arguments).as_text())

    one_stage = engine._one_stage
    monkeypatch.setattr(engine, "_one_stage", lower)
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
compilation._CROWDED = (work(3) + 1 - compilation._CODE._others) / limit
print(*[work(d) for d in (4, 5, 6, 7, 8)])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux limits memory maps.")
def test_compiled_code_is_released_before_the_memory_maps_run_out():
    assert compilation._CROWDED < 0.9
    done = subprocess.run([sys.executable, "-c", MANY_SHAPES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert min(np.diff([int(count) for count in done.stdout.split()])) < 0


def test_an_application_with_many_maps_of_its_own_keeps_its_compiled_code(monkeypatch):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text()) if sys.platform == "linux" else 0
    maps, cleared, code = [int(0.6 * limit)], [], compilation._CompiledCode()
    monkeypatch.setattr(compilation, "_memory_maps", lambda: maps[0])
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(maps[0]))
    for share in 0.6, 0.7, 0.85, 0.85, 0.86:  # Releasing our code at 0.85 frees nothing.
        maps[0] = int(share * limit)
        code.release_if_crowded()
    assert cleared == [int(0.85 * limit)] * (limit > 0)
