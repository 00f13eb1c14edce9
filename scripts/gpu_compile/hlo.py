"""Count what one run of a GPU's optimised HLO asks of the host.

- A launch is an instruction that does work: a fusion, a copy, a call to a library. A library may
  start several kernels for one call, and XLA may replay several launches as one CUDA graph.
- A round trip is a conditional, or a test of a loop whose trip count XLA does not know.
- A serial call is one matrix given to a cuSOLVER routine that takes a batch a matrix at a time.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "async-update", "async-done", "copy-done"),
}
_NEVER_BATCHED = ("gesvd", "gesvdp", "orgqr", "ormqr", "sytrd")

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.rest)
        return match and match[1]


class Counts(NamedTuple):
    launches: int
    round_trips: int
    serial_calls: int
    launches_by_scope: Counter[str]
    """Keyed by the `op_name` of the innermost loop or conditional."""


class UnmeasuredError(Exception):
    """The HLO has control flow of which the traced program gave no measure."""


def count(text: str, visits: Mapping[tuple[int, int | None], int]) -> Counts:
    """Count over one run. `control_flow.count_visits` gives `visits`."""
    computations = _parse(text)
    launches: Counter[str] = Counter()
    round_trips = serial_calls = 0.0

    def run(computation: str, times: float, scope: str) -> None:
        nonlocal round_trips, serial_calls
        for step in computations[computation] if times else ():
            if step.opcode in ("while", "conditional"):
                inner = step.find(r'op_name="([^"]*)"') or step.name
                for callee, share, asks_host in _control(step, visits):
                    round_trips += times * share * asks_host
                    run(callee, times * share, inner)
            elif step.opcode in ("call", "async-start"):
                run(step.find(r"(?:to_apply|calls)=%([\w.-]+)"), times, scope)
            elif step.opcode not in _FREE:
                launches[scope] += times
                serial_calls += times * _serial_calls(step)

    run("ENTRY", 1, "outside every loop")
    return Counts(round(launches.total()), round(round_trips), round(serial_calls), launches)


def _parse(text: str) -> dict[str, list[Instruction]]:
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations["ENTRY" if header[1] else header[2]] = []
        elif instruction := _INSTRUCTION.match(line):
            current.append(Instruction(*instruction.groups()))
    return computations


def _control(step: Instruction, visits: Mapping) -> Iterator[tuple[str, float, bool]]:
    """Yield each callee, its mean runs for one of `step`, and whether each costs a round trip."""
    if step.opcode == "conditional":
        listed = step.find(r"branch_computations=\{(.*?)\}")
        branches = re.findall(r"%([\w.-]+)", listed or "") or [
            step.find(rf"{side}_computation=%([\w.-]+)") for side in ("false", "true")
        ]
        for index, branch in enumerate(branches):
            yield branch, _mean_visits(step, index, visits), True
        return
    known = step.find(r'"known_trip_count":\{"n":"(\d+)"')
    trips = int(known) if known else _mean_visits(step, 0, visits)
    yield step.find(r"body=%([\w.-]+)"), trips, False
    if not known:
        yield step.find(r"condition=%([\w.-]+)"), trips + 1, True


def _mean_visits(step: Instruction, branch: int, visits: Mapping) -> float:
    site = step.find(r'op_name="[^"]*\bsite(\d+)\)*/(?:while|cond)"')  # As in vmap(site2).
    if site is None or not visits.get((int(site), None)):
        origin = step.find(r'op_name="([^"]*)"')
        raise UnmeasuredError(f"The run on the CPU did not measure {step.name}, from {origin}.")
    return visits.get((int(site), branch), 0) / visits[int(site), None]


def _serial_calls(step: Instruction) -> int:
    """Follow the choices of jaxlib's solver_kernels_ffi.cc. Cholesky and `eigh` are batched."""
    routine = step.find(r'custom_call_target="cusolver_([a-z]+)')
    if routine not in ("gesvdj", "geqrf", "getrf", *_NEVER_BATCHED):
        return 0
    # These routines overwrite their input, so the first result is (..., rows, columns).
    *batch, rows, columns = map(int, re.search(r"\[([\d,]+)\]", step.shape)[1].split(","))
    matrices, side = math.prod(batch), max(rows, columns)
    batched = side <= 32 if routine == "gesvdj" else side // matrices <= 128
    return 0 if batched and matrices > 1 and routine not in _NEVER_BATCHED else matrices
