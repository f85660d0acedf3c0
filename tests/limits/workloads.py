"""Work of any size. Each function takes a server or a folder, and a size. It prepares the work, and returns it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import coldrow
from coldrow.updates.batch import Batch, TableChange
from coldrow.updates.shared_log.messages import Assembler, parsed
from coldrow.workload.traces.reader import Trace
from tests.fuzz.make_corpus import Attention
from tests.fuzz.shared_log import Listed
from tests.support import http
from tests.support.bundles import singles, weights

from .models import ROWS, client_of, weighted_bags, weighted_items

RANDOM = np.random.default_rng(0)


def _call(server, model, method, *arguments, **keywords):
    def work():
        with client_of(server, model) as client:
            getattr(client, method)(*arguments, **keywords)

    return work


def samples(server, count):
    return _call(
        server, "weighted", "predict", None, dict.fromkeys(["user", "tags", "words"], weighted_bags(count, 10))
    )


def bag(server, count):
    return _call(server, "narrow", "lookup", {"f": (RANDOM.integers(ROWS, size=count), [count])})


def json_ids(server, count):
    body = json.dumps({"sparse": {"f": RANDOM.integers(ROWS, size=(count // 20, 20)).tolist()}}).encode()
    return lambda: http.call(server, "/models/narrow/lookup", body)[1]["outputs"]


def candidates(server, count):
    return _call(server, "weighted", "rank", None, {"user": weighted_bags(1, 1)}, RANDOM.integers(100, 112, count), 10)


def updated_rows(server, count):
    return _call(server, "narrow", "update", {"f": (RANDOM.permutation(ROWS)[:count], weights(count, 1))})


def updated_items(server, count):
    return _call(server, "weighted", "update", items=weighted_items(np.arange(count) + 1000, 20))


def _loading(path, method, *arguments):
    """The second call is the first that the faster back ends take."""

    def work():
        with coldrow.load(path, "8MiB") as model:
            for _ in range(2):
                getattr(model, method)(*arguments)

    return work


def _tables(count):
    return [coldrow.Table(f"t{number}", weights(100, 8)) for number in range(count)]


def exported_tables(folder, count):
    tables = _tables(count)
    return lambda: coldrow.export_tables(folder, tables)


def loaded_tables(folder, count):
    sparse = {f"t{number}": singles(range(64)) for number in range(count)}
    return _loading(coldrow.export_tables(folder, _tables(count)), "lookup", sparse)


def shards(folder, count):
    """The lookup has 100 ids for each shard."""
    table = coldrow.Table("f", weights(100 * count, 4), sharding=("row_wise", count))
    return _loading(coldrow.export_tables(folder, [table]), "lookup", {"f": singles(range(100 * count))})


class Towers(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.Embedding(100, 8) for _ in range(count))
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(count))

    def forward(self, user, ids):
        for number, (table, layer) in enumerate(zip(self.tables, self.layers, strict=True)):
            user = layer(user).relu() + table(ids[:, number])
        return user.sum(1)


def exported_graph(folder, count):
    model, example = Towers(count).eval(), (torch.ones(3, 8), torch.randint(100, (3, count)))
    return lambda: coldrow.export(model, folder, example, storage={"*": "ssd"})


def loaded_graph(folder, count):
    dense = {"user": np.ones((1, 8), np.float32), "ids": RANDOM.integers(100, size=(64, count))}
    path = exported_graph(folder, count)()

    def work():
        with coldrow.load(path, "8MiB") as model:
            for _ in range(2):
                model.predict(dense, shared=["user"])

    return work


def catalog(folder, count):
    items = {"item": RANDOM.integers(20, size=count), "price": RANDOM.random(count), "is_new": np.arange(count) % 2 > 0}
    pq.write_table(pa.table({"item_id": np.arange(count), **items}), folder / "items.parquet")
    example = (torch.ones(3, 5, dtype=torch.int64), *(torch.tensor(column[:3]) for column in items.values()))
    options = {"catalog": coldrow.Catalog.from_parquet(folder / "items.parquet"), "storage": {"*": "ssd"}}
    return lambda: coldrow.export(Attention().eval(), folder / "model", example, **options)


def row_groups(folder, count):
    rows = pa.FixedSizeListArray.from_arrays(weights(100 * count, 4).ravel(), 4)
    pq.write_table(pa.table({"id": np.arange(len(rows)), "embedding": rows}), folder / "t.parquet", row_group_size=100)
    return lambda: coldrow.export_tables(folder / "model", [coldrow.Table.from_parquet("f", folder / "t.parquet")])


def _reading(folder, lines, columns):
    names = [f"f{number}" for number in range(columns)]
    block = "".join(",".join(map(str, row)) + "\n" for row in RANDOM.integers(ROWS, size=(100, columns)))
    (folder / "trace").write_text(",".join(names) + "\n" + block * (lines // 100))
    return lambda: sum(1 for _ in Trace(folder / "trace", names).blocks(16384))


def logged_tables(_, count):
    ids, log = np.arange(10), Listed()
    parts = ids, ids[:0], np.ones(10, np.float32), np.zeros((10, 32), np.uint8)
    batch = Batch(0, 0, [TableChange(f"t{number}", "fp32", 8, *parts) for number in range(count)])
    return lambda: Assembler(log, "m").batch_of(log.publish("m", batch), parsed(log.messages[-1]))


# Each has its usual size.
ON_A_SERVER = {
    "samples": (samples, 6_000),
    "bag": (bag, 100_000),
    "json-ids": (json_ids, 100_000),
    "candidates": (candidates, 1_000),
    "updated-rows": (updated_rows, 50_000),
    "updated-items": (updated_items, 5_000),
}
WORKLOADS = {
    "exported-tables": (exported_tables, 50),
    "loaded-tables": (loaded_tables, 50),
    "shards": (shards, 200),
    "exported-graph": (exported_graph, 15),
    "loaded-graph": (loaded_graph, 15),
    "catalog": (catalog, 100_000),
    "row-groups": (row_groups, 200),
    "trace-lines": (lambda folder, count: _reading(folder, count, 10), 50_000),
    "trace-columns": (lambda folder, count: _reading(folder, 1000, count), 100),
    "logged-tables": (logged_tables, 500),
} | ON_A_SERVER
