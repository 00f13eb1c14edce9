"""Compiled times of two checkouts. Each has a process of its own, and they take calls in turn."""

import contextlib
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import calls
from benchmarks.method import Row, once
from benchmarks.processes import Settings, interleaved, sandbox

_CALLS_A_REPEAT = 5


def compare(settings: Settings, real: tuple[np.ndarray, np.ndarray] | None) -> Iterator[Row]:
    arrays = dict(zip("Xy", real, strict=True)) if real else {}
    with contextlib.ExitStack() as stack:
        workers = {
            side: stack.enter_context(_worker(checkout, arrays))
            for side, checkout in settings.checkouts().items()
        }
        for name in sorted(calls.SYNTHETIC | (calls.REAL if real else {})):
            sides = {side: functools.partial(ask, name) for side, ask in workers.items()}
            times = interleaved(sides, 1 + _CALLS_A_REPEAT * settings.repeats)
            (first, *ours), (their_first, *theirs) = times["ours"], times["baseline"]
            yield Row(
                f"{name} side by side",
                f"{name}, in turn with the baseline",
                float(np.median(ours)),
                first,
                baseline_seconds=float(np.median(theirs)),
                notes={"the baseline's first call": their_first},
            )


@contextlib.contextmanager
def _worker(checkout: Path, arrays: dict) -> Iterator[Callable[[str], float]]:
    """Start `serve` on a checkout, and give a function that has it time one call."""
    start = f"import sys; sys.path.append({str(Path(__file__).resolve().parents[1])!r})"
    command = [sys.executable, "-c", f"{start}; from {__name__} import serve; serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        # The two processes share any GPU.
        sandbox(checkout, arrays, XLA_PYTHON_CLIENT_PREALLOCATE="false") as box,
        subprocess.Popen(command, cwd=box.folder, env=box.environment, **pipes) as process,
    ):

        def ask(name: str) -> float:
            print(name, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"{name} failed with the jaxerm in {checkout}.")
            return float(answer)

        yield ask


def serve() -> None:
    """For each workload named on standard input, print the seconds that one call takes."""

    @functools.lru_cache(1)
    def prepared(name: str) -> calls.Call:
        if name in calls.REAL:
            return calls.REAL[name](np.load("X.npy"), np.load("y.npy"))
        return calls.SYNTHETIC[name]()

    for line in sys.stdin:
        print(once(prepared(line.strip()))[1], flush=True)
