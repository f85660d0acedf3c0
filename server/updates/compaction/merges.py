"""The merges that run in the background. A large one takes minutes, and flushes must go on meanwhile.

A merge reads one base and writes files to a folder of its own. A later flush puts them in the place of the merge's
inputs. Files never change, so that is sound for as long as the inputs are there. A crash loses only the merge's work.
"""

import contextlib
import functools
import logging
import math
import secrets
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...bundle.folder import Bundle
from ...bundle.manifest import Manifest, RunSpec, ShardSpec
from ...bundle.pooling import as_pooled, outdated_tables
from ...system.patience import rest
from ..os_errors import explained
from .catalog import CatalogRefresh
from .fold import share_file
from .merged import MergedShard
from .pace import Pace, yield_the_cpu
from .rewrite import Rewriter
from .tiers import FAN_IN, Merge, Tiers

log = logging.getLogger(__name__)

_PAUSE_AFTER_FAILURE_SECONDS = 5
# From this backlog on, updates get a part of the rate of writing, which falls to the least as the backlog nears 1.
_BEHIND_FROM = 0.7
_MOST_FOR_UPDATES, _LEAST_FOR_UPDATES = 1 / 4, 1 / 64
_MOST_DELAY_SECONDS = 5


@dataclass(eq=False)
class _Job:
    """One merge, or the merges that rewrite a catalog with new vectors."""

    source: Bundle
    folder: Path
    merges: list[Merge]
    pooled_runs: set[str] | None  # The runs of embedding tables that the new vectors take in.
    head: str  # The newest base that has come from `source`, flush by flush.
    future: Future[list[ShardSpec | RunSpec]] = field(default_factory=Future)
    backlog: float = 0  # In that base.
    failed_at: float | None = None
    is_dropped: bool = False

    @functools.cached_property
    def inputs(self) -> set[str]:
        return set(self.pooled_runs or ()).union(*(merge.inputs for merge in self.merges))

    @property
    def is_finished(self) -> bool:
        return self.future.done() and not self.failed_at and not self.is_dropped

    @property
    def lane(self) -> object:
        """Jobs wait only for others of about their size."""
        if self.pooled_runs is not None:
            return "catalog"
        (merge,) = self.merges
        rows = merge.shard.rows if merge.into_shard else sum(run.rows for run in merge.runs)
        return merge.into_shard, int(math.log(1 + rows * merge.table.row_bytes, FAN_IN))


