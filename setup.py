"""Builds the C++ core. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

NATIVE = Path("server/kernels/native")

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "coldrow._native",
            sorted(str(path) for path in NATIVE.glob("*.cpp")),
            depends=sorted(str(path) for path in NATIVE.glob("*.h")),
            cxx_std=17,
            # Without contraction, the compiler cannot change the rounding that the kernels spell out.
            extra_compile_args=["-O3", "-ffp-contract=off", "-pthread"],
            extra_link_args=["-pthread"],
        )
    ]
)
