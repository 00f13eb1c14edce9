"""Which algorithm runs when. Nothing here is compiled."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxerm as je
from jaxerm._designs import Summation
from jaxerm._fitting import Traits, read_call
from jaxerm._fitting.xla.derivative_plan import derivative_plans
from jaxerm._fitting.xla.plan import plan
from jaxerm._runtime.machine import CPU, GPU, TPU

pytestmark = pytest.mark.xla
BIG_CPU = dataclasses.replace(CPU, memory=2**36)
RIDGE, RIDGES = je.L2Penalty(0.1), je.L2Penalty(np.logspace(0, -4, 256))


def read(shape, loss, regularizer, dtype="f4", memory=2**34, **options):
    X, y = (np.broadcast_to(np.ones((), dtype), s) for s in (shape, shape[:-1]))
    batched = regularizer and any(jax.tree.leaves(regularizer.map_numbers(np.ndim)))
    call = "fit_batch" if X.ndim == 3 else "sweep" if batched else "fit"
    task, batch, *_ = read_call(call, X, y, loss, regularizer, memory=memory, **options)
    return Traits.of(task, batch), batch


def planned(*arguments, machine=BIG_CPU, **options):
    return plan(*read(*arguments, **options), machine)


def name(solver):
    inner = f"({name(solver.inner)})" if hasattr(solver, "inner") else ""
    return type(solver).__name__ + inner


@pytest.mark.parametrize(
    ("arguments", "first", "last"),
    [
        (((500, 30), "logistic", RIDGE), "Newton", "Newton"),
        (((500, 30), "hinge", je.L1Ball(np.ones(8))), "Newton", "Newton"),
        (((64, 200, 20), "logistic", RIDGE), "Newton", "Newton"),
        (((10_000, 100), "hinge", RIDGE), "SemismoothNewton", "Newton"),
        (((10_000, 100), "logistic", RIDGES), "Spectral", "Newton"),
        (((5000, 5000), "logistic", RIDGE), "NonlinearCG", "Newton"),
        (((5000, 5000), "hinge", RIDGE), "Multipliers(NonlinearCG)", "Newton"),
        (
            ((100, 5000), "square", je.L1Penalty(0.1)),
            "WorkingSet(PlainGradient)",
            "WorkingSet(Newton)",
        ),
    ],
)
def test_a_quick_stage_comes_before_a_thorough_one(arguments, first, last):
    found = [(name(s.solver), s.widened, s.checks is None) for s in planned(*arguments).stages]
    assert found == [(first, False, True), (last, True, False)]


@pytest.mark.parametrize(
    ("solver", "shape", "loss", "regularizer", "first"),
    [
        (je.solvers.Newton(), (500, 30), "logistic", RIDGES, "Newton"),
        (je.solvers.Newton(), (10_000, 100), "hinge", RIDGE, "Newton"),
        (je.solvers.Spectral(), (500, 30), "logistic", RIDGE, "Spectral"),
        (je.solvers.ProjectedGradient(), (500, 30), "logistic", RIDGES, "NoneType"),
        (je.solvers.Optax(optax.sgd(0.1)), (500, 30), "logistic", RIDGE, "NoneType"),
    ],
)
def test_a_named_solver_goes_first(solver, shape, loss, regularizer, first):
    assert name(planned(shape, loss, regularizer, solver=solver).stages[0].solver) == first


def test_a_first_stage_is_left_out_where_it_saves_nothing():
    (stage,) = planned((500, 30), "logistic", None).stages
    assert stage.checks.minimises_norm and stage.checks.seeks_separation and stage.checks.corrector
    assert not planned((500, 30), "logistic", RIDGE).stages[-1].checks.seeks_separation
    calls = [((500, 30), "f4"), ((10_000, 100), "f4"), ((10_000, 100), "f8")]
    assert [planned(s, "logistic", RIDGE, dtype).needed_from for s, dtype in calls] == [1, 0, 1]


@pytest.mark.parametrize(
    ("options", "widened"),
    [
        ({}, True),
        ({"float64": False}, False),
        ({"machine": TPU}, False),
        ({"dtype": "f8"}, False),
        ({"memory": 200_000}, False),
    ],
)
def test_when_the_last_stage_turns_to_float64(options, widened):
    assert planned((500, 30), "logistic", RIDGE, **options).stages[-1].widened == widened


@pytest.mark.parametrize(
    ("arguments", "options", "narrowed"),
    [
        (((10**6, 200), "logistic", RIDGE), {}, True),
        (((10**5, 500, 20), "hinge", je.L2Ball(1.0)), {}, True),
        (((10**4, 200), "logistic", RIDGE), {}, False),
        (((10**6, 200), "square", RIDGE), {}, False),
        (((10**6, 200), "logistic", RIDGES), {}, False),
        (((10**6, 200), "logistic", RIDGE), {"init": np.zeros(200)}, False),
        (((10**6, 200), "logistic", RIDGE), {"max_steps": 5}, False),
        (((10**6, 200), "logistic", RIDGE), {"memory": 3 * 10**9}, False),
    ],
)
def test_when_float32_finds_the_start_of_a_float64_fit(arguments, options, narrowed):
    described = read(*arguments, "f8", **options)
    stages = plan(*described, dataclasses.replace(GPU, slow_float64=True)).stages
    assert [stage.narrowed for stage in stages] == [True] * narrowed + [False, False]
    assert not plan(*described, GPU).stages[0].narrowed


def test_the_precisions_that_a_derivative_tries():
    def widened(shape, loss, machine=BIG_CPU, **options):
        plans = derivative_plans(read(shape, loss, RIDGE, **options)[0], machine)
        return [attempt.widened for attempt in plans]

    assert widened((500, 30), "logistic") == widened((10_000, 100), "hinge") == [True]
    assert widened((10_000, 100), "logistic") == [False, True]
    assert widened((500, 30), "hinge", TPU) == widened((500, 30), "hinge", float64=False) == [False]


@pytest.mark.parametrize(
    ("shape", "regularizer", "solver", "row_space"),
    [
        ((5000, 4096), RIDGE, "Cholesky", False),
        ((50, 5000), RIDGE, "Cholesky", True),
        ((100, 5000), RIDGE, "Woodbury", False),
        ((100, 5000), None, "Cholesky", True),
        ((100, 5000), je.L1Penalty(0.1), "Woodbury", False),
        ((5000, 5000), RIDGE, "ConjugateGradients", False),
    ],
)
def test_linear_solvers(shape, regularizer, solver, row_space):
    stage = planned(shape, "logistic", regularizer).stages[0]
    assert (type(stage.linear_solver).__name__, stage.form.row_space) == (solver, row_space)


def test_an_accelerator_takes_everything_at_once():
    def first_stages(*arguments):
        return (planned(*arguments, machine=machine).stages[0] for machine in (BIG_CPU, GPU))

    cpu, gpu = first_stages((10_000, 100), "hinge", RIDGES)
    assert cpu.chunk < 4 and gpu.chunk >= 256
    assert [stage.anchors for stage in first_stages((10_000, 100), "logistic", RIDGES)] == [32, 256]
    summations = [stage.form.summation for stage in first_stages((10**5, 10), "logistic", RIDGE)]
    assert summations == [Summation.TREE, Summation.BY_PLATFORM]


def test_a_derivative_repeats_the_descent_only_if_the_fit_may_have_stopped_short():
    def descent(loss="logistic", regularizer=RIDGE, **options):
        traits = read((500, 30), loss, regularizer, **options)[0]
        return derivative_plans(traits, BIG_CPU)[0].descent

    assert descent() is descent(tol=1e-9) is descent(regularizer=je.L1Penalty(0.1)) is None
    early = [descent(tol=0.1), descent(max_steps=3), descent(solver=je.solvers.ProjectedGradient())]
    assert [*early, descent("hinge")] == [je.solvers.Newton()] * 4


@pytest.mark.parametrize(
    ("shape", "regularizer", "options", "expected"),
    [
        (
            (500, 30),
            je.L2Penalty(1, weights=np.ones(30)),
            {},
            ["stage 1        Newton", "float64"],
        ),
        ((500, 30), RIDGES, {"intercept": True}, ["256 members on one design", "centred"]),
        ((500, 30), RIDGES, {"progress": True}, ["16 members on one design"]),
        ((9, 8, 30), je.L1Ball(1.0), {}, ["each with its own", "stage 2        Newton"]),
        ((500, 30), None, {"solver": je.solvers.Optax(optax.sgd(0.1))}, ["stage 1        Optax"]),
    ],
)
def test_explain_prints_the_plan(shape, regularizer, options, expected, capsys, compiled):
    text = je.explain(np.ones(shape), np.ones(shape[:-1]), "logistic", regularizer, **options)
    assert capsys.readouterr().out == f"{text}\n"
    assert [words for words in expected if words not in text] == []
    assert compiled() == []


def test_explain_refuses_what_the_call_would():
    with pytest.raises(ValueError, match=r"needs .* of working memory"):
        je.explain(np.ones((500, 30)), np.ones(500), "logistic", memory=100)
    with pytest.raises(TypeError, match=r"option of explain\(\)\. Did you mean 'intercept'"):
        je.explain(np.ones((500, 30)), np.ones(500), "logistic", intercep=True)
