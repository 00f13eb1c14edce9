"""All that the library knows of how kinds of hardware differ."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxerm._core.arrays import format_bytes

_ALLOCATOR_SHARE = {"gpu": 0.75}
"""The part of a device's memory that JAX's allocator reports as its limit."""
_FAST_FLOAT64 = "6.0", "7.0", "8.0", "9.0", "10.0", "gfx9"
"""How the compute capabilities of the P100, V100, A100, H100, B200 and AMD's Instinct begin."""
_UNKNOWN_MEMORY = 2**33
_CACHES_HELD = 32
"""Enough chunks to keep every thread busy."""
_MOST_THREADS = 32
"""More would wait for the interpreter's lock, and can overrun OpenBLAS's table of threads."""


@dataclasses.dataclass(frozen=True)
class Machine:
    """A kind of device, and how many there are. The defaults suit an accelerator.

    Attributes:
        platform: JAX's name for it.
        memory: The bytes that each device has.
        devices: How many a batch is spread over.
        float64: Whether it can compute in float64.
        slow_float64: Whether that takes some 32 to 64 times as long as float32.
        cache: Chunks of about this many bytes beat larger ones; None if wider is always better.
        threads: How many programs to run side by side; None for one on each core.
        sequential_sums: Whether a matrix-vector product adds in sequence, so that float32 drifts
            over many rows, and runs faster along long columns than along short rows.
        batched_qr: Whether a batch of QR factorisations costs no call from the host for each.
        lapack_deadlock: Whether a large batch of factorisations can hang. See `linalg`.
        stores_summands: Whether XLA writes out all the terms of a sum before it adds them.
        slow_in_place: Whether a loop that overwrites one of its inputs is not vectorised.
        false_cache_alarms: Whether XLA logs a spurious error as it loads a stored program.
    """

    platform: str
    memory: int
    devices: int = 1
    float64: bool = True
    slow_float64: bool = False
    cache: int | None = None
    threads: int | None = 1
    sequential_sums: bool = False
    batched_qr: bool = False
    lapack_deadlock: bool = False
    stores_summands: bool = False
    slow_in_place: bool = False
    false_cache_alarms: bool = False

    def budget(self, memory: float | None, needed: float = 0, margin: float = 1) -> int:
        """Resolve the `memory` option, refusing a job whose smallest piece needs more.

        The refusal advises `margin` times what is needed.
        """
        if memory is None:
            memory = self.memory // 3
        if not isinstance(memory, numbers.Real) or not 0 < memory < math.inf:
            raise ValueError(f"memory must be a positive number of bytes, but it is {memory!r}.")
        if needed > memory:
            raise ValueError(
                f"This job needs {format_bytes(needed)} of working memory for even one member, but "
                f"the budget is {format_bytes(memory)}. Pass memory={math.ceil(margin * needed)} "
                "or more, or use fewer rows or columns."
            )
        return int(memory)

    def chunk_length(self, member_bytes: float, memory: float | None, least: int = 1) -> int:
        """Return how many members to take at once.

        `least` is the length below which products that they share lose more than the cache gains.
        """
        member_bytes = max(int(member_bytes), 1)
        chunk = self.budget(memory, member_bytes) // member_bytes
        return chunk if self.cache is None else min(chunk, max(self.cache // member_bytes, least))

    def holding_length(self, member_bytes: float, memory: float | None) -> int:
        """Return how many members' inputs to hold at once, leaving half the budget for work."""
        room = self.budget(memory) // 2
        room = room if self.cache is None else min(room, _CACHES_HELD * self.cache)
        return max(int(room // member_bytes), 1) * self.devices

    def workers(self, wanted: int) -> int:
        """Return how many threads, up to `wanted`, should run programs side by side."""
        return 1 if wanted < 2 else min(wanted, self.threads or _cores(), _MOST_THREADS)


CPU = Machine(
    "cpu",
    _UNKNOWN_MEMORY,
    cache=2**22,
    threads=None,
    sequential_sums=True,
    batched_qr=True,
    lapack_deadlock=jaxlib.version.__version_info__ <= (0, 11, 0),
    stores_summands=jaxlib.version.__version_info__ < (0, 10, 2),
    slow_in_place=jaxlib.version.__version_info__ < (0, 11),
    false_cache_alarms=jaxlib.version.__version_info__ < (0, 10, 2),
)
GPU = Machine("gpu", 80 * 10**9)
TPU = Machine("tpu", 16 * 2**30, float64=False, batched_qr=True)

_AGREED: dict[str, int] = {}
_ASSUMED: contextvars.ContextVar[Machine | None] = contextvars.ContextVar("machine", default=None)


@contextlib.contextmanager
def assume(machine: Machine) -> Iterator[None]:
    """Trace and run the programs of another machine, to check them without having it."""
    token = _ASSUMED.set(machine)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def machine_of(*trees: Any) -> Machine:
    """Describe the device that a computation on these arrays will run on."""
    if (assumed := _ASSUMED.get()) is not None:
        return assumed
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return _detect(next(iter(leaf.devices())).platform)
    default = jax.default_device.value or jax.default_backend()
    return _detect(getattr(default, "platform", default))


def agree_on_memory() -> None:
    """Make every process of a `jax.distributed` job plan for the least memory that any has.

    Chunks follow from the memory, and processes with different chunks would wait for each other
    for ever. This is a collective, so only calls that every process makes may use it.
    """
    if jax.process_count() == 1 or _AGREED or not jax.sharding.get_abstract_mesh().empty:
        return
    from jax.experimental.multihost_utils import process_allgather

    own = machine_of()
    with jax.core.eval_context():
        least = process_allgather(np.int32(own.memory >> 20)).min()
    _AGREED[own.platform] = int(least) << 20
    _detect.cache_clear()


def refuse_oversized(what: str, nbytes: int, remedy: str) -> None:
    """Refuse arrays that the device cannot hold twice, as it must while their parts are joined."""
    if 2 * nbytes > (memory := machine_of().memory):
        raise ValueError(
            f"{what} would take {format_bytes(nbytes)}, which is more than half of the device's "
            f"{format_bytes(memory)} of memory. {remedy}"
        )


@functools.cache
def _detect(platform: str) -> Machine:
    local, devices = jax.local_devices(backend=platform), jax.device_count(platform)
    if (platform := local[0].platform) == "cpu":
        if jaxlib.version.__version_info__ == (0, 10, 2):
            raise RuntimeError(
                "jaxlib 0.10.2 compiles some sums wrongly on a CPU, so no result could be trusted. "
                "Run: pip install 'jax!=0.10.2'"
            )
        # Several devices each have a thread already.
        threads = None if devices == 1 else 1
        memory = _AGREED.get(platform, _host_memory() // len(local))
        return dataclasses.replace(CPU, memory=memory, devices=devices, threads=threads)
    limit = (local[0].memory_stats() or {}).get("bytes_limit")
    memory = int(limit / _ALLOCATOR_SHARE.get(platform, 1)) if limit else _UNKNOWN_MEMORY
    memory = _AGREED.get(platform, memory)
    profile = TPU if platform == "tpu" else GPU
    capability = getattr(local[0], "compute_capability", None)
    is_slow = capability is not None and not capability.startswith(_FAST_FLOAT64)
    return dataclasses.replace(
        profile, platform=platform, memory=memory, devices=devices, slow_float64=is_slow
    )


def _host_memory(root: Path = Path("/")) -> int:
    """Return the host's memory, or the least limit on this process or its control groups."""
    if not hasattr(os, "sysconf"):
        return _UNKNOWN_MEMORY
    import resource  # Like sysconf, it is absent on Windows.

    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    sizes += {resource.getrlimit(resource.RLIMIT_AS)[0]} - {resource.RLIM_INFINITY}
    for path in _control_files(root, "memory.max", "memory", "memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            sizes.append(int(path.read_text()))
    return min(sizes)


@functools.cache
def _cores(root: Path = Path("/")) -> int:
    """Count the cores that the process's affinity and any container's quota allow.

    joblib does the same, but importing it takes ten times as long as a first fit.
    """
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for path in _control_files(root, "cpu.max", "cpu", "cpu.cfs_quota_us"):
        with contextlib.suppress(OSError, ValueError):
            quota, *period = map(int, path.read_text().split())
            period = period or [int(path.with_name("cpu.cfs_period_us").read_text())]
            counts += [math.ceil(quota / period[0])] * (quota > 0)
    return min(count or 1 for count in counts)


def _control_files(root: Path, name: str, controller: str, old_name: str) -> Iterator[Path]:
    """List where a limit may stand, in versions 2 and 1 of the control groups of this process."""
    groups = [Path()]
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        groups += [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines]
    for group in {outer for inner in groups for outer in (inner, *inner.parents)}:
        yield root / "sys/fs/cgroup" / group / name
        yield root / "sys/fs/cgroup" / controller / group / old_name
