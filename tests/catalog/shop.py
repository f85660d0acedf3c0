"""A TorchRec model with a catalog, and a dictionary of rows and items that says what `rank` must answer."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import coldrow

ROWS, DIM = 300, 8
FEATURES = {"user": "users", "history": "tags", "tags": "tags", "words": "words", "brand": "brands"}
OF_ITEMS, ITEM_COLUMNS = ("tags", "words", "brand"), [1, 3]


class Shop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        configs = [
            EmbeddingBagConfig(
                name=table,
                feature_names=[feature for feature in FEATURES if FEATURES[feature] == table],
                num_embeddings=ROWS,
                embedding_dim=DIM,
                pooling=PoolingType.MEAN if table == "words" else PoolingType.SUM,
            )
            for table in dict.fromkeys(FEATURES.values())
        ]
        self.tables = EmbeddingBagCollection(configs)
        self.top = torch.nn.Sequential(torch.nn.Linear(5 * DIM + 4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, dense, sparse):
        return self.top(torch.cat([dense, self.tables(sparse).values()], 1)).squeeze(1)


def random_item(random, most=6):
    bags = {feature: random.integers(ROWS, size=random.integers(most)).tolist() for feature in OF_ITEMS}
    return bags | {"dense": random.normal(size=2).astype(np.float32)}


def catalog_of(items):
    sparse = {feature: coldrow.bags([item[feature] for item in items.values()]) for feature in OF_ITEMS}
    dense = np.array([item["dense"] for item in items.values()], np.float32).reshape(-1, 2)
    return coldrow.Catalog(list(items), sparse, {"dense": dense}, columns={"dense": ITEM_COLUMNS})


class World:
    def __init__(self, count=200, seed=0):
        self.random, self.model = np.random.default_rng(seed), Shop().eval()
        ids = self.random.integers(-(2**63), 2**63, size=count).tolist()
        self.items = {item: random_item(self.random, 400 if place == 7 else 6) for place, item in enumerate(ids)}
        self.user = {"user": [5], "history": [1, 2, 250]}
        self.user_dense = np.array([0.5, -1.0], np.float32)

    def export(self, path, **options):
        options = {"catalog": catalog_of(self.items), "dtype": "fp32"} | options
        on_ssd = {"__register_ssd_table_list": ["users", "tags", "words"]}
        return coldrow.export(self.model, path, self.batch(list(self.items)[:3]), fused_params=on_ssd, **options)

    def batch(self, candidates):
        bags = [(self.user | self.items[item])[feature] for feature in FEATURES for item in candidates]
        values, lengths = map(torch.from_numpy, coldrow.bags(bags))
        dense = np.empty((len(candidates), 4), np.float32)
        dense[:, [0, 2]], dense[:, ITEM_COLUMNS] = self.user_dense, [self.items[item]["dense"] for item in candidates]
        return torch.from_numpy(dense), KeyedJaggedTensor(list(FEATURES), values, lengths=lengths)

    def scores(self, candidates):
        with torch.no_grad():
            return self.model(*self.batch(candidates)).numpy()

    def rank(self, served, candidates=None, **options):
        sparse = {feature: coldrow.bags([bag]) for feature, bag in self.user.items()}
        candidates = list(self.items) if candidates is None else candidates
        return served.rank(self.user_dense, sparse, candidates=candidates, **options)

    def check(self, served, **options):
        result = self.rank(served, **options)
        assert result["candidates"].tolist() == list(self.items)
        np.testing.assert_allclose(result["default"], self.scores(list(self.items)), atol=2e-5)
        return result

    def change_rows(self, table, count=5):
        ids, rows = self.random.choice(ROWS, count, replace=False), self.random.normal(size=(count, DIM))
        self.model.tables.embedding_bags[table].weight.data[ids] = torch.tensor(rows, dtype=torch.float32)
        return {table: (ids, rows)}

    def change_anything(self, client):
        """One batch that changes rows, adds an item, gives two others bags of other sizes, and deletes one."""
        gone, *changed = self.random.choice(list(self.items), 3, replace=False).tolist()
        ids = [*changed, int(self.random.integers(2**62))]
        items = {item: random_item(self.random, self.random.choice([3, 40, 900])) for item in ids}
        rows = self.change_rows(self.random.choice(["tags", "words", "users", "brands"]).item())
        self.items |= items
        del self.items[gone]
        return client.update(rows, items=catalog_of(items), deleted_items=[gone])