class Merges:
    """A model's jobs, for all of its versions. Each method takes a version's newest base."""

    def __init__(self, folder: Path, pace: Pace, tiers: Tiers) -> None:
        self._folder, self._pace, self._tiers = folder, pace, tiers
        self._update_pace = Pace(pace.bytes_a_second)
        self._jobs: list[_Job] = []
        self._progress = threading.Condition()  # Also the lock of the list and the lanes.
        self._lanes: defaultdict[object, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "coldrow-merge", yield_the_cpu)
        )

    def start(self, base: Bundle, pools: bool = False) -> None:
        """Starts the merges that are due. `pools` asks for new vectors in the catalog, however little has changed."""
        manifest, now = base.manifest, time.monotonic()
        if base.path.parent != self._folder:  # A version's own runs wait for its first flush.
            return
        with self._progress:
            self._drop(lambda job: now - (job.failed_at or now) > _PAUSE_AFTER_FAILURE_SECONDS)
            if not self.is_pooling(base) and (
                self._tiers.needs_pooling(manifest) or (pools and manifest.unpooled_runs)
            ):
                records = [(table, shard) for table in manifest.tables if table.holds_records for shard in table.shards]
                merges = [Merge(table, shard, shard.runs, into_shard=True) for table, shard in records]
                pooling = self._add(base, merges, {run.file_id for run in manifest.unpooled_runs})
                self._drop(
                    lambda job: job is not pooling and job in self._of(base) and bool(job.inputs & pooling.inputs)
                )
            for merge in self._tiers.merges(manifest, set().union(*(job.inputs for job in self._of(base)))):
                self._add(base, [merge], None)
            for job in self._of(base):
                job.backlog = max(self._tiers.backlog_of(manifest, merge) for merge in job.merges)

    @property
    def are_behind(self) -> bool:
        return self._backlog() > _BEHIND_FROM

    def delay_for(self, row_bytes: int) -> float:
        """The seconds that a batch should wait. Otherwise all would wait at once, for as long as a merge takes."""
        if (backlog := self._backlog()) <= _BEHIND_FROM:
            return 0
        share = max(_LEAST_FOR_UPDATES, _MOST_FOR_UPDATES * (1 - backlog) / (1 - _BEHIND_FROM))
        return self._update_pace.charge(int(min(row_bytes / share, _MOST_DELAY_SECONDS * self._pace.bytes_a_second)))

    def is_pooling(self, base: Bundle) -> bool:
        return any(job.pooled_runs is not None for job in self._of(base))

    def are_worth_a_flush(self, base: Bundle) -> bool:
        """Whether no more results will come soon. New vectors do not wait for any, as their lag is running."""
        jobs = self._of(base)
        is_idle = all(job.future.done() for job in jobs)
        return any(job.is_finished and (is_idle or job.pooled_runs is not None) for job in jobs)

    def wait(self, base: Bundle, for_all: bool = False) -> None:
        """Waits for the overdue merges, and raises if one fails. This thread runs only while they make progress."""
        for job in self._of(base):
            if for_all or job.backlog > 1:
                with self._progress:
                    self._progress.wait_for(job.future.done)
                if job.failed_at:
                    job.future.result()

    @contextlib.contextmanager
    def taken(self, base: Bundle, scratch: Path) -> Iterator[Bundle]:
        """Gives the base with the finished merges' files in it, as a bundle in `scratch` if there are any."""
        jobs, manifest = [job for job in self._of(base) if job.is_finished], base.manifest
        if not jobs:
            yield base
            return
        try:
            scratch.mkdir()
            for job in jobs:
                manifest = _with_results(manifest, job)
            made = {path.name: job.folder for job in jobs for path in job.folder.iterdir()}
            for file in manifest.files():
                if file in made:
                    replace(base, path=made[file]).link_or_copy(file, scratch / file)
                else:
                    share_file(base, file, scratch, self._folder)
            yield Bundle(base.name, scratch, base.version, manifest)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with self._progress:
                self._drop(jobs.__contains__)

    def move_on(self, base: Bundle, folded: Bundle) -> None:
        """The jobs go on for the next base, unless that has lost any of their inputs."""
        files = {spec.file_id for table in folded.manifest.tables for spec in table.row_files()}
        with self._progress:
            for job in self._of(base):
                job.head = folded.path.name if job.inputs <= files else ""
            self._drop(lambda job: not job.head)

    def drop(self, base: Bundle) -> None:
        with self._progress:
            self._drop(self._of(base).__contains__)

    def keep_only(self, heads: Collection[str]) -> set[str]:
        """Ends the jobs of all other bases. Returns the names of the folders that jobs still use."""
        with self._progress:
            self._drop(lambda job: job.head not in heads)
            self._jobs = [job for job in self._jobs if not (job.is_dropped and job.future.done())]
            sources = {job.source.path.name for job in self._jobs if not job.future.done()}
            return sources | {job.folder.name for job in self._jobs}

    def close(self) -> None:
        self.keep_only(())
        for lane in list(self._lanes.values()):
            lane.shutdown()

    def _backlog(self) -> float:
        return max((job.backlog for job in self._jobs if not (job.is_dropped or job.future.done())), default=0)

    def _of(self, base: Bundle) -> list[_Job]:
        is_compacted = base.path.parent == self._folder
        return [job for job in self._jobs if is_compacted and job.head == base.path.name and not job.is_dropped]

    def _drop(self, is_chosen: Callable[[_Job], bool]) -> None:
        for job in [job for job in self._jobs if not job.is_dropped and is_chosen(job)]:
            job.is_dropped = True
            job.future.cancel()

    def _add(self, base: Bundle, merges: list[Merge], pooled_runs: set[str] | None) -> _Job:
        job = _Job(base, self._folder / f"merge-{secrets.token_hex(8)}", merges, pooled_runs, base.path.name)
        job.future = self._lanes[job.lane].submit(self._run, job)
        job.future.add_done_callback(lambda _: self._announce())
        self._jobs = [*self._jobs, job]
        return job

    def _announce(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def _run(self, job: _Job) -> list[ShardSpec | RunSpec]:
        def pace(size_bytes: int) -> None:
            if job.is_dropped:
                raise CancelledError
            self._announce()
            rest(self._pace.charge(size_bytes))

        started, fields = time.monotonic(), {"model": job.source.name, "version": job.source.version}
        try:
            job.folder.mkdir()
            results = _merged(job, Rewriter(job.folder, pace))
        except Exception as error:
            shutil.rmtree(job.folder, ignore_errors=True)  # At once, as the disk may be full.
            if not job.is_dropped:
                job.failed_at, meaning = time.monotonic(), explained(error)
                log.error("a merge failed", extra=fields | {"error": str(meaning or error)}, exc_info=meaning is None)
            raise
        fields |= {"table": job.merges[0].table.name, "runs": sum(len(merge.runs) for merge in job.merges)}
        fields |= {"into": "shard" if job.merges[0].into_shard else "run"}
        log.info("merged", extra=fields | {"seconds": round(time.monotonic() - started, 3)})
        return results


def _merged(job: _Job, rewriter: Rewriter) -> list[ShardSpec | RunSpec]:
    shards = (MergedShard(job.source, merge.table, merge.shard).with_runs(merge.runs) for merge in job.merges)
    if job.pooled_runs is None:
        return [rewriter.shard_of(merged) if job.merges[0].into_shard else rewriter.run_of(merged) for merged in shards]
    with contextlib.ExitStack() as owner:
        new = CatalogRefresh(job.source, job.source, {}, (), owner)
        return [rewriter.shard_of(each, new.refresh) if new.is_due(each.shard) else each.shard for each in shards]


def _with_results(manifest: Manifest, job: _Job) -> Manifest:
    """A merge changes no row, so the vectors that held before it hold after it."""
    tables, outdated = {table.name: table for table in manifest.tables}, outdated_tables(manifest)
    for merge, result in zip(job.merges, job.future.result(), strict=True):
        table = tables[merge.table.name]
        shards = [_with_result(s, merge, result) if s.file == merge.shard.file else s for s in table.shards]
        tables[table.name] = table.with_shards(shards)
    manifest = manifest.model_copy(update={"tables": list(tables.values())})
    return as_pooled(manifest, job.pooled_runs or (), outdated if job.pooled_runs is None else ())


def _with_result(shard: ShardSpec, merge: Merge, result: ShardSpec | RunSpec) -> ShardSpec:
    if isinstance(result, ShardSpec):
        return result.model_copy(update={"runs": shard.runs[len(merge.runs) :]})
    first = [run.file_id for run in shard.runs].index(merge.runs[0].file_id)
    return shard.model_copy(update={"runs": [*shard.runs[:first], result, *shard.runs[first + len(merge.runs) :]]})
