"""The workload `catalog`: the model of `multihot`, with half of its inputs given by a catalog of items."""

import dataclasses
import zlib
from pathlib import Path

import numpy as np

import coldrow
from coldrow.workload.ids import IdSampler
from coldrow.workload.traffic import Candidates, Traffic

from .workloads import DENSE_INPUTS, FEATURES, ZIPF_EXPONENT, Workload

USER_FEATURES, ITEM_FEATURES = FEATURES[:13], FEATURES[13:]
USER_DENSE_INPUTS = 7
DENSE_NAME = "dense_features"
ITEM_ZIPF_EXPONENT = 0.8
TOP_K = 10
_ITEMS = 500_000
_ITEMS_AT_ONCE = 512


@dataclasses.dataclass(frozen=True)
class CatalogWorkload(Workload):
    name: str = "catalog"
    dense: str = "dlrm"
    multi_hot: bool = True
    samples: int = 64

    @property
    def items(self) -> int:
        return round(_ITEMS * self.scale)

    def path_in(self, folder: Path) -> Path:
        return folder / f"catalog-{self.scale:g}"

    def item_inputs(self, folder: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns each feature's ids and the dense columns, with a row for each item. They are drawn only once."""
        files = {name: self._items_in(folder) / f"{name}.npy" for name in (*ITEM_FEATURES, "dense", "ids")}
        if not files["ids"].exists():
            files["ids"].parent.mkdir(exist_ok=True)
            random = np.random.default_rng(0)
            for name in ITEM_FEATURES:
                np.save(files[name], self._bags(name, random))
            np.save(files["dense"], random.random((self.items, DENSE_INPUTS - USER_DENSE_INPUTS), np.float32))
            np.save(files["ids"], np.arange(self.items))
        return {name: np.load(files[name], "r") for name in ITEM_FEATURES}, np.load(files["dense"], "r")

    def catalog(self, folder: Path) -> coldrow.Catalog:
        bags, dense = self.item_inputs(folder)
        sparse = {name: (ids.reshape(-1), np.full(self.items, ids.shape[1])) for name, ids in bags.items()}
        columns = {DENSE_NAME: range(USER_DENSE_INPUTS, DENSE_INPUTS)}
        return coldrow.Catalog(np.arange(self.items), sparse, {DENSE_NAME: dense}, columns)

    def drawn(self, folder: Path, zipf: float = ITEM_ZIPF_EXPONENT, top_k: int | None = TOP_K) -> Traffic:
        return self._traffic(Candidates(self._items_in(folder) / "ids.npy", zipf=zipf, top_k=top_k))

    def replayed(self, folder: Path, name: str, log: np.ndarray, passes: int = 16) -> Traffic:
        """A public log lasts for seconds, so it is sent several times, with other items for its keys each time.

        No request repeats in this way, and a pass gains nothing from what the last one left in the cache.
        """
        keys, places = np.unique(log, return_inverse=True)
        random, file = np.random.default_rng(0), self._items_in(folder) / f"log-{name}.npy"
        items = (np.resize(random.permutation(self.items), len(keys)) for _ in range(passes))
        np.save(file, np.concatenate([item_of_key[places] for item_of_key in items]))
        return self._traffic(Candidates(file, in_order=True, top_k=TOP_K))

    def _traffic(self, candidates: Candidates) -> Traffic:
        lengths = {name: self.lengths[name] for name in USER_FEATURES}
        return Traffic(batch=self.samples, zipf=ZIPF_EXPONENT, bag_lengths=lengths, candidates=candidates)

    def _items_in(self, folder: Path) -> Path:
        return folder / f"items-{self.scale:g}"

    def _bags(self, name: str, random: np.random.Generator) -> np.ndarray:
        sampler = IdSampler([self.rows[name]], ZIPF_EXPONENT, [zlib.crc32(name.encode())])
        rows = np.arange(self.rows[name])
        row_of_rank = sampler.scatter(np.zeros_like(rows), rows)
        bags = np.empty((self.items, self.lengths[name]), np.int32)
        for part in np.array_split(bags, -(-self.items // _ITEMS_AT_ONCE)):
            part[:] = row_of_rank[sampler.ranks(np.zeros(part.size, np.int64), random)].reshape(part.shape)
        return bags
