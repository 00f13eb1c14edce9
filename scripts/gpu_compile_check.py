"""Compile the main jobs for an H100, with no GPU present, and hold their costs to limits.

A launch costs 2 to 5 µs and a round trip to the host 10 to 35 µs, and these bound a small job.
They are counted in the optimised HLO, with the trips of loops and the choices of conditionals
measured by running the same traced program on the CPU. Run it through .ci/gpu-compile, which
provides JAX's CUDA plugin. Exits non-zero if a job is over a limit.
"""

import argparse
import gc
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from gpu_compile import control_flow, h100, hlo, jobs
from gpu_compile.limits import LIMITS, Cost

from jaxerm._runtime.machine import GPU, assume

_ROW = "{:5} {:15}" + "{:>18}" * len(Cost._fields)


def compile_and_count(job: jobs.Job) -> tuple[jax.stages.Compiled, control_flow.Visits]:
    with assume(GPU):
        program = jax.make_jaxpr(job.function)(*job.arrays)
        lowered = h100.lower(control_flow.labelled(program), *job.arrays)
        with ThreadPoolExecutor(1) as pool:  # The two compilations take a core each.
            compiled = pool.submit(lowered.compile)
            visits = control_flow.count_visits(program, *job.arrays)
    return compiled.result(), visits


def check(name: str, explain: bool, dump: Path | None) -> bool:
    """Print a job's costs, and tell whether they are within its limits."""
    compiled, visits = compile_and_count(jobs.ALL[name]())
    text = compiled.as_text()
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        (dump / f"{name}.hlo").write_text(text)
    counts = hlo.count(text, visits)
    scratch = math.ceil(compiled.memory_analysis().temp_size_in_bytes / 2**20)
    cost = Cost(counts.launches, counts.round_trips, counts.serial_calls, scratch)
    pairs = list(zip(cost, LIMITS[name], strict=True))
    passed = all(found <= limit for found, limit in pairs)
    cells = [f"{found:,} {'<=' if found <= limit else '>'} {limit:,}" for found, limit in pairs]
    print(_ROW.format("ok" if passed else "FAIL", name, *cells), flush=True)
    if explain or not passed:
        for scope, launches in counts.launches_by_scope.most_common(6):
            print(f"{launches:14,.0f} launches: {scope}", flush=True)
    return passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs.ALL, default=list(jobs.ALL))
    parser.add_argument("--explain", action="store_true", help="list the costliest loops")
    parser.add_argument("--dump", type=Path, help="a folder for each job's optimised HLO")
    options = parser.parse_args(arguments)
    # Both save time in tracing and lowering, and neither changes a program.
    gc.set_threshold(100_000, 50, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    print(f"JAX {jax.__version__}, compiling for {h100.device().device_kind}")
    print(_ROW.format("", "job", "launches", "round trips", "serial cuSOLVER", "scratch, MiB"))
    verdicts = [check(name, options.explain, options.dump) for name in options.only]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
