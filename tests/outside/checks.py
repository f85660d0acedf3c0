"""NVIDIA's perf_analyzer and KServe's clients against a real server. `make outside-test` installs and runs them."""

import csv
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import np_to_triton_dtype

from coldrow.process import ServerProcess
from tests.catalog.shop import World
from tests.rpc.test_protocols import kserve_arrays
from tests.support.reference import assert_close
from tests.support.servers import ROOT, metrics

TOOLS = ROOT / "build" / "outside"


@pytest.fixture(scope="module")
def served(models, dlrm):
    World().export(models / "shop")
    with ServerProcess(models, cache_size="8MiB", http_port=0, workers=2) as running:
        yield running


@pytest.mark.parametrize(
    "flags",
    [
        ["-i", "grpc"],
        ["-i", "grpc", "--async"],
        ["-i", "http"],
        ["-i", "http", "--async"],
        ["-i", "http", "--output-tensor-format", "json"],
    ],
    ids=" ".join,
)
def test_perf_analyzer(served, dlrm, tmp_path, flags):
    analyze(served, tmp_path, "dlrm", [kserve_arrays(*dlrm.batch(4, seed)) for seed in range(20)], flags)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_ranks(served, tmp_path, protocol):
    world = World()
    bags = {name: (np.array(bag), np.int32([len(bag)])) for name, bag in world.user.items()}
    request = kserve_arrays(np.ones((1, 4), np.float32), bags) | {"candidates": np.array(list(world.items))}
    top_k = ["--request-parameter", "top_k:10:int"] * (protocol == "grpc")  # It has no parameters over HTTP.
    analyze(served, tmp_path, "shop", [request], ["-i", protocol, *top_k])


def analyze(served, tmp_path, model, requests, flags):
    data = [{name: {"content": a.ravel().tolist(), "shape": a.shape} for name, a in each.items()} for each in requests]
    (tmp_path / "data.json").write_text(json.dumps({"data": data}))
    port, before = served.port if "grpc" in flags else served.http_port, metrics(served)
    line = [TOOLS / "triton/bin/perf_analyzer", "-m", model, "-u", f"127.0.0.1:{port}", *flags]
    line += ["--input-data", "data.json", "--concurrency-range", "4", "-f", "report.csv"]
    line += ["--measurement-interval", "500", "--stability-percentage", "999"]  # Its speed is not what is tested.
    environment = os.environ | {"LD_LIBRARY_PATH": str(TOOLS / "libraries")}
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0 and float(row["Server Compute Infer"]) > 0
    statuses = metrics(served).since(before).by("status", "version_requests_total")
    assert [status for status, count in statuses.items() if count] == ["OK"]


def test_kserves_clients(served, dlrm):
    batch = dlrm.batch(6)
    tensors = {n: (np_to_triton_dtype(a.dtype), a.dtype.name, a.tolist()) for n, a in kserve_arrays(*batch).items()}
    line = [TOOLS / "bin/python", "-P", Path(__file__).with_name("kserve_client.py")]
    line += [f"http://127.0.0.1:{served.http_port}", served.target, "dlrm"]
    answers = json.loads(subprocess.check_output(line, input=json.dumps(tensors), text=True, timeout=300))
    assert len(answers) == 4
    for answer in answers.values():
        assert_close(np.array(answer), dlrm.expected(*batch))
