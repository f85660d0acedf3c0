"""What cannot be exported gets an error that names the place and the way round, and adds no version."""

import pytest
import torch
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule

import coldrow
from tests.export.models import Around, Scorer, bags, two_tables
from tests.support.reference import kjt, on_ssd, quantized, table


class Branching(torch.nn.Module):
    def forward(self, values):
        return values if values.sum() > 0 else -values


class Noisy(torch.nn.Module):
    def forward(self, values):
        return values + torch.rand_like(values)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, values):
        return values + self.calls.add_(1)


def with_top(top):
    model = Scorer()
    model.top = top
    return model


def doubled_if(condition):
    return Around(two_tables(), lambda tables, features: tables(features)["user"] * (2 if condition(features) else 1))


def hooked():
    model = Scorer()
    model.tables.register_forward_hook(lambda *_: None)
    return model


def on_meta():
    return Scorer(EmbeddingBagCollection([table("user", 50, 8), table("item", 31, 8)], device=torch.device("meta")))


MODELS = {
    "branch": (lambda: with_top(Branching()), r"(?s)module 'top' \(Branching.*torch.where"),
    "random": (
        lambda: with_top(Noisy()),
        r"'top' \(Noisy\) at test_refusals.py:\d+ draws random numbers.*if self.training",
    ),
    "state": (lambda: with_top(Counting()), r"changes 'top.calls'.*if self.training"),
    "direct weights": (lambda: Around(two_tables(), lambda t, _: t.embedding_bags), "reaches into 'collection.emb"),
    "fixed batch": (lambda: Around(two_tables(), lambda t, f: torch.stack(list(t(f)["user"]))), "the batch size"),
    "dropout left on": (
        lambda: Around(two_tables(), lambda t, f: torch.nn.functional.dropout(t(f)["user"])),
        "draws random numbers",
    ),
    "a special batch size": (lambda: doubled_if(lambda f: f.stride() % 64 == 0), "On a batch of 64 samples"),
    "few ids": (lambda: doubled_if(lambda f: f.length_per_key()[0] < f.stride()), "samples, 2 ids of 'user'"),
    "hook": (hooked, r"'tables'.*hooks of its own"),
    "other inputs": (lambda: torch.nn.Linear(2, 2), "fails on example_inputs"),
    "meta tables": (on_meta, r"'user' is on the meta device.*checkpoint="),
    "meta dense": (lambda: with_top(torch.nn.Linear(16, 1, device="meta")), r"'top.weight'.*meta.*checkpoint="),
    "itep": (
        lambda: Scorer(ITEPEmbeddingBagCollection(two_tables(), GenericITEPModule({}))),
        r"'tables' \(ITEP.*index_remapping=",
    ),
    "state dict": (lambda: Scorer().state_dict(), "must be a torch.nn.Module"),
}


@pytest.mark.parametrize("case", MODELS)
def test_models(tmp_path, case):
    build, message = MODELS[case]
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.export(build(), tmp_path, kjt(bags(limits={"user": 31, "item": 31})))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fused_params": on_ssd("usr")}, "'usr'.*Did you mean 'user'.*tables are 'user', 'item'"),
        ({"fused_params": {"ssd_table_list": ["user"]}}, "Did you mean '__register_ssd_table_list'"),
        ({"fused_params": on_ssd("user"), "storage": {"user": "cpu"}}, "none of it on SSD"),
        ({"dtype": "int3"}, "must be one of 'fp32'"),
        ({"dtype": "int2", "sharding": {"user": ("column_wise", 4)}}, "multiple of 4"),
        ({"sharding": {"user": ("row_wise", [10, 10])}}, "add up to its 50 rows"),
        ({"sharding": ("row_wise", 2)}, "dict by table name"),
        ({"sharding": {"user": ("row_wise", 2)}, "storage": {"user": ["ssd"]}}, "2 shard.*1 storages"),
        ({"fused_params": on_ssd(table("user", 50, 8))}, "names, but it holds a EmbeddingBagConfig"),
        ({"checkpoint": {"top.bias": torch.zeros(2)}}, "takes the path.*load_state_dict"),
        ({"checkpoint_prefix": "ema"}, "without checkpoint="),
    ],
)
def test_options(tmp_path, options, message):
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.export(Scorer(), tmp_path, kjt(bags()), **options)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([1, 2, 3]), "lengths of the features 'user', 'item' do not fit their 3 ids"),
        (torch.tensor([1.0, 2.0]), "ids of feature 'user' must be integers"),
        (torch.tensor([1, 2], device="meta"), "'features' in example_inputs is on the meta device"),
    ],
)
def test_examples(tmp_path, ids, message):
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.export(Scorer(), tmp_path, KeyedJaggedTensor(["user", "item"], ids, lengths=torch.tensor([1, 1])))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("s3://bucket/model", {}, "is a URL"),
        ("model", {"dense": lambda dense, embeddings: dense}, "dense= must be a torch.nn.Module"),
        ("model", {"example_dense": torch.ones(2, 3)}, "without dense="),
    ],
)
def test_arguments_of_export_tables(tmp_path, monkeypatch, path, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.export_tables(path, [coldrow.Table("item", torch.ones(3, 4))], **options)
    assert not list(tmp_path.iterdir())


def test_quantized_rows_are_not_quantized_again(tmp_path):
    with pytest.raises(coldrow.ExportError, match="int8 already"):
        coldrow.export(quantized(Scorer()), tmp_path, kjt(bags()), dtype="int4")


def test_a_row_that_is_not_finite_is_named(tmp_path):
    model = Scorer()
    model.tables.embedding_bags["item"].weight.data[7, 2] = float("nan")
    with pytest.raises(coldrow.ExportError, match="Row 7 of table 'item'"):
        coldrow.export(model, tmp_path, kjt(bags()))
    assert not list(tmp_path.iterdir())


def test_the_final_check_catches_a_wrong_trace(tmp_path):
    def head(tables, features):
        return tables(features)["user"] * (2 if torch.compiler.is_exporting() else 1)

    with pytest.raises(coldrow.ExportError, match="'default' differs from the model's"):
        coldrow.export(Around(two_tables(), head), tmp_path, kjt(bags()))
    assert not list(tmp_path.iterdir())
