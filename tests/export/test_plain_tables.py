"""nn.Embedding and nn.EmbeddingBag as tables. The reference is always the model itself."""

import copy
import inspect
import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchrec import KeyedJaggedTensor

import coldrow
from coldrow.bundle.encoding import decode, encode
from coldrow.export.plain import tables
from tests.export.models import two_tables
from tests.export.plain_models import DIM, ROWS, Model, assert_answers, assert_exports, export, ids, table


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bag_modules(*variants):
    return nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, mode=mode, **options) for mode, options in variants)


MODES = [(mode, options) for mode in ("sum", "mean", "max") for options in ({}, {"padding_idx": 2})]


def test_bags_with_offsets_in_every_mode(tmp_path):
    def head(model, values, offsets, edges, weights):
        pooled = [bag(values, edges if bag.include_last_offset else offsets) for bag in model.bags]
        return *pooled, model.bags[1](values, offsets, weights), model.bags[0](values.int(), offsets.int())

    def make(samples, length):
        edges = functional.pad(ids(samples, below=length + 1).cumsum(0), (1, 0))
        return ids(edges[-1], below=5), edges[:-1], edges, torch.rand(edges[-1])

    bags = bag_modules(*MODES, ("mean", {"include_last_offset": True}), ("mean", {"max_norm": 1.0}))
    manifest = assert_exports(Model(head, bags=bags), tmp_path, make)
    assert len(manifest.tables) == len(bags)
    assert not any(spec.has_dense_copy for spec in manifest.tables)


def test_padded_bags_in_every_mode(tmp_path):
    def head(model, rows, weights):
        return *(bag(rows) for bag in model.bags), model.bags[1](rows, per_sample_weights=weights)

    model = Model(head, bags=bag_modules(*MODES, ("sum", {"max_norm": 1.0})))
    manifest = assert_exports(model, tmp_path, lambda *shape: (ids(*shape, below=5), torch.rand(shape)))
    assert manifest.dense.batchable
    assert not any(spec.has_dense_copy for spec in manifest.tables)


@pytest.mark.parametrize("storage", [{}, {"bag": "ssd"}], ids=["in the dense part", "as a table"])
def test_offsets_out_of_order_are_refused(tmp_path, storage):
    model = Model(lambda model, values, offsets: model.bag(values, offsets), bag=nn.EmbeddingBag(ROWS, DIM))
    export(model, tmp_path, (ids(5), torch.tensor([0, 2, 3])), storage=storage)
    with coldrow.load(tmp_path) as served:
        for offsets in ([0, 3, 1], [1, 2], [0, 9]):
            with pytest.raises(coldrow.InvalidArgumentError, match="offsets"):
                served(ids(5), torch.tensor(offsets))


class Scaled(nn.Embedding):
    def forward(self, given):
        return super().forward(given % ROWS) * 3


