"""Which algorithm runs when. Nothing here is compiled."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxerm as je
from jaxerm._designs import Summation
from jaxerm._fitting import Traits, read_call
from jaxerm._fitting.derivative_plan import derivative_plans
from jaxerm._fitting.plan import Path, plan
from jaxerm._runtime.machine import CPU, GPU, TPU

pytestmark = pytest.mark.xla
BIG_CPU = dataclasses.replace(CPU, memory=2**36)
RIDGE, RIDGES = je.L2Penalty(0.1), je.L2Penalty(np.logspace(0, -4, 256))
FREE = ["MinimumNorm", "Separation"]


def read(shape, loss, regularizer, dtype="f4", memory=2**34, **options):
    X, y = (np.broadcast_to(np.ones((), dtype), s) for s in (shape, shape[:-1]))
    batched = regularizer and any(jax.tree.leaves(regularizer.map_numbers(np.ndim)))
    call = "fit_batch" if X.ndim == 3 else "sweep" if batched else "fit"
    task, batch, *_ = read_call(call, X, y, loss, regularizer, memory=memory, **options)
    return Traits.of(task, batch), batch


def planned(*arguments, eager=True, machine=BIG_CPU, **options):
    traits, batch = read(*arguments, **options)
    return plan(traits._replace(eager=eager), batch, machine)


def names(stages):
    def name(stage):
        inner = "+".join(names(getattr(stage, "methods", ())))
        return f"{type(stage).__name__}({inner})" if inner else type(stage).__name__

    return [name(stage) for stage in stages]


def solvers(route):
    """List a route's solvers once each, and then what finishes the last."""
    own = [stage.solver for stage in route.stages if not stage.repeats]
    return names([*own, *route.stages[-1].finishers])


@pytest.mark.parametrize(
    ("arguments", "stages"),
    [
        (((500, 30), "logistic", RIDGE), ["DampedNewton", *FREE]),
        (((500, 30), "square", RIDGE), ["DampedNewton", "MinimumNorm"]),
        (((500, 30), "logistic", je.L2Ball(1.0)), ["InteriorPoint", *FREE]),
        (((500, 30), "hinge", RIDGE), ["InteriorPoint", "MinimumNorm"]),
        (((500, 30), "hinge", RIDGE, "f8"), ["Crossover(InteriorPoint)", "MinimumNorm"]),
        (((500, 30), "square", je.L1Penalty(0.1)), ["Crossover(InteriorPoint)", "MinimumNorm"]),
        (((10_000, 100), "hinge", RIDGE), ["AugmentedLagrangian", "InteriorPoint", "MinimumNorm"]),
        (((10_000, 100), "logistic", RIDGES), ["SharedGram", "DampedNewton", *FREE]),
        (((500, 30), "logistic", je.L2Penalty([1.0, 2.0, 3.0])), ["DampedNewton", *FREE]),
        (((500, 30), "square", je.L1Ball(np.ones(8))), ["Crossover(InteriorPoint)", "MinimumNorm"]),
        (((64, 200, 20), "logistic", RIDGE), ["DampedNewton", *FREE]),
    ],
)
def test_stages(arguments, stages):
    chosen = planned(*arguments)
    assert (solvers(chosen.route), chosen.first_stages) == (stages, 1)
    assert chosen.route.stages[0][1:3] == ((), None)  # The first program has no rare work.


@pytest.mark.parametrize(
    ("solver", "regularizer", "first"),
    [
        (je.solvers.Newton(), RIDGES, "DampedNewton"),
        (je.solvers.Spectral(), RIDGE, "SharedGram"),
        (je.solvers.ProjectedGradient(), RIDGES, "NoneType"),
        (je.solvers.Optax(optax.sgd(0.1)), RIDGE, "NoneType"),
    ],
)
def test_a_named_solver_goes_first(solver, regularizer, first):
    assert solvers(planned((500, 30), "logistic", regularizer, solver=solver).route)[0] == first


