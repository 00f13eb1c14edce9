"""The benchmark's method. Nothing here depends on a timing."""

import benchmark
import benchmark_page
import numpy as np
import pytest
from benchmarks import first_answers, processes, references
from benchmarks.data import synthetic
from benchmarks.method import Peer, Row, fastest
from benchmarks.workloads import Contest
from sklearn.linear_model import LogisticRegression

import jaxerm as je


def test_a_peer_gets_its_loosest_accurate_tolerance():
    wrong = Peer("wrong", lambda tol: np.ones(1))
    right = Peer("right", lambda tol: np.full(1, tol), (2e-3, 5e-4, 1e-6))
    assert fastest([wrong, right], np.max, 1e-3)["peer"].startswith("right, tol 0.0005")
    assert fastest([wrong], np.max, 1e-3) == {"peer": "skipped: no peer reached the accuracy"}


def test_errors_are_measured_from_the_optimum_and_a_missing_peer_is_skipped():
    def missing():
        raise ImportError("No module named 'rival'")
        yield

    X, y = synthetic(40, 3)
    contest = Contest(je.fit, X, y, "square", je.L2Penalty(0.1))
    hessian = X.T.astype(float) @ X / 40 + 0.1 * np.eye(3)
    off = np.linalg.solve(hessian, X.T @ y / 40) + 0.5
    np.testing.assert_allclose(contest.error(off), hessian.sum() / 8, rtol=1e-5)
    row = contest.row("W", "ridge", missing())
    assert row.error < 1e-6 and row.ratio is None
    assert "skipped: No module named 'rival'" in benchmark.describe(row)


def test_results_are_written(tmp_path, monkeypatch, capsys):
    row = Row("W1", "a workload", 0.5, 2.0, 1e-7, "a peer", 4.0)
    monkeypatch.setitem(benchmark.workloads.ALL, "W1", lambda real: [row])
    benchmark.main(["--only", "W1", "W2", "--out", str(tmp_path)])
    assert "skipped: it needs a LIBSVM file" in capsys.readouterr().out
    assert je.io.restore(tmp_path / "benchmark.json").results["rows"][0]["ratio"] == 8
    assert (tmp_path / "benchmark.png").stat().st_size


@pytest.mark.parametrize("page", benchmark_page.PAGES, ids=lambda page: page.name)
def test_the_published_tables_are_those_of_the_stored_run(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text
    assert benchmark_page.render(text) == text, "Run scripts/benchmark_page.py"


def test_ratios_are_rounded_and_a_script_pays_for_imports_and_compiling():
    assert list(map(benchmark_page.ratio, [0.034, 0.8, 1.39, 15.2, 27, 109])) == [
        *("0.03×", "tie", "tie", "15×", "30×", "110×")
    ]
    rows = [
        {"name": "import jaxerm", "seconds": 1, "peer_seconds": None},
        *(
            {"name": f"import {name}", "seconds": 2, "peer_seconds": None}
            for name in ("celer", "glum")
        ),
        {"name": "W", "seconds": 1, "first_call": 3, "peer": "glum", "peer_seconds": 9, "ratio": 9},
        {
            "name": "W celer",
            "seconds": 1,
            "first_call": 3,
            "peer": "celer",
            "peer_seconds": 6,
            "ratio": 6,
        },
    ]
    found = benchmark_page.contests(rows)["W"]
    assert (found["library"], found["ratio"], found["script"]) == ("celer", 6, 2)


def checkout(folder, source):
    (folder / "jaxerm").mkdir(parents=True)
    (folder / "jaxerm" / "__init__.py").write_text(source)
    return folder


def test_a_new_process_has_the_chosen_checkout_and_no_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    script = """
import os, jaxerm
cache = os.environ["XDG_CACHE_HOME"]
print(jaxerm.name, os.path.exists(cache), "JAX_COMPILATION_CACHE_DIR" in os.environ)
os.makedirs(cache, exist_ok=True)"""
    other = checkout(tmp_path, "name = 'other'")
    for _ in range(2):
        with processes.sandbox(other) as box:
            assert box.run("-c", script)[1] == "other False False\n"
            assert box.run("-c", script)[1] == "other True False\n"
    with processes.sandbox(other) as box, pytest.raises(RuntimeError, match="ZeroDivisionError"):
        box.run("-c", "1 / 0")


def test_sides_take_turns():
    clock = iter(range(6))
    sides = dict.fromkeys("ab", clock.__next__)
    assert processes.interleaved(sides, 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_compilations_are_counted_and_a_baseline_that_always_compiles_is_stopped(tmp_path):
    source = """
import jax
L2Penalty, double = float, jax.jit(lambda y: 2 * y)
def fit(X, y, *_, **__):
    return double(y[:{}])"""
    ours, theirs = (checkout(tmp_path / str(n), source.format(n)) for n in (105, None))
    (row,) = first_answers.f6(processes.Settings(ours, theirs, 1))
    assert (row.notes["compilations"], row.notes["fits tried"]) == (2, 200)
    assert row.notes["the baseline's fits tried"] == 5
    assert row.notes["the baseline's compilations a fit"] == 1
    assert "of the baseline's time" in benchmark.describe(row)


@pytest.mark.parametrize(
    "arguments", [["--only", "against-baseline"], ["--baseline", "nowhere"], ["--repeats", "0"]]
)
def test_bad_options_are_refused(arguments):
    with pytest.raises(SystemExit):
        benchmark.parse(arguments)


def test_the_reference_agrees_with_scikit_learn():
    X, y = synthetic(40, 3)
    model = LogisticRegression(C=1 / (0.1 * 40), solver="newton-cholesky", tol=1e-12)
    model.fit(X.astype(float), y)
    theta, _ = references.logistic_optimum(references.with_ones(X), y, np.array([0.1] * 3 + [0]))
    np.testing.assert_allclose(theta, np.append(model.coef_, model.intercept_), atol=1e-8)
