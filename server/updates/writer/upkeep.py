"""Decides when a model's overlay is flushed, and when its virtual tables are evicted from."""

import logging
import time
from collections.abc import Callable

from ...bundle.manifest import TableSpec
from ...bundle.parts import held_share
from ...config.settings import Settings
from ..compaction.tiers import Tiers, keys_in
from ..live import COMPACTED_FROM, LiveModel
from ..os_errors import explained
from ..overlay.feed import OverlayFeed

log = logging.getLogger(__name__)

_PAUSE_AFTER_FAILURE_SECONDS = 5
# A policy may leave a table above its budget, so another pass waits for this share of the budget in changes.
_GROWTH_BETWEEN_PASSES = 0.1


class Upkeep:
    def __init__(
        self, model: LiveModel, settings: Settings, propose_eviction: Callable[[list[str]], None] | None = None
    ) -> None:
        """With a shared log, an eviction is proposed to all servers, and each makes it when it comes back."""
        self._model, self._settings, self._propose_eviction = model, settings, propose_eviction
        self._started, self._paused_until = time.time(), 0.0
        self._pooled_at: dict[str, float] = {}  # By version.

    def run_once(self) -> None:
        if time.monotonic() < self._paused_until or self._model.has_lost_its_log:
            return
        try:
            self._model.trim(self._settings.update_log_size)  # First: it frees space, and compaction may fail for none.
            feeds = self._model.feeds
            # A version whose readers have yet to leave its last overlay would otherwise pile bases up.
            moving = {feed.digest for feed in feeds if feed.changes.superseded}
            for feed in (feed for feed in feeds if feed.digest not in moving):
                evict = [table.name for table in feed.base.manifest.tables if self._is_due(table, feed)]
                is_needed = feed.fullness() >= COMPACTED_FROM or self._holds_the_log_back(feed)
                if self._propose_eviction:
                    start, is_owed = feed.base.manifest.update_sequence, self._model.owes_eviction(feed.base)
                    if evict and not self._model.log.next_eviction(feed.base.manifest):
                        self._propose_eviction(evict)
                    evict, is_needed = [], is_owed or (is_needed and self._model.settled > start)
                if lags := self._lags(feed):
                    self._pooled_at[feed.digest] = time.monotonic()
                if evict or is_needed or lags or self._model.merges.are_worth_a_flush(feed.base):
                    self._model.flush(feed.copies.best(), evict, pools=lags)
            self._model.upkeep_error = ""
        except Exception as error:
            meaning = explained(error)
            self._model.upkeep_error = str(meaning or f"{type(error).__name__}. The server's log has the details.")
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_SECONDS
            log.error("compaction failed", extra={"error": str(meaning or error)}, exc_info=meaning is None)

    def _lags(self, feed: OverlayFeed) -> bool:
        """Whether the catalog's vectors must be pooled again now, to be ready before their lag runs out."""
        manifest, seconds = feed.base.manifest, self._settings.catalog_lag_seconds
        if not (seconds and manifest.pooled_tables) or self._model.merges.is_pooling(feed.base):
            return False
        is_changed = not manifest.pooled_tables.isdisjoint(feed.changed_tables)
        if not (manifest.unpooled_runs or (is_changed and self._model.settled > manifest.update_sequence)):
            return False
        return time.monotonic() - self._pooled_at.setdefault(feed.digest, time.monotonic()) >= seconds / 2

    def _holds_the_log_back(self, feed: OverlayFeed) -> bool:
        updates, start = self._model.log, feed.base.manifest.update_sequence
        is_too_large = updates.state.size_bytes > self._settings.update_log_size
        return is_too_large and self._model.settled > start and not updates.has_any(through=start)

    def _is_due(self, table: TableSpec, feed: OverlayFeed) -> bool:
        if table.eviction is None or not (share := held_share(table)):
            return False
        settings = self._settings
        if 0 < settings.evict_seconds <= time.time() - (self._model.log.state.evicted_at or self._started):
            return True
        if self._model.settled <= feed.base.manifest.update_sequence:  # A pass would judge the same rows again.
            return False
        shards = [shard for shard in table.shards if shard.is_held]
        written, rows = feed.upserts[table.name], sum(shard.total_rows for shard in shards)
        # A pass leaves no runs. Nor does a merge into a shard, so the wait must end before such a merge is due.
        changed = written + sum(keys_in(shard.runs) for shard in shards)
        longest_wait = Tiers.of(settings).share_of(table) / 2 * sum(shard.rows for shard in shards)
        by_size = settings.evict_size and max(1, settings.evict_size // table.row_bytes)
        budgets = [share * limit for limit in (table.eviction.trigger_rows, settings.evict_rows, by_size) if limit]
        # Without a read, a new id cannot be told from a stored one, so every write counts as new.
        return any(
            rows + written > budget and changed >= min(_GROWTH_BETWEEN_PASSES * budget, longest_wait)
            for budget in budgets
        )
