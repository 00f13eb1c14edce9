"""How the costs of a GPU's program are counted. Nothing here needs the CUDA plugin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compile import control_flow, hlo
from jax import lax

MODULE = """
HloModule example

%fused (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  %a = f32[8]{0} negate(%p)
  ROOT %b = f32[8]{0} exponential(%a)
}

%one (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %f = f32[8]{0} fusion(%p), kind=kLoop, calls=%fused
}

%unrolled (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %w = f32[8]{0} while(%p), condition=%one, body=%one, backend_config={"known_trip_count":{"n":"10"}}
}

%body (p: (s32[], f32[8])) -> f32[8] {
  %p = (s32[], /*index=1*/f32[8]{0}) parameter(0)
  %x = f32[8]{0} get-tuple-element(%p), index=1
  %c = f32[8]{0} copy(%x)
  ROOT %k = f32[8]{0} conditional(%c), branch_computations={%one, %unrolled}, metadata={op_name="site0/while/body/site1/cond"}
}

ENTRY %main (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  %s = (f32[5,90,40]{1,2,0}, s32[5]{0}) custom-call(%p), custom_call_target="cusolver_gesvdj_ffi"
  %t = (f32[7,20,20]{1,2,0}, s32[7]{0}) custom-call(%p), custom_call_target="cusolver_gesvdj_ffi"
  %e = (f32[9,90,90]{1,2,0}, s32[9]{0}) custom-call(%p), custom_call_target="cusolver_syevd_ffi"
  ROOT %w = f32[8]{0} while(%p), condition=%one, body=%body, metadata={op_name="vmap(site0)/while"}
}
"""  # noqa: E501


def test_a_small_module_is_counted():
    visits = {(0, None): 1, (0, 0): 4, (1, None): 4, (1, 0): 3, (1, 1): 1}
    counts = hlo.count(MODULE, visits)
    library, tests, copies, short_branches, long_branch = 3, 5, 4, 3, 10
    assert counts.launches == library + tests + copies + short_branches + long_branch
    assert counts.round_trips == tests + 4
    assert counts.serial_calls == 5


def test_a_loop_that_was_not_measured_is_an_error():
    with pytest.raises(hlo.UnmeasuredError, match="site0"):
        hlo.count(MODULE, {})


@jax.jit
def collatz_steps(n):
    def step(state):
        n, steps = state
        return lax.cond(n % 2 == 1, lambda: 3 * n + 1, lambda: n // 2), steps + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def test_visits_are_measured_for_each_call_and_matched_to_the_compiled_program():
    def both(n):  # 6 3 10 5 16 8 4 2 1; then 4 2 1 and 8 4 2 1.
        return collatz_steps(n) + lax.map(collatz_steps, jnp.stack([n - 2, n + 2])).sum()

    six = np.int32(6)
    program = jax.make_jaxpr(both)(six)
    visits = control_flow.count_visits(program, six)
    assert [visits[0, None], visits[0, 0], visits[1, 0], visits[1, 1]] == [1, 8, 6, 2]
    assert [visits[2, None], visits[2, 0], visits[3, 0], visits[3, 1]] == [2, 5, 5, 0]

    compiled = jax.jit(control_flow.labelled(program)).lower(six).compile()
    assert compiled(six) == [13]
    assert all(f"site{site}/while" in compiled.as_text() for site in (0, 2))


def test_a_batched_loop_turns_as_often_as_its_slowest_member():
    starts = np.array([4, 6], np.int32)
    visits = control_flow.count_visits(jax.make_jaxpr(jax.vmap(collatz_steps))(starts), starts)
    assert visits == {(0, None): 1, (0, 0): 8}