def test_stages_that_are_certain_or_cannot_wait_join_the_first_program():
    for regularizer, eager in [(None, True), (je.L2Penalty(0.0), False)]:
        (stage,) = planned((500, 30), "logistic", regularizer, eager=eager).route.stages
        assert names(stage.finishers) == FREE and stage.corrector
    inside_jit = planned((500, 30), "logistic", je.L2Ball(1.0), eager=False)
    assert solvers(inside_jit.route) == ["InteriorPoint"]


@pytest.mark.parametrize(
    ("regularizer", "options", "falls_back"),
    [
        (RIDGE, {}, True),
        (RIDGE, {"float64": False}, False),
        (RIDGE, {"machine": TPU}, False),
        (RIDGE, {"dtype": "f8"}, False),
        (RIDGE, {"memory": 200_000}, False),
        (RIDGE, {"eager": False}, False),
        (RIDGE, {"eager": False, "float64": True}, True),
        (None, {"eager": False}, True),
        (je.L1Penalty(0.1), {"eager": False}, True),
    ],
)
def test_when_there_is_a_fallback_on_float64(regularizer, options, falls_back):
    chosen = planned((500, 30), "logistic", regularizer, **options)
    assert (chosen.fallback is not None) == falls_back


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
    route = planned(shape, "logistic", regularizer).route
    assert (type(route.linear_solver).__name__, route.form.row_space) == (solver, row_space)


def test_an_accelerator_takes_everything_at_once():
    cpu, gpu = (planned((10_000, 100), "hinge", RIDGES, machine=m) for m in (BIG_CPU, GPU))
    assert (cpu.chunk, cpu.threads > 1, gpu.chunk >= 256, gpu.threads) == (1, True, True, 1)
    cpu, gpu = (planned((10_000, 100), "logistic", RIDGES, machine=m) for m in (BIG_CPU, GPU))
    assert (cpu.path, gpu.path) == (Path(32, 32), Path(32, 256))
    cpu, gpu = (planned((10**5, 10), "logistic", RIDGE, machine=m) for m in (BIG_CPU, GPU))
    assert (cpu.route.form.summation, gpu.route.form.summation) == (
        Summation.TREE,
        Summation.PRODUCT,
    )


@pytest.mark.parametrize("d", [5, 30, 100])
def test_two_thousand_numbers_of_rows_need_few_programs(d):
    traits, _ = read((1, d), "logistic", RIDGE)
    plans = {n: plan(traits._replace(n=n, eager=True), None, BIG_CPU) for n in range(100, 2001)}
    assert len(set(plans.values())) <= 7
    assert all(n <= chosen.rows < 2 * n for n, chosen in plans.items())


def test_padding_keeps_wide_data_wide_and_gives_way_to_size_and_budget():
    assert planned((40, 50), "square", RIDGE).rows == 49
    assert planned((10_000, 100), "square", RIDGE).rows == 10_000
    assert planned((300, 30), "square", RIDGE, eager=False).rows == 300
    rows = [planned((300, 30), "square", RIDGE, memory=memory).rows for memory in (40_000, 10**6)]
    assert rows == [300, 512]


def test_a_derivative_repeats_the_descent_only_if_the_fit_may_have_stopped_short():
    def descent(loss="logistic", **options):
        return derivative_plans(read((500, 30), loss, RIDGE, **options)[0], BIG_CPU)[0].descent

    assert descent() is None and descent(tol=1e-9) is None
    early = [descent(tol=0.1), descent(max_steps=3), descent(solver=je.solvers.ProjectedGradient())]
    assert names([*early, descent("hinge")]) == ["DampedNewton"] * 3 + ["InteriorPoint"]


@pytest.mark.parametrize(
    ("shape", "regularizer", "options", "expected"),
    [
        (
            (500, 30),
            je.L2Penalty(1, weights=np.ones(30)),
            {},
            ["to 512 rows", "stage 1        DampedNewton"],
        ),
        ((500, 30), RIDGES, {"intercept": True}, ["256 members on one design", "centred"]),
        ((500, 30), RIDGES, {"progress": True}, ["16 members on one design"]),
        ((9, 8, 30), je.L1Ball(1.0), {}, ["each with its own", "InteriorPoint", "Crossover"]),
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
