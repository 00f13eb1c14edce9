"""Running a script in a new process, with a chosen checkout of jaxerm and empty caches."""

import compileall
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


class Settings(NamedTuple):
    """The checkouts to time, and how many times."""

    ours: Path
    baseline: Path | None
    repeats: int

    def checkouts(self) -> dict[str, Path]:
        return {"ours": self.ours} | ({"baseline": self.baseline} if self.baseline else {})


class Sandbox(NamedTuple):
    """A temporary working folder, which holds the caches too."""

    folder: Path
    environment: dict[str, str]

    def run(self, *arguments: str) -> tuple[float, str]:
        """Return the seconds that `python ARGUMENTS` takes, and what it prints."""
        command, start = [sys.executable, *arguments], time.perf_counter()
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"python {' '.join(arguments)} failed:\n{done.stderr}")
        return seconds, done.stdout


@contextlib.contextmanager
def sandbox(
    checkout: Path, arrays: Mapping[str, np.ndarray] | None = None, **variables: str
) -> Iterator[Sandbox]:
    """Prepare a folder with NAME.npy for each array, in which `import jaxerm` finds `checkout`."""
    _compile_bytecode(checkout)
    with tempfile.TemporaryDirectory() as folder:
        for name, array in (arrays or {}).items():
            np.save(Path(folder, name), array)
        kept = {k: v for k, v in os.environ.items() if not (k.startswith("JAX") and "CACHE" in k)}
        inherited = [os.path.abspath(p) for p in kept.get("PYTHONPATH", "").split(os.pathsep) if p]
        own = {
            "PYTHONPATH": os.pathsep.join([str(checkout), *inherited]),
            "XDG_CACHE_HOME": str(Path(folder, "cache")),
        }
        yield Sandbox(Path(folder), kept | own | variables)


@functools.cache
def _compile_bytecode(checkout: Path) -> None:
    """An installer does this, so no user waits for it."""
    compileall.compile_dir(checkout / "jaxerm", quiet=2)


def interleaved(sides: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Run the sides in turn, reversing the order each time, so that drift favours none."""
    results: dict[str, list[T]] = {name: [] for name in sides}
    for turn in range(repeats):
        for name in reversed(sides) if turn % 2 else sides:
            results[name].append(sides[name]())
    return results
