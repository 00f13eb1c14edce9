"""Time jaxerm beside its peers at equal accuracy, on the device that JAX has.

W1 to W15 are compiled calls. F1 to F7 are first answers, each in a new process with empty caches.
Writes benchmark.json and benchmark.png. docs/benchmarks.md gives the method.
"""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from benchmarks import first_answers, imports, many_outputs, side_by_side, wide, workloads
from benchmarks.method import Row
from benchmarks.processes import Settings
from matplotlib.figure import Figure

import jaxerm as je

SIDE_BY_SIDE = "against-baseline"
JOBS = ["imports", *first_answers.ALL, SIDE_BY_SIDE, *workloads.ALL, *many_outputs.ALL, *wide.ALL]
"""In running order. This process claims the device last, when the others are done with it."""


class NoDataError(Exception):
    """A workload needs a real data set, and none was given."""


def describe(row: Row) -> str:
    line = f"{row.name:24} {1e3 * row.seconds:9.1f} ms"
    line += "" if row.first_call is None else f", first call {row.first_call:4.1f} s"
    line += "" if row.error is None else f", error {row.error:.0e}"
    if (share := row.share_of_baseline) is not None:
        line += f" | {share:.2f} of the baseline's time ({1e3 * row.baseline_seconds:.1f} ms)"
    if row.ratio is not None:
        line += f" | {row.ratio:.3g}x the speed of {row.peer} ({1e3 * row.peer_seconds:.1f} ms)"
    elif row.peer != "none":
        line += f" | peer {row.peer}"
    return line + "".join(
        f" | {name}: {value:.3g}" for name, value in row.notes.items() if value is not None
    )


def chart(rows: list[Row]) -> Figure:
    rows = [row for row in reversed(rows) if row.ratio is not None]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    ax = figure.subplots()
    labels = [f"{row.name}: {row.peer.split(',')[0]}" for row in rows]
    colours = ["C0" if row.ratio >= 1 else "C1" for row in rows]
    bars = ax.barh(labels, [row.ratio - 1 for row in rows], left=1, color=colours)
    ax.bar_label(bars, [f"{row.ratio:.3g}×" for row in rows], padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="peer's time / jaxerm's time (right of the line, jaxerm is faster)")
    ax.margins(x=0.15)
    return figure


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a LIBSVM file for W2 and W7, such as a9a")
    parser.add_argument("--rows", type=int, help="use only the first rows of that file")
    parser.add_argument(
        "--classes", nargs="+", type=Path, default=[], help="LIBSVM files of many classes for W10"
    )
    parser.add_argument("--wide", nargs="+", default=[], help="wide files of two classes")
    parser.add_argument("--target", help="the label's column in those that are tables")
    parser.add_argument("--only", nargs="+", choices=JOBS)
    parser.add_argument("--larger", action="store_true", help="add the jobs scale and growth")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each of F1 to F7")
    parser.add_argument(
        "--baseline",
        type=lambda path: Path(path).resolve(),
        help=f"another checkout, timed in turn on F1 to F7 and, by {SIDE_BY_SIDE}, on W1 to W9",
    )
    parser.add_argument("--out", type=Path, default=Path("results/benchmark"))
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.baseline and not (options.baseline / "jaxerm" / "__init__.py").is_file():
        parser.error(f"{options.baseline} is not a checkout: it has no jaxerm/__init__.py")
    if options.only is None:
        options.only = set(JOBS) - {"scale", "growth", None if options.baseline else SIDE_BY_SIDE}
    options.only = {*options.only, *["scale", "growth"] * options.larger}
    if SIDE_BY_SIDE in options.only and not options.baseline:
        parser.error(f"{SIDE_BY_SIDE} needs --baseline")
    return options


def read_wide(path: str, target: str | None) -> je.io.Dataset:
    return je.io.read(path, sparse=None, target=target if path.endswith((".csv", ".tsv")) else None)


def save(rows: list[Row], folder: Path) -> None:
    table = [
        dataclasses.asdict(row) | {"ratio": row.ratio, "share_of_baseline": row.share_of_baseline}
        for row in rows
    ]
    je.io.save(folder / "benchmark.json", {"rows": table}, seed=0)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    settings = Settings(Path(je.__file__).resolve().parents[1], options.baseline, options.repeats)

    def real() -> tuple[np.ndarray, np.ndarray]:
        if options.data is None:
            raise NoDataError
        X, y = je.io.load(options.data)
        return np.float32(X[: options.rows]), np.where(y[: options.rows] > 0, 1, -1).astype("f4")

    def run(name: str) -> Iterable[Row]:
        if name == "imports":
            return imports.imports(settings)
        if name in first_answers.ALL:
            return first_answers.ALL[name](settings)
        if name == SIDE_BY_SIDE:
            return side_by_side.compare(settings, real() if options.data else None)
        if name in many_outputs.ALL:
            return many_outputs.ALL[name](options.classes)
        if name in wide.ALL:
            return wide.ALL[name]([read_wide(path, options.target) for path in options.wide])
        return workloads.ALL[name](real)

    rows = []
    try:
        for name in sorted(set(options.only), key=JOBS.index):
            try:
                for row in run(name):
                    rows.append(row)
                    print(describe(row), flush=True)
            except NoDataError:
                print(f"{name:24} skipped: it needs a LIBSVM file")
    finally:  # An interrupt keeps what was measured.
        save(rows, options.out)
    if any(row.ratio for row in rows):
        je.io.save_figure(options.out / "benchmark.png", chart(rows))
    print(f"Results are in {options.out}")


if __name__ == "__main__":
    main()
