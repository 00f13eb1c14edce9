"""How things are timed, and how a peer is given its best chance."""

import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import sklearn
from threadpoolctl import threadpool_limits

TOLERANCES = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7, 1e-8)
UNCHECKED = {"assume_finite": True, "skip_parameter_validation": True}
SPIN = 0.5
"""Seconds to wait before timing. OpenBLAS's idle threads keep the cores busy for less than this."""


@dataclass
class Row:
    """One line of the results. Times are in seconds, and errors are the worst member's."""

    name: str
    workload: str
    seconds: float
    first_call: float | None
    error: float | None = None
    peer: str = "none"
    peer_seconds: float | None = None
    peer_error: float | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    baseline_seconds: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.peer_seconds is None else self.peer_seconds / self.seconds

    @property
    def share_of_baseline(self) -> float | None:
        return None if self.baseline_seconds is None else self.seconds / self.baseline_seconds


class Timing(NamedTuple):
    result: Any
    first_call: float
    seconds: float


def once(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def measure(function: Callable[[], Any], runs: int = 7) -> Timing:
    """Time a first call, compilation included, and then the median of further calls."""
    jax.clear_caches()
    time.sleep(SPIN)
    result, first_call = once(function)
    return Timing(result, first_call, float(np.median([once(function)[1] for _ in range(runs)])))


class Peer(NamedTuple):
    """`solve(tol)` returns the coefficients of the first 1/`slice` of the members."""

    name: str
    solve: Callable[[float], np.ndarray]
    tolerances: Iterable[float] = TOLERANCES
    slice: float = 1
    threads: Iterable[int | None] = (1, None)
    """The limits on BLAS and OpenMP threads to try. They do not reach JAX."""


def fastest(peers: Iterable[Peer], error: Callable[[np.ndarray], float], limit: float) -> dict:
    """Time the fastest peer, at its loosest accurate tolerance and its best thread count."""
    best: tuple[float, Any, float, float] = (np.inf, None, 0, 0)
    with sklearn.config_context(**UNCHECKED), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for peer in peers:
            for tol in peer.tolerances:
                with threadpool_limits(1):
                    theta, seconds = once(lambda: peer.solve(tol))  # noqa: B023
                if seconds * peer.slice > 1.5 * best[0]:
                    break
                if (reached := error(np.asarray(theta, float))) <= limit:
                    best = min(best, (seconds * peer.slice, peer, tol, reached), key=lambda b: b[0])
                    break
        _, peer, tol, reached = best
        if peer is None:
            return {"peer": "skipped: no peer reached the accuracy"}
        medians = {}
        for threads in peer.threads:
            label = "one thread" if threads else "all threads"
            time.sleep(SPIN)
            with threadpool_limits(threads):
                medians[label] = np.median([once(lambda: peer.solve(tol))[1] for _ in range(3)])
    label = min(medians, key=medians.__getitem__)
    part = f", 1/{peer.slice:g} of the members" if peer.slice > 1 else ""
    return {
        "peer": f"{peer.name}, tol {tol:g}, {label}{part}",
        "peer_seconds": float(medians[label] * peer.slice),
        "peer_error": reached,
    }
