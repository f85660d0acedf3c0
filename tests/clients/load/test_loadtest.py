import json
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from coldrow.clients.admin import AdminClient
from coldrow.clients.load.callers import Caller, CoreCaller
from coldrow.clients.load.runner import LoadRunner
from coldrow.clients.load.search import search
from coldrow.clients.load.sender import Schedule, Sender
from coldrow.errors import InvalidArgumentError, ResourceExhaustedError
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.workload.traffic import Requests, Traffic


def answered(target, model):
    with AdminClient(target) as client:
        return client.metrics().total("request_seconds_count", model=model)


def test_the_command_writes_both_reports(cli, tmp_path):
    done = cli(
        "loadtest --model ranker --concurrency 1,3 --duration 0.5 --warm-up 0.2 --batch 4 --shared user,hour "
        "--bag-length 1,item=2.5 --json out.json --html out.html"
    )
    assert done.returncode == 0, done.stderr
    assert "Highest throughput" in done.stdout
    assert "Measuring at 3 in flight" in done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["format_version"], report["version"], report["method"]) == (1, 2, "predict")
    assert [(step["concurrency"], step["errors"]) for step in report["steps"]] == [(1, {}), (3, {})]
    assert (tmp_path / "out.html").read_text().count("<svg") == 4


def test_processes_share_the_load_and_every_request_is_counted(target):
    with LoadRunner({"target": target}, Traffic(batch=2, zipf=0), model="items", version=2, processes=2) as runner:
        before = answered(target, "items")
        opened = runner.measure(rate=200, seconds=1)
        assert answered(target, "items") - before == opened.succeeded
        assert 130 < opened.succeeded + opened.unsent < 270
        assert not opened.errors
        assert 0 <= opened.server.hit_rate < 0.5 < opened.server.reads_per_request <= 4
        assert opened.server.cpu_ms_per_request > 0


@pytest.mark.parametrize("kind", [Caller, CoreCaller])
def test_a_caller_delivers_each_status(target, kind):
    answers = queue.SimpleQueue()
    with grpc.insecure_channel(target) as channel:
        caller = kind(channel, "/coldrow.v1.Inference/GetModel", (), 60, answers.put)
        for due, model in enumerate(["items", "absent"]):
            caller.start(pb.GetModelRequest(model=model).SerializeToString(), due)
        found, absent = sorted(answers.get(timeout=90) for _ in range(2))
        caller.close()
    assert (found.status, absent.status) == ("OK", "NOT_FOUND")
    assert "absent" in absent.details and found.sent <= found.answered


def test_a_search_stops_when_its_trace_ends(target, tmp_path):
    np.arange(0, 6000, dtype=">i4").tofile(tmp_path / "ids")
    traffic = Traffic(batch=20, trace=tmp_path / "ids", trace_format="int32be")
    with LoadRunner({"target": target}, traffic, model="items") as runner:
        best = search(runner, 10_000, seconds=0.5, warm_up=0, start=80)
    assert runner.report.best_rate == best.rate
    assert sum(step.succeeded for step in runner.report.steps) == 300
    assert "95% of the trace's ids were beyond" in runner.report.notes[0]
    assert "The trace ended" in runner.report.notes[1]


@pytest.mark.parametrize("first_id", [0, 10**12])
def test_ids_that_a_virtual_table_lacks_are_said_first(cli, tmp_path, first_id):
    (tmp_path / "ids").write_text("Key\n" + "".join(f"{first_id + n}\n" for n in range(100)))
    done = cli(
        "loadtest --model keyed --concurrency 1 --warm-up 0 --batch 5 --trace ids --json out.json --html out.html"
    )
    said = "100% of the ids were unknown to the virtual table(s) 'key'"
    assert done.stdout.startswith("ids is one column of text with a header" if first_id else said), done.stderr
    assert "100 sample(s)" in done.stdout
    assert ('"verdict">100% of the ids' in (tmp_path / "out.html").read_text()) == (not first_id)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["steps"][0]["server"]["unknown_ids"] == ({} if first_id else {"key": 1})
    assert report["trace"]["features"]["key"]["first_ids"][0] == first_id


def test_a_trace_that_ends_in_the_warm_up_is_refused(target, tmp_path):
    (tmp_path / "ids").write_text("1\n2\n")
    with (
        LoadRunner({"target": target}, Traffic(trace=tmp_path / "ids"), model="items") as runner,
        pytest.raises(InvalidArgumentError, match="--warm-up"),
    ):
        runner.measure(concurrency=1, warm_up=60)


def test_a_request_that_can_never_work_gives_the_servers_reason(target):
    with pytest.raises(ResourceExhaustedError, match="--max-samples"):
        LoadRunner({"target": target}, Traffic(batch=1001), model="items")


def test_latency_runs_from_the_due_time_and_errors_are_counted_by_status():
    calls = []

    def answer(request, context):
        calls.append(request)
        if len(calls) % 2:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        return b""

    methods = {"Lookup": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("coldrow.v1.Inference", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    requests = Requests(pb.ModelMetadata(features=[{"name": "f", "id_limit": 9}]), Traffic())
    try:
        with Sender(requests, np.random.default_rng(0), target=f"127.0.0.1:{port}") as sender:
            past = time.monotonic() - 100  # As if the client had stalled for so long.
            tally = sender.run(Schedule(0.8, 0, past, past, past + 101), lambda *_: None)
    finally:
        server.stop(0).wait()
    assert tally.statuses == {"OK": len(calls) // 2, "RESOURCE_EXHAUSTED": len(calls) - len(calls) // 2}
    assert tally.examples == {"RESOURCE_EXHAUSTED": "full"}
    assert tally.latency.quantile_ms(1) > 80_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 10 --concurrency 2", "Give one kind"),
        ("--rate 1,000", "thousands separators"),
        ("--html missing/out.html", "cannot be written"),
        ("--model ranker --trace missing.csv", "cannot be read"),
    ],
)
def test_bad_flags_are_refused_before_any_load(cli, flags, message):
    done = cli(f"loadtest {flags}")
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_client_needs_no_torch():
    modules = ", ".join(f"coldrow.clients.load.{name}" for name in ("search", "page", "compare"))
    modules += ", coldrow.workload.traces.reader"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
