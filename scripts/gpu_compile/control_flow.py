"""Measure how often a traced program's loops turn, and which of its branches it takes.

Each `while` and `cond` of a jaxpr is a site. It gets a scope of its own, such as `site7`, which XLA
keeps in the instruction's `op_name`; nothing else in the program changes. A copy with a callback
before each site, and in each of its bodies, runs on the CPU and counts. A GPU rounds differently,
so a loop there may turn once more or once less.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

Visits = Counter[tuple[int, int | None]]
"""How often each (site, branch) ran. A loop's body is branch 0, and None is the site itself."""

Probe = Callable[[int, int | None], list[JaxprEqn]]
"""Gives the equations to run on each visit to a (site, branch)."""

_HASTY = {"xla_backend_optimization_level": 0}
"""The copy runs once, so compiling it is most of its cost."""
if jax.__version_info__ < (0, 11):
    _HASTY["xla_cpu_use_fusion_emitters"] = False


def labelled(program: ClosedJaxpr) -> Callable[..., Any]:
    """Return the program as a function, with its sites named."""
    return jaxpr_as_fun(_Rewriter(lambda site, branch: []).within(program))


def count_visits(program: ClosedJaxpr, *arrays: Any) -> Visits:
    """Run the program on the CPU."""
    seen: list[tuple[int, int | None]] = []  # Callbacks run on several threads; `append` is atomic.

    def probe(site: int, branch: int | None) -> list[JaxprEqn]:
        note = functools.partial(seen.append, (site, branch))
        return jax.make_jaxpr(lambda: jax.debug.callback(note))().eqns

    counting = jax.jit(jaxpr_as_fun(_Rewriter(probe).within(program)))
    jax.block_until_ready(counting.lower(*arrays).compile(_HASTY)(*arrays))
    jax.effects_barrier()
    return Counter(seen)


class _Rewriter:
    """Numbers the sites in order. A function that is called twice has two sets of sites."""

    def __init__(self, probe: Probe):
        self.probe, self.sites = probe, itertools.count()

    def within(self, value: Any, first: list[JaxprEqn] | None = None) -> Any:
        """Rewrite any jaxprs in a value, after the equations `first`. Without sites, return it."""
        if isinstance(value, Jaxpr):
            eqns = [*(first or []), *(new for old in value.eqns for new in self.equation(old))]
            if _same(eqns, value.eqns):
                return value
            return value.replace(eqns=eqns, effects=value.effects | _probe_effects(eqns))
        if isinstance(value, ClosedJaxpr):
            jaxpr = self.within(value.jaxpr, first)
            return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
        if isinstance(value, tuple):
            items = [self.within(item) for item in value]
            return value if _same(items, value) else getattr(value, "_make", tuple)(items)
        return value

    def equation(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn.primitive.name not in ("while", "cond"):
            return [_with_params(eqn, {k: self.within(v) for k, v in eqn.params.items()})]
        site = next(self.sites)
        if eqn.primitive.name == "while":
            test = self.within(eqn.params["cond_jaxpr"])
            body = self.within(eqn.params["body_jaxpr"], self.probe(site, 0))
            params = {"cond_jaxpr": test, "body_jaxpr": body}
        else:
            branches = enumerate(eqn.params["branches"])
            params = {"branches": tuple(self.within(b, self.probe(site, k)) for k, b in branches)}
        scope = eqn.source_info.name_stack.extend(f"site{site}")
        named = eqn.replace(source_info=eqn.source_info.replace(name_stack=scope))
        return [*self.probe(site, None), _with_params(named, eqn.params | params)]


def _with_params(eqn: JaxprEqn, params: dict[str, Any]) -> JaxprEqn:
    if _same(params.values(), eqn.params.values()):
        return eqn
    inner = [p for p in jax.tree.leaves(params) if isinstance(p, Jaxpr | ClosedJaxpr)]
    return eqn.replace(params=params, effects=eqn.effects | _probe_effects(inner))


def _probe_effects(parts: list[Any]) -> set[Any]:
    """Return the callbacks' effect if a part has it. JAX drops callbacks that declare none."""
    return {effect for part in parts for effect in part.effects} & _callback_effects()


@functools.cache
def _callback_effects() -> set[Any]:
    return set(jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects)


def _same(new: Any, old: Any) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
