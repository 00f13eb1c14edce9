"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml.

They are plain shared libraries that call nothing of Python's, so one wheel serves every version.
Each is optional: without a compiler the package installs, and uses its XLA engine.
"""

import importlib.util
import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("jaxerm/_native/src")
JAXLIB = Path(importlib.util.find_spec("jaxlib").origin).parent
# The sources say what is a vector. GCC 12 crashes in looking for more.
FLAGS = "-std=c++20 -O2 -fno-tree-vectorize -fno-wrapv -fno-math-errno -ffp-contract=fast"
FLAGS += " -g0 -pthread -fvisibility=hidden"
BUILDS = {"baseline": ""}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": "-mavx2 -mfma", "avx512": "-mavx2 -mfma -mavx512f -mavx512dq"}

setup(
    ext_modules=[
        Extension(
            f"jaxerm._native.kernels_{name}",
            sources=[str(SOURCES / "kernels.cc")],
            depends=sorted(map(str, SOURCES.rglob("*.h"))),
            extra_compile_args=[*f"{FLAGS} {flags}".split(), "-isystem", str(JAXLIB / "include")],
            extra_link_args=["-pthread"],
            optional=True,
            py_limited_api=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
