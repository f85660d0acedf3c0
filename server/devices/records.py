"""Reads a catalog's records by item id, as unpooled rows of its tables."""

from collections.abc import Callable

import numpy as np

from .. import _native
from ..bundle.manifest import Manifest
from .batch import Batch
from .engine import SparseEngine

_BYTES_AT_ONCE = 2 << 20  # Of a wider table's answer, most of which is zeros for the ids that it lacks.
_COPIES = 4


class RecordReader:
    def __init__(self, manifest: Manifest, engine: SparseEngine) -> None:
        assert manifest.catalog
        self._engine = engine
        self._places = [engine.places[table] for table in manifest.catalog.tables]
        self.usual_bytes = 4 * self._places[0].columns.stop

    def read(self, ids: np.ndarray, batch: Batch, need: Callable[[int], None]) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns matrices of records, and each id's row among them all, or -1. `need` is told the bytes so far.

        Most records are in the first table. The others are asked only for the rest, and a table reads nothing for an
        id that its index lacks.
        """
        matrix = self._rows(0, ids, batch)
        matrices, rows, count, size_bytes = [matrix], np.arange(len(ids)), len(ids), matrix.nbytes
        missing = np.flatnonzero(matrix[:, 0] == 0)
        rows[missing] = -1
        for number, place in enumerate(self._places[1:] if len(missing) else (), 1):
            missing, step = missing[rows[missing] < 0], max(1, _BYTES_AT_ONCE // (4 * place.columns.stop))
            for first in range(0, len(missing), step):
                asked = missing[first : first + step]
                matrix = self._rows(number, ids[asked], batch)
                if len(found := np.flatnonzero(matrix[:, 0])):
                    matrices.append(matrix[found])
                    rows[asked[found]] = np.arange(count, count := count + len(found))
                    need(_COPIES * (size_bytes := size_bytes + matrices[-1].nbytes))
        return matrices, rows

    def _rows(self, number: int, ids: np.ndarray, batch: Batch) -> np.ndarray:
        place, bags = self._places[number], _native.Bags(self._engine.streams.count, 1)
        bags.add(np.array([place.stream]), ids, np.array([len(ids)]), None, None)
        reads = Batch([bags], [1], [frozenset()], batch.deadlines, batch.sequence)
        self._engine.run(reads, stays_on_host=True)
        batch.sequence = reads.sequence
        batch.add_costs(reads)
        return reads.outputs[place.output].view(np.uint32)
