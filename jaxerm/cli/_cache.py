"""Turning JAX's persistent compilation cache on, in a folder that only its owner can enter."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jaxlib.utils
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxerm._runtime.machine import machine_of
from jaxerm.cli._hosts import describe
from jaxerm.cli._warnings import print_warning

_SETTINGS = {
    "jax_compilation_cache_max_size": 2**28,
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_persistent_cache_enable_xla_caches": "none",  # They would escape the size limit.
}


@contextlib.contextmanager
def compilation_cache(wanted: bool) -> Iterator[None]:
    """Keep compiled programs between runs, or keep none. The caller restores JAX's settings."""
    if not wanted or os.environ.get("JAXERM_NO_CACHE", "") not in ("", "0"):
        jax.config.update("jax_enable_compilation_cache", False)
    elif _is_ours_to_set():
        try:
            jax.config.update("jax_compilation_cache_dir", str(_private_folder()))
        except (OSError, RuntimeError) as error:  # The latter if there is no home.
            cause = describe(error).rstrip(".")
            print_warning(f"Compiled programs are not kept ({cause}). --no-cache silences this.")
        for name in (name for name in _SETTINGS if name.upper() not in os.environ):
            jax.config.update(name, _SETTINGS[name])
    with contextlib.ExitStack() as stack:
        reset_cache()  # JAX holds on to an open cache, whatever its settings say later.
        stack.callback(reset_cache)
        if _has_false_alarms():
            level = int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1"))
            stack.callback(jaxlib.utils.absl_set_min_log_level, level)
            jaxlib.utils.absl_set_min_log_level(3)
        yield


def _is_ours_to_set() -> bool:
    settings = jax.config.values
    is_unset = settings["jax_compilation_cache_dir"] is None
    # Only process 0 would write. GPU processes tune their kernels together while they compile, so
    # those that miss a program could wait for ever on one that found it.
    return is_unset and settings["jax_enable_compilation_cache"] and jax.process_count() == 1


def _private_folder() -> Path:
    """Make the folder, and refuse one that others could write to, since what it holds gets run."""
    folder = platformdirs.user_cache_path("jaxerm", appauthor=False)
    if not folder.is_absolute():
        raise OSError("There is no home folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":  # There it inherits the access list of the user's profile.
        if folder.stat().st_uid != os.geteuid() or folder.stat().st_mode & 0o022:
            raise OSError(f"Other users can write to {folder}, so delete it.")
        folder.chmod(0o700)
    return folder


def _has_false_alarms() -> bool:
    """Tell whether XLA would log an error for each program that it loads. Real failures raise."""
    settings = jax.config.values
    loads = settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]
    return loads and machine_of().false_cache_alarms and settings["jax_logging_level"] == "NOTSET"
