"""A catalog's items on each of their ways in: from Parquet files, from updates, and from stored records."""

import contextlib
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import coldrow
from coldrow import _native
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.items import conformed
from coldrow.bundle.records import RecordFormat
from coldrow.bundle.virtual import TAIL
from coldrow.clients.updates import add_items, update_request
from coldrow.export.sources.parquet import ParquetColumn
from coldrow.kernels.record_pooling import RecordPooler
from coldrow.models.live_items import try_items
from coldrow.runtime.candidates import Joiner
from coldrow.updates.batch import Batch, checked_batch
from coldrow.wire.inputs import gather_inputs

from . import corpus, mutate
from .requests import Requests
from .traces import ARRAYS


def with_catalogs():
    bundles = [ModelFolder.at(path).open() for path in corpus.MODELS]
    return [bundle for bundle in bundles if bundle.manifest.catalog]


def assert_read_back(manifest, items):
    """Items that were accepted come out of their records as they went in."""
    records = RecordFormat(manifest, manifest.catalog)
    packed, widths = records.pack(items), [table.dim for table in manifest.tables if table.holds_records]
    chosen, matrices = zip(*records.by_width(packed, widths), strict=True)
    rows = np.argsort(np.concatenate([np.flatnonzero(each) for each in chosen]))
    read = records.unpack([matrix.view(np.uint32) for matrix in matrices], rows)
    for name, column in items.columns.items():
        section = records.section["values", name]
        assert np.array_equal(read.values(section), column.values, equal_nan=True)
        assert np.array_equal(read.lengths(section), column.lengths)


class Sources:
    """Parquet files with other types, other names and damaged bytes, as far as export's records."""

    PARTITIONS = ["", "", "", "", "brand=7", "price=x", "item=__HIVE_DEFAULT_PARTITION__", "item_id=1e3", "=", "x=%ff"]

    def __init__(self, scratch):
        random, self.files = np.random.default_rng(0), []
        for number, partition in enumerate(self.PARTITIONS):
            self.files.append((scratch / str(number), scratch / str(number) / partition / "items.parquet"))
            self.files[-1][1].parent.mkdir(parents=True)
            self.files[-1][1].touch()
        manifests = [bundle.manifest for bundle in with_catalogs()]
        self.seeds = [(m, _columns(corpus.items(m, random, [5, 6, 7]))) for m in manifests for _ in range(4)]
        self.words = sorted({name for _, columns in self.seeds for name in columns})
        index = {"kind": "range", "name": "item_id", "start": 0, "stop": 3, "step": 1}
        self.pandas = json.dumps({"index_columns": [index], "columns": []})

    def __call__(self, pick):
        (manifest, columns), (root, path) = pick.choice(self.seeds), pick.choice(self.files)
        names, arrays, metadata, way = list(columns), list(columns.values()), None, pick.random()
        for at in (pick.randrange(len(names)) for _ in mutate.times(pick) if way < 0.5):
            if pick.random() < 0.3:
                names[at] = mutate.text(pick, names[at], self.words)
            else:
                arrays[at] = pick.choice([*ARRAYS, *arrays])
        if 0.5 < way < 0.6:
            notes, names, arrays = json.loads(self.pandas), names[1:], arrays[1:]
            mutate.document(pick, notes, self.words)
            text = json.dumps(notes).encode()
            metadata = {"pandas": mutate.raw(pick, text) if pick.random() < 0.1 else text}
        file = io.BytesIO()
        table = pa.Table.from_arrays(arrays, names, metadata=metadata)
        pq.write_table(table, file, row_group_size=2, compression="none", store_schema=way < 0.8)
        data = bytearray(file.getvalue())
        for _ in mutate.times(pick) if way > 0.65 else ():
            mutate.in_place(pick, data)
        mutate.overwrite(path, data)

        if pick.random() < 0.15:  # As a table's rows.
            column = ParquetColumn(root, pick.choice(list(columns)))
            assert column.narrow(0, 0, column.shape[0]).shape == column.shape
            return
        catalog = coldrow.Catalog.from_parquet(root)
        assert len(catalog) >= 0
        for items in catalog.chunks(pick.choice([None, catalog.names])):
            assert_read_back(manifest, conformed(items, manifest.catalog))


