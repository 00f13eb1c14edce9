"""The folder of one run. It holds one set of settings, and the parts that are finished."""

import argparse
import contextlib
import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
from matplotlib.figure import Figure
from tqdm import tqdm

from jaxerm import io
from jaxerm._runtime.machine import machine_of
from jaxerm.cli import _files, _hosts
from jaxerm.io._records import versions


class Folder:
    """Where a run keeps its files. Only process 0 touches them, so no shared disk is needed."""

    def __init__(self, args: argparse.Namespace, settings: dict[str, Any]) -> None:
        self.seed, self._inputs = args.seed, _files.inputs_of(args)
        self._modes: dict[Path, int] = {}
        self.settings = {
            "command": args.command,
            **settings,
            "dtype": args.dtype,
            "seed": self.seed,
        }
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()
        if len(set(_hosts.gather(digest))) > 1:
            raise ValueError("The processes were given different data or settings.")
        source = Path(args.data or "breast_cancer").name.split(".")[0][:40]
        name = re.sub(r"[^\w.]+", "-", f"{args.command}-{source}-{settings['loss']}-{digest[:8]}")
        self.path = Path(args.out).expanduser() if args.out else Path("results", name)

    def is_begun(self) -> bool:
        """Tell whether the folder holds a part of a run with these settings."""

        def look() -> bool:
            records = map(_try_to_restore, _files.parts_in(self.path))
            return any(record and record.settings == self.settings for record in records)

        return _hosts.on_first(look)

    def resume(self, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Run the jobs that have no stored result, storing each. Process 0 gets all results."""
        results: dict[str, Any] = {}

        def load_finished() -> list[str]:
            for name in jobs:
                record = _try_to_restore(self._part(name))
                if record and record.settings == self.settings and _is_from_here(record):
                    results[name] = record.results
            return list(results)

        finished = _hosts.on_first(load_finished)
        if finished:
            print(f"Resuming: {len(finished)} of {len(jobs)} parts are in {self.path}.")
        shown: Any = {"unit": "part", "leave": False, "disable": None}  # Only on a terminal.
        with tqdm(total=len(jobs), initial=len(finished), **shown) as bar:
            for name in (name for name in jobs if name not in finished):
                bar.set_description(name)
                results[name] = jax.device_get(jobs[name]())
                self._save(self._part(name), results[name])
                bar.update()
        return results

    def finish(self, results: dict[str, Any], figure: Figure, **tables: Mapping[str, Any]) -> None:
        """Write results.json, the figure and the tables. Process 0 alone calls this."""
        image, results = f"{self.settings['command']}.png", results | {"inputs": self._inputs}
        final = self._with_old_mode(self.path / "results.json")
        io.save(final, results, seed=self.seed, settings=self.settings)
        io.save_figure(self._with_old_mode(self.path / image), figure)
        for name, columns in tables.items():
            io.save_table(self._with_old_mode(self.path / f"{name}.csv"), columns)
        names = ["results.json", image, *(f"{name}.csv" for name in tables)]
        print("\nWrote", *(self.path / name for name in names), sep="\n  ")

    @contextlib.contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Hold the folder for this run, unless it is in use or holds something else."""
        with contextlib.ExitStack() as stack:
            _hosts.on_first(lambda: self._prepare(stack, overwrite))
            yield

    def _prepare(self, stack: contextlib.ExitStack, overwrite: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise ValueError(f"{self.path} is not writable. Name another folder with --out.")
        stack.enter_context(_locked(self.path))
        final, parts = self.path / "results.json", _files.parts_in(self.path)
        records = {path: _try_to_restore(path) for path in [final, *parts]}
        old, drafts = self._old_outputs(records), _files.drafts_in(self.path)
        new = [self.path / name for name in _files.outputs_of(self.settings["command"])]
        for path in [*new, *old, *parts, *drafts]:
            if _files.is_among(path, self._inputs):
                raise ValueError(
                    f"{path} is an input of this command, and the run would replace it. Name "
                    "another folder with --out."
                )
        if foreign := [path for path in new if os.path.lexists(path) and path not in old]:
            raise ValueError(
                f"{foreign[0]} exists and is no part of a run, so even --overwrite leaves it. Move "
                "it, or name another folder with --out."
            )
        if overwrite:
            self._modes = {path: stat.S_IMODE(path.stat().st_mode) for path in old + parts}
        else:
            self._refuse_another_run(records)
        for path in [*drafts, *self._modes]:
            path.unlink()

    def _old_outputs(self, records: Mapping[Path, io.Record | None]) -> list[Path]:
        """List the final files of the run that is in the folder, if there is one."""
        final = self.path / "results.json"
        commands = {str(record.settings.get("command")) for record in records.values() if record}
        if not commands and _files.is_output(final):  # It is cut short, or of a later version.
            commands = {self.settings["command"]}
        names = {name for command in commands for name in _files.outputs_of(command)}
        paths = [self.path / name for name in sorted(names)]
        return [path for path in paths if records.get(path) or _files.is_output(path)]

    def _refuse_another_run(self, records: Mapping[Path, io.Record | None]) -> None:
        remedy = "Name another folder with --out, or pass --overwrite to discard that run."
        for theirs in (record.settings for record in records.values() if record):
            changes = [
                f"{key} {theirs.get(key)} there, {self.settings.get(key)} here"
                for key in {**self.settings, **theirs}
                if theirs.get(key) != self.settings.get(key)
            ]
            if changes:
                listed = "; ".join(changes[:1] if "command" in changes[0] else changes)
                raise ValueError(
                    f"{self.path} holds a run with other settings ({listed}). {remedy}"
                )
        final = self.path / "results.json"
        is_unread = final.exists() and not records[final]
        if is_unread and (_is_whole(final) or not any(records.values())):
            raise ValueError(f"{final} is damaged, or from a later version of jaxerm. {remedy}")

    def _with_old_mode(self, path: Path) -> Path:
        """Put an empty file in the place of a discarded one, since a write keeps a file's mode."""
        if (mode := self._modes.pop(path, None)) is not None:
            path.touch(mode)
            path.chmod(mode)
        return path

    def _part(self, name: str) -> Path:
        return self.path / "parts" / f"part-{re.sub(r'[^A-Za-z0-9]+', '-', name).lower()}.json"

    def _save(self, path: Path, results: Any) -> None:
        _hosts.on_first(
            lambda: io.save(
                self._with_old_mode(path), results, seed=self.seed, settings=self.settings
            )
        )


def _try_to_restore(path: Path) -> io.Record | None:
    try:
        return io.restore(path)
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None


def _is_whole(path: Path) -> bool:
    """Tell a file of a later version from one that was cut short."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def _is_from_here(record: io.Record) -> bool:
    """Other versions or another kind of device may give other numbers, which must not mix."""
    return record.versions == versions() and record.device["platform"] == machine_of().platform


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock that the system releases however the process ends."""
    path = folder / ".jaxerm.lock"
    try:
        lock = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"Another run is using {folder}. Wait for it, or set --out.") from None
    with lock:
        try:
            yield
        finally:  # filelock discards a lock on a deleted file, and on Windows deletes it itself.
            with contextlib.suppress(OSError):
                path.unlink()
