"""What users do with a server: every call of the clients, the standard protocols, and the commands."""

import asyncio
import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from outcomes import keys_of, outcome, plain
from prometheus_client.parser import text_string_to_metric_families

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.protos import predictor_pb2, predictor_pb2_grpc


def rows(count, dim, seed):
    return np.random.default_rng(seed).normal(size=(count, dim)).astype(np.float32)


def python_calls(target, calls):
    dense, sparse = calls["shop"]
    users, items = np.unique(sparse["user"][0])[:4], np.unique(sparse["item"][0])[:4]
    one_user = sparse | {"user": (users, [4])}
    with AdminClient(target, "shop") as client, coldrow.Client(target, "nothing") as lost:

        def answers():
            return client.predict(dense, sparse), client.lookup(sparse)

        def stream():
            with coldrow.Streamer(target, "shop", publisher="streamer", patience=30) as streamer:
                streamer.send({"user": (users, rows(4, 28, 1))}, deletes={"item": items[:1]})
                return streamer.flush()

        async def awaited():
            async with coldrow.AsyncClient(target, "shop") as other:
                done = await other.update({"item": (items, rows(4, 8, 2), np.ones(4))})
                return done, await other.predict(dense, sparse), await other.lookup(sparse), await other.metadata()

        def snapshot():
            made = client.create_snapshot("shop", "noon")
            return made.name, made.version, made.update_sequence, list(made.tables)

        def update():
            return client.update({"user": (users, rows(4, 28, 0))}, {"shop": [1]}, publisher="job", sequence=4)

        steps = {
            "answers": answers,
            "shared": lambda: client.predict(dense[:1], one_user, shared=["dense", "user"], request_id="a"),
            "older version": lambda: client.predict(dense, sparse, version=2, timeout=60),
            "metadata": client.metadata,
            "models": client.models,
            "no such model": lambda: lost.lookup(sparse),
            "no such version": lambda: client.lookup(sparse, version=9),
            "missing feature": lambda: client.predict(dense, {"user": sparse["user"]}),
            "missing dense input": lambda: client.predict(None, sparse),
            "id out of range": lambda: client.lookup({"user": ([5000], [1])}),
            "no samples": lambda: client.lookup({"user": ([], [])}),
            "bad row": lambda: client.update({"user": ([1], rows(1, 3, 0))}),
            "update": lambda: (update(), update(), answers()),
            "streamer": lambda: (stream(), answers()),
            "asyncio": lambda: asyncio.run(awaited()),
            "snapshot": snapshot,
            "same snapshot": snapshot,
            "clear": lambda: [list(kept.tables) for kept in client.clear_snapshot("noon", ["user"])],
            "discard": lambda: (client.discard_updates("shop", 2), answers()),
            "compact": lambda: (client.compact("shop"), answers(), client.metadata()),
            "evict": lambda: (client.compact("shop", evict=True), answers(), client.metadata()),
            "roll back": lambda: (client.roll_back("shop"), answers()),
            "pin": lambda: (client.pin("shop", 1), answers(), client.pin("shop", None)),
            "unload": lambda: (client.unload("items"), client.load("items")),
        }
        found = {name: outcome(step) for name, step in steps.items()}
    for name, (dense, sparse) in calls.items():
        with coldrow.Client(target, name) as client:
            found["model", name] = outcome(client.predict, dense, sparse), outcome(client.metadata)
    return found


def standard_protocols(target, calls):
    dense, sparse = calls["shop"]
    arrays = {"dense": dense}
    for feature, parts in sparse.items():
        arrays |= {
            f"{feature}.{name}": part for name, part in zip(("values", "lengths", "weights"), parts, strict=False)
        }
    inputs = [
        triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)) for name, array in arrays.items()
    ]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    with triton.InferenceServerClient(target) as kserve:
        found = {"kserve": kserve.infer("shop", inputs).as_numpy("default")}
        found["kserve metadata"] = plain(kserve.get_model_metadata("shop")), kserve.get_server_metadata().name
        found["kserve probes"] = kserve.is_server_live(), kserve.is_server_ready(), kserve.is_model_ready("shop")

    def field(features):
        parts = [np.concatenate(part) for part in zip(*(sparse[name] for name in features), strict=True)]
        parts[1] = parts[1].astype(np.int32)
        return dict(zip(("values", "lengths", "weights"), (part.tobytes() for part in parts), strict=False))

    request = predictor_pb2.PredictionRequest(
        batch_size=len(dense),
        float_features={"num_features": dense.shape[1], "values": dense.tobytes()},
        id_list_features=field([name for name in sparse if name != "tags"]),
        id_score_list_features=field(["tags"]),
    )
    with grpc.insecure_channel(target) as channel:
        reply = predictor_pb2_grpc.PredictorStub(channel).Predict(request, metadata=[("coldrow-model", "shop")])
        found["predictor"] = {name: np.array(vector.data) for name, vector in reply.predictions.items()}
        found["health"] = plain(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()))
    return found


def commands(target):
    def run(line):
        subprocess.run([sys.executable, "-m", "coldrow", *line.split(), "--target", target], check=True)

    with tempfile.TemporaryDirectory() as scratch:
        for line in ("status", "models list", "models pin shop 3", "updates compact shop", "snapshot list"):
            run(line)
        run(f"loadtest --model shop --rate 20 --duration 0.5 --warm-up 0 --json {scratch}/loadtest")
        run(f"compare 1 3 --model shop --requests 3 --json {scratch}/compare")
        return {file.name: keys_of(json.loads(file.read_text())) for file in Path(scratch).iterdir()}


def scraped(port):
    """Each metric's type, and its series. Dashboards select by the labels' values too."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return {
        family.name: (family.type, {(s.name, *label) for s in family.samples for label in (*s.labels.items(), ())})
        for family in families
    }


def session(target, metrics_port, calls):
    return python_calls(target, calls) | standard_protocols(target, calls) | commands(target) | scraped(metrics_port)
