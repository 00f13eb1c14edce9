"""The time that a script spends before its first call, for jaxerm and for each peer."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.method import Row
from benchmarks.processes import Settings, sandbox

STATEMENTS = {
    "jaxerm": "import jax; from jaxerm import sweep; jax.devices()",
    "scikit-learn": "import sklearn.linear_model",
    "liblinear": "import sklearn.svm",
    "cvxpy": "import cvxpy",
    "NumPy": "import numpy",
    "HiGHS": "import scipy.optimize",
    **{name: f"import {name}" for name in ("adelie", "celer", "glum", "skglm")},
    **{name: f"import {name.lower()}" for name in ("Moreau", "ReHLine")},
    "himalaya": "import himalaya.ridge",
}
"""By the word that stands for the library in a row's `peer`."""


def imports(settings: Settings) -> Iterator[Row]:
    with sandbox(settings.ours) as box:
        for name, statement in STATEMENTS.items():
            python = os.environ.get(f"{name.upper()}_PYTHON", sys.executable)
            times = []
            for _ in range(settings.repeats + 1):
                start, command = time.perf_counter(), [python, "-c", statement]
                done = subprocess.run(command, env=box.environment, capture_output=True)
                times.append(time.perf_counter() - start)
            if done.returncode == 0:
                yield Row(f"import {name}", statement, float(np.median(times[1:])), None)
