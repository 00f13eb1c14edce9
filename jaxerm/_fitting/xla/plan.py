"""The stages of a call, with their layouts and chunks. Planning is plain Python, and pure.

A plan has a quick first stage in the caller's precision, and a thorough last stage for the members
that the first leaves open. Where float64 is slow, a stage in float32 may come before both.
docs/architecture.md gives the reasons for each choice.
"""

import math
from typing import NamedTuple

from jaxerm._designs import Form
from jaxerm._fitting.task import Batch
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla import layout
from jaxerm._fitting.xla.first_solver import capacities, choose_first_solver, solver_without_terms
from jaxerm._problem.linear_solvers import LinearSolver
from jaxerm._runtime.machine import Machine
from jaxerm.solvers import Newton, Solver, Spectral
from jaxerm.solvers._nonlinear_cg import NonlinearCG
from jaxerm.solvers._semismooth_newton import SemismoothNewton
from jaxerm.solvers._working_set import WorkingSet

_FIRST_STEPS = 48
"""The most steps of a first stage by `Newton` or `Spectral`, so that some are left for the last."""
_SHORTEST_PATH, _FEWEST_ANCHORS, _MEMBERS_PER_ANCHOR = 48, 16, 8
_MOST_ANCHORS_IN_CACHE, _MOST_ANCHORS = 64, 1024
_BUSY_SCORES = 2**24
"""A batch with this many scores fills an accelerator."""
_CHUNK_BYTES = 2**23
"""A CPU divides the operations of a chunk this large among its cores."""
_SHARED_CHUNK = 128
"""The least chunk of members on one design: fewer make slow matrix products on a CPU."""
_WIDE_CHUNK = 8
"""The chunk on a CPU if each member has vectors, or a working set, as large as the cache."""
_LARGEST_HESSIAN = 2048
_SLOW_STEP = 2**34
"""So many multiplications take about 0.1 s in a consumer GPU's float64."""
_ADVICE = 4 / 3
"""A refusal advises this multiple of the memory needed, since copies may take a quarter of it."""
_LAST_STAGE_BYTES, _LAST_STAGE_BYTES_ON_CPU = 2**25, 2**23
"""Few members reach the last stage, so the scratch memory that `jit` reserves for it is small."""


class Checks(NamedTuple):
    """The rare work, which is slow to compile, and so is left to a last stage if possible.

    Attributes:
        minimises_norm: Whether to choose the shortest of several minimisers.
        seeks_separation: Whether to look for a direction along which the loss falls for ever.
        corrector: What projects the dual point on Xᵀs = 0, for features with little or no penalty.
    """

    minimises_norm: bool = False
    seeks_separation: bool = False
    corrector: LinearSolver | None = None


class Stage(NamedTuple):
    """One solver in one precision.

    Attributes:
        solver: None stands for the caller's own.
        form: How the design is stored.
        linear_solver: What solves Newton's systems.
        chunk: How many members a device takes at a time.
        validates: Whether the program must check values that were traced.
        own_designs: Whether each member prepares a design of its own.
        most_steps: A limit on its steps beside the caller's, if a later stage will need some.
        shares: Whether the solver prepares its work once for all members on a design.
        anchors: How many members of a path are solved first, to start the others from; or 0.
        widened: Whether float32 data are taken to float64.
        narrowed: Whether float64 data are rounded to float32. It then only finds a start.
        checks: None leaves them to the next stage.
    """

    solver: Solver | None
    form: Form
    linear_solver: LinearSolver
    chunk: int
    validates: bool
    own_designs: bool
    most_steps: int | None = None
    shares: bool = False
    anchors: int = 0
    widened: bool = False
    narrowed: bool = False
    checks: Checks | None = None


class Plan(NamedTuple):
    """How a call is solved.

    Attributes:
        stages: The first takes every member, and the next those that it leaves open.
        needed_from: The stages before this one save no arithmetic to speak of. They only put off
            compiling the rest, so a program that must hold the rest leaves them out.
    """

    stages: tuple[Stage, ...]
    needed_from: int = 0


