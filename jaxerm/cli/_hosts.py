"""Keeping the processes of a `jax.distributed` job in step."""

import argparse
import ipaddress
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental.multihost_utils import process_allgather

USER_ERRORS = (ValueError, OSError, MemoryError)
"""Errors that the input or the machine caused. Any other is a fault, and keeps its traceback."""

_GPU_VARIABLES = [f"{maker}_VISIBLE_DEVICES" for maker in ("CUDA", "NVIDIA", "HIP", "ROCR")]
_GPU_SETTINGS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
_DEVICE_FILES = Path("/dev")
_WAIT_MILLISECONDS = 300_000


def join(args: argparse.Namespace) -> None:
    """Connect to the other processes, if the arguments ask for that."""
    # That service catches SIGTERM for programs that poll it. A study resumes, so it can just end.
    jax.config.update("jax_enable_preemption_service", False)
    explicit = (args.coordinator, args.processes, args.process_id)
    if explicit == (None, None, None):
        try:
            if args.distributed:
                jax.distributed.initialize()
        except ValueError as error:
            raise ValueError(
                f"--distributed found no Slurm job or TPU pod to join ({error}) Pass "
                "--coordinator, --processes and --process-id instead."
            ) from None
        return
    if None in explicit:
        raise ValueError("--coordinator, --processes and --process-id must be given together.")
    host, _, port = args.coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"--coordinator must be HOST:PORT, but it is {args.coordinator!r}.")
    if args.process_id >= args.processes:
        raise ValueError(f"--process-id counts from 0, so it must be below {args.processes}.")
    jax.distributed.initialize(
        *explicit,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator if _is_loopback(host) else None,
    )
    _share_gpus(args.process_id, args.processes)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.startswith("127.")


def _share_gpus(index: int, count: int) -> None:
    """Give one GPU each to processes that see the same ones, as JAX does under Slurm."""
    # A collective would start the backends, which claim the GPUs. The coordinator's store does not.
    store: Any = distributed.global_state.client
    lists = [os.environ.get(name) for name in _GPU_VARIABLES]
    is_chosen = any(jax.config.values[name] != "all" for name in _GPU_SETTINGS)
    view = json.dumps([socket.gethostname(), lists, is_chosen])
    store.key_value_set(f"jaxerm/gpus/{index}", view)
    views = [
        store.blocking_key_value_get(f"jaxerm/gpus/{i}", _WAIT_MILLISECONDS) for i in range(count)
    ]
    peers = views.count(view)
    # A scheduler that gives each process its own GPU calls every one of them 0.
    is_dealt = any(
        gpus not in (None, "all") and len(str(gpus).split(",")) < peers for gpus in lists
    )
    if peers > 1 and not (is_chosen or is_dealt):
        if 0 < (present := len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))) < peers:
            raise ValueError(
                f"{peers} processes on this host would each take a GPU, but it has {present}. "
                "Start fewer, or assign them with CUDA_VISIBLE_DEVICES."
            )
        for name in _GPU_SETTINGS:
            jax.config.update(name, str(views[:index].count(view)))


def gather(value: Any) -> list[Any]:
    """Return every process's value, which must be plain JSON, to every process."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    rows = process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def together(action: Callable[[], Any]) -> Any:
    """Run an action on every process. If it fails on one it fails on all, so that none hangs."""
    try:
        value = action()
    except USER_ERRORS as error:
        gather(describe(error))
        raise
    for index, failure in enumerate(gather(None)):
        if failure is not None:
            raise ValueError(f"on process {index}: {failure}")
    return value


def on_first(action: Callable[[], Any]) -> Any:
    """Run an action on process 0 alone, and return its plain JSON result to all."""
    return gather(together(action if jax.process_index() == 0 else lambda: None))[0]


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether XLA failed to allocate, which it reports under several types and statuses."""
    text = str(error)
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return text.startswith("RESOURCE_EXHAUSTED") or (
        is_from_xla and "out of memory" in text.lower()
    )


def describe(error: BaseException) -> str:
    """Put an error in one line."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or type(error).__name__
