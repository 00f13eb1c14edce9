"""Guards for derivatives of Monte Carlo estimates.

JAX differentiates a mean over random draws with the randomness held fixed. That pathwise
derivative estimates the derivative of the expectation only if each draw is continuous in the
parameter. A label drawn as `uniform < p` is not: its pathwise derivative in p is always 0.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

_STEPS = {"floor", "ceil", "round", "sign", "rem", "atan2"}
"""The primitives from floats to floats that are discontinuous."""
_CALLS = {"jit", "closed_call", "checkpoint", "remat2"}
_OWN_RULES = {"custom_jvp_call", "custom_vjp_call"}
"""Their authors vouch for their derivatives."""


class _Dependence(NamedTuple):
    """What a value depends on. Parameters are numbered by their place among a jaxpr's constants."""

    random: bool = False
    parameters: frozenset[int] = frozenset()
    jumps: frozenset[int] = frozenset()
    """The parameters in which it is discontinuous, at places that vary from draw to draw."""


def refuse_derivative_through_jumps(draw: Callable[[Array], Any], name: str, remedy: str) -> None:
    """Raise on differentiation in a number that `draw(key)` closes over and is discontinuous in.

    Derivatives in its other numbers are left alone, as are `jit` and `vmap`.
    """
    if not _is_transformed():
        return
    with jax.ensure_compile_time_eval():
        key = jax.random.key(0)
    try:
        traced, shows_randomness = jax.make_jaxpr(lambda key: draw(key))(key), True
    except (TypeError, ValueError):  # NumPy code needs a concrete key.
        folded = jax.ensure_compile_time_eval()(lambda _: draw(key))
        traced, shows_randomness = jax.make_jaxpr(folded)(key), False
    constants = [
        _Dependence(not shows_randomness, frozenset({i})) for i in range(len(traced.consts))
    ]
    message = (
        f"The draws of {name} are discontinuous in a number that is being differentiated, as a "
        "class label is in its probability. The derivative at fixed draws would miss that effect. "
        f"{remedy}"
    )
    for i in _union(_propagate(traced.jaxpr, constants, [_Dependence(random=True)])).jumps:
        if isinstance(constant := traced.consts[i], jax.core.Tracer) and _is_float(constant):
            _without_derivative(message, constant)


def _is_transformed() -> bool:
    """Tell whether any JAX transformation is under way."""
    state = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return state != core.get_opaque_trace_state()


def _propagate(
    jaxpr: core.Jaxpr, constants: Sequence[_Dependence], inputs: Sequence[_Dependence]
) -> list[_Dependence]:
    """Find what each output of a jaxpr depends on."""
    known = dict(zip(jaxpr.constvars, constants, strict=False))
    known |= dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[_Dependence]:
        return [
            _Dependence() if isinstance(atom, core.Literal) else known.get(atom, _Dependence())
            for atom in atoms
        ]

    for equation in jaxpr.eqns:
        known |= zip(equation.outvars, _outputs(equation, read(equation.invars)), strict=True)
    return read(jaxpr.outvars)


def _outputs(equation: core.JaxprEqn, inputs: list[_Dependence]) -> list[_Dependence]:
    name, joint = equation.primitive.name, _union(inputs)
    bodies = list(core.jaxprs_in_params(equation.params))
    if name in _CALLS:
        return _propagate(bodies[0], [], inputs)
    if bodies and name not in _OWN_RULES:  # In a loop or a branch, any input may reach any place.
        inner = [out for b in bodies for out in _propagate(b, [], [joint] * len(b.invars))]
        return [_union([joint, *inner])] * len(equation.outvars)
    floats = _union([x for x, v in zip(inputs, equation.invars, strict=True) if _is_float(v.aval)])
    # A jump that involves no randomness is at one value of the parameter, and is the law's own.
    jumps = joint.jumps | floats.parameters if joint.random else joint.jumps
    stepped = _Dependence(joint.random, jumps=jumps)
    continuous = [_is_float(v.aval) and name not in _STEPS for v in equation.outvars]
    return [joint if is_continuous else stepped for is_continuous in continuous]


def _union(parts: Sequence[_Dependence]) -> _Dependence:
    return _Dependence(
        any(part.random for part in parts),
        frozenset().union(*(part.parameters for part in parts)),
        frozenset().union(*(part.jumps for part in parts)),
    )


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(message: str, value: Array) -> Array:
    return value


@_without_derivative.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(message)
