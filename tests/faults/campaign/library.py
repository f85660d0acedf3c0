"""Each model is exported once in each layout. A new whole version is a copy of one of those, with its own history."""

import functools
from datetime import UTC, datetime

import numpy as np

from coldrow.bundle.folder import ModelFolder
from coldrow.export.distributed.process_group import ProcessGroup
from coldrow.export.write.staging import staged

from .contents import Contents
from .models import ITEMS, ROWS, VIRTUAL, dtype_of, export, random_items, random_rows, rounded


class Library:
    def __init__(self, folder):
        self._folder = folder
        self.get = functools.cache(self._export)

    def _export(self, kind, number):
        """Returns the version's path and its contents."""
        layout = kind.LAYOUTS[number]
        random = np.random.default_rng(layout.seed)
        rows = {table: random_rows(table, random, ROWS) for table in kind.TABLES}
        if VIRTUAL in rows:
            rows[VIRTUAL][random.random(ROWS) < 0.3] = 0
        items = random_items(kind, random, ITEMS * 3 // 4)
        path = export(self._folder / str(layout.seed), kind, layout, rows, items)
        return path, Contents({table: rounded(rows[table], dtype_of(layout, table)) for table in rows}, items)


def copy_version(source, folder, update_sequence, lineage):
    bundle = ModelFolder.at(source).open()
    history = {"update_sequence": update_sequence, "lineage": lineage or "", "created": datetime.now(UTC).isoformat()}
    with staged(folder, (), ProcessGroup()) as staging:
        for file in bundle.manifest.files():
            bundle.link_or_copy(file, staging.path / file)
        staging.publish(bundle.manifest.model_copy(update=history))
