"""The commands, run as a user runs them."""

import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import filelock
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, Ridge

import jaxerm as je
from jaxerm.cli import _hosts, _inputs, _parser, main
from jaxerm.cli._inputs import parse_loss

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)) * [1, 100, 0.01] + [0, 1e4, 0]
SIGNAL = X[:, 0] + 100 * X[:, 2] + RANDOM.normal(size=60)
NAMES = ["=1+1", r"$\oops$", "_体重"]
STUDY = ["--sizes", "8,32", "--replicates", "21"]

KILLED_WHILE_WRITING_THE_SECOND_PART = """
import os, signal, sys
from jaxerm.cli import main
writes = iter([lambda: None, lambda: os.kill(os.getpid(), signal.SIGKILL)])
os.fsync = lambda _: next(writes)()
main(sys.argv[1:])
"""
NOT_INSTALLED = """
import importlib.metadata as metadata, sys
find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find("-" if name == "jaxerm" else name)
import jaxerm as je
from jaxerm.cli import main
je.io.save("saved.json", 1)
print(je.__version__, je.io.restore("saved.json").versions["jaxerm"])
main(["--version"])
"""
WITHOUT_FITTING = """
import os, signal, sys, time, jax
from jaxerm.cli import _study, main
def run(args):
    {}
_study.run = run
sys.exit(main(sys.argv[1:]))
"""


def write_table(path, features, labels):
    pd.DataFrame(features, columns=NAMES).assign(outcome=labels).to_csv(path, index=False)
    return str(path)


