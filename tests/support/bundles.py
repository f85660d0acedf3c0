"""What the library's tests share: small bundles, and TorchRec's answers for them."""

import dataclasses
import json

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from torchrec import EmbeddingCollection, EmbeddingConfig, PoolingType

import coldrow
from coldrow.bundle.documents import crc32c
from coldrow.bundle.folder import ModelFolder
from coldrow.devices.transfers import Transfers
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from tests.support import reference


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def weights(rows, dim, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, dim)).astype(np.float32)


def singles(ids):
    """One bag for each id."""
    return np.asarray(ids), np.ones(len(ids), np.int64)


def torchrec_collection(table):
    """The unsharded, quantized TorchRec module of a `coldrow.Table`, with the one feature "f"."""
    rows, dim = table.weights.shape
    if table.pooling == "none":
        module = EmbeddingCollection([EmbeddingConfig(rows, dim, "t", feature_names=["f"])])
    else:
        config = reference.table("t", rows, dim, ["f"], pooling=PoolingType[table.pooling.upper()])
        module = reference.bag_collection(config, weighted=table.weighted)
    next(module.parameters()).data.copy_(torch.from_numpy(table.weights))
    return reference.quantized(module, table.dtype)


def torchrec_answer(table, bags):
    # TorchRec quantizes only to an even number of bytes. Repeating a column changes no row's scale.
    dim = table.weights.shape[1]
    padding = -dim % {"int8": 2, "int4": 4, "int2": 8}.get(table.dtype, 1)
    padded = dataclasses.replace(table, weights=np.pad(table.weights, ((0, 0), (0, padding)), "edge"))
    answer = reference.run(torchrec_collection(padded), reference.kjt({"f": bags}))["f"]
    return (answer.values() if table.pooling == "none" else answer).numpy()[:, :dim]


def load_on_mock_gpu(path, cache_bytes=1 << 20):
    """A GPU host's steps, with the CPU in the GPU's place and every copy cut into ranges."""
    gpu = Transfers(torch.device("cpu"), threads=3, min_bytes=64)
    return coldrow.Model(ModelFolder.at(path), None, Host(RowStore(cache_bytes), gpu))


def rewrite(path, change):
    """Changes a JSON document of a bundle, and gives it the checksum that docs/format.md describes."""
    content = json.loads(path.read_bytes())
    head = {"format_version": content.pop("format_version")}
    del content["checksum"]
    change(content)
    head["checksum"] = crc32c(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    path.write_text(json.dumps(head | content))


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_bit(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))
