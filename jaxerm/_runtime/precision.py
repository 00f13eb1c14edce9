"""Computing in float64 inside a program that was traced without it.

`jax.enable_x64` is not enough. JAX goes over a traced function again to batch, differentiate and
lower it, outside that context, and would then cut its products to float32. So the function becomes
one primitive, each of whose rules enters the context again. No float64 value leaves it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxerm._core.checks import is_traced
from jaxerm._core.namespace import numpy_version
from jaxerm._runtime.chunks import split_marked
from jaxerm._runtime.platforms import transposed

_call = core.Primitive("with_float64")
_call.multiple_results = True
_convert = numpy_version(np.asarray)(lax.convert_element_type)


@numpy_version(lambda function, *arguments: function(*arguments))
def with_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that may use float64 within."""
    with jax.enable_x64(True):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves = jax.tree.leaves(arguments)
    traced, merge = split_marked(list(jaxpr.consts), list(map(is_traced, jaxpr.consts)))

    def closing_over(traced: list[Array], leaves: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, merge(traced), *leaves)

    flat = (
        with_float64(closing_over, traced, leaves) if traced else _call.bind(*leaves, jaxpr=jaxpr)
    )
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def cast_floats(tree: Any, dtype: Any) -> Any:
    """Convert the floating-point leaves."""
    return jax.tree.map(lambda a: _convert(a, dtype) if _is_float(a) else a, tree)


def packed(tree: Any) -> Any:
    """Write each float64 as two unsigned integers, in which form it can leave `with_float64`."""
    return jax.tree.map(
        lambda a: lax.bitcast_convert_type(a, jnp.uint32) if a.dtype == jnp.float64 else a, tree
    )


def unpacked(tree: Any) -> Any:
    """Undo `packed`, on a tree that had no unsigned integers of its own."""
    return jax.tree.map(
        lambda a: lax.bitcast_convert_type(a, jnp.float64) if a.dtype == jnp.uint32 else a, tree
    )


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)


@_call.def_impl
def _run(*arguments: Array, jaxpr: core.ClosedJaxpr) -> Any:
    return jax.jit(functools.partial(_call.bind, jaxpr=jaxpr))(*arguments)


@_call.def_effectful_abstract_eval
def _types(*arguments: Any, jaxpr: core.ClosedJaxpr) -> Any:
    return jaxpr.out_avals, jaxpr.effects


def _lower(context: Any, *arguments: Any, jaxpr: core.ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr), multiple_results=True)(context, *arguments)


def _batch(arguments: Sequence[Array], axes: Sequence[Any], jaxpr: core.ClosedJaxpr) -> Any:
    results = with_float64(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes)), *arguments)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], jaxpr: core.ClosedJaxpr) -> Any:
    """Leave the tangents to a second call, which keeps nothing from the first but its arguments."""
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def linear(primals: list[Array], tangents: list[Array]) -> list[Array]:
        moved, merge = split_marked(primals, moving)

        def floats(moved: list[Array]) -> list[Array]:
            return list(filter(_is_float, core.jaxpr_as_fun(jaxpr)(*merge(moved))))

        return jax.linearize(floats, moved)[1](tangents)

    results = _call.bind(*primals, jaxpr=jaxpr)
    given = [tangent for tangent, moves in zip(tangents, moving, strict=True) if moves]
    found = iter(with_float64(linear, list(primals), given))
    return results, [
        next(found) if _is_float(a) else ad.Zero(jax.typeof(a).to_tangent_aval()) for a in results
    ]


def _transpose(cotangents: Sequence[Any], *arguments: Any, jaxpr: core.ClosedJaxpr) -> Any:
    def call(turn: Callable[..., Any], *given: Any) -> Any:
        return with_float64(turn(core.jaxpr_as_fun(jaxpr)), *given)

    return transposed(call, cotangents, arguments, jaxpr)


mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
