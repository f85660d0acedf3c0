"""Builds the CPU image with buildah, and gets a prediction out of it. It takes root and some minutes.

The base is IMAGE_BASE, or else made by debootstrap. pip's index, certificate and folder of wheels are this host's.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import coldrow
from tests.support.servers import command

from .support import DEPLOY, Daemon, free_port, run, tool

IMAGE = "localhost/coldrow"


@pytest.fixture(scope="module")
def folder():
    if os.geteuid():
        pytest.skip("NOT CHECKED: building the image takes root")
    (DEPLOY.parent / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="image-", dir=DEPLOY.parent / "build") as path:
        yield Path(path)


@pytest.fixture(scope="module")
def buildah(folder):
    """The start of its command line, once the image is built."""
    line = [tool("buildah"), f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"]
    if not (base := os.environ.get("IMAGE_BASE")):
        run("debootstrap", "--variant=minbase", "bookworm", folder / "base")
        base, empty = "localhost/base", run(*line, "from", "scratch").strip()
        run(*line, "add", empty, folder / "base", "/")
        run(*line, "commit", "--rm", empty, base)
    flags = [f"--build-arg=BASE={base}"]
    for name in ("PIP_INDEX_URL", "PIP_FIND_LINKS", "PIP_CERT"):
        if os.path.exists(value := os.environ.get(name, "")):
            flags += [f"--volume={value}:/mnt/{name}:ro", f"--build-arg={name}=/mnt/{name}"]
        elif value:
            flags += [f"--build-arg={name}={value}"]
    if any(Path(os.environ.get("PIP_FIND_LINKS", folder)).glob("torch-*+cpu-*.whl")):
        flags += ["--build-arg=CPU_TORCH_INDEX="]
    build = ["build", "--isolation=chroot", "--file=deploy/Dockerfile", f"--tag={IMAGE}", *flags, "."]
    subprocess.run([*line, *build], cwd=DEPLOY.parent, check=True)
    print(run(*line, "images"))
    return line


@pytest.fixture(scope="module")
def container(buildah, folder):
    """Gives the command line that runs in it as the chart would: no capabilities, and only volumes to write to."""
    name = run(*buildah, "from", IMAGE).strip()
    root, mounts = run(*buildah, "mount", name).strip(), []
    for path in ("source", "models", "state", "tmp"):
        (folder / path).mkdir()
        shutil.chown(folder / path, 10001)
        mounts.append(f"--volume={folder / path}:/{path}")
    # buildah cannot run in a read-only root. With these, the user can write to no part of it.
    mounts += [f"--volume={root}/{path}:/{path}:ro" for path in ("opt", "usr", "var", "run/lock")]
    return [*buildah, "run", "--isolation=chroot", "--cap-drop=all", *mounts, name, "--"]


def test_it_is_confined_and_has_no_compiler(container):
    status = dict(line.split(":", 1) for line in run(*container, "cat", "/proc/self/status").splitlines())
    assert status["Uid"].split()[0] == "10001" and int(status["CapEff"], 16) == 0
    assert int(status["Seccomp"]) == 2
    writable = run(*container, "sh", "-c", "find / -xdev -writable '(' -type d -o -type f ')' 2>/dev/null; true")
    assert {path.split("/")[1] for path in writable.splitlines()} - {"dev"} == {"source", "models", "state", "tmp"}
    assert not run(*container, "sh", "-c", "for c in cc c++ gcc g++ clang as ld pip; do command -v $c; done; true")
    run(*container, "python", "-c", "import fbgemm_gpu, gcsfs, s3fs")


def test_it_syncs_and_serves(buildah, container, folder, source):
    config = json.loads(run(*buildah, "inspect", "--type=image", IMAGE))["OCIv1"]["config"]
    shutil.copytree(source.folder / "dlrm", folder / "source" / "dlrm")
    run(*container, *config["Entrypoint"], "sync", "/source", "/models", "--startup")
    port = free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--metrics-port=0", "--state-dir=/state", "--workers=2"]
    with Daemon(folder / "server.log", *container, *config["Entrypoint"], *config["Cmd"], *flags) as server:
        try:
            server.wait_for(lambda: '"ready"' in server.log.read_text())
            with coldrow.Client(f"127.0.0.1:{port}") as client:
                source.check(client, 1)
                client.update({"item": ([100], source.rows("item", 1)[[100]])})
                source.check(client, 1)
            print(command("status", f"--target=127.0.0.1:{port}").stdout)
        finally:
            server.process.terminate()
            server.process.wait(60)
        print(server.log.read_text())
