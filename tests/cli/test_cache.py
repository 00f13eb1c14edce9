"""The command keeps compiled programs, and no state of its cache costs more than time."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxerm.cli import _cache, _study, main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME and modes")

X = np.linspace(0, 1, 8)
NAMES = ("first", "second", "third")
IN_A_NEW_PROCESS = """
import sys, jax, numpy as np
from jaxerm.cli import _study, main
jax.monitoring.register_event_listener(lambda name, **_: "hits" in name and print("hit"))
_study.run = lambda _: print(jax.jit(lambda x: jax.numpy.sin(x) @ x)(np.arange(300.0)))
sys.exit(main(["study"]))
"""


def compute(_):
    """Stand in for a study, with three programs that JAX has not seen in this process."""
    for shift, name in enumerate(NAMES):

        def program(x, shift=shift):
            return jnp.sin(x + shift)

        program.__name__ = name
        np.testing.assert_allclose(jax.jit(program)(X), np.sin(X + shift), rtol=1e-14)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("jaxerm_no_cache", "jax_compilation_cache_dir", *_cache._SETTINGS):
        monkeypatch.delenv(name.upper(), raising=False)
    return tmp_path / "jaxerm"


@pytest.fixture(autouse=True)
def configure():
    before = dict(jax.config.values)
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_enable_compilation_cache", True)
    yield jax.config.update
    for name in (name for name in before if "cache" in name):
        jax.config.update(name, before[name])


@pytest.fixture
def run(monkeypatch, capfd):
    """Run the command; give the number of programs loaded, and of lines on standard error."""
    events = []

    def listen(name, **_):
        events.append(name)

    def run(*options):
        events.clear()
        before = dict(jax.config.values)
        assert main(["study", *options]) == 0
        assert before.items() <= jax.config.values.items()
        errors = capfd.readouterr().err.splitlines()
        return events.count("/jax/compilation_cache/cache_hits"), len(errors)

    monkeypatch.setattr(_study, "run", compute)
    jax.monitoring.register_event_listener(listen)
    yield run
    jax.monitoring.unregister_event_listener(listen)


def entries(folder):
    return sorted(folder.glob("*-cache"))


def test_a_second_run_loads_every_program_from_a_private_folder(run, folder):
    assert [run(), run()] == [(0, 0), (3, 0)]
    assert folder.stat().st_mode & 0o777 == 0o700
    jax.jit(lambda x: x - 1)(X)  # The library, afterwards.
    assert len(entries(folder)) == 3


def test_another_process_loads_a_program_in_silence():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", IN_A_NEW_PROCESS]
    cold, warm = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert (warm.stdout, warm.stderr) == (f"hit\n{cold.stdout}", cold.stderr)


def test_each_switch_turns_it_off(run, folder, monkeypatch, configure):
    assert run("--no-cache") == (0, 0)
    monkeypatch.setenv("JAXERM_NO_CACHE", "1")
    assert run() == (0, 0)
    monkeypatch.setenv("JAXERM_NO_CACHE", "0")
    configure("jax_enable_compilation_cache", False)
    assert run() == (0, 0) and not folder.exists()
    configure("jax_enable_compilation_cache", True)
    assert [run(), run("--no-cache"), run()] == [(0, 0), (0, 0), (3, 0)]


def test_many_processes_keep_none(folder, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with _cache.compilation_cache(True):
        assert jax.config.jax_compilation_cache_dir is None and not folder.exists()


def test_the_folder_of_the_user_wins(run, folder, tmp_path, configure):
    configure("jax_compilation_cache_dir", str(tmp_path / "own"))
    configure("jax_persistent_cache_min_compile_time_secs", 0)
    assert [run(), run(), run("--no-cache")] == [(0, 0), (3, 0), (0, 0)]
    for path in entries(tmp_path / "own"):
        path.write_bytes(b"mine")
    assert run() == (0, 3) and not folder.exists()
    assert [path.read_bytes() for path in entries(tmp_path / "own")] == [b"mine"] * 3


@pytest.mark.parametrize("by_user", [False, True])
def test_the_size_is_bounded(run, folder, monkeypatch, configure, by_user):
    run()
    limit = sum(path.stat().st_size for path in entries(folder)) * 5 // 6
    entries(folder)[0].unlink()
    if by_user:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", str(limit))
        configure("jax_compilation_cache_max_size", limit)
    else:
        monkeypatch.setitem(_cache._SETTINGS, "jax_compilation_cache_max_size", limit)
    run()
    assert 0 < sum(path.stat().st_size for path in entries(folder)) <= limit


def test_a_damaged_entry_costs_a_warning_and_its_compilation(run, folder):
    run()
    entries(folder)[0].write_bytes(b"")
    assert run() == (2, 1)


def test_a_folder_that_cannot_be_made_gives_one_line(run, folder, monkeypatch):
    folder.write_text("mine")
    assert run() == (0, 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert run() == (0, 1) and folder.read_text() == "mine"


def test_without_a_home_nothing_is_written(run, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert run() == (0, 1) and not list(tmp_path.iterdir())


def test_nothing_is_loaded_that_another_user_could_have_written(run, folder, monkeypatch):
    run()
    folder.chmod(0o777)
    assert run() == (0, 1)
    folder.chmod(0o755)
    assert run() == (3, 0) and folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert run() == (0, 1)
