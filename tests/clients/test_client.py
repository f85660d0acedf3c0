"""The Python clients."""

import asyncio
import pickle
import subprocess
import sys

import grpc
import pytest

import coldrow
from coldrow.clients.admin import Metrics
from tests.support.reference import assert_close
from tests.support.servers import ROOT, singles

PROGRAM = """
import sys
import coldrow
with coldrow.Client(sys.argv[1], "items") as client:
    assert client.lookup({"item": ([1], [1])})["item"].shape == (1, 16)
print(*sys.modules)
"""


def test_the_client_loads_no_torch_and_no_foreign_protos(server):
    modules = set(subprocess.check_output([sys.executable, "-c", PROGRAM, server.target], text=True).split())
    assert "coldrow.protos.coldrow_v1_pb2" in modules
    assert not modules & {"torch", "coldrow._native", "coldrow.protos.kserve_pb2", "coldrow.protos.predictor_pb2"}


def test_the_asyncio_client(server, dlrm):
    batches = [dlrm.batch(1 + seed % 5, seed) for seed in range(40)]

    async def main():
        async with coldrow.AsyncClient(server.target, "dlrm", connections=2) as client:
            assert (await client.metadata()).name == "dlrm"
            assert (await client.lookup({"item": singles([1, 2])}))["item"].shape == (2, 8)
            with pytest.raises(coldrow.InvalidArgumentError, match="'nothing'"):
                await client.lookup({"nothing": singles([1])})
            with pytest.raises(coldrow.DeadlineExceededError):
                await client.predict(*batches[0], timeout=0)
            return await asyncio.gather(*(client.predict(*batch) for batch in batches))

    for batch, result in zip(batches, asyncio.run(main()), strict=True):
        assert_close(result["default"], dlrm.expected(*batch))


def test_errors_are_coldrows_and_grpcs_at_once(client):
    with pytest.raises(coldrow.NotFoundError) as caught:
        client.metadata(version=5)
    assert isinstance(caught.value, grpc.RpcError)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert str(pickle.loads(pickle.dumps(caught.value))) == caught.value.details()


def test_results_can_be_changed_and_pickled(client):
    result = client.lookup({"item": singles([1])})
    result["item"][:] = 2
    copy = pickle.loads(pickle.dumps(result))
    assert copy.version == 1 and (copy["item"] == 2).all()


@pytest.mark.parametrize(
    "keywords",
    [
        {"connections": 0},
        {"token": "a\nb"},
        {"tls": "ca.pem"},
        {"tls": coldrow.Tls(ca="missing.pem")},
        {"tls": coldrow.Tls(ca=ROOT / "LICENSE")},
        {"tls": coldrow.Tls(cert="a.pem")},
    ],
)
def test_bad_arguments_are_refused(server, keywords):
    with pytest.raises(coldrow.InvalidArgumentError):
        coldrow.Client(server.target, **keywords)


@pytest.mark.parametrize("timeout", [1e10, float("inf")])
def test_a_huge_timeout_is_no_deadline(client, timeout):
    assert client.lookup({"item": singles([1])}, timeout=timeout).version == 1


@pytest.mark.parametrize("request_id", ["é\n", 5])
def test_a_request_id_must_fit_in_a_header(client, request_id):
    with pytest.raises(coldrow.InvalidArgumentError, match="request id"):
        client.lookup({"item": singles([1])}, request_id=request_id)


def test_the_counters_of_a_restarted_worker_count_from_zero():
    def reading(*workers):
        lines = [
            f'process_start_time_seconds{{worker="{index}"}} {start}\ncoldrow_calls{{worker="{index}"}} {calls}\n'
            for index, (start, calls) in enumerate(workers)
        ]
        return Metrics("".join(lines))

    gained = reading((100, 70), (900, 5)).since(reading((100, 50), (100, 60)))
    assert gained.by("worker", "calls") == {"0": 20, "1": 5}
