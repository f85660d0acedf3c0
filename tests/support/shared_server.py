"""One server of several models, for the tests that change nothing."""

import os
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torchrec.models.dlrm import DLRM

import coldrow
from coldrow.process import ServerProcess
from tests.support import reference

from .servers import export_rows, rows_of

LIMITS = {"user": 3000, "item": 2000, "genre": 20}
CRITEO_FEATURES = [f"cat_{index}" for index in range(26)]
ODD_NAME = 'a "b" \\{c} [red]é'
ODD_TABLE = 'x"} 1\ncoldrow_forged 1\x1b[31m'


class Exported(NamedTuple):
    twin: torch.nn.Module
    limits: dict
    dense_width: int

    def batch(self, samples, seed=0):
        random = np.random.default_rng(seed)
        dense = random.normal(size=(samples, self.dense_width)).astype(np.float32)
        return dense, reference.random_bags(random, self.limits, samples)

    def expected(self, dense, sparse):
        ordered = reference.kjt({name: sparse[name] for name in self.limits})
        return reference.run(self.twin, torch.from_numpy(dense), ordered).numpy()


class Sums(torch.nn.Module):
    def forward(self, dense, embeddings):
        total = sum(embeddings.values())
        return {"score": total.sum(1) + dense.sum(1), "vector": total}


def export_dlrm(path, tables, dense_width, on_ssd):
    torch.manual_seed(0)
    model = DLRM(reference.bag_collection(*tables), dense_width, [16, 8], [16, 1]).eval()
    limits = {feature: table.num_embeddings for table in tables for feature in table.feature_names}
    exported = Exported(reference.quantized(model), limits, dense_width)
    dense, sparse = exported.batch(4)
    example = (torch.from_numpy(dense), reference.kjt(sparse))
    coldrow.export(model, path, example, fused_params=reference.on_ssd(*on_ssd))
    return exported


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def dlrm(models):
    tables = [reference.table(name, rows, 8) for name, rows in LIMITS.items()]
    return export_dlrm(models / "dlrm", tables, 5, ["user", "item"])


@pytest.fixture(scope="session")
def criteo(models):
    return export_dlrm(models / "criteo", [reference.table("all", 1000, 8, CRITEO_FEATURES)], 13, ["all"])


@pytest.fixture(scope="session")
def server(models, dlrm, criteo):
    export_rows(models / "items", item=1)
    export_rows(models / ODD_NAME, **{ODD_TABLE: 2})
    tables = [
        coldrow.Table("clicks", rows_of(3), dtype="fp32", weighted=True),
        coldrow.Table("page", rows_of(4), dtype="fp32"),
    ]
    coldrow.export_tables(models / "sums", tables, dense=Sums(), example_dense=np.ones((2, 3), np.float32))
    # With this variable, Python logs each import.
    with ServerProcess(models, cache_size="8MiB", environment=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as running:
        yield running


@pytest.fixture
def client(server):
    with coldrow.Client(server.target, "dlrm") as connected:
        yield connected
