"""Delta versions."""

import shutil

import numpy as np
import pytest
import torch
from torchrec.models.dlrm import DLRM

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.devices.transfers import Transfers
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.wire.inputs import gather_inputs
from tests.support import reference
from tests.support.updates import DIM, Mirror, connect, export_items, random_ids, random_rows, serve


def unshared_bytes(version):
    return sum(file.stat().st_size for file in version.iterdir() if file.stat().st_nlink == 1)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_chain_of_deltas_gives_torchrecs_answers_and_stands_alone(quantized, tmp_path):
    random, limits = np.random.default_rng(0), {"user": 50_000, "item": 40}
    tables = reference.bag_collection(*(reference.table(name, rows, DIM) for name, rows in limits.items()))
    model, dense = DLRM(tables, 3, [DIM], [4, 1]).eval(), torch.rand(40, 3)
    bags = reference.random_bags(random, limits, 40)

    def export(**options):
        exported = reference.quantized(model) if quantized else model
        return coldrow.export(exported, tmp_path, (dense, reference.kjt(bags)), **options)

    export(fused_params=reference.on_ssd("user"), sharding={"user": ("column_wise", 2), "item": ("row_wise", 3)})
    for base in (1, tmp_path / "2"):
        changed = {name: random.choice(bags[name][0], 20) for name in limits}
        for name, ids in changed.items():
            tables.embedding_bags[name].weight.data[ids] += 1
        assert unshared_bytes(export(base=base, changed=changed)) < 60_000
    for old in ("1", "2"):
        shutil.rmtree(tmp_path / old)
    assert not ModelFolder.at(tmp_path).open().verify()
    with coldrow.load(tmp_path) as served:
        expected = reference.run(reference.quantized(model), dense, reference.kjt(bags))
        reference.assert_close(served.predict(dense, bags)["default"], expected)


def test_changed_rows_of_a_cuda_table_are_pooled_on_the_host(tmp_path):
    random = np.random.default_rng(0)
    rows, table = random_rows(random, 30), {"storage": "cuda", "pooling": "mean"}
    export_items(tmp_path, rows, table=table)
    rows[::3] += 1
    delta = export_items(tmp_path, rows, table=table, base=1, changed={"item": np.arange(0, 30, 3)})
    bags = reference.random_bags(random, {"item": 30}, 20)
    model = LoadedModel(ModelFolder.at(delta).open(), Host(RowStore(1 << 20), Transfers(torch.device("cpu"))))
    (answer,), _ = model.run([model.check("lookup", gather_inputs(None, bags, None))])
    with coldrow.load(export_items(tmp_path, rows, "whole", table)) as whole:
        reference.assert_close(answer["item"], whole.lookup(bags)["item"])


def test_a_virtual_delta_is_swapped_in_compacted_and_rolled_back(tmp_path):
    random = np.random.default_rng(0)
    ids, rows = random_ids(random, 300), random_rows(random, 300)
    export_items(tmp_path, rows[:200], table={"ids": ids[:200]})
    before = Mirror(ids[:200], rows[:200].copy())
    with serve(tmp_path) as server, connect(server) as client:
        rows[100:110] += 1
        changed = {"item": np.concatenate([ids[:50], ids[100:110], ids[200:]])}
        export_items(tmp_path, rows[50:], table={"ids": ids[50:]}, base=1, changed=changed)
        for step in (client.load, client.compact):
            step("items")
            Mirror(ids[50:], rows[50:]).assert_served(client, "item", ids)
        assert client.metadata().tables[0].rows == 250
        client.roll_back("items")
        before.assert_served(client, "item", ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": 1}, "needs both"),
        ({"base": 7, "changed": {}}, "no version 7"),
        ({"base": 1, "changed": {"iten": [0]}}, "Did you mean 'item'"),
        ({"base": 1, "changed": {"item": [0, 4]}}, "has the id 4"),
        ({"base": 1, "changed": {"item": [1]}}, "changed= does not name"),
        ({"base": 1, "changed": {}, "table": {"dtype": "fp16"}}, "same dtype"),
        ({"update_sequence": -1}, "update_sequence="),
    ],
)
def test_refusals(options, message, tmp_path):
    rows = random_rows(np.random.default_rng(0), 4)
    version = export_items(tmp_path, rows)
    with pytest.raises(coldrow.ExportError, match=message):
        export_items(tmp_path, rows + 1, **options)
    assert list(version.parent.iterdir()) == [version]


def test_changed_ids_as_a_set_or_a_column_and_a_repeated_id(tmp_path):
    rows = np.ones((3, 8), np.float32)
    coldrow.export_tables(tmp_path, [coldrow.Table("v", rows, ids=[4, 5, 6])])
    for ids in ({4, 6}, np.array([[4], [6]])):
        coldrow.export_tables(tmp_path, [coldrow.Table("v", rows * 2, ids=[4, 5, 6])], base=1, changed={"v": ids})
        with coldrow.load(tmp_path) as model:
            assert model.lookup({"v": ([4, 5, 6], [1, 1, 1])})["v"][:, 0].tolist() == [2, 1, 2]
    with pytest.raises(coldrow.ExportError, match="the id 4 more than once"):
        coldrow.export_tables(tmp_path, [coldrow.Table("v", rows, ids=[4, 5, 4])], base=1, changed={"v": [4]})
