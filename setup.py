"""Builds the C++ core. It also lists the packages. Everything else is in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup

NATIVE = Path("server/kernels/native")
FOLDERS = {"coldrow": "server", "coldrow.clients": "clients", "coldrow.protos": "protos"}

ParallelCompile().install()
setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{top}.{name}" for top, folder in FOLDERS.items() for name in find_packages(folder))],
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
    ],
)
