"""Choosing between two forms of a function when a program is lowered.

The choice then follows where the program really runs. `lax.platform_dependent` would trace both
forms, and tracing the XLA engine takes seconds. Here only the CPU's form is traced, and each
transformation is applied to the other lazily.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxerm._runtime.chunks import split_marked

Flat = Callable[..., Sequence[Array]]

_choice = core.Primitive("on_cpu_or_else")
_choice.multiple_results = True


def on_cpu_or_else(
    on_cpu: Callable[..., Any], portable: Callable[..., Any], *arguments: Any
) -> Any:
    """Call `on_cpu` where a program is compiled for this process's CPU, and else `portable`.

    They must give the same types, and close over no traced value.
    """
    leaves, structure = jax.tree.flatten(arguments)
    jaxpr, results = jax.make_jaxpr(on_cpu, return_shape=True)(*arguments)

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(portable(*jax.tree.unflatten(structure, leaves)))

    found = _choice.bind(*leaves, jaxpr=jaxpr, portable=flat)
    return jax.tree.unflatten(jax.tree.structure(results), found)


@_choice.def_impl
def _run(*arguments: Array, jaxpr: core.ClosedJaxpr, portable: Flat) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*arguments)


@_choice.def_effectful_abstract_eval
def _types(*arguments: Any, jaxpr: core.ClosedJaxpr, portable: Flat) -> Any:
    return jaxpr.out_avals, jaxpr.effects


def _lower(context: Any, *arguments: Any, jaxpr: core.ClosedJaxpr, portable: Flat) -> Any:
    module = context.module_context
    is_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    function = core.jaxpr_as_fun(jaxpr) if is_here else portable
    return mlir.lower_fun(function, multiple_results=True)(context, *arguments)


def _batch(arguments: Any, axes: Any, jaxpr: core.ClosedJaxpr, portable: Flat) -> Any:
    forms = (jax.vmap(form, tuple(axes)) for form in (core.jaxpr_as_fun(jaxpr), portable))
    results = on_cpu_or_else(*forms, *arguments)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, jaxpr: core.ClosedJaxpr, portable: Flat) -> Any:
    """The CPU's tangents come from its residuals. The portable ones come from the arguments."""
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    is_float = [jnp.issubdtype(kind.dtype, jnp.floating) for kind in jaxpr.out_avals]

    def linearized(form: Flat, primals: list[Array]) -> Any:
        moved, merge = split_marked(primals, moving)

        def floats(moved: list[Array]) -> Any:
            results = form(*merge(moved))
            return split_marked(results, is_float)[0], results

        _, linear, results = jax.linearize(floats, moved, has_aux=True)
        return results, linear

    def with_blank_residuals(primals: list[Array]) -> Any:
        return linearized(portable, primals)[0], [jnp.zeros(a.shape, a.dtype) for a in kinds]

    results, linear = on_cpu_or_else(
        lambda primals: linearized(core.jaxpr_as_fun(jaxpr), primals),
        with_blank_residuals,
        list(primals),
    )
    kinds = list(map(jax.typeof, jax.tree.leaves(linear)))
    found = on_cpu_or_else(
        lambda _, linear, given: linear(given),
        lambda primals, _, given: linearized(portable, primals)[1](given),
        list(primals),
        linear,
        [tangent for tangent, moves in zip(tangents, moving, strict=True) if moves],
    )[::-1]
    zeros = (ad.Zero(kind.to_tangent_aval()) for kind in jaxpr.out_avals)
    return results, [
        found.pop() if flag else zero for flag, zero in zip(is_float, zeros, strict=True)
    ]


def _transpose(cotangents: Any, *arguments: Any, jaxpr: core.ClosedJaxpr, portable: Flat) -> Any:
    forms = core.jaxpr_as_fun(jaxpr), portable
    return transposed(
        lambda turn, *given: on_cpu_or_else(*map(turn, forms), *given), cotangents, arguments, jaxpr
    )


def transposed(
    call: Callable[..., Any], cotangents: Any, arguments: Any, jaxpr: core.ClosedJaxpr
) -> Any:
    """Apply the transposition rule of a primitive that wraps a function with these types.

    `call(turn, *given)` must wrap `turn(function)` likewise, and call it on what is given.
    """
    linear = [ad.is_undefined_primal(argument) for argument in arguments]
    types = [kind for kind, is_linear in zip(jaxpr.in_avals, linear, strict=True) if is_linear]

    def turn(function: Flat) -> Callable[..., Any]:
        def turned(known: list[Array], cotangents: list[Array]) -> Any:
            def apply(*unknown: Array) -> list[Array]:
                supplies = iter(known), iter(unknown)
                return list(function(*(next(supplies[flag]) for flag in linear)))

            return jax.linear_transpose(apply, *types)(cotangents)

        return turned

    known = [a for a, is_linear in zip(arguments, linear, strict=True) if not is_linear]
    found = iter(call(turn, known, list(map(ad.instantiate_zeros, cotangents))))
    return [next(found) if is_linear else None for is_linear in linear]


mlir.register_lowering(_choice, _lower)
batching.primitive_batchers[_choice] = _batch
ad.primitive_jvps[_choice] = _jvp
ad.primitive_transposes[_choice] = _transpose
