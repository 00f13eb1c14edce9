"""The time to a first answer. Every run is a new process, with empty caches unless stated."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import references, user_scripts
from benchmarks.data import PENALTIES, synthetic
from benchmarks.method import TOLERANCES, Row
from benchmarks.processes import Settings, interleaved, sandbox

LAM = np.float32(1e-3)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _arrays(shape: tuple[int, ...], lam: np.ndarray) -> dict[str, np.ndarray]:
    X, y = synthetic(*shape)
    return {"X": X, "y": y, "lam": lam}


def _medians(settings: Settings, run: Callable[[Path], Any], **peers: Callable) -> dict:
    """Return the medians of the numbers that `run` gives on each checkout, and that peers give."""
    sides = {name: functools.partial(run, path) for name, path in settings.checkouts().items()}
    results = interleaved(sides | peers, settings.repeats)
    return {name: np.median(runs, axis=0).tolist() for name, runs in results.items()}


def _row(name: str, workload: str, medians: dict, column: int = 0, **fields: Any) -> Row:
    baseline = medians["baseline"][column] if "baseline" in medians else None
    return Row(name, workload, medians["ours"][column], None, baseline_seconds=baseline, **fields)


def _one_call(settings: Settings, name: str, workload: str, arrays: dict, **blanks: str) -> Row:
    """Time a call alone. The whole process is noted too, lest work hide among the imports."""

    def run(checkout: Path) -> tuple[float, float]:
        with sandbox(checkout, arrays) as box:
            whole, printed = box.run("-c", user_scripts.ONE_CALL.format(**blanks))
        return float(printed), whole

    medians = _medians(settings, run)
    notes = {"whole process, s": medians["ours"][1]}
    if "baseline" in medians:
        notes["the baseline's"] = medians["baseline"][1]
    return _row(name, workload, medians, notes=notes)


def f1(settings: Settings) -> Iterator[Row]:
    problem = 'X, y, "logistic", L2Penalty(lam), intercept=True'
    keyed, few = f"jax.random.key(0), {problem}", PENALTIES[::8]
    for label, shape, lam, call in (
        ("fit", (500, 30), LAM, f"fit({problem})"),
        ("sweep", (2000, 50), few, f"sweep({problem})"),
        ("sweep W1", (10_000, 100), PENALTIES, f"sweep({problem})"),
        ("fit_batch", (200, 200, 20), LAM, f"fit_batch({problem})"),
        ("fit_batch W4", (2000, 200, 20), LAM, f"fit_batch({problem})"),
        ("cross_validate", (2000, 50), few, f"cross_validate({keyed})"),
        ("bootstrap", (500, 30), LAM, f"bootstrap({keyed})"),
        ("ERMClassifier", (500, 30), LAM, "ERMClassifier(lam=float(lam)).fit(X, y).coef_"),
        ("hinge fit", (500, 30), LAM, f"fit({problem.replace('logistic', 'hinge')})"),
        ("standard_errors", (500, 30), LAM, f"standard_errors({problem})"),
        ("fit, predict and risk", (500, 30), LAM, f"used(fit({problem}))"),
        ("sweep, predict and risk", (2000, 50), few, f"used(sweep({problem}))"),
        ("cross_validate, predict and risk", (2000, 50), few, f"used(cross_validate({keyed}).fit)"),
    ):
        workload = f"first {call} on {'×'.join(map(str, shape))}, {np.size(lam)} λ"
        imports = f"from jaxerm import L2Penalty, {call.partition('(')[0]}"
        if label == "ERMClassifier":
            imports = "from jaxerm.estimators import ERMClassifier"
        if call.startswith("used"):
            imports = user_scripts.PREDICT_AND_RISK
        blanks = {"imports": imports, "call": call}
        yield _one_call(settings, f"F1 {label}", workload, _arrays(shape, lam), **blanks)


def _against_sklearn(
    settings: Settings,
    name: str,
    workload: str,
    arrays: dict,
    call: str,
    intercept: bool,
    again: int = 0,
) -> Row:
    """Time whole scripts, or the median of their fit when it is made `again` so many times.

    scikit-learn has its loosest accurate tolerance and its best threads.
    """
    X, y = references.with_ones(arrays["X"]), arrays["y"]
    lams = np.outer(arrays["lam"], np.arange(X.shape[1]) < X.shape[1] - 1)
    columns = slice(None if intercept else -1)
    problem = X[:, columns], y, lams[:, columns]
    optimum = references.logistic_objective(*problem, references.logistic_path(*problem))

    def run(script: str, checkout: Path, **variables: str) -> tuple[float, float]:
        with sandbox(checkout, arrays, **variables) as box:
            timer = user_scripts.AGAIN.format(times=again) if again else ""
            seconds, printed = box.run("-c", script + timer)
            seconds = float(printed) if again else seconds
            theta = np.load(box.folder / "theta.npy")
        return seconds, np.max(references.logistic_objective(X, y, lams, theta) - optimum)

    def peer(tol: float, **variables: str) -> Callable[[], tuple[float, float]]:
        script = user_scripts.SKLEARN.format(tol=tol, intercept=intercept)
        return functools.partial(run, script, settings.ours, **variables)

    ours = functools.partial(run, user_scripts.JAXERM.format(call=call, intercept=intercept))
    tol = next((tol for tol in TOLERANCES if peer(tol, **_ONE_THREAD)()[1] <= 1e-6), None)
    peers = {"one thread": peer(tol, **_ONE_THREAD), "all threads": peer(tol)} if tol else {}
    medians = _medians(settings, ours, **peers)
    row = _row(name, workload, medians, error=medians["ours"][1])
    if not peers:
        row.peer = "skipped: no peer reached the accuracy"
        return row
    threads = min(peers, key=medians.__getitem__)
    row.peer = f"scikit-learn newton-cholesky, float32, tol {tol:g}, {threads}"
    row.peer_seconds, row.peer_error = medians[threads]
    row.notes["time over the peer's"] = row.seconds / row.peer_seconds
    return row


def f2(settings: Settings) -> Iterator[Row]:
    workload = "a script that fits 500×30 with an intercept, imports included"
    yield _against_sklearn(settings, "F2", workload, _arrays((500, 30), LAM), "fit", True)


def f3(settings: Settings) -> Iterator[Row]:
    workload, arrays = "a script that runs W1, imports included", _arrays((10_000, 100), PENALTIES)
    yield _against_sklearn(settings, "F3", workload, arrays, "sweep", False)


def f4(settings: Settings) -> Iterator[Row]:
    def run(checkout: Path) -> list[float]:
        with sandbox(checkout) as box:
            return [box.run("-m", "jaxerm", "study", "--out", out)[0] for out in ("one", "two")]

    medians = _medians(settings, run)
    yield _row("F4", "jaxerm study", medians)
    yield _row("F4 again", "the same into a new folder, with the first run's caches", medians, 1)


def f5(settings: Settings) -> Iterator[Row]:
    for name, loss, penalty in (
        ("F5", "square", "L2Penalty"),
        ("F5 logistic", "logistic", "L2Penalty"),
        ("F5 logistic ℓ1", "logistic", "L1Penalty"),
        ("F5 hinge", "hinge", "L2Penalty"),
    ):
        size = f'(fit_batch(X, y, "{loss}", {penalty}(lam)).theta ** 2).sum()'
        blanks = {
            "imports": f"from jaxerm import {penalty}, fit_batch",
            "call": f"jax.jit(jax.grad(lambda X: {size}))(X)",
        }
        workload = f"first jit(grad) in X through 40 {loss} fits of 25×64 under {penalty}"
        yield _one_call(settings, name, workload, _arrays((40, 25, 64), LAM), **blanks)


def f6(settings: Settings) -> Iterator[Row]:
    def run(checkout: Path) -> tuple[float, ...]:
        with sandbox(checkout, _arrays((2000, 30), LAM)) as box:
            _, printed = box.run("-c", user_scripts.MANY_SIZES.format(patience=5))
        seconds, fits, compilations = map(float, printed.split())
        return seconds / fits, compilations, fits, compilations / fits

    medians, labels = _medians(settings, run), ("compilations", "fits tried", "compilations a fit")
    notes = {
        label if side == "ours" else f"the baseline's {label}": number
        for side, numbers in medians.items()
        for label, number in zip(labels, numbers[1:], strict=True)
    }
    workload = "the mean of 200 eager fits, each with a new n from 100 to 2,000"
    yield _row("F6", workload, medians, notes=notes)


def f7(settings: Settings) -> Iterator[Row]:
    workload = "a repeated eager fit of 200×10 with an intercept"
    yield _against_sklearn(settings, "F7", workload, _arrays((200, 10), LAM), "fit", True, 200)


ALL = {f.__name__.upper(): f for f in (f1, f2, f3, f4, f5, f6, f7)}
