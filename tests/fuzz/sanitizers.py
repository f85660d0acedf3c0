"""The C++ core under the sanitizers: stress.cpp with each, and then the parsers' fuzzing through the bindings."""

import os
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "server/kernels/native"
BINDINGS = sorted(NATIVE.glob("bind*.cpp"))
COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-std=c++17", "-O1", "-g1", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-sanitize-recover=all", "-w"]
FLAGS += ["-D_GLIBCXX_ASSERTIONS", *(f"-I{path}" for path in (NATIVE, pybind11.get_include()))]
FLAGS += [f"-I{sysconfig.get_path('include')}"]
MEMORY = "address,undefined"
KINDS = ("thread", MEMORY)
SECONDS_A_ROUND = 1
# These reach the core with indexes, pages and lengths that nobody has vouched for.
FUZZED = ("coldrow.v1", "items", "files", "runs", "catalogs", "records")
SHARE = 0.1  # Of their inputs in the long form.
WITH_OTHER_CORE = """
import importlib.util, runpy, sys
import coldrow
spec = importlib.util.spec_from_file_location("coldrow._native", sys.argv.pop(1))
coldrow._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(coldrow._native)
runpy.run_module("tests.fuzz", run_name="__main__")
"""


def build(folder, kinds, sources, target, *options):
    """Objects are kept in `folder` for the next target."""
    command = [COMPILER, *FLAGS, f"-fsanitize={kinds}", *options]

    def compiled(path):
        if not (made := folder / f"{kinds}.{path.stem}.o").exists():
            subprocess.run([*command, "-c", path, "-o", made], check=True)
        return made

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, [*sources, *(p for p in NATIVE.glob("*.cpp") if p not in BINDINGS)]))
    if not (folder / target).exists():
        subprocess.run([*command, *objects, "-o", folder / target], check=True)
    return folder / target


def passes(title, command, **environment):
    print(f"{title}: ", end="", flush=True)
    started = time.monotonic()
    status = subprocess.run(command, env=os.environ | environment, cwd=HERE.parents[1], timeout=3600).returncode
    print(f"  {'FAILED' if status else 'clean'}, in {time.monotonic() - started:.0f} s", flush=True)
    return not status


def stress(folder, seed, scale):
    """Returns whether all was clean."""
    programs = {kinds: build(folder, kinds, [HERE / "stress.cpp"], f"stress-{kinds}") for kinds in KINDS}
    arguments = [folder, str(seed), str(SECONDS_A_ROUND * scale)]
    return all([passes(kinds, [program, *arguments]) for kinds, program in programs.items()])  # noqa: C419


def bindings(folder, seed, scale):
    """Returns whether all was clean."""
    module = build(folder, MEMORY, BINDINGS, "_native.so", "-shared", "-O0")  # It builds in half the time.
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python and PyTorch never free some of their memory. stress.cpp and decoders.cpp are checked for leaks.
    options = "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16:malloc_context_size=0"
    command = [sys.executable, "-c", WITH_OTHER_CORE, module, *FUZZED, f"--seed={seed}", f"--scale={SHARE * scale}"]
    return passes(f"bindings with {MEMORY}", command, LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS=options)
