"""`coldrow.offload` gives a copy that answers as the model does, with its tables' rows read from SSD."""

import copy
import gc
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import coldrow
from coldrow.bundle.encoding import decode, encode

ROWS, DIM = 500, 8


class Sessions(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleDict({name: nn.Embedding(ROWS, DIM, **options) for name in ("seen", "item")})
        self.position = nn.Embedding(6, DIM)
        self.gru = nn.GRU(DIM, DIM, batch_first=True)

    def forward(self, seen, lengths, item):
        steps = self.tables["seen"](seen) + self.position.weight
        _, state = self.gru(pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False))
        return (state[0] * self.tables["item"](item)).sum(1)


def ids(*shape, seed=0, rows=ROWS):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, rows, shape))


def session(seed=0):
    return ids(5, 6, seed=seed), ids(5, seed=seed, rows=6) + 1, ids(5, seed=seed + 1)


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A table, and its offloaded copy."""
    torch.manual_seed(0)
    table = nn.Embedding(ROWS, DIM, padding_idx=3).requires_grad_(False)
    table.weight[3] = 1
    return table, coldrow.offload(table, tmp_path_factory.mktemp("offloaded"), ["*"], "fp32")


def test_a_max_norm_in_inference_mode(pair):
    table, offloaded = pair
    given = torch.tensor([1, 3])
    expected = nn.functional.embedding(given, table.weight.clone(), max_norm=0.5)
    with torch.inference_mode():
        assert torch.equal(nn.functional.embedding(given, offloaded.weight, max_norm=0.5), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_packed_gru_answers_as_the_model_does(tmp_path, mode):
    model = Sessions()
    before = copy.deepcopy(model.state_dict())
    offloaded = coldrow.offload(model, tmp_path, tables=["tables.*"], dtype="fp32", cache_size="1MiB")
    with mode():
        assert torch.equal(offloaded(*session()), model(*session()))
    assert type(offloaded) is Sessions and not offloaded.training
    assert model.training and all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    assert offloaded.gru.weight_hh_l0.data_ptr() != model.gru.weight_hh_l0.data_ptr()


def test_rows_are_int8_unless_told_otherwise_and_come_from_the_files(tmp_path):
    model = Sessions()
    offloaded = coldrow.offload(model, tmp_path, ["tables.item"])
    weight = model.tables["item"].weight.detach()
    expected = decode(encode(weight.numpy(), "int8"), "int8")
    weight.zero_()
    np.testing.assert_allclose(offloaded.tables["item"](torch.arange(ROWS)), expected, atol=1e-6)
    assert type(offloaded.tables["seen"].weight) is nn.Parameter


def test_a_table_is_never_copied_into_memory(tmp_path):
    rows = 1 << 17
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.ones(1, 64).expand(rows, 64)))
    model.regularized = [model[0].weight]
    with torch.profiler.profile(profile_memory=True) as profile:
        offloaded = coldrow.offload(model, tmp_path, ["0"], "int4")
    assert max(event.cpu_memory_usage for event in profile.events()) < rows * 64
    assert offloaded.regularized[0] is offloaded[0].weight
    assert offloaded(torch.tensor([rows - 1])).tolist() == [[1] * 64]


LOOKUPS = {
    "matrix": lambda table: table(ids(4, 3)),
    "int32": lambda table: table(ids(4).int()),
    "scalar": lambda table: table(torch.tensor(7)),
    "no ids": lambda table: table(ids(0, 3)),
    "padding": lambda table: table(torch.tensor([3, 3])),
    "functional": lambda table: functional.embedding(ids(2, 2), table.weight),
    "functional bag": lambda table: functional.embedding_bag(ids(2, 4), table.weight, mode="max"),
    "index": lambda table: table.weight[ids(2, 3)],
    "index from the end": lambda table: table.weight[torch.tensor([-1, -ROWS])],
    "index with a colon": lambda table: table.weight[ids(3), :],
    "index of data": lambda table: table.weight.data[ids(3)],
    "list": lambda table: table.weight[[1, 9, 1]],
    "array": lambda table: table.weight[np.array([4, 2])],
    "number": lambda table: table.weight[5],
    "index_select": lambda table: table.weight.index_select(0, ids(5)),
    "after a move to the CPU": lambda table: copy.deepcopy(table).to("cpu").float()(ids(3)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_every_way_of_looking_up_rows(pair, name):
    assert torch.equal(*map(LOOKUPS[name], pair))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@torch.no_grad()
def test_every_way_of_calling_a_bag(tmp_path, mode):
    choices = list(itertools.product([False, True], [None, 2], [None, 1.0]))
    bags = nn.ModuleList(
        nn.EmbeddingBag(10, DIM, mode=mode, include_last_offset=has_end, padding_idx=padding, max_norm=norm)
        for has_end, padding, norm in choices
    )
    for seed, (bag, offloaded) in enumerate(zip(bags, coldrow.offload(bags, tmp_path, ["*"], "fp32"), strict=True)):
        flat = ids(12, seed=seed, rows=10)
        offsets = torch.tensor([0, 0, 5, 6, 12][: 5 if bag.include_last_offset else 4])
        calls = [(flat, offsets), (flat.int(), offsets.int()), (flat.view(3, 4),), (flat[:0], offsets * 0)]
        if mode == "sum":
            calls += [(flat, offsets, torch.rand(12)), (flat.view(3, 4), None, torch.rand(3, 4))]
        for call in calls:
            torch.testing.assert_close(offloaded(*call), bag(*call))


@pytest.mark.parametrize("wrong", [-1, ROWS, 2**40])
def test_a_bad_id_raises_index_error(pair, wrong):
    for table in pair:
        with pytest.raises(IndexError):
            table(torch.tensor([1, wrong]))
        with pytest.raises(IndexError):
            table.weight[torch.tensor([wrong if wrong > 0 else -ROWS - 1])]


@pytest.mark.parametrize(
    "use",
    [
        lambda table: torch.ones(2, DIM) @ table.weight.T,
        lambda table: functional.linear(torch.ones(2, DIM), table.weight),
        lambda table: table.weight.norm(),
        lambda table: table.half(),
    ],
)
def test_a_use_of_the_whole_table_names_it_and_the_way_out(pair, use):
    with pytest.raises(coldrow.InvalidArgumentError, match=r"'weight' is on SSD.*Leave it out of tables="):
        use(pair[1])


def test_saving_the_copy_is_refused(pair):
    with pytest.raises(coldrow.InvalidArgumentError, match="cannot be saved"):
        torch.save(pair[1].state_dict(), io.BytesIO())


def test_many_threads_may_call_it(tmp_path):
    model = Sessions(max_norm=1.0).requires_grad_(False)
    offloaded = coldrow.offload(model, tmp_path, ["tables.*"], "fp32", cache_size=0)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda seed: offloaded(*session(seed)), range(100)))
    for seed, answer in enumerate(answers):
        torch.testing.assert_close(answer, model(*session(seed)))


@torch.no_grad()
def test_a_second_call_adds_a_version_and_the_first_copy_keeps_its_rows(tmp_path):
    table = nn.Embedding(ROWS, DIM)
    old = table(ids(9))
    first = coldrow.offload(table, tmp_path, ["*"], "fp32")
    table.weight.add_(1)
    second = coldrow.offload(table, tmp_path, ["*"], "fp32")
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["1", "2"]
    assert torch.equal(first(ids(9)), old) and torch.equal(second(ids(9)), old + 1)


@torch.no_grad()
def test_tables_on_the_meta_device_read_the_newest_version(tmp_path):
    model, empty = Sessions(), Sessions()
    empty.tables.to("meta")
    with pytest.raises(coldrow.ExportError, match="holds none"):
        coldrow.offload(empty, tmp_path, ["tables.*"])
    coldrow.offload(model, tmp_path, ["tables.*"], "fp32")
    assert torch.equal(coldrow.offload(empty, tmp_path, ["tables.*"])(*session()), model(*session()))
    assert [folder.name for folder in tmp_path.iterdir()] == ["1"]
    empty.tables["item"] = nn.Embedding(ROWS + 1, DIM, device="meta")
    with pytest.raises(coldrow.ExportError, match=r"'tables.item'.*\[501, 8\]"):
        coldrow.offload(empty, tmp_path, ["tables.*"])


def test_the_files_are_closed_with_the_copy(tmp_path):
    offloaded = coldrow.offload(Sessions(), tmp_path, ["tables.*"])
    offloaded(*session())
    assert open_files(tmp_path)
    del offloaded
    gc.collect()
    assert not open_files(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": []}, "tables= is empty"),
        ({"tables": ["tables.iten"]}, "Did you mean 'tables.item'"),
        ({"tables": ["gru"]}, "no table of this model"),
        ({"tables": ["*"], "dtype": "int3"}, "int3"),
        ({"tables": ["*"], "cache_size": "much"}, "much"),
        ({"tables": ["*"], "dense_dtype": "int8"}, "no option 'dense_dtype'.*belong to coldrow.export"),
    ],
)
def test_a_bad_argument_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(coldrow.ColdrowError, match=message):
        coldrow.offload(Sessions(), tmp_path, **arguments)
    assert not list(tmp_path.iterdir())
