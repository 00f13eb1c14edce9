"""The product's claims hold at users' defaults: float32, and XLA's optimising compiler.

The rest of the suite has float64 on and optimisation off, and XLA reads its flags only once. So
these tests each start a process.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxerm import _native

ROOT = Path(__file__).parents[2]
AS_FOR_USERS = {
    name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))
} | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # This process may hold most of a GPU.


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_gaps_zeros_and_derivatives_agree_with_float64_references(engine):
    if engine == "native" and _native.kernels() is None:
        pytest.skip("The kernels were not built.")
    script = ROOT / "scripts" / "accelerator_check.py"
    done = subprocess.run(
        [sys.executable, script, "--no-timing", "--engine", engine],
        env=AS_FOR_USERS | ({"JAX_PLATFORMS": "cpu"} if engine == "native" else {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") >= 25