def _columns(catalog):
    (items,) = catalog.chunks()
    columns = {"item_id": pa.array(items.ids)}
    for name, (values, lengths, weights) in items.columns.items():
        offsets = np.concatenate([[0], lengths.cumsum()])
        columns[name] = pa.array(values) if (lengths == 1).all() else pa.ListArray.from_arrays(offsets, values)
        if weights is not None:
            columns[f"{name}_weights"] = pa.ListArray.from_arrays(offsets, weights)
    return columns


class Items(Requests):
    """Updates of items, as far as the log's entry and the records of every version. A shared log must take them too."""

    def seeds_for(self, pick, models):
        models = [model for model in models if model.manifest.catalog]
        self.manifests = [model.manifest for model in models]
        return [self.seed(pick, model) for model in models for _ in range(10)], []

    def seed(self, pick, model):
        random, ids = np.random.default_rng(pick.getrandbits(32)), [-5, 100, 2**62][: pick.choice([1, 2, 3])]
        request = update_request(model.name, None, None, None, None)
        return add_items(request, corpus.items(model.manifest, random, ids), [101]), self.handle, model.name

    def handle(self, request, call):
        model = call.model(request.model)
        try_items(request, model)
        written = checked_batch(request, model.manifest)
        batch = Batch.from_bytes(1, written.to_bytes())
        assert batch.to_bytes() == written.to_bytes()
        try:
            if batch.size:  # An empty one asks for a publisher's last sequence.
                batch.require_sound()
        except coldrow.ColdrowError as error:
            raise AssertionError("a shared log would skip a batch that was acknowledged") from error
        for manifest in self.manifests:
            batch.changes_in(manifest)
        if batch.items and len(batch.items.items.ids):
            assert_read_back(model.manifest, batch.items.items)


class Records:
    """Records that have passed their page's checksum, as `rank` joins them and as a compaction pools them again."""

    def __init__(self, scratch):
        random, self.owner, self.seeds = np.random.default_rng(0), contextlib.ExitStack(), []
        for bundle in with_catalogs():
            manifest = bundle.manifest
            records = RecordFormat(manifest, manifest.catalog)
            pooler, joiner = RecordPooler(bundle, records, 1 << 20, 0, self.owner), Joiner(records, manifest.dense)
            user = joiner.user_side(gather_inputs(*corpus.user(manifest, random), None))
            table = next(table for table in manifest.tables if table.holds_records)
            with bundle.open_shard(table, table.shards[0]) as file:
                rows = file.read_rows(0, table.rows).copy()
            self.seeds.append((manifest.catalog, records, pooler, joiner, user, rows))

    def __call__(self, pick):
        catalog, records, pooler, joiner, user, rows = pick.choice(self.seeds)
        rows = rows[pick.sample(range(len(rows)), pick.choice([1, 2, 3]))]
        for _ in mutate.times(pick):
            change_record(pick, rows[pick.randrange(len(rows)), : -TAIL.itemsize], len(records.section))
        sections = records.unpack([rows[:, : -TAIL.itemsize].copy().view(np.uint32)], np.arange(len(rows)))
        for spec in (spec for spec in catalog.inputs if spec.shape is not None):  # Or items would get each other's.
            assert (sections.lengths(records.section["values", spec.name]) == np.prod(spec.shape)).all()
        joiner.add_vectors(_native.StoredVectors(0), sections)
        joiner.inputs(user, sections)
        pooler.refresh(rows, dict.fromkeys(catalog.pooled_from, lambda ids: ids % 2 == 0))


def change_record(pick, record, sections):
    """Mostly the header. Words that move from one section to another leave the record's size as it was."""
    header, way = record[: 2 * (1 + sections)].view(np.uint16), pick.random()
    first, second = pick.randrange(len(header)), pick.randrange(len(header))
    if way < 0.3:
        moved = pick.randrange(int(header[first]) + 1)
        header[first] -= moved
        header[second] = (int(header[second]) + moved) % 2**16
    elif way < 0.6:
        header[first] = mutate.integer(pick, int(header[first])) % 2**16
    else:
        data = bytearray(record)
        mutate.in_place(pick, data)
        record[:] = np.frombuffer(data, np.uint8)
