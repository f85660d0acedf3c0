"""One version of a model, loaded: its tables, its dense part, and the pipeline through them."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from .. import _native
from ..bundle.folder import Bundle
from ..bundle.overlay import Overlay
from ..bundle.remap import id_map_names
from ..dense.dense_part import DensePart
from ..devices.batch import Batch
from ..devices.engine import SparseEngine
from ..devices.placement import CpuKernel
from ..devices.shard_servers import ShardServers
from ..devices.transfers import Transfers
from ..kernels.store import RowStore
from ..result import Result
from ..runtime.check import Limits, OutOfRange, RequestChecker
from ..runtime.lag import Lag
from ..runtime.pipeline import NO_GATE, Pipeline
from ..runtime.ranking import Ranker
from ..runtime.request import Kind, Request
from ..runtime.request_memory import RequestMemory
from ..runtime.scoring import Scorer
from ..wire.inputs import Inputs
from ..wire.outputs import check_outputs
from ..wire.ranking import CANDIDATES, UNKNOWN, Ranking
from .footprint import Budget


@dataclass(frozen=True)
class Host:
    """What all the models of a process share."""

    store: RowStore
    gpu: Transfers | None = None
    cpu_kernel: CpuKernel = "native"
    out_of_range: OutOfRange = "error"
    limits: Limits = field(default_factory=Limits)
    budget: Budget = field(default_factory=Budget)
    shard_servers: ShardServers | None = None  # On a front.
    request_memory: RequestMemory | None = None  # On a server.
    catalog_lag_seconds: float = 0.0


class LoadedModel:
    """Safe to call from many threads.

    It has holders: whoever made it, and each who has called `hold` since. The last `release` frees its files and
    memory. Its name, version and manifest can still be read after that.
    """

    def __init__(
        self, origin: Bundle, host: Host, overlay: Overlay | None = None, like: "LoadedModel | None" = None
    ) -> None:
        """It takes the overlay over, whose base is the version or what compaction made of it.

        `like` may lend its dense part.
        """
        self.origin, self.overlay, self.digest = origin, overlay, origin.manifest.digest()
        self._holders = _native.Count(1)
        with contextlib.ExitStack() as owner:
            if overlay:
                owner.callback(overlay.close)
            base = overlay.base if overlay else origin
            self.manifest = owner.enter_context(host.budget.placed(base, overlay is not None))
            self.bundle = bundle = dataclasses.replace(base, manifest=self.manifest)
            self.name, self.version = bundle.name, bundle.version
            self.engine = SparseEngine(
                bundle, host.store, host.gpu, host.cpu_kernel, overlay, host.shard_servers, owner
            )
            part, lender = None, like.pipeline.scorer if like and like.digest == self.digest else None
            if self.manifest.dense:
                device = host.gpu.device if host.gpu else torch.device("cpu")
                part = lender.part if lender else DensePart.load(bundle, device)
            self.dense_spec = part.spec if part else None
            checker = RequestChecker(self.manifest, part, self.engine, host.limits, host.out_of_range)
            scorer = Scorer(part, self.manifest, self.engine, checker, host.gpu, host.request_memory) if part else None
            ranker = None
            if part and self.manifest.catalog:
                earlier = like.pipeline.ranker if like else None
                lag = earlier.lag if earlier else Lag(host.catalog_lag_seconds)
                ranker = Ranker(self.manifest, part.spec, checker, self.engine, host.request_memory, lag)
            self.pipeline: Pipeline = Pipeline(bundle, checker, self.engine, scorer, ranker, host.gpu)
            self.resources = owner.pop_all()

    def hold(self) -> bool:
        """False if it has been freed."""
        return self._holders.add_unless_zero()

    def release(self) -> None:
        if self._holders.add(-1) == 0:
            self.pipeline.close()
            self.resources.close()

    @property
    def is_superseded(self) -> bool:
        return self.overlay is not None and self.overlay.is_superseded

    @property
    def is_shard(self) -> bool:
        return self.manifest.part is not None and self.manifest.part.shard is not None

    @functools.cached_property
    def id_map_names(self) -> dict[str, str]:
        return id_map_names(self.manifest)

    def check(self, kind: Kind, inputs: Inputs | Ranking) -> Request:
        """Takes a request as far as the queue, for a caller that makes its batches itself."""
        return self.pipeline.answer(kind, inputs, lambda request: request)

    def check_outputs(self, kind: Kind, wanted: Iterable[str]) -> None:
        """Refuses a name before the request has cost anything."""
        spec = self.manifest.dense if kind != "lookup" else None
        known = [output.name for output in spec.outputs] if spec else list(self.engine.places)
        check_outputs(wanted, [CANDIDATES, *known, UNKNOWN] if kind == "rank" else known)

    def run(self, requests: list[Request]) -> tuple[list[Result], Batch]:
        """Answers requests from `check` as one batch."""
        assert requests[0].run
        return requests[0].run(requests, NO_GATE)

    def totals(self) -> Counter[str]:
        return self.pipeline.totals()

    def table_counters(self) -> dict[str, Counter[str]]:
        """For each table that is virtual or may have rows on SSD. A catalog counts as one table."""
        tables: dict[str, Counter[str]] = {}
        records = self.manifest.catalog.tables if self.manifest.catalog else []
        for name, shards in self.engine.placement.counted.items():
            counts: Counter[str] = Counter()
            for shard in shards:
                counts.update(shard.native.counters())
            if name in records[:-1]:  # An id that this table lacks is asked of the next.
                counts["lookups"] -= counts.pop("unknown", 0)
            if shards:
                of_table = Counter(
                    lookups=counts["lookups"],
                    cache_hits=max(0, counts["lookups"] - counts["misses"] - counts["unknown"]),
                    cache_misses=counts["misses"],
                    unknown_ids=counts["unknown"],
                    repeated_lookups=counts["repeated"],
                    ssd_reads=counts["reads"],
                    ssd_rows_read=counts["rows_read"],
                )
                tables.setdefault(records[0] if name in records else name, Counter()).update(of_table)
        return tables
