"""The calls behind `coldrow models` and `coldrow status`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ..protos import coldrow_v1_pb2 as pb
from .client import Client


class Metrics:
    """One reading of a server's metrics."""

    def __init__(self, text: str = "") -> None:
        self._samples = {
            (sample.name.removeprefix("coldrow_"), frozenset(sample.labels.items())): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def since(self, earlier: "Metrics") -> "Metrics":
        """What the counters have gained. Those of a process that has restarted count from zero."""
        then, now = (reading.by("worker", "process_start_time_seconds") for reading in (earlier, self))
        restarted = {worker for worker, start in now.items() if abs(start - then.get(worker, start)) > 1}
        base = {key: n for key, n in earlier._samples.items() if dict(key[1]).get("worker", "") not in restarted}
        gained = Metrics()
        gained._samples = {key: value - base.get(key, 0) for key, value in self._samples.items()}
        return gained

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples of `coldrow_<name>` that have these labels."""
        return sum(self.by("", name, **labels).values())

    def by(self, label: str, name: str, **labels: str) -> dict[str, float]:
        """Returns `total` separately for each value of `label`."""
        sums: dict[str, float] = {}
        for (sample_name, sample_labels), value in self._samples.items():
            if sample_name == name and sample_labels.issuperset(labels.items()):
                key = dict(sample_labels).get(label, "")
                sums[key] = sums.get(key, 0) + value
        return sums

    def mean(self, histogram: str, **labels: str) -> float:
        return self.total(f"{histogram}_sum", **labels) / (self.total(f"{histogram}_count", **labels) or 1)

    def quantile(self, histogram: str, share: float, **labels: str) -> float:
        """Interpolates the quantile between the bounds of its bucket, as Prometheus does."""
        buckets = sorted((float(le), count) for le, count in self.by("le", f"{histogram}_bucket", **labels).items())
        if not buckets or not buckets[-1][1]:
            return 0.0
        bounds, counts = zip((0, 0), *buckets[:-1], strict=True)
        return float(np.interp(share * buckets[-1][1], counts, bounds))


class AdminClient(Client):
    def models(self) -> list[pb.ModelStatus]:
        return list(self._call(self._admin.ListModels, pb.ListModelsRequest(), None).models)

    def metrics(self) -> Metrics:
        return Metrics(self._call(self._admin.GetMetrics, pb.GetMetricsRequest(), None).text)

    def load(self, model: str) -> pb.ModelStatus:
        return self._change(self._admin.LoadModel, pb.LoadModelRequest(model=model))

    def unload(self, model: str) -> pb.ModelStatus:
        return self._change(self._admin.UnloadModel, pb.UnloadModelRequest(model=model))

    def pin(self, model: str, version: int | None, keep: bool = False) -> pb.ModelStatus:
        """With `keep`, the pin outlasts a restart."""
        return self._change(self._admin.PinModel, pb.PinModelRequest(model=model, version=version or 0, keep=keep))

    def roll_back(self, model: str) -> pb.ModelStatus:
        return self._change(self._admin.RollBackModel, pb.RollBackModelRequest(model=model))

    def split(
        self, model: str, shares: Mapping[int, float], shadow: int | None = None, shadow_percent: float = 100
    ) -> pb.ModelStatus:
        """`shares` has each version's percentage of the requests. Without any, the serving version has them all."""
        split = pb.Split(shares=shares, shadow_version=shadow or 0, shadow_percent=shadow_percent)
        return self._change(self._admin.SplitModel, pb.SplitModelRequest(model=model, split=split))

    def compact(self, model: str, evict: bool = False) -> dict[str, int]:
        """Returns the rows evicted from each table."""
        return dict(
            self._change(self._admin.CompactModel, pb.CompactModelRequest(model=model, evict=evict)).evicted_rows
        )

    def discard_updates(self, model: str, after: int) -> int | None:
        """Returns how many updates it has destroyed, or None from a server that does not tell."""
        done = self._change(self._admin.DiscardUpdates, pb.DiscardUpdatesRequest(model=model, after_sequence=after))
        return done.discarded_updates if done.HasField("discarded_updates") else None

    def create_snapshot(self, model: str, name: str = "") -> pb.SnapshotInfo:
        return self._change(self._admin.CreateSnapshot, pb.CreateSnapshotRequest(model=model, name=name))

    def snapshots(self) -> list[pb.SnapshotInfo]:
        return list(self._call(self._admin.ListSnapshots, pb.ListSnapshotsRequest(), None).snapshots)

    def clear_snapshot(self, name: str, tables: list[str]) -> list[pb.SnapshotInfo]:
        return list(
            self._change(self._admin.ClearSnapshot, pb.ClearSnapshotRequest(name=name, tables=tables)).snapshots
        )

    def _change(self, method: Any, request: Any) -> Any:
        # A change is never retried, because a rollback whose answer was lost would go back twice.
        return self._call(method, request, None, safe=False)
