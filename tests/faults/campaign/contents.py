"""What a version holds after some updates, as docs/updates.md describes it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .models import EVICTED_BELOW, PRUNED, VIRTUAL, Layout, dtype_of, rounded


class Change(NamedTuple):
    slots: np.ndarray  # Or ids, if it is `by_id`.
    rows: np.ndarray
    deleted: np.ndarray
    dtype: str  # Of the table in the version that the server checks the batch against.
    by_id: bool


@dataclass(eq=False)
class Update:
    sequence: int
    lineage: str | None
    changes: dict
    items: dict
    deleted_items: list


class Contents(NamedTuple):
    rows: dict  # By table. A row that is deleted or absent has zeros.
    items: dict
    written_at: np.ndarray | int = 0  # The update that last wrote each row of the virtual table.

    def after(self, update, layout):
        rows, written_at = dict(self.rows), self.written_at
        for table, (slots, values, deleted, dtype, by_id) in update.changes.items():
            values = rounded(values, dtype)
            values = values if dtype == dtype_of(layout, table) else rounded(values, dtype_of(layout, table))
            if by_id and table == PRUNED:
                slots, deleted = layout.id_map[slots], layout.id_map[deleted]
                slots, values, deleted = slots[slots >= 0], values[slots >= 0], deleted[deleted >= 0]
            rows[table] = rows[table].copy()
            rows[table][slots], rows[table][deleted] = values, 0
            if table == VIRTUAL:
                written_at = np.where(np.isin(np.arange(len(rows[table])), slots), update.sequence, written_at)
        items = {slot: item for slot, item in (self.items | update.items).items() if slot not in update.deleted_items}
        return Contents(rows, items, written_at)

    def evicted_at(self, sequence):
        """After a pass that followed that update, or no pass if it is None. An earlier pass took no other rows."""
        if sequence is None:
            return self
        is_evicted = (np.linalg.norm(self.rows[VIRTUAL], axis=1) < EVICTED_BELOW) & (self.written_at <= sequence)
        return self._replace(rows=self.rows | {VIRTUAL: self.rows[VIRTUAL] * ~is_evicted[:, None]})


@dataclass(eq=False)
class Version:
    layout: Layout
    own: Contents
    update_sequence: int = 0
    lineage: str | None = None
    _last: tuple = field(default=((), None), repr=False)

    def contents(self, updates):
        """It goes on from the last call's result where it can."""
        taken = tuple(u for u in updates if u.sequence > self.update_sequence and u.lineage in (None, self.lineage))
        applied, contents = self._last
        if contents is None or taken[: len(applied)] != applied:
            applied, contents = (), self.own
        for update in taken[len(applied) :]:
            contents = contents.after(update, self.layout)
        self._last = taken, contents
        return contents
