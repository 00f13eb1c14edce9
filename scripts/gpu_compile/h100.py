"""An H100 that can be compiled for, though not run, on a machine that has JAX's CUDA plugin."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  device_memory_size: 84942979072 l2_cache_size: 52428800 memory_bandwidth: 3352320000000
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "12.8.0" compile_time_toolkit_version: "12.8.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""
"""XLA's `GpuTargetConfigProto`, in text form."""


@functools.cache
def device() -> jax.Device:
    return topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET_CONFIG, topology="1x1x1"
    ).devices[0]


def lower(function: Callable[..., Any], *arrays: Any) -> jax.stages.Lowered:
    """Lower a function for arrays like these that lie on the H100."""
    there = jax.sharding.SingleDeviceSharding(device())
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there) for a in arrays]
    return jax.jit(function).lower(*shapes)
