"""Ranking a catalog's items by id: against TorchRec in DRAM, and while rows are updated."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from coldrow.clients.admin import AdminClient
from coldrow.clients.load.results import Step
from coldrow.process import ServerProcess
from coldrow.updates.live import COMPACTED_FROM
from coldrow.workload.rankings import Rankings
from coldrow.workload.traffic import Traffic

from . import catalog_peers, real_ids
from .baseline import started_peers
from .catalog_workload import DENSE_NAME, USER_DENSE_INPUTS, USER_FEATURES, CatalogWorkload
from .driving import Contender, metadata_of, serve
from .measure import MedianRange, compared, interleaved, resident_bytes
from .serving import baseline_settings, checked, largest_difference, race
from .updates import ROWS_A_SECOND, Batches, updating

CANDIDATE_KINDS = ("zipf", "uniform", "real")
POOLED_PEER = "TorchRec, pooled items"


def against_peers(
    folder: Path,
    scale: float = 1.0,
    traces: Sequence[str] = (),
    candidates: Sequence[str] = CANDIDATE_KINDS,
    rounds: int = 3,
) -> dict[str, Any]:
    """The peer with pooled items runs on Zipf candidates only."""
    workload = CatalogWorkload(scale=scale)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serve(workload, workload.export(folder)))
        results: dict[str, Any] = {"reads an uncached candidate": _reads_a_miss(server, workload)}
        names = ["TorchRec", POOLED_PEER][: 1 + ("zipf" in candidates)]
        makers = {n: functools.partial(catalog_peers.services, workload, folder, n == POOLED_PEER) for n in names}
        peers = stack.enter_context(started_peers(makers, metadata_of(server), scale))
        targets, results["peers"], results["candidates"] = {}, {}, {}
        for name, peer in peers.items():
            settings = baseline_settings(peer, workload, workload.drawn(folder))
            targets[name] = peer.targets[max(settings, key=settings.__getitem__)]
            checks = (workload.drawn(folder), workload.drawn(folder, top_k=None))
            results["peers"][name] = {
                "settings": settings,
                "largest difference": max(largest_difference(server, targets[name], traffic) for traffic in checks),
                "resident GB": resident_bytes(peer.pid) / 1e9,
            }
        for kind, traffic in _traffics(workload, folder, candidates, traces):
            with contextlib.ExitStack() as loads:
                ours = loads.enter_context(Contender.of(server, workload, traffic=traffic))
                contenders = {"coldrow": ours} | {
                    name: loads.enter_context(Contender(targets[name], peers[name].pid, workload, traffic=traffic))
                    for name in (names if kind == "zipf" else names[:1])
                }
                figures = {"hit rates of the warm-up": ours.settle()} | race(contenders, rounds)
            # A peer's peak is that of its start, when the pooled one still held the items' tables.
            for name in contenders.keys() & peers:
                del figures[name]["peak resident GB"]
            results["candidates"][kind] = figures
        return results


def under_updates(folder: Path, scale: float = 1.0, lag_seconds: float = 600, rounds: int = 3) -> dict[str, Any]:
    """Three servers take turns: a quiet one, and two that get updates during their own turns."""
    workload = CatalogWorkload(scale=scale)
    with contextlib.ExitStack() as stack:
        quiet = stack.enter_context(serve(workload, workload.export(folder)))
        updated = {
            name: stack.enter_context(_updated_load(workload, folder, lag))
            for name, lag in (("exact", 0), ("with the lag", lag_seconds))
        }
        loads = {"quiet": stack.enter_context(Contender.of(quiet, workload, traffic=workload.drawn(folder))), **updated}
        results: dict[str, Any] = {"rows a second": ROWS_A_SECOND, "lag s": lag_seconds}
        results["hit rates of the warm-up"] = {name: load.settle() for name, load in loads.items()}
        before = {name: load.client.metrics() for name, load in updated.items()}
        for kind, measure in (("saturated", Contender.saturate), ("within p99", Contender.search)):
            rates = interleaved({name: functools.partial(measure, load) for name, load in loads.items()}, rounds)
            results[kind] = {}
            for name in updated:
                results[kind] |= compared({"quiet": rates["quiet"], name: rates[name]}, ours=name)
        results |= {name: load.summary() for name, load in loads.items()}
        for name, load in updated.items():
            gained = load.client.metrics().since(before[name])
            vectors = gained.by("state", "catalog_vectors_total")
            results[name] |= {
                "share of vectors that were stale": vectors["stale"] / sum(vectors.values()),
                "rows updated": gained.total("update_upserts_total"),
                "a compaction fell within the measurement": load.has_begun_a_compaction(),
            }
        results["largest difference"] = _difference_from_predict(updated["exact"].client, workload, folder)
        return results


def under_a_compaction(folder: Path, scale: float = 1.0, lag_seconds: float = 600, rounds: int = 3) -> dict[str, Any]:
    """A saturated server with the lag and with updates, before a compaction and for the whole of one."""
    workload = CatalogWorkload(scale=scale)
    with _updated_load(workload, folder, lag_seconds) as load, ThreadPoolExecutor(1) as background:
        load.settle()
        before, during = [load.saturate() for _ in range(rounds)], []
        started, compacting = time.monotonic(), background.submit(load.client.compact, "")
        while not (during and compacting.done()):
            during.append(load.saturate())
        compacting.result()
        return {
            "lag s": lag_seconds,
            "compaction s": time.monotonic() - started,
            "saturated": {"before": MedianRange.of(before), "during": MedianRange.of(during)},
            "mean during / mean before": float(np.mean(during) / np.mean(before)),
        }


class _UpdatedLoad(Contender):
    """Rows are updated for as long as the server is under load."""

    def __init__(self, server: ServerProcess, workload: CatalogWorkload, folder: Path, lag_seconds: float) -> None:
        super().__init__(server.target, server.process.pid, workload, traffic=workload.drawn(folder))
        self.client, self._batches = AdminClient(server.target, timeout=3600), Batches(workload)
        self._lag_seconds, self._created = lag_seconds, time.monotonic()

    def measure(self, **load: Any) -> Step:
        with updating(self.client, self._batches):
            return super().measure(**load)

    def has_begun_a_compaction(self) -> bool:
        """The metrics count only compactions that have ended, so this also looks at what starts one."""
        metrics = self.client.metrics()
        return (
            metrics.total("update_compactions_total") > 0
            or metrics.total("update_overlay_fullness") >= COMPACTED_FROM
            or 0 < self._lag_seconds / 2 <= time.monotonic() - self._created
        )


@contextlib.contextmanager
def _updated_load(workload: CatalogWorkload, folder: Path, lag_seconds: float) -> Iterator[_UpdatedLoad]:
    with (
        tempfile.TemporaryDirectory(dir=folder) as state,
        serve(workload, workload.export(folder), state_dir=state, catalog_lag_seconds=lag_seconds) as server,
        _UpdatedLoad(server, workload, folder, lag_seconds) as load,
        load.client,
    ):
        load.measure(concurrency=1, seconds=0.05)
        yield load


def _traffics(
    workload: CatalogWorkload, folder: Path, kinds: Sequence[str], traces: Sequence[str]
) -> Iterator[tuple[str, Traffic]]:
    if "zipf" in kinds:
        yield "zipf", workload.drawn(folder)
    if "real" in kinds:
        for name, log in real_ids.logs(traces, workload.scale):
            yield name, workload.replayed(folder, name, log)
    if "uniform" in kinds:
        yield "uniform", workload.drawn(folder, zipf=0)


def _reads_a_miss(server: ServerProcess, workload: CatalogWorkload) -> float:
    """Ranks distinct items on a server that has just started, for a user whose bags are empty and cost no read."""
    with AdminClient(server.target) as client:
        before, user = client.metrics(), dict.fromkeys(USER_FEATURES, (np.empty(0, np.int64), np.zeros(1, np.int64)))
        items = np.random.default_rng(0).permutation(workload.items)[:1000]
        for some in np.array_split(items, len(items) // 4):  # Neighbours in one request would share their reads.
            client.rank(np.zeros(USER_DENSE_INPUTS, np.float32), user, some)
        gained = client.metrics().since(before)
    return gained.total("ssd_reads_total") / gained.total("cache_misses_total")


def _difference_from_predict(client: AdminClient, workload: CatalogWorkload, folder: Path) -> float:
    """`predict` pools every bag from the rows as they are now."""
    (bags, columns), ranked, predicted = workload.item_inputs(folder), [], []
    traffic = dataclasses.replace(workload.drawn(folder), seed=0)
    for ranking in itertools.islice(Rankings(client.metadata(), traffic).rankings(), 5):
        items, (group,) = ranking.candidates, ranking.user.groups
        user_bags = zip(group.names, np.split(group.values, group.lengths.cumsum()[:-1]), strict=True)
        user = {name: (ids, np.array([len(ids)])) for name, ids in user_bags}
        dense = np.repeat(ranking.user.dense[DENSE_NAME], len(items), axis=0)
        dense[:, USER_DENSE_INPUTS:] = columns[items]
        of_items = {name: (ids[items].ravel(), np.full(len(items), ids.shape[1])) for name, ids in bags.items()}
        ranked.append(client.rank(dense[:1], user, items)["default"])
        predicted.append(client.predict(dense, user | of_items, shared=USER_FEATURES)["default"])
    return checked(np.concatenate(ranked), np.concatenate(predicted))
