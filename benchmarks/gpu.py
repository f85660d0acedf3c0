"""The GPU benchmark: copy bandwidth, and predictions on a GPU host against a CPU host and TorchRec.

python -m benchmarks.gpu
"""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings
from torchrec.models.dlrm import DLRM
from torchrec.quant import EmbeddingBagCollection as QuantizedCollection

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.devices.transfers import COPY_THREADS, Transfers, resolve_device
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host

DIM = 128
DENSE_WIDTH = 13
CALLERS = 4
CACHE_SHARE = 0.05
ZIPF_EXPONENT = 1.05
# For each storage: tables, the rows of each at scale 1, and the ids in a bag.
TABLES = {"ssd": (4, 2_000_000, 10), "cuda": (22, 50_000, 2)}

Request = tuple[torch.Tensor, KeyedJaggedTensor]
Predict = Callable[[torch.Tensor, KeyedJaggedTensor], np.ndarray]


def run(folder: Path, scale: float = 1.0, device: str = "cuda") -> dict:
    """With the device "cpu" the GPU host's steps run on the CPU, which tests them and measures nothing."""
    target = resolve_device(device)
    copy_bytes = max(1 << 20, int(scale * (256 << 20)))
    return {
        "device": torch.cuda.get_device_name(target) if target.type == "cuda" else "cpu",
        "copy_bytes": copy_bytes,
        "copies": [_copy_speeds(target, copy_bytes, threads) for threads in (1, COPY_THREADS)],
        "predict": _predict_speeds(folder / "gpu", scale, target),
    }


def _copy_speeds(device: torch.device, size_bytes: int, threads: int) -> dict[str, float]:
    transfers = Transfers(device, threads)
    pageable = torch.rand(size_bytes // (4 * DIM), DIM)
    pinned = transfers.pinned(pageable.shape).copy_(pageable)
    copies = {
        "upload_pinned": functools.partial(transfers.upload, pinned),
        "upload_pageable": functools.partial(transfers.upload, pageable),
        "download": functools.partial(transfers.download, pageable.to(device)),
    }
    speeds: dict[str, float] = {"threads": threads}
    for name, copy in copies.items():
        copy()  # The first one allocates.
        speeds[f"{name}_gb_per_s"] = size_bytes / 1e9 / float(np.median([_seconds(copy) for _ in range(7)]))
    return speeds


def _predict_speeds(path: Path, scale: float, device: torch.device) -> dict[str, Any]:
    tables = {
        f"{storage}{index}": (storage, max(100, int(rows * scale)), length)
        for storage, (count, rows, length) in TABLES.items()
        for index in range(count)
    }
    samples, count = max(4, int(512 * min(1, scale))), max(CALLERS, int(400 * scale))
    random = np.random.default_rng(0)
    warm_up, measured = ([_request(random, tables, samples) for _ in range(count)] for _ in range(2))

    model = _dlrm({name: rows for name, (_, rows, _) in tables.items()})
    coldrow.export(model, path, warm_up[0], storage={name: storage for name, (storage, _, _) in tables.items()})
    folder = ModelFolder.at(path)
    cache_bytes = int(folder.open().manifest.stored_bytes("ssd") * CACHE_SHARE)
    results: dict[str, Any] = {"samples": samples, "callers": CALLERS, "cache_bytes": cache_bytes}

    predict = _torchrec_on(device, model)
    results["torchrec"], expected = _measure(predict, warm_up, measured)
    for name, gpu in (("gpu_host", Transfers(device)), ("cpu_host", None)):
        with coldrow.Model(folder, None, Host(RowStore(cache_bytes), gpu)) as loaded:
            results[name], scores = _measure(lambda *request: loaded.predict(*request)["default"], warm_up, measured)
            results[name]["hit_rate"] = loaded.stats()["hit_rate"]
        results[name]["largest_difference"] = float(np.abs(scores - expected).max())
    return results


def _dlrm(rows: dict[str, int]) -> DLRM:
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=count, embedding_dim=DIM, feature_names=[name])
        for name, count in rows.items()
    ]
    model = DLRM(EmbeddingBagCollection(configs), DENSE_WIDTH, [512, 256, DIM], [1024, 512, 256, 1]).eval()
    for table in model.sparse_arch.parameters():
        table.data.uniform_(-0.1, 0.1)  # Large enough for a wrong row to show in the scores.
    return model


def _torchrec_on(device: torch.device, model: DLRM) -> Predict:
    """Quantized TorchRec with every table in the device's memory. It uses `model` up."""
    quantized = quantize_embeddings(model, dtype=torch.qint8, inplace=True)
    source = quantized.sparse_arch.embedding_bag_collection
    # Its kernels are made for one device, so `to` would not move them.
    collection = QuantizedCollection(source.embedding_bag_configs(), is_weighted=False, device=device)
    collection.load_state_dict(source.state_dict())
    quantized.sparse_arch.embedding_bag_collection = collection
    for part in (quantized.dense_arch, quantized.inter_arch, quantized.over_arch):
        part.to(device)

    @torch.inference_mode()
    def predict(dense: torch.Tensor, sparse: KeyedJaggedTensor) -> np.ndarray:
        return quantized(dense.to(device), sparse.to(device)).cpu().numpy()

    return predict


def _request(random: np.random.Generator, tables: dict[str, tuple[str, int, int]], samples: int) -> Request:
    power, ids = 1 - ZIPF_EXPONENT, []
    for _, rows, length in tables.values():
        ranks = (1 + random.random(samples * length) * ((rows + 1) ** power - 1)) ** (1 / power)
        ids.append(ranks.astype(np.int64) * (2**31 - 1) % rows)  # A prime, so hot rows share no page.
    lengths = np.repeat([length for _, _, length in tables.values()], samples)
    sparse = KeyedJaggedTensor(
        keys=list(tables),
        values=torch.from_numpy(np.concatenate(ids)).int(),
        lengths=torch.from_numpy(lengths).int(),
    )
    return torch.from_numpy(random.random((samples, DENSE_WIDTH), np.float32)), sparse


def _measure(predict: Predict, warm_up: Iterable[Request], requests: list[Request]) -> tuple[dict, np.ndarray]:
    def timed(request: Request) -> tuple[float, np.ndarray]:
        started = time.perf_counter()
        scores = predict(*request)
        return time.perf_counter() - started, scores

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(timed, warm_up))
        started = time.perf_counter()
        latencies, scores = zip(*callers.map(timed, requests), strict=True)
        elapsed = time.perf_counter() - started
    p50, p99 = (np.quantile(latencies, [0.5, 0.99]) * 1e3).tolist()
    return {"samples_per_s": sum(map(len, scores)) / elapsed, "p50_ms": p50, "p99_ms": p99}, np.concatenate(scores)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures copies and predictions on a GPU, and prints JSON.")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="a folder on the SSD to measure")
    parser.add_argument("--scale", type=float, default=1.0, help="1 takes about 9 GB of memory and 1.3 GB of disk")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if not options.dir.is_dir():
        parser.error(f"{options.dir} is not a folder")
    torch.set_num_threads(1)  # As in the server, where each batch has one core.
    try:
        with tempfile.TemporaryDirectory(prefix="coldrow-gpu-", dir=options.dir) as folder:
            print(json.dumps(run(Path(folder), options.scale, options.device), indent=1))
    except coldrow.ColdrowError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
