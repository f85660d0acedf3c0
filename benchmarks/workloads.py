"""The models that are measured: MLPerf DLRM-DCNv2's table shapes, with random weights."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM, DLRM_DCN

import coldrow
from coldrow.bundle.encoding import row_bytes

# fmt: off
ROWS = (
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10, 2209, 11938, 155, 4, 976,
    14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
)
MULTI_HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on
FEATURES = tuple(f"f{index}" for index in range(len(ROWS)))
DENSE_INPUTS = 13
CACHE_SHARE = 0.05
ZIPF_EXPONENT = 1.05
_SSD_FROM_ROWS = 100_000
_DENSE_TOLERANCE = 0.5  # With random weights, all scores lie close together, so a rounding moves them far among them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Paced:
    """How load is sent to a workload, which has `scale` and `samples`."""

    seconds: float | None = None  # Of a step, if not the usual.
    in_flight: int = 16  # At saturation. Small requests get more.
    ramp_seconds: float = 0  # Of saturation before a step, so that it starts with requests half done, as it ends.
    p99_ms = 60
    usual_seconds = 4.0

    @property
    def step_seconds(self) -> float:
        return self.seconds or (self.usual_seconds if self.scale == 1 else 0.15)


@dataclasses.dataclass(frozen=True)
class Workload(Paced):
    name: str
    dense: str  # "dlrm" or "dcn"
    multi_hot: bool
    samples: int  # In a request.
    large_share: float = 0.1  # Of the rows of the tables that have over a million.
    scale: float = 1.0  # Below 1 for a miniature, which shrinks every table.
    seed: int = 0  # Of the tables' values.
    dense_dtype: str = "fp32"

    @property
    def dim(self) -> int:
        return 64 if self.dense == "dlrm" else 128

    @property
    def rows(self) -> dict[str, int]:
        sizes = (rows * (self.large_share if rows > 1e6 else 1) * self.scale for rows in ROWS)
        return {name: max(3, round(rows)) for name, rows in zip(FEATURES, sizes, strict=True)}

    @property
    def lengths(self) -> dict[str, int]:
        return dict(zip(FEATURES, MULTI_HOT if self.multi_hot else [1] * len(ROWS), strict=True))

    @property
    def ssd_tables(self) -> list[str]:
        return [name for name, rows in zip(FEATURES, ROWS, strict=True) if rows > _SSD_FROM_ROWS]

    @property
    def ssd_bytes(self) -> int:
        return sum(self.rows[name] for name in self.ssd_tables) * row_bytes("int8", self.dim)

    def weights(self, name: str) -> "RandomRows":
        return RandomRows(self.rows[name], self.dim, seed=self.seed * len(FEATURES) + FEATURES.index(name))

    def model(self) -> Any:
        """The TorchRec model, with its tables on the meta device. Its dense weights are always the same."""
        configs = [
            EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=rows, embedding_dim=self.dim)
            for name, rows in self.rows.items()
        ]
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            if self.dense == "dlrm":
                return DLRM(tables, DENSE_INPUTS, [512, 256, 64], [512, 256, 1]).eval()
            return DLRM_DCN(tables, DENSE_INPUTS, [512, 256, 128], [1024, 1024, 512, 256, 1], 3, 512).eval()

    def path_in(self, folder: Path) -> Path:
        """Workloads that differ in traffic only share one model."""
        precision = "" if self.dense_dtype == "fp32" else f"-{self.dense_dtype}"
        return folder / f"{self.dense}-{self.large_share:g}-{self.scale:g}-{self.seed}{precision}"

    def catalog(self, folder: Path) -> coldrow.Catalog | None:
        return None

    def export(self, folder: Path) -> Path:
        path = self.path_in(folder)
        if not (path / "1").exists():
            model = self.model()
            for name, bag in model.sparse_arch.embedding_bag_collection.embedding_bags.items():
                del bag.weight
                bag.weight = self.weights(name)
            ones = torch.ones(len(FEATURES), dtype=torch.int64)
            example = (torch.ones(1, DENSE_INPUTS), KeyedJaggedTensor(list(FEATURES), ones, lengths=ones))
            on_ssd = {"__register_ssd_table_list": self.ssd_tables}
            precision = {"dense_dtype": self.dense_dtype, "validation": [self._validation_batch()]}
            precision |= {} if self.dense_dtype == "fp32" else {"dense_tolerance": _DENSE_TOLERANCE}
            coldrow.export(model, path, example, fused_params=on_ssd, catalog=self.catalog(folder), **precision)
        return path

    def _validation_batch(self, samples: int = 1024) -> tuple[torch.Tensor, KeyedJaggedTensor]:
        random = np.random.default_rng(0)
        ids = [random.integers(self.rows[name], size=samples * length) for name, length in self.lengths.items()]
        lengths = torch.tensor([*self.lengths.values()]).repeat_interleave(samples)
        features = KeyedJaggedTensor(list(FEATURES), torch.from_numpy(np.concatenate(ids)), lengths=lengths)
        return torch.from_numpy(random.random((samples, DENSE_INPUTS), np.float32)), features


_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", "dlrm", multi_hot=False, samples=1),
        Workload("rank", "dlrm", multi_hot=False, samples=64),
        Workload("multihot", "dlrm", multi_hot=True, samples=64),
        Workload("dcn", "dcn", multi_hot=True, samples=8),
        Workload("dcn-int8", "dcn", multi_hot=True, samples=8, dense_dtype="int8"),
        Workload("full", "dcn", multi_hot=True, samples=8, large_share=1),
    )
}


def workload_named(name: str, scale: float = 1.0) -> Workload:
    return dataclasses.replace(_WORKLOADS[name], scale=scale)


class RandomRows:
    """A table of any size that takes no memory. Each row is one of a pool, shifted by its own offset."""

    dtype = torch.float32
    _POOL_ROWS = 8191

    def __init__(self, rows: int, dim: int, seed: int = 0) -> None:
        self.shape = (rows, dim)
        random = np.random.default_rng(seed)
        self._pool = random.normal(0, 0.05, (self._POOL_ROWS, dim)).astype(np.float32)
        self._shifts = random.normal(0, 0.05, (rows // self._POOL_ROWS + 1, 1)).astype(np.float32)

    def narrow(self, dimension: int, first: int, count: int) -> torch.Tensor:
        shift, place = np.divmod(np.arange(first, first + count), self._POOL_ROWS)
        rows = self._pool.take(place, axis=0)
        rows += self._shifts[shift]
        return torch.from_numpy(rows)

    def dequantized(self, ids: np.ndarray) -> np.ndarray:
        """Those rows after a round through FBGEMM's int8 quantizer."""
        rows = torch.cat([self.narrow(0, row, 1) for row in ids])
        quantized = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 8).numpy()
        scale, bias = quantized[:, -4:].copy().view(np.float16).astype(np.float32).T[:, :, None]
        return quantized[:, :-4] * scale + bias


def fill_quantized(tables: Any, workload: Workload, names: Sequence[str] = FEATURES) -> None:
    """Fills one of FBGEMM's inference modules with the workload's tables, through FBGEMM's own quantizer."""
    for name, (codes, scale_bias) in zip(names, tables.split_embedding_weights(), strict=True):
        weights = workload.weights(name)
        for first in range(0, len(codes), 1 << 13):
            rows = weights.narrow(0, first, min(1 << 13, len(codes) - first))
            quantized = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 8)
            codes[first : first + len(rows), : workload.dim] = quantized[:, :-4]
            scale_bias[first : first + len(rows)] = quantized[:, -4:]
