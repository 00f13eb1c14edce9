"""JAX's persistent compilation cache, kept so that any trouble with it costs only time.

JAX stores a program as NAME-HASH-cache, with the time of its last use in NAME-HASH-atime. The hash
covers the program, jaxlib's version, XLA's flags and the device, a CPU's instruction set included.
"""

import contextlib
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import jax
import jaxlib.utils
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxerm._runtime.machine import machine_of
from jaxerm.cli._hosts import describe
from jaxerm.cli._warnings import intercepted, print_warning

_SETTINGS = {
    "jax_compilation_cache_max_size": 2**28,
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    # XLA's own GPU caches would escape the size limit and the repairs.
    "jax_persistent_cache_enable_xla_caches": "none",
}
_LOCK_SECONDS = 2.0
_FAILURE = re.compile(
    r"Error (?P<action>reading|writing) persistent compilation cache entry for "
    r"'(?P<program>.*?)': (?P<cause>.*)"
)


@contextlib.contextmanager
def compilation_cache(wanted: bool) -> Iterator[None]:
    """Keep compiled programs between runs, or keep none. The caller restores JAX's settings."""
    folder = None
    if not wanted or os.environ.get("JAXERM_NO_CACHE", "") not in ("", "0"):
        _turn_off()
    elif _is_ours_to_set():
        try:
            folder = _private_folder()
            _repair(folder)
        except (OSError, RuntimeError) as error:  # The latter for no home, or for no locks.
            _report(describe(error))
        else:
            jax.config.update("jax_compilation_cache_dir", str(folder))
            for name, value in _SETTINGS.items():
                if name.upper() not in os.environ:
                    jax.config.update(name, value)
            reset_cache()
    try:
        with _absorbing_failures(folder), _without_false_alarms():
            yield
    finally:
        reset_cache()  # JAX holds on to an open cache, whatever its settings say later.


def _is_ours_to_set() -> bool:
    settings = jax.config.values
    is_unset = settings["jax_compilation_cache_dir"] is None
    # Only process 0 would write. GPU processes tune their kernels together while they compile, so
    # those that miss a program could wait for ever on one that found it.
    return is_unset and settings["jax_enable_compilation_cache"] and jax.process_count() == 1


def _private_folder() -> Path:
    """Make the folder, closed to other users, since what it holds gets run."""
    folder = platformdirs.user_cache_path("jaxerm", appauthor=False)
    if not folder.is_absolute():
        raise OSError("There is no home folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":  # There it inherits the access list of the user's profile.
        found = folder.stat()
        if found.st_uid != os.geteuid():
            raise OSError(f"{folder} belongs to another user.")
        if found.st_mode & 0o077:
            folder.chmod(found.st_mode & 0o700)
        if folder.stat().st_mode & 0o022:
            raise OSError(f"{folder} cannot be closed to other users.")
        if found.st_mode & 0o022:  # Someone else may have put these here.
            _remove(folder.glob("*-cache"))
    return folder


def _repair(folder: Path) -> None:
    """Pair each entry with a time of use. Before JAX 0.12, one without it fails every write."""
    lock = folder / ".lockfile"  # The lock that JAX takes.
    if lock.is_dir():
        _remove([lock])
    with filelock.FileLock(lock, timeout=_LOCK_SECONDS):
        wanted = {path.with_name(f"{path.name[:-5]}atime") for path in folder.glob("*-cache")}
        found = set(folder.glob("*-atime"))
        sound = {p for p in found & wanted if p.is_file() and os.access(p, os.R_OK | os.W_OK)}
        _remove(found - sound)
        for path in wanted - sound:
            path.touch()  # Empty reads as the oldest.


def _absorbing_failures(folder: Path | None) -> contextlib.AbstractContextManager[None]:
    """Act on the warning that JAX gives for each failed read or write, and show at most one."""
    is_reported = False

    def absorb(text: str) -> bool:
        nonlocal is_reported
        if not (failure := _FAILURE.match(text)):
            return False
        if failure["cause"].startswith("Timeout"):  # Each later program would wait as long.
            _turn_off()
        elif failure["action"] == "writing":
            jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
        elif folder and _discard(folder, failure["program"]):
            return True
        if not is_reported:
            is_reported = True
            _report(failure["cause"])
        return True

    return intercepted(absorb)


@contextlib.contextmanager
def _without_false_alarms() -> Iterator[None]:
    """Mute XLA's log where it takes LLVM's tuning hints for instructions that the CPU lacks.

    jaxlib before 0.10.2 prints that for each program that it loads. Real failures still raise.
    """
    settings = jax.config.values
    loads = settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]
    with contextlib.ExitStack() as stack:
        if loads and machine_of().false_cache_alarms and settings["jax_logging_level"] == "NOTSET":
            before = int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1"))
            stack.callback(jaxlib.utils.absl_set_min_log_level, before)
            jaxlib.utils.absl_set_min_log_level(3)
        yield


def _discard(folder: Path, program: str) -> bool:
    """Remove the entries of this name, as JAX neither says which is damaged nor overwrites it."""
    try:
        entries = [path for path in folder.iterdir() if path.name.startswith(f"{program}-")]
        _remove(sorted(entries, reverse=True))  # Each -cache goes before its -atime.
    except OSError:
        return False
    return bool(entries)


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _turn_off() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()


def _report(cause: str) -> None:
    print_warning(
        f"Compiled programs are not being kept ({cause.rstrip('.')}). That costs only time; "
        "--no-cache silences this."
    )
