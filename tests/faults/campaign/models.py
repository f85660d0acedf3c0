"""The user's two models, how they are exported, and what they answer for given rows.

Outside this file, a row goes by its **slot**, a number below ROWS, and a sample is a dictionary of lists of slots. The
exception is the pruned table, whose samples hold ids.
"""

import contextlib
import functools
import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, PoolingType
from torchrec.modules.embedding_configs import FeatureL2NormBasedEvictionPolicy

import coldrow
from tests.support import reference

ROWS, DIM, ITEMS = 400, 16, 160
VIRTUAL, PRUNED = "entities", "cities"
PRUNED_IDS, NEVER_PRUNED = ROWS + 100, 200
EVICTED_BELOW = 1.0  # A row's norm.
_SPREAD = -0x61C8864680B583EB


def wide_ids(slots):
    """The 64-bit ids of items and of a virtual table's rows."""
    return np.asarray(slots, np.int64) * _SPREAD


def rounded(rows, dtype):
    """The values that a table of that type holds, by FBGEMM's own quantizer."""
    if dtype.startswith("fp") or not len(rows):
        return rows.astype(np.float16 if dtype == "fp16" else np.float32).astype(np.float32)
    bits, ops = int(dtype[3:]), torch.ops.fbgemm
    packed = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(rows), bits)
    return ops.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, bits).numpy()


class Layout(NamedTuple):
    """How a model is exported. The seed decides its dense weights and its id map."""

    seed: int
    dtype: dict
    storage: dict
    sharding: dict

    @property
    def id_map(self):
        return _id_map(self.seed)


@functools.cache
def _id_map(seed):
    random, rows = np.random.default_rng(seed), np.full(PRUNED_IDS, -1)
    others = random.choice(np.arange(NEVER_PRUNED, PRUNED_IDS), ROWS - NEVER_PRUNED, replace=False)
    rows[np.concatenate([np.arange(NEVER_PRUNED), others])] = random.permutation(ROWS)
    return rows


