"""A long shared history and 64 candidates: coldrow against the same module in eager PyTorch, with its table in DRAM."""

import contextlib
import dataclasses
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.wire.messages import read_inputs, write_tensor
from coldrow.workload.traffic import Requests, Traffic

from .baseline import Baseline, Service, started_peers
from .driving import WARM_UP_IDS_A_CACHED_ROW, Contender, metadata_of, serve
from .hstu import HSTU, TABLE_DIM
from .measure import compared, interleaved, peak_resident_bytes
from .serving import baseline_settings, largest_difference
from .workloads import ZIPF_EXPONENT, Paced

AS_WRITTEN, BY_HAND = "as written", "history encoded once"
_POOL_ROWS = 8191
_WARM_UP_STEPS = 15


@dataclasses.dataclass(frozen=True)
class SequenceWorkload(Paced):
    scale: float = 1.0
    samples: int = 64
    p99_ms = 80

    @property
    def rows(self) -> int:
        return round(10_000_000 * self.scale)

    @property
    def length(self) -> int:
        return 256 if self.scale == 1 else 8

    @property
    def ssd_bytes(self) -> int:
        return self.rows * TABLE_DIM * 2

    def model(self) -> HSTU:
        """Its weights are always the same. Each row is one of a pool, shifted by its own offset."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            pool, table = torch.randn(_POOL_ROWS, TABLE_DIM).half(), torch.empty(self.rows, TABLE_DIM, dtype=torch.half)
            for rows in table.split(_POOL_ROWS):
                torch.add(pool[: len(rows)], float(torch.randn(())), out=rows)
            return HSTU(table, self.length).eval()

    def export(self, folder: Path) -> Path:
        path = folder / f"sequence-{self.scale:g}"
        if not (path / "1").exists():
            example = (torch.arange(1, 3 * self.length + 1).view(3, -1), torch.tensor([4, 5, 6]))
            coldrow.export(self.model(), path, example, dtype="fp16", storage={"items": "ssd"})
        return path

    def traffic(self) -> Traffic:
        return Traffic(batch=self.samples, zipf=ZIPF_EXPONENT, shared=("history",))


class _Eager(Service):
    def __init__(self, model: HSTU, metadata: bytes, encodes_once: bool) -> None:
        super().__init__(model, metadata)
        self._encodes_once = encodes_once

    def Predict(self, request: pb.PredictRequest, context: Any) -> pb.PredictResponse:
        dense, model = read_inputs(request).dense, self._model
        history, candidates = torch.from_numpy(dense["history"]), torch.from_numpy(dense["candidate"])
        with torch.inference_mode():
            if self._encodes_once:
                scores = model.score(model.encode(history), candidates[None])[0]
            else:
                scores = model(history.expand(len(candidates), -1), candidates)
        response = pb.PredictResponse()
        write_tensor(response.outputs["default"], scores.numpy())
        return response


def _services(workload: SequenceWorkload, metadata: bytes) -> dict[str, Service]:
    """Both peers live in one process, so that memory need hold the table only once."""
    model = workload.model()
    return {name: _Eager(model, metadata, name == BY_HAND) for name in (AS_WRITTEN, BY_HAND)}


def against_eager(folder: Path, scale: float = 1.0, rounds: int = 3) -> dict[str, Any]:
    workload = SequenceWorkload(scale)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serve(workload, workload.export(folder)))
        metadata, makers = metadata_of(server), {"eager": functools.partial(_services, workload)}
        peer = stack.enter_context(started_peers(makers, metadata, scale))["eager"]
        results: dict[str, Any] = {"requests are merged": metadata.batchable, "warm-up": _warm_up(server, workload)}
        loads = {"coldrow": stack.enter_context(Contender.of(server, workload, traffic=workload.traffic()))}
        results["peers"] = {}
        # A request as written takes so long that a step must be longer, and its queue shorter, to count them well.
        slow = dataclasses.replace(
            workload, seconds=3 * workload.step_seconds, in_flight=4, ramp_seconds=workload.step_seconds / 4
        )
        for name, paced in ((BY_HAND, workload), (AS_WRITTEN, slow)):
            own = Baseline(peer.pid, {key: target for key, target in peer.targets.items() if key.startswith(name)})
            settings = baseline_settings(own, paced, workload.traffic())
            target = own.targets[max(settings, key=settings.__getitem__)]
            difference = largest_difference(server, target, workload.traffic(), requests=6)
            results["peers"][name] = {"settings": settings, "largest difference": difference}
            loads[name] = stack.enter_context(Contender(target, peer.pid, paced, traffic=workload.traffic()))

        results["saturated"] = compared(interleaved({name: load.saturate for name, load in loads.items()}, rounds))
        results["p50 ms, one at a time"] = alone = {
            name: load.measure(concurrency=1, seconds=workload.step_seconds / 2).latency_ms["p50"] or 0
            for name, load in loads.items()
        }
        searches = {name: load.search if alone[name] < workload.p99_ms else lambda: 0 for name, load in loads.items()}
        results["within p99"] = compared(interleaved(searches, rounds))
        return results | {
            name: load.summary() | {"peak resident GB": peak_resident_bytes(load.pid) / 1e9}
            for name, load in loads.items()
        }


def _warm_up(server: ServerProcess, workload: SequenceWorkload) -> dict[str, float]:
    """Looks up the ids of made-up histories, which skips the dense part. It has a time limit."""
    metadata, deadline = metadata_of(server), time.monotonic() + _WARM_UP_STEPS * workload.step_seconds
    feature = metadata.features[0].name
    with AdminClient(server.target) as client, ThreadPoolExecutor(2) as pool:

        def look_up(ids: np.ndarray) -> None:
            client.lookup({feature: (ids, np.array([len(ids)]))})

        histories = (inputs.dense["history"].ravel() for inputs in Requests(metadata, Traffic(batch=4)).inputs())
        while True:
            list(pool.map(look_up, [next(histories) for _ in range(64)]))
            metrics = client.metrics()
            ids_a_row = metrics.total("lookups_total") / max(1, metrics.total("cache_rows"))
            if ids_a_row >= WARM_UP_IDS_A_CACHED_ROW or time.monotonic() > deadline:
                filled = metrics.total("cache_used_bytes") / max(1, metrics.total("cache_size_bytes"))
                return {"ids a cached row": ids_a_row, "cache filled": filled}
