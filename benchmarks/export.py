"""Exports a distributed checkpoint with 8 GB of float tables, and measures the speed and the memory.

The largest table is one shard of 5 GB. The checkpoint is read from the disk, not from the page cache,
and the export runs in a process of its own. Usage: python -m benchmarks.export [FOLDER] [--scale X]
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

DIM = 128
ROWS = {"user": 10_000_000, "item": 5_000_000, "shop": 625_000}
TARGET_MB_PER_SECOND = 200
TARGET_PEAK_BYTES = 1_500_000_000
_PATTERN_ROWS = 10_007
_SAMPLE_SECONDS = 0.02


def run(folder: Path, scale: float = 1.0) -> dict[str, Any]:
    rows = {name: max(1, round(count * scale)) for name, count in ROWS.items()}
    input_bytes = 4 * DIM * sum(rows.values())
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _save_checkpoint(Path(scratch), rows)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pid, peak_bytes = pool.submit(os.getpid).result(), 0
            job = pool.submit(_export, Path(scratch), rows)
            while wait([job], _SAMPLE_SECONDS).not_done:
                peak_bytes = max(peak_bytes, _unreclaimable_bytes(pid))
            seconds = job.result()
        max_error = _max_error(Path(scratch) / "model", rows)
    speed = input_bytes / seconds / 1e6
    return {
        "input_bytes": input_bytes,
        "seconds": seconds,
        "input_mb_per_second": speed,
        "peak_unreclaimable_bytes": peak_bytes,
        "max_error": max_error,
        "meets_target": speed >= TARGET_MB_PER_SECOND and 0 < peak_bytes < TARGET_PEAK_BYTES and max_error < 1e-5,
    }


def _model(rows: dict[str, int]) -> Any:
    import torch
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.models.dlrm import DLRM

    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=count, embedding_dim=DIM, feature_names=[name])
        for name, count in rows.items()
    ]
    return DLRM(EmbeddingBagCollection(configs, device=torch.device("meta")), 13, [256, DIM], [256, 1])


def _pattern() -> np.ndarray:
    """Every table is these rows over and over."""
    return np.random.default_rng(0).standard_normal((_PATTERN_ROWS, DIM), np.float32)


def _save_checkpoint(folder: Path, rows: dict[str, int]) -> None:
    """The tables are mapped files, so that saving them needs little memory too."""
    import torch
    import torch.distributed.checkpoint as dcp

    state, pattern = _model(rows).state_dict(), _pattern()
    for name, count in rows.items():
        weights = np.memmap(folder / name, np.float32, "w+", shape=(count, DIM))
        (folder / name).unlink()
        for first in range(0, count, len(pattern)):
            weights[first : first + len(pattern)] = pattern[: count - first]
        state[f"sparse_arch.embedding_bag_collection.embedding_bags.{name}.weight"] = torch.from_numpy(weights)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that there is only one process.
        dcp.save({"model": state}, checkpoint_id=folder / "checkpoint")
    for path in (folder / "checkpoint").iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _export(folder: Path, rows: dict[str, int]) -> float:
    import torch
    from torchrec import KeyedJaggedTensor

    from coldrow import export

    ones = torch.ones(2 * len(rows), dtype=torch.int64)
    model, example = _model(rows), (torch.rand(2, 13), KeyedJaggedTensor(list(rows), ones - 1, lengths=ones))
    on_ssd = {"__register_ssd_table_list": list(rows)}
    started = time.perf_counter()
    export(model, folder / "model", example, fused_params=on_ssd, checkpoint=folder / "checkpoint")
    return time.perf_counter() - started


def _unreclaimable_bytes(pid: int) -> int:
    """Memory that no file backs. It is 0 where there is no /proc."""
    path = Path(f"/proc/{pid}/status")
    lines = path.read_text().splitlines() if path.exists() else []
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem", "VmSwap")))


def _max_error(path: Path, rows: dict[str, int]) -> float:
    """Compares served rows from all over the tables with FBGEMM's quantizer, and returns the largest difference."""
    import torch

    import coldrow

    packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(_pattern()), 8).numpy()
    scale, bias = packed[:, DIM:].copy().view(np.float16).astype(np.float32).T[:, :, None]
    expected = packed[:, :DIM] * scale + bias
    ids = {name: np.linspace(0, count - 1, 1000).astype(np.int64) for name, count in rows.items()}
    with coldrow.load(path, cache_size="1MiB") as model:
        served = model.lookup({name: (asked, np.ones_like(asked)) for name, asked in ids.items()})
    return max(float(np.abs(served[name] - expected[asked % _PATTERN_ROWS]).max()) for name, asked in ids.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/var/tmp"), help="needs 16 GB on a real disk")
    parser.add_argument("--scale", type=float, default=1.0)
    arguments = parser.parse_args()
    print(json.dumps(run(arguments.folder, arguments.scale), indent=1))


if __name__ == "__main__":
    main()