def ways_to_look_up(model, given):
    weight = model.item.weight
    with torch.autocast("cpu", enabled=False):
        in_block = model.item(given)
    return {
        "module": model.item(given),
        "shared": model.alias(given // 2),
        "int32": model.item(given.int()),
        "index": weight[given] + weight.data[-given] + weight[3],
        "index_select": weight.index_select(0, given[:, 0]) + weight.new_ones(DIM),
        "functional": functional.embedding(given, weight),
        "in a block": in_block,
        "subclass": model.scaled(given + 1000),
        "max_norm": model.limited(given),
        "padding_idx": model.padded(given % 3),
    }


def test_every_way_to_look_rows_up(tmp_path):
    item, with_padding = table(), table(padding_idx=0)
    with_padding.weight.data[0] = 1  # The stored row is the answer.
    members = {"scaled": Scaled(ROWS, DIM), "limited": table(max_norm=1.0), "padded": with_padding}
    model = Model(ways_to_look_up, item=item, alias=item, **members)
    manifest = assert_exports(model, tmp_path, lambda *shape: (ids(*shape),))
    assert [(t.name, t.has_dense_copy) for t in manifest.tables] == [(name, False) for name in ("item", *members)]

    lines, first = inspect.getsourcelines(ways_to_look_up)
    line = first + next(number for number, text in enumerate(lines) if "functional.embedding" in text)
    nodes = json.loads((tmp_path / "1/dense.json").read_text())["nodes"]
    assert f"test_plain_tables.py:{line}" in [node["source"] for node in nodes if node["op"].startswith("coldrow.")]


def test_ids_that_the_model_computes(tmp_path):
    def head(model, raw, numbers):
        hashed = ((raw * 2654435761) ^ (raw >> 7)) % ROWS
        columns = numbers[:, :2].long() + torch.tensor([0, 20])
        kept = hashed > 10
        return {
            "hashed": model.item(hashed),
            "columns": model.item(columns).flatten(1) * numbers[:, -1:],
            "buckets": model.item(torch.bucketize(numbers, torch.linspace(0, 20, 9))),
            "truncated": model.item(raw[:, -3:].clamp(max=ROWS - 1)).sum(1),
            "filtered": model.bag(hashed[kept], kept.sum(1).cumsum(0) - kept.sum(1)),
            "through integers": model.item(model.codes(columns)),
            "through rows": model.item(model.item(hashed).argmax(-1)),
        }

    model = Model(head, item=table(), bag=nn.EmbeddingBag(ROWS, DIM), codes=nn.Embedding.from_pretrained(ids(ROWS, 2)))
    manifest = assert_exports(model, tmp_path, lambda n, length: (ids(n, length, below=2**40), torch.rand(n, 3) * 20))
    assert [spec.name for spec in manifest.tables] == ["item", "bag"]  # A pattern passes over a map of integers.
    assert [spec.shape for spec in manifest.dense.inputs] == [[-1, -2], [-1, 3]]


def test_half_precision_weights(tmp_path):
    model = Model(
        lambda model, given: (model.item(given), model.bag(given).float()),
        item=table().half(),
        bag=nn.EmbeddingBag(ROWS, DIM).bfloat16(),
    )
    assert_exports(model, tmp_path, lambda *shape: (ids(*shape),), atol=2e-2, dtype={"item": "fp16", "bag": "fp32"})


def towers():
    fields = nn.ModuleDict({name: table() for name in ("user", "city", "device")})
    return Model(
        lambda model, given: model.top(sum(field(given) for field in model.fields.values()) + model.small(given)),
        fields=fields,
        small=table(),
        top=nn.Linear(DIM, 1),
    )


def test_tables_by_path_and_pattern_from_a_checkpoint(tmp_path):
    model = towers()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with torch.device("meta"):
        empty = towers()
    manifest = export(
        empty,
        tmp_path / "model",
        ids(3),
        checkpoint=tmp_path / "weights.pt",
        fused_params={"__register_ssd_table_list": ["fields.u*", "fields.city"]},
        storage={"fields.device": "cpu"},
        dtype={"*": "int8", "fields.city": "fp16"},
    )
    found = {spec.name: (spec.dtype, spec.storage) for spec in manifest.tables}
    assert found == {"fields.user": ("int8", "ssd"), "fields.city": ("fp16", "ssd"), "fields.device": ("int8", "cpu")}
    for name, (dtype, _) in found.items():
        weight = model.get_submodule(name).weight.detach()
        weight.copy_(torch.tensor(decode(encode(weight.numpy(), dtype), dtype)))
    with coldrow.load(tmp_path / "model") as served:
        assert_answers(served, model, ids(9))
        for wrong in (-1, ROWS):
            with pytest.raises(coldrow.InvalidArgumentError, match=str(wrong)):
                served(torch.tensor([wrong]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": {"fields.usr": "ssd"}}, "Did you mean 'fields.user'"),
        ({"storage": {"fields": "ssd"}}, r"Did you mean 'fields\.\*'"),
        ({"storage": {"fields.*": "ssd"}, "dtype": {"small": "int4"}}, "'small', which stays in the dense part"),
        ({"method": "predict"}, "'predict', which is no method"),
    ],
)
def test_names_that_fit_nothing(tmp_path, options, message):
    with pytest.raises(coldrow.ExportError, match=message):
        export(towers(), tmp_path, ids(3), **options)


def test_a_table_that_is_used_whole_keeps_a_dense_copy(tmp_path, caplog):
    def head(model, given):
        if model.spread is None:  # Graph models keep this between calls.
            model.spread = torch.sparse.mm(model.adjacency, model.user.weight)
        model.other.weight.norm()  # No output depends on this.
        return (model.item(given) + model.other(given) + model.spread[given]) @ model.item.weight.T

    adjacency = (torch.rand(ROWS, ROWS) < 0.1).float().to_sparse()
    model = Model(head, item=table(), user=table(), other=table(), adjacency=adjacency, spread=None)
    manifest = assert_exports(model, tmp_path, lambda samples, _: (ids(samples),))
    assert {t.name: t.has_dense_copy for t in manifest.tables} == {"item": True, "user": True, "other": False}
    assert any("table 'item'" in message and "(640 B)" in message for message in caplog.messages)


def test_a_large_table_in_the_dense_part_is_pointed_out(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tables, "_LARGE_BYTES", ROWS * DIM * 4)
    export(towers(), tmp_path, ids(3), storage={"fields.*": "ssd"})
    (message,) = [message for message in caplog.messages if "stays in the dense part" in message]
    assert "'small' (640 B)" in message


def test_a_model_that_changes_its_table_is_refused_and_left_as_it_was(tmp_path):
    def head(model, given):
        model.item.weight.data[0] = 0
        return model.item(given)

    model = Model(head, item=table())
    before = copy.deepcopy(model.item.weight)
    with pytest.raises(coldrow.ExportError, match=r"changes table 'item'.*test_plain_tables.py:\d+"):
        export(model, tmp_path, ids(3))
    assert torch.equal(model.item.weight, before)


def test_plain_tables_beside_a_torchrec_collection(tmp_path):
    def head(model, features, history):
        pooled = model.tables(features).values()
        return pooled.sum(1, keepdim=True) + model.seen(history).mean(1) + model.seen(pooled.argmax(1))

    def make(samples, length):
        lengths = ids(2 * samples, below=3)
        return KeyedJaggedTensor(["user", "item"], ids(lengths.sum(), below=31), lengths=lengths), ids(samples, length)

    manifest = assert_exports(Model(head, tables=two_tables(), seen=table()), tmp_path, make)
    assert {spec.name: spec.storage for spec in manifest.tables} == dict.fromkeys(["user", "item", "seen"], "ssd")


def test_a_delta_needs_no_storage_to_find_its_bases_tables(tmp_path):
    model, ids = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 1)), torch.arange(9)
    coldrow.export(model, tmp_path, (ids,), dtype="fp32", storage={"0": "ssd"})
    model[0].weight.data[3] += 1
    with coldrow.load(coldrow.export(model, tmp_path, (ids,), dtype="fp32", base=1, changed={"0": [3]})) as served:
        torch.testing.assert_close(torch.from_numpy(served(ids)["default"]), model(ids))
        assert served.stats()["tables"]["0"]["ssd_reads"]