def _top(inputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


class Shop(torch.nn.Module):
    """TorchRec's tables, of which one is virtual and one is pruned."""

    TABLES = ("users", "tags", "words", "brands", VIRTUAL, PRUNED)
    OF_USER = {"user": "users", "history": "tags", "session": VIRTUAL, "home": PRUNED}
    OF_ITEM = {"tags": "tags", "words": "words", "brand": "brands", "sellers": VIRTUAL, "cities": PRUNED}
    LAYOUTS = (
        Layout(
            1,
            {"*": "int8", "tags": "int4", "words": "fp16", "brands": "fp32"},
            {"*": "ssd", "brands": "cpu"},
            {"users": ("row_wise", 2), "tags": ("column_wise", 2), VIRTUAL: ("row_wise", 2)},
        ),
        Layout(
            2,
            {"*": "fp16", "users": "int2", "tags": "int8", "brands": "int4"},
            {"*": "ssd", "users": "cpu", "words": ["ssd", "cpu"]},
            {"words": ("row_wise", 2), PRUNED: ("row_wise", 3)},
        ),
    )

    def __init__(self, for_export=False):
        super().__init__()
        options = {table: {"rows": ROWS} for table in self.TABLES}
        options["words"]["pooling"] = PoolingType.MEAN
        if for_export:
            policy = FeatureL2NormBasedEvictionPolicy(eviction_threshold=EVICTED_BELOW)
            options[VIRTUAL] = {"rows": 2**50, "use_virtual_table": True, "virtual_table_eviction_policy": policy}
            options[PRUNED] = {"rows": PRUNED_IDS, "num_embeddings_post_pruning": ROWS}
        features = self.OF_USER | self.OF_ITEM
        configs = [
            reference.table(table, dim=DIM, features=[f for f in features if features[f] == table], **options[table])
            for table in self.TABLES
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta" if for_export else "cpu"))
        self.top = _top(len(features) * DIM + 2)

    def forward(self, dense, sparse):
        return self.top(torch.cat([dense, self.tables(sparse).values()], 1)).squeeze(1)

    def table(self, name):
        return self.tables.embedding_bags[name]

    @staticmethod
    def bag(feature, random):
        length = random.integers(60 if feature == "tags" and random.random() < 0.05 else 4)
        return random.integers(PRUNED_IDS if feature in ("home", "cities") else ROWS, size=length).tolist()

    @classmethod
    def request(cls, samples):
        """`(dense, sparse)` of users, of items or of both."""
        tables = {f: table for f, table in (cls.OF_USER | cls.OF_ITEM).items() if f in samples[0]}
        bags = {feature: coldrow.bags([sample[feature] for sample in samples]) for feature in tables}
        sparse = {f: (wide_ids(ids) if tables[f] == VIRTUAL else ids, lengths) for f, (ids, lengths) in bags.items()}
        return {"dense": np.float32([[s[key] for key in ("age", "price") if key in s] for s in samples])}, sparse

    @classmethod
    def catalog(cls, items):
        dense, sparse = cls.request(list(items.values()))
        return coldrow.Catalog(wide_ids(list(items)), sparse, dense, columns={"dense": [1]})

    def scores(self, samples, layout):
        """The virtual table has zeros in the slots of the ids that it lacks."""
        bags = {feature: [sample[feature] for sample in samples] for feature in self.OF_USER | self.OF_ITEM}
        for feature in ("home", "cities"):
            bags[feature] = [[row for row in layout.id_map[bag].tolist() if row >= 0] for bag in bags[feature]]
        dense = torch.tensor([[sample["age"], sample["price"]] for sample in samples])
        return self(dense, reference.kjt({feature: coldrow.bags(each) for feature, each in bags.items()}))

    def export(self, path, layout, example, **options):
        state, stem = self.state_dict(), f"tables.embedding_bags.{VIRTUAL}.weight"
        slots = state[stem].any(1).nonzero()[:, 0]
        state |= {stem: state[stem][slots], f"{stem}_id": torch.from_numpy(wide_ids(slots))[:, None]}
        dense, sparse = self.request(example)
        inputs = torch.from_numpy(dense["dense"]), reference.kjt(sparse)
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, checkpoint := Path(folder, "checkpoint"))
            options |= {"checkpoint": checkpoint, "index_remapping": {PRUNED: layout.id_map}}
            return coldrow.export(Shop(for_export=True), path, inputs, **options)


class Feed(torch.nn.Module):
    """Plain tables. It hashes one id, and computes another from a row, which takes a second round of lookups."""

    TABLES = ("users", "groups", "tags", "brands")
    OF_USER = {"user": 1, "history": 3}
    OF_ITEM = {"tags": 4, "brand": 1}
    LAYOUTS = (
        Layout(3, {"*": "int8", "users": "fp32"}, {"*": "ssd", "brands": "cpu"}, {"tags": ("row_wise", 2)}),
        Layout(4, {"*": "int4", "users": "fp32", "tags": "fp16"}, {"*": "ssd"}, {"users": ("column_wise", 2)}),
    )

    def __init__(self):
        super().__init__()
        self.users, self.groups, self.brands = (torch.nn.Embedding(ROWS, DIM) for _ in range(3))
        self.tags = torch.nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.top = _top(5 * DIM + 2)

    def forward(self, age, user, history, price, tags, brand):
        row = self.users((7 * user[:, 0] + 3) % ROWS)
        of_user = [age, row, self.groups(row.argmax(1) * (ROWS // DIM)), self.tags(history)]
        return self.top(torch.cat([*of_user, price, self.tags(tags), self.brands(brand[:, 0])], 1)).squeeze(1)

    def table(self, name):
        return getattr(self, name)

    @classmethod
    def bag(cls, feature, random):
        return random.integers(ROWS, size=(cls.OF_USER | cls.OF_ITEM)[feature]).tolist()

    @staticmethod
    def request(samples):
        columns = {name: np.array([sample[name] for sample in samples]) for name in samples[0]}
        return {name: c if c.ndim == 2 else np.float32(c)[:, None] for name, c in columns.items()}, None

    @classmethod
    def catalog(cls, items):
        return coldrow.Catalog(wide_ids(list(items)), dense=cls.request(list(items.values()))[0])

    def scores(self, samples, layout):
        return self(**self._arguments(samples))

    def export(self, path, layout, example, **options):
        return coldrow.export(self, path, self._arguments(example), **options)

    def _arguments(self, samples):
        return {name: torch.from_numpy(array) for name, array in self.request(samples)[0].items()}


KINDS = {"shop": Shop, "feed": Feed}


def dtype_of(layout, table):
    return layout.dtype.get(table, layout.dtype["*"])


def random_user(kind, random):
    return {"age": float(np.float32(random.normal()))} | {f: kind.bag(f, random) for f in kind.OF_USER}


def random_items(kind, random, count):
    slots = random.choice(ITEMS, count, replace=False).tolist()
    return {
        slot: {"price": float(np.float32(random.normal()))} | {f: kind.bag(f, random) for f in kind.OF_ITEM}
        for slot in slots
    }


def random_samples(kind, random, count):
    return [random_user(kind, random) | item for item in random_items(kind, random, count).values()]


def random_rows(table, random, count, on_grid=False):
    """Every row type holds rows `on_grid` exactly. A third of a virtual table's rows are faint enough to evict."""
    if on_grid:
        levels = random.integers(4, size=(count, DIM))
        levels[:, :2] = 0, 3
        rows = (85 * random.permuted(levels, axis=1) - 128) / 128
    else:
        rows = random.normal(size=(count, DIM))
    return np.float32(rows * random.choice([1, 1, 1 / 16 if table == VIRTUAL else 1], (count, 1)))


def module_with(kind, layout, rows):
    """The module is shared, so it lasts until the next call."""
    module = _module(kind, layout.seed)
    for table, values in rows.items():
        module.table(table).weight.data.copy_(torch.from_numpy(values))
    return module


@functools.cache
def _module(kind, seed):
    torch.manual_seed(seed)
    return kind().eval().requires_grad_(False)


def export(path, kind, layout, rows, items, **options):
    """A delta version takes its storage and its shards from its base, and its items too if they are None."""
    if "base" not in options:
        options |= {"storage": layout.storage, "sharding": layout.sharding}
    elif kind is Feed:
        options["storage"] = layout.storage
    example, catalog = random_samples(kind, np.random.default_rng(0), 5), items and kind.catalog(items)
    with contextlib.redirect_stderr(io.StringIO()):  # For the progress bars.
        module = module_with(kind, layout, rows)
        return module.export(path, layout, example, dtype=layout.dtype, catalog=catalog, **options)