def launch(*arguments, folder=None):
    """Start Python on one CPU device, compiling as this process does."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    flags = environment.get("XLA_FLAGS", "").split()
    environment["XLA_FLAGS"] = " ".join(flag for flag in flags if "device_count" not in flag)
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, **pipes)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def assert_same_studies(folder, reference, rtol):
    ours, theirs = (je.io.restore(path / "results.json").results for path in (folder, reference))
    for name in ("proposition4", "proposition5"):
        for field in ("excess", "stderr", "bound", "objective_excess", "rademacher", "failed"):
            found, wanted = (getattr(results[name], field) for results in (ours, theirs))
            np.testing.assert_allclose(found, wanted, rtol=rtol)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", autouse=True)
def _away_from_the_cache_of_the_user():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXERM_NO_CACHE", "1")
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "trial.csv"
    return write_table(path, X, np.where(SIGNAL > 0, "yes", "no"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("finished")
    assert main(["study", data, *STUDY, "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def killed(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("killed")
    child = launch(
        "-c", KILLED_WHILE_WRITING_THE_SECOND_PART, "study", data, *STUDY, "--out", folder
    )
    _, errors = child.communicate(timeout=300)
    assert child.returncode == -signal.SIGKILL, errors
    assert len(list(folder.rglob("*.json"))) == 1
    return folder


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["study", "--help"]])
def test_help_does_not_load_jax(arguments):
    child = launch("-X", "importtime", "-m", "jaxerm", *arguments)
    output, imports = child.communicate(timeout=300)
    loaded = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert child.returncode == 0 and "jaxerm" in output
    assert "argparse" in loaded and not loaded & {"jax", "numpy"}


def test_no_progress_bar_goes_to_a_file(tmp_path, capsys):
    main(["study", "--sizes", "16,32", "--replicates", "4", "--out", str(tmp_path / "run")])
    assert "\r" not in "".join(capsys.readouterr())


def test_a_checkout_that_is_not_installed_knows_its_version():
    output, errors = launch("-c", NOT_INSTALLED).communicate(timeout=300)
    assert output.split() == [je.__version__, je.__version__, "jaxerm", je.__version__], errors


@pytest.mark.parametrize("moved", [False, True])
def test_the_default_data_are_those_of_scikit_learn(monkeypatch, moved):
    if moved:
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    ours, theirs = _inputs._breast_cancer(), load_breast_cancer()
    np.testing.assert_array_equal(ours.X, theirs.data, strict=True)
    np.testing.assert_array_equal(ours.y, 2.0 * theirs.target - 1, strict=True)
    assert ours.X.strides == theirs.data.strides  # The order of a sum decides its last bits.
    assert (ours.features, ours.classes) == ((*theirs.feature_names,), (*theirs.target_names,))


def test_reading_the_default_data_loads_no_heavy_package():
    body = "_study.read_inputs(args, 'absolute'); print(*sys.modules, file=sys.stderr)"
    loaded = set(launch("-c", WITHOUT_FITTING.format(body), "study").communicate()[1].split())
    assert "matplotlib" in loaded and not loaded & {"sklearn", "pandas", "scipy.stats"}


def test_help_lists_every_trainable_loss_and_each_can_be_named():
    listed = f"{_parser.MARGIN_LOSSES}, softmax, {_parser.REGRESSION_LOSSES}".split(", ")
    built = [parse_loss(re.sub(":.*", ":1.5" if "POWER" in s else ":0.5", s))[0] for s in listed]
    kinds = {k for k in je.losses.BY_NAME.values() if k.trainable}
    assert set(map(type, built)) == kinds
    assert parse_loss("Huber(delta=2)") == (je.losses.Huber(2.0), "huber:2.0")


def test_a_study_reports_the_library_numbers_for_the_scaled_data(finished):
    record = je.io.restore(finished / "results.json")
    scaled = np.column_stack([(X - X.mean(0)) / X.std(0), np.ones(60)]) / 2
    population = je.distributions.Empirical(scaled, np.sign(SIGNAL))
    key, ball = jax.random.key(0), je.L2Ball(4.0)
    direct = je.excess_risk(key, population, "logistic", ball, [8, 32], replicates=21)
    study, penalized = record.results["proposition4"], record.results["proposition5"]
    np.testing.assert_allclose(study.excess, direct.excess, rtol=1e-4)
    np.testing.assert_allclose(study.bound, 2 * study.G * 4 / np.sqrt([8, 32]))
    np.testing.assert_allclose(penalized.bound, 32 / (0.02 * np.array([8, 32])))
    assert (record.seed, record.versions["jax"]) == (0, jax.__version__)
    assert (finished / "study.png").read_bytes().startswith(b"\x89PNG")
    table = pd.read_csv(finished / "table.csv")
    np.testing.assert_allclose(table.excess, [*study.excess, *penalized.excess])


def test_wide_data_reach_the_study_with_their_inner_products(tmp_path, monkeypatch):
    def peek(key, setting, *_, **__):
        population = setting.distribution
        np.testing.assert_allclose(population.X @ population.X.T, wide @ wide.T)
        assert population.X.shape == (3, 3)
        raise KeyboardInterrupt

    wide = X.T - X.T.mean(axis=1, keepdims=True)
    np.savez(tmp_path / "wide.npz", X=wide, y=[0, 1, 1])
    monkeypatch.setattr("jaxerm.cli._study.measure", peek)
    assert main(["study", "wide.npz", "--raw"]) == 130


def test_default_folders_keep_runs_apart_and_a_repeat_reuses_its_parts(data, tmp_path, capsys):
    for seed in "010":
        assert main(["study", data, *STUDY, "--seed", seed]) == 0
    assert len(list(tmp_path.glob("results/study-trial-logistic-*/results.json"))) == 2
    output = capsys.readouterr().out
    for fact in ("60 rows", "'outcome'", "'yes' as +1", "standardised", "R = 1, D = 4", "λ = 0.02"):
        assert fact in output
    assert output.count("Resuming: 4 of 4") == 1


def test_a_killed_study_resumes_to_the_same_numbers(data, killed, finished, tmp_path, capsys):
    folder = shutil.copytree(killed, tmp_path / "run")
    assert main(["study", data, *STUDY, "--out", "run"]) == 0
    assert "Resuming: 1 of 4" in capsys.readouterr().out
    assert_same_studies(folder, finished, rtol=1e-12)
    assert not list(folder.rglob("*.tmp"))


def test_damaged_parts_and_those_of_other_versions_are_redone(data, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    first, second, *_ = sorted(folder.glob("parts/*.json"))
    first.write_text(first.read_text()[:100])
    second.write_text(second.read_text().replace(jax.__version__, "0.0.1"))
    assert main(["study", data, *STUDY, "--out", "run"]) == 0
    assert "Resuming: 2 of 4" in capsys.readouterr().out
    assert_same_studies(folder, finished, rtol=1e-12)


def test_a_study_whose_results_were_cut_off_resumes(data, finished, tmp_path, capsys):
    final = shutil.copytree(finished, tmp_path / "run") / "results.json"
    final.write_text(final.read_text()[:100])
    assert main(["study", data, *STUDY, "--out", "run"]) == 0
    assert "Resuming: 4 of 4" in capsys.readouterr().out
    assert_same_studies(final.parent, finished, rtol=1e-12)


@pytest.mark.slow
def test_two_processes_resume_a_study_and_match_one(data, killed, finished, tmp_path):
    homes = [tmp_path / "host0", tmp_path / "host1"]  # Only the first has the finished part.
    shutil.copytree(killed, homes[0] / "run")
    homes[1].mkdir()
    address = free_address()
    command = ["-m", "jaxerm", "study", data, *STUDY, "--out", "run", "--coordinator", address]
    children = [
        launch(*command, "--processes", "2", "--process-id", str(i), folder=home)
        for i, home in enumerate(homes)
    ]
    try:
        (first, errors), (second, _) = (child.communicate(timeout=300) for child in children)
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0], errors
    assert "Resuming: 1 of 4" in first
    assert not [line for line in second.splitlines() if "[Gloo]" not in line]
    assert not list(homes[1].iterdir())
    assert je.io.restore(homes[0] / "run/results.json").device["processes"] == 2
    assert_same_studies(homes[0] / "run", finished, rtol=1e-4)  # The solvers' tolerance.


def test_distributed_leaves_the_cluster_to_jax(monkeypatch, capsys):
    def outside_a_cluster():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", outside_a_cluster)
    assert main(["study", "--distributed"]) == 1
    assert "--coordinator" in capsys.readouterr().err


def test_sigterm_ends_a_process_that_has_joined():
    script = WITHOUT_FITTING.format("os.kill(os.getpid(), signal.SIGTERM); time.sleep(5)")
    joining = ["--coordinator", free_address(), "--processes", "1", "--process-id", "0"]
    child = launch("-c", script, "study", *joining)
    _, errors = child.communicate(timeout=300)
    assert child.returncode == -signal.SIGTERM, errors


@pytest.mark.parametrize(
    ("host", "is_local"),
    [
        *((host, True) for host in ("localhost", "127.0.0.1", "[::1]", "[0:0:0:0:0:0:0:1]")),
        *((host, False) for host in ("node0.invalid", "192.0.2.1", "[2001:db8::1]")),
    ],
)
def test_a_local_coordinator_listens_on_loopback_alone(monkeypatch, host, is_local):
    def initialize(*_, coordinator_bind_address, **__):
        assert coordinator_bind_address == (f"{host}:1" if is_local else None)
        raise KeyboardInterrupt

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    joining = ["--coordinator", f"{host}:1", "--processes", "2", "--process-id", "0"]
    assert main(["study", *joining]) == 130
    assert jax.config.jax_enable_preemption_service


@pytest.mark.parametrize(
    ("nodes", "visible", "chosen", "wanted"),
    [
        ("aba", [None] * 3, "all", ["0", "all", "1"]),
        ("aa", ["2,3", "2,3"], "all", ["0", "1"]),
        ("aa", ["0,1", "2,3"], "all", ["all", "all"]),
        ("aa", ["0", "0"], "all", ["all", "all"]),
        ("aa", [None] * 2, "3", ["3", "3"]),
    ],
)
def test_processes_that_see_the_same_gpus_take_one_each(
    monkeypatch, nodes, visible, chosen, wanted
):
    store, found = {}, {}
    client = types.SimpleNamespace(
        key_value_set=store.__setitem__, blocking_key_value_get=lambda key, _: store.get(key)
    )
    monkeypatch.setattr(_hosts.distributed.global_state, "client", client)
    for index in [*range(len(nodes))] * 2:  # The first round fills the store.
        values = dict.fromkeys(_hosts._GPU_SETTINGS, chosen)
        config = types.SimpleNamespace(values=values, update=values.__setitem__)
        environment = {"CUDA_VISIBLE_DEVICES": visible[index]}
        monkeypatch.setattr(_hosts, "jax", types.SimpleNamespace(config=config))
        monkeypatch.setattr(_hosts, "os", types.SimpleNamespace(environ=environment))
        monkeypatch.setattr(socket, "gethostname", lambda index=index: nodes[index])
        _hosts._share_gpus(index, len(nodes))
        found[index] = values["jax_cuda_visible_devices"]
    assert list(found.values()) == wanted


def test_more_processes_than_gpus_are_refused(monkeypatch, tmp_path):
    views = {}
    client = types.SimpleNamespace(
        key_value_set=lambda _, view: views.update(own=view),
        blocking_key_value_get=lambda *_: views["own"],
    )
    monkeypatch.setattr(_hosts.distributed.global_state, "client", client)
    monkeypatch.setattr(_hosts, "os", types.SimpleNamespace(environ={}))
    monkeypatch.setattr(_hosts, "_DEVICE_FILES", tmp_path)
    for name in "nvidia0", "nvidia1", "nvidiactl":
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=r"3 processes .* but it has 2"):
        _hosts._share_gpus(0, 3)


def test_unequal_hosts_plan_for_the_least_memory():
    lines = [
        "import jaxerm as je, jaxerm._runtime.machine as machine",
        "machine._host_memory = lambda: 2**31 << args.process_id",
        "machine._detect.cache_clear()",
        "je.sweep([[1.0]], [1.0], 'square', je.L2Penalty([1.0]))",
        "open(f'{args.process_id}', 'w').write(str(machine.machine_of().memory))",
    ]
    body = "; ".join(lines)
    command = ["-c", WITHOUT_FITTING.format(body), "study", "--coordinator", free_address()]
    children = [launch(*command, "--processes", "2", "--process-id", index) for index in "01"]
    try:
        errors = [child.communicate(timeout=300)[1] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0], errors
    assert [Path(index).read_text() for index in "01"] == [str(2**31)] * 2


def test_two_processes_on_this_machine_agree_on_their_gpus(monkeypatch):
    for name in (*_hosts._GPU_VARIABLES, "JAX_LOCAL_DEVICE_IDS"):
        monkeypatch.delenv(name, raising=False)
    body = "open(f'{args.process_id}', 'w').write(jax.config.values['jax_cuda_visible_devices'])"
    command = ["-c", WITHOUT_FITTING.format(body), "study", "--coordinator", free_address()]
    children = [launch(*command, "--processes", "2", "--process-id", index) for index in "01"]
    try:
        errors = [child.communicate(timeout=300)[1] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0], errors
    assert [Path(index).read_text() for index in "01"] == ["0", "1"]


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 9GiB.\nBuffers:\n..."),
        jax.errors.JaxRuntimeError("INTERNAL: Error dispatching computation: Out of memory"),
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.\n..."),
    ],
)
@pytest.mark.parametrize("process", [0, 1])
def test_running_out_of_device_memory_is_one_line(monkeypatch, capsys, error, process):
    monkeypatch.setattr("jaxerm.cli._study.run", mock.Mock(side_effect=error))
    monkeypatch.setattr(jax, "process_index", lambda: process)
    assert main(["study", "--memory", "1e9"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line and "--memory below 1e+09" in line


def test_another_fault_of_the_device_keeps_its_traceback(monkeypatch):
    error = jax.errors.JaxRuntimeError("INTERNAL: a fault")
    monkeypatch.setattr("jaxerm.cli._study.run", mock.Mock(side_effect=error))
    with pytest.raises(jax.errors.JaxRuntimeError):
        main(["study"])


@pytest.mark.parametrize("unfinished", [False, True])
def test_other_settings_never_touch_a_run(data, finished, tmp_path, capsys, unfinished):
    folder = shutil.copytree(finished, tmp_path / "run")
    if unfinished:
        (folder / "results.json").unlink()
    before = snapshot(folder)
    edited = write_table(tmp_path / "trial.csv", X + 1e-9, np.where(SIGNAL > 0, "yes", "no"))
    for arguments, change in [
        (["study", data, *STUDY, "--seed", "1"], "seed 0 there, 1 here"),
        (["study", data, *STUDY, "--positive", "no"], "data_digest"),
        (["study", edited, *STUDY], "data_digest"),
        (["sweep", data], "command study there, sweep here"),
    ]:
        assert main([*arguments, "--out", "run"]) == 1
        assert change in capsys.readouterr().err
    assert snapshot(folder) == before
    (folder / "notes.txt").write_text("mine")
    assert main(["study", data, *STUDY, "--seed", "1", "--out", "run", "--overwrite"]) == 0
    assert je.io.restore(folder / "results.json").seed == 1 and (folder / "notes.txt").exists()


def test_a_foreign_file_or_a_busy_folder_is_refused(data, tmp_path, capsys):
    (tmp_path / "results.json").write_text("{}")
    assert main(["study", data, "--out", "."]) == 1
    assert "no part of a run" in capsys.readouterr().err
    with filelock.FileLock(tmp_path / ".jaxerm.lock"):
        assert main(["study", data, "--out", ".", "--overwrite"]) == 1
    assert "Another run" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "{}"


def test_an_interrupt_says_how_to_go_on(monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxerm.cli._study.measure", interrupt)
    assert main(["study"]) == 130
    output, errors = capsys.readouterr()
    assert "breast-cancer set: 569 rows" in output and "resume" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("study absent.csv", "absent.csv: No such file"),
        ("study --target 1", "needs a DATA file"),
        ("study DATA --loss hing", "choose from logistic"),
        ("study DATA --loss huber", "huber:0.5"),
        ("study DATA --loss pinball:2", "tau must be"),
        ("study DATA --loss hinge --target 1", "two classes"),
        ("study DATA --out DATA", "File exists"),
        ("study DATA --processes 2", "must be given together"),
        ("sweep DATA --drop age", "--drop age: there is no such column"),
        ("sweep DATA --groups town", "'town': there is no such column"),
        ("sweep DATA --target 1 --exposure 2", "non-negative and finite for the Poisson"),
        ("sweep DATA --loss square", "line 2, column 'outcome'"),
        ("certify DATA --loss square", "classification loss"),
        ("certify DATA --test DATA", "not be held out"),
        ("certify DATA --holdout 0.99", "The split leaves"),
    ],
)
def test_an_error_is_one_line_and_status_one(data, arguments, message, capsys):
    assert main([data if word == "DATA" else word for word in arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_sweep_gives_coefficients_in_the_original_units(data, tmp_path):
    assert main(["sweep", data, "--count", "6", "--out", ".", "--test", data]) == 0
    results = je.io.restore("results.json").results
    peer = LogisticRegression(C=1 / (60 * results["lam"]), solver="newton-cholesky", tol=1e-12)
    scaled = (X - X.mean(0)) / X.std(0)
    scores = peer.fit(scaled, SIGNAL > 0).decision_function(scaled)
    table = pd.read_csv("coefficients.csv")
    assert table.feature.tolist() == ["(intercept)", "'=1+1", *NAMES[1:]]
    np.testing.assert_allclose(np.c_[np.ones(60), X] @ table.coefficient, scores, atol=1e-4)
    assert results["test"]["error"] == np.mean((scores > 0) != (SIGNAL > 0))
    assert results["lam"] == results["regularizer"].lam[results["cross_validation"].loss.argmin()]
    assert (tmp_path / "sweep.png").exists()


def test_sweep_regresses_on_numbers_and_keeps_their_offset_in_float32(tmp_path):
    path = write_table(tmp_path / "numbers.csv", X, SIGNAL + 1e9)
    assert main(["sweep", path, "--count", "6", "--dtype", "float32", "--out", "."]) == 0
    results = je.io.restore("results.json").results
    scaled = (X - X.mean(0)) / X.std(0)
    wanted = Ridge(alpha=60 * results["lam"]).fit(scaled, SIGNAL).predict(scaled)
    found = X @ results["coefficients"] + results["intercept"]
    np.testing.assert_allclose(found - 1e9, wanted, atol=1e-2)
    assert results["path"].theta.dtype == np.float32


def test_certify_fits_nothing_on_the_rows_that_certify_it(tmp_path):
    def certify(features, labels, name):
        path = write_table(tmp_path / f"{name}.csv", features, labels)
        assert main(["certify", path, "--delta", "0.001", "--out", name]) == 0
        return je.io.restore(f"{name}/results.json").results

    random = np.random.default_rng(1)
    features = random.normal(size=(400, 3)) * [1, 100, 1] + 50
    labels = features[:, 0] > 50
    clean = certify(features, labels, "clean")
    prior, bound, held = (clean["rows"][name] for name in ("prior", "bound", "holdout"))
    assert sorted([*prior, *bound, *held]) == list(range(400))
    wrong = (features @ clean["coefficients"] + clean["intercept"] >= 0) != labels
    assert clean["holdout"].empirical_error == pytest.approx(wrong[held].mean())
    assert clean["holdout"].beats_constant and clean["pac_bayes"].beats_constant

    features[held] *= 7
    unseen = certify(features, labels ^ np.isin(range(400), held), "unseen")
    np.testing.assert_array_equal(unseen["coefficients"], clean["coefficients"])
    noise = certify(features, random.random(400) < 0.5, "noise")
    assert min(noise[name].value for name in ("margin", "pac_bayes", "holdout")) >= 0.5
    json.loads((tmp_path / "noise/results.json").read_text(), parse_constant=pytest.fail)
