"""Four simulated devices give the results of one, and each holds only its share."""

import os
import subprocess
import sys

import numpy as np
import pytest
import sharding_checks
from numpy.testing import assert_allclose
from oracles import Reference
from sharding_checks import PENALTIES, X, Y

import jaxerm as je

pytestmark = [pytest.mark.slow, pytest.mark.xla]


@pytest.fixture(scope="module", params=["", "xla"], ids=["default", "xla"])
def on_four(tmp_path_factory, request):
    """The number of devices is fixed when JAX starts, so this takes a new process."""
    path = tmp_path_factory.mktemp("sharding") / "results.npz"
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_ENABLE_X64": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAXERM_ENGINE": request.param,
    }
    command = [sys.executable, "-W", "error", sharding_checks.__file__, path]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=900)
    with np.load(path) as results:
        return dict(results, engine=request.param)


def test_results_do_not_depend_on_the_number_of_devices(on_four, monkeypatch):
    monkeypatch.setenv("JAXERM_ENGINE", on_four["engine"])
    for name, value in sharding_checks.spread_calls().items():
        # Inside `jit` several devices take the XLA engine, so by default a study mixes the two.
        rtol = 1e-5 if name == "study" and not on_four["engine"] else 1e-9
        assert_allclose(on_four[name], value, rtol=rtol, atol=1e-12, err_msg=name)
    assert_allclose(on_four["committed"], on_four["sweep"], atol=1e-12)
    assert_allclose(on_four["sharded draws"], on_four["draws"])


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_rows_may_be_sharded(on_four, axes):
    reference = Reference(X, Y, "hinge", je.L2Penalty(0.1), intercept=True)
    assert_allclose(on_four[axes], reference.theta, atol=1e-7)


def test_gradients_inside_shard_map(on_four):
    inverses = [np.linalg.inv(X.T @ X / 48 + lam * np.eye(5)) for lam in PENALTIES[:4]]
    assert_allclose(on_four["shard_map"], [-(A @ A @ X.T @ Y).sum() / 48 for A in inverses])


@pytest.mark.parametrize(("split", "most"), [("rows", 0.25), ("batch", 0.15)])
def test_each_device_holds_its_share(on_four, split, most):
    """A device needs no more than its own rows. It takes a batch in chunks."""
    assert 0 < on_four[split] < most
    assert not on_four[f"{split} gathered"]