def plan(traits: Traits, batch: Batch | None, machine: Machine) -> Plan:
    """Choose how to solve a call, or refuse it."""
    first, last = _first_stage(traits, batch, machine), _last_stage(traits, batch, machine)
    if not traits.planned:  # This may be the only stage, so it must run the checks itself.
        first = first._replace(checks=choose_checks(traits, first.form, first.linear_solver))
        return Plan((first, last) if last.widened else (first,))
    if first.solver == last.solver and traits.absent:  # Every member needs the checks.
        return Plan((last,))
    products = min(traits.n, traits.d) if first.solver == Newton() else 2
    step = (batch.size if batch else 1) * traits.entries * products
    if machine.slow_float64 and step >= _SLOW_STEP and _may_narrow(traits, first):
        narrow = _first_stage(traits._replace(itemsize=4, is_copy=True), batch, machine)
        assert narrow.most_steps is not None  # The next stage's limit counts these steps too.
        narrow = narrow._replace(narrowed=True, most_steps=narrow.most_steps // 2)
        return Plan((narrow, first._replace(anchors=0), last))
    is_needed = first.solver != last.solver or (last.widened and step >= layout.COSTLY_HESSIAN)
    return Plan((first, last), 0 if is_needed else 1)


def _may_narrow(traits: Traits, first: Stage) -> bool:
    """Tell whether a float32 copy fits, and would save steps.

    A start saves `Spectral` no steps, and a quadratic loss costs one Gram matrix from any start.
    """
    is_cold = traits.exhaustive and not traits.warm
    saves = is_cold and first.solver != Spectral() and not traits.quadratic
    return saves and traits.itemsize == 8 and 2 * traits.itemsize * traits.entries <= traits.memory


def _own_designs(traits: Traits, batch: Batch | None) -> bool:
    return batch is not None and traits.own_designs(batch)


def _sharers(traits: Traits, batch: Batch | None) -> int:
    return 1 if batch is None or traits.own_designs(batch) else batch.size


def _layout(traits: Traits, batch: Batch | None, machine: Machine) -> tuple[Form, LinearSolver]:
    sharers, own_designs = _sharers(traits, batch), _own_designs(traits, batch)
    # An accelerator calls a QR for each design, which pays only where θ must be the shortest.
    reduces = traits.planned and (machine.batched_qr or not own_designs or traits.absent)
    if traits.restrained and not (traits.warm or traits.solver) and sharers == 1:
        # A QR of a large design costs as much as hundreds of products.
        reduces &= traits.is_copy or traits.n**2 * traits.d < layout.COSTLY_HESSIAN
    # A few products do not repay a transposed copy of X, but a batch of them on one design does.
    # Even one pass does if the batch's scores, which would be transposed twice, outweigh X.
    few_products = traits.planned and (
        sharers == 1 or (traits.quadratic and 2 * sharers < traits.d)
    )
    row_space = reduces and layout.is_wide(traits)
    form = layout.choose_form(traits, machine, row_space=row_space, few_products=few_products)
    return form, layout.choose_linear_solver(traits, layout.unknowns(traits, form))


def _chunk(traits: Traits, batch: Batch | None, form: Form, member: int, least: int = 1) -> int:
    """Return how many members to take at once, if each works in so many bytes beside its design."""
    design = layout.prepared_bytes(traits, form)
    if batch is None or traits.own_designs(batch):
        room, member = traits.memory, member + design + traits.itemsize * traits.entries
    else:
        room = traits.memory - design
    return form.machine.chunk_length(min(member, room), room, max(least, _CHUNK_BYTES // member))


def _first_stage(traits: Traits, batch: Batch | None, machine: Machine) -> Stage:
    form, linear_solver = _layout(traits, batch, machine)
    member = layout.newton_bytes(traits, form, linear_solver)
    machine.budget(traits.memory, layout.prepared_bytes(traits, form) + member, _ADVICE)
    sharers = _sharers(traits, batch)
    solver = choose_first_solver(traits, form, linear_solver, sharers)
    chunk = _chunk(traits, batch, form, member)
    stage = Stage(
        solver, form, linear_solver, chunk, not traits.checked, _own_designs(traits, batch)
    )
    if solver is not None and traits.planned:
        is_brief = isinstance(solver, Newton | Spectral)
        stage = stage._replace(most_steps=_FIRST_STEPS if is_brief else solver.default_steps)
    if (
        batch is None
        or sharers == 1
        or not traits.planned
        or solver in (Newton(), SemismoothNewton())
    ):
        return stage
    chunk = _chunk(traits, batch, form, layout.product_bytes(traits), _SHARED_CHUNK)
    is_gram = solver in (Spectral(), NonlinearCG())
    chunk = chunk if is_gram or machine.cache is None else min(chunk, _WIDE_CHUNK)
    # With a Gram matrix, one step solves a quadratic loss from anywhere.
    has_path = not (is_gram and traits.quadratic) and batch.size >= min(_SHORTEST_PATH, 3 * chunk)
    anchors = min(_anchors(traits, batch, machine), max(chunk, _WIDE_CHUNK)) if has_path else 0
    return stage._replace(chunk=chunk, shares=True, anchors=anchors)


def _anchors(traits: Traits, batch: Batch, machine: Machine) -> int:
    """Plan warm starts if the members differ in one scalar of the regularizer."""
    one_scalar = len(batch.varying) == 1 and batch.varies("data.regularizer") and traits.uniform
    if not one_scalar or traits.warm or not traits.smooth or batch.size < _FEWEST_ANCHORS:
        return 0
    anchors = max(batch.size // _MEMBERS_PER_ANCHOR, _FEWEST_ANCHORS)
    if machine.cache is not None:
        return min(anchors, _MOST_ANCHORS_IN_CACHE)
    return min(max(anchors, _BUSY_SCORES // traits.n), batch.size, _MOST_ANCHORS)


def _last_stage(traits: Traits, batch: Batch | None, machine: Machine) -> Stage:
    if traits.planned and not traits.restrained:  # A traced strength may turn out to be zero.
        traits = traits._replace(lacks_ridge=True)
    if may_widen(traits, machine):
        wide = traits.widened()
        form, linear_solver = _layout(wide, batch, machine)
        needed = layout.prepared_bytes(wide, form) + layout.newton_bytes(wide, form, linear_solver)
        traits = wide if needed <= traits.memory else traits
    form, linear_solver = _layout(traits, batch, machine)
    member = layout.newton_bytes(traits, form, linear_solver)
    chunk = _chunk(traits, batch, form, member)
    if not traits.absent and traits.planned:
        room = _LAST_STAGE_BYTES if machine.cache is None else _LAST_STAGE_BYTES_ON_CPU
        bytes_per_member = member + _own_designs(traits, batch) * traits.itemsize * traits.entries
        chunk = min(chunk, max(room // bytes_per_member, 1))
    solver, checks = last_solver(traits, linear_solver), choose_checks(traits, form, linear_solver)
    stage = Stage(
        solver, form, linear_solver, chunk, not traits.checked, _own_designs(traits, batch)
    )
    return stage._replace(widened=traits.is_copy, checks=checks)


def may_widen(traits: Traits, machine: Machine) -> bool:
    return traits.itemsize == 4 and machine.float64 and traits.float64 is not False


def last_solver(traits: Traits, linear_solver: LinearSolver) -> Solver | None:
    if not traits.planned:
        return solver_without_terms(traits)
    sizes = () if linear_solver.forms_gram or traits.solver else capacities(traits, 1)
    if not sizes:
        return Newton()
    return WorkingSet(Newton(), (min(sizes[-1], _LARGEST_HESSIAN // traits.outputs),))


def choose_checks(traits: Traits, form: Form, linear_solver: LinearSolver) -> Checks:
    ridge_may_vanish = traits.ridge and not form.row_space  # A weak one is lost in rounding.
    return Checks(
        (ridge_may_vanish or not traits.restrained)
        and linear_solver.forms_gram
        and traits.has_terms,
        traits.lacks_minimum and not traits.restrained,
        layout.choose_linear_solver(traits, traits.d + traits.intercept),
    )


def sweeps_at_once(traits: Traits, batch: Batch, machine: Machine) -> int:
    """Return how many reweightings of a sweep to fit as one batch, so as to fill the device."""
    if machine.cache is not None or traits.lacks_ridge:  # The sweeps could then share no design.
        return 1
    affordable = traits.memory // (2 * batch.size * layout.product_bytes(traits))
    return max(min(math.ceil(_BUSY_SCORES / (batch.size * traits.n)), affordable), 1)
