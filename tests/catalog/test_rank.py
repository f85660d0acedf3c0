"""`rank` in process, against the user's own model."""

import numpy as np
import pytest
import torch
from torch import nn

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.updates import add_items
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.runtime.request_memory import RequestMemory
from coldrow.updates.items import checked_items
from coldrow.wire.inputs import gather_inputs
from coldrow.wire.ranking import gather_ranking
from tests.catalog.shop import World


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World()
    world.path = world.export(
        tmp_path_factory.mktemp("shop"), sharding={"words": ("column_wise", 2), "tags": ("row_wise", 3)}
    )
    return world


@pytest.fixture
def served(world):
    with coldrow.load(world.path, "1MiB") as model:
        yield model


def test_it_scores_as_the_model_does_and_returns_the_best_first(world, served):
    world.check(served)
    ids, scores = np.array(list(world.items)), world.scores(list(world.items))
    best = world.rank(served, top_k=10)
    assert list(best) == ["candidates", "default"]
    assert best["candidates"].tolist() == ids[np.argsort(-scores)[:10]].tolist()
    np.testing.assert_allclose(best["default"], np.sort(scores)[::-1][:10], atol=2e-5)


def test_a_candidate_costs_one_read_whatever_its_bags_hold(world):
    with coldrow.load(world.path, 0) as served:
        for item in world.items:
            world.rank(served, [item])
        tables = served.stats()["tables"]
    assert [name for name in tables if "@" in name] == ["@catalog"]
    of_catalog = [tables["@catalog"][name] for name in ("lookups", "ssd_reads", "unknown_ids")]
    assert of_catalog == [len(world.items), len(world.items), 0]
    assert tables["words"]["lookups"] == 0
    assert tables["tags"]["lookups"] == len(world.items) * len(world.user["history"])


def test_ten_thousand_candidates_are_taken_and_more_are_refused(world, served):
    ids = list(world.items)
    result = world.rank(served, ids * 50)
    np.testing.assert_allclose(result["default"], np.tile(world.scores(ids), 50), atol=2e-5)
    with pytest.raises(coldrow.ResourceExhaustedError, match="10001 candidates, and the limit is 10000"):
        world.rank(served, ids * 50 + ids[:1])


def test_an_unknown_item_is_named_or_left_out(world, served):
    first, second = list(world.items)[:2]
    with pytest.raises(coldrow.InvalidArgumentError, match="no item 12345"):
        world.rank(served, [first, 12345])
    result = world.rank(served, [7, first, 12345, second], unknown="skip")
    assert (result["candidates"].tolist(), result["unknown_candidates"].tolist()) == ([first, second], [7, 12345])
    np.testing.assert_allclose(result["default"], world.scores([first, second]), atol=2e-5)
    for none in ([], [7]):
        assert world.rank(served, none, unknown="skip", top_k=3)["default"].shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 0}, "whole number from 1"),
        ({"by": "score"}, "no output 'score'"),
        ({"unknown": "drop"}, "'error' or 'skip'"),
        ({"candidates": [1.5]}, "must be integers"),
        ({"candidates": None}, "Give `candidates`"),
        ({"dense": np.zeros(3)}, r"user's columns as \[2\], or all as \[4\]"),
        ({"dense": None}, "needs the user's 2 column"),
        ({"sparse": {"user": ([1], [1])}}, "lacks the feature.*'history'"),
        ({"sparse": {"user": ([1, 2], [1, 1])}}, "one user"),
        ({"sparse": {"tags": ([1], [1])}}, "The catalog gives 'tags'"),
    ],
)
def test_a_bad_request_names_its_cause(world, served, change, message):
    user = {"user": ([1], [1]), "history": ([], [0])}
    request = {"dense": np.zeros((1, 4)), "sparse": user, "candidates": list(world.items)[:2]}
    assert len(served.rank(**request)["default"]) == 2
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        served.rank(**request | change)


def test_a_delta_keeps_the_catalog_and_its_rows_reach_the_stored_vectors(tmp_path):
    world = World(40)
    world.export(tmp_path)
    ((table, (ids, _)),) = world.change_rows("tags", 30).items()
    world.export(tmp_path, catalog=None, base=1, changed={table: ids})
    with coldrow.load(tmp_path, "1MiB") as served:
        world.check(served)
        assert served.stats()["stale_vectors"] > 0 < served.stats()["stored_vectors"]


class Passing(nn.Module):
    def forward(self, price, bias):
        return {
            "price": price + bias,
            "count": price.nan_to_num(0).clamp(-9, 9).long(),
            "pair": price[:, None] * torch.ones(2),
        }


def test_ties_keep_their_order_and_nan_comes_last(tmp_path):
    prices = np.array([1, np.nan, 3, 1, -np.inf, 3, np.nan, np.inf], np.float32)
    ids = np.array([2**64 - 1 - n for n in range(8)], np.uint64)
    coldrow.export(
        Passing(), tmp_path, (torch.ones(3), torch.ones(3)), catalog=coldrow.Catalog(ids, dense={"price": prices})
    )
    with coldrow.load(tmp_path) as served:
        result = served.rank({"bias": [0.0]}, None, candidates=ids, top_k=99, by="price")
        assert (-1 - result["candidates"]).tolist() == [7, 2, 5, 0, 3, 4, 1, 6]
        np.testing.assert_array_equal(result["pair"][:, 1], prices[[7, 2, 5, 0, 3, 4, 1, 6]])
        assert (-1 - served.rank([0.0], None, ids, 4, "count")["candidates"]).tolist() == [7, 2, 5, 0]
        with pytest.raises(coldrow.InvalidArgumentError, match=r"Name the output to rank by.*'price', 'count'"):
            served.rank([0.0], None, ids, 4)


class Fields(nn.Module):
    """All fields share one table, and the ids are columns of a float matrix."""

    def __init__(self):
        super().__init__()
        self.table, self.tags = nn.Embedding(400, 4), nn.Embedding(50, 4, padding_idx=0)
        self.words, self.seen = nn.EmbeddingBag(90, 4, mode="sum"), nn.EmbeddingBag(90, 4, mode="mean")
        self.top = nn.Linear(28, 1)
        self.register_buffer("starts", torch.arange(4) * 100)

    def forward(self, x, tags, words, word_offsets, weights, seen, seen_offsets):
        fields = self.table(x.long() + self.starts).flatten(1)
        bags = [self.tags(tags).sum(1), self.words(words, word_offsets, weights), self.seen(seen, seen_offsets)]
        return self.top(torch.cat([fields, *bags], 1)).sigmoid()


def test_a_plain_model_ranks_from_one_read_a_candidate(tmp_path):
    torch.manual_seed(0)
    model, random, count = Fields().eval(), np.random.default_rng(0), 60
    fields, tags = random.integers(100, size=(count, 2)), random.integers(50, size=(count, 5))
    words = [random.integers(90, size=n) for n in random.integers(5, size=count)]
    weights = [random.random(len(bag)).astype(np.float32) for bag in words]

    def call(items, user, seen):
        x = np.column_stack([np.full(len(items), user[0]), fields[items], np.full(len(items), user[1])])
        values, lengths, flat = coldrow.bags([words[i] for i in items], [weights[i] for i in items])
        bags = values, lengths.cumsum() - lengths, flat, np.tile(seen, len(items)), len(seen) * np.arange(len(items))
        return tuple(map(torch.tensor, (x.astype(np.float32), tags[items], *bags)))

    sparse, dense = {"words": coldrow.bags(words, weights)}, {"x": fields, "tags": tags}
    catalog = coldrow.Catalog(np.arange(count), sparse, dense, columns={"x": [1, 2]})
    example = call([3, 4, 5, 6], (1, 2), [4, 5, 6])
    coldrow.export(model, tmp_path, example, dtype="fp32", storage={"*": "ssd"}, catalog=catalog)
    with coldrow.load(tmp_path, 0) as served:
        items = random.permutation(count)
        result = served.rank({"x": [9, 77], "seen": [8, 1]}, None, candidates=items)
        np.testing.assert_allclose(result["default"], model(*call(items, (9, 77), [8, 1])).detach(), atol=1e-6)
        tables = served.stats()["tables"]
        names = ("x", "tags", "words", "word_offsets", "weights", "seen", "seen_offsets")
        inputs = dict(zip(names, call([1, 2], (9, 77), [8, 1]), strict=True))
        with pytest.raises(coldrow.InvalidArgumentError, match=r"'seen_offsets' cuts .* cannot be shared"):
            served.predict(inputs | {"seen": [8, 1], "seen_offsets": [0]}, None, shared=["seen", "seen_offsets"])
    assert (tables["tags"]["lookups"], tables["words"]["lookups"], tables["table"]["ssd_rows_read"]) == (0, 0, 2)

    fields[41, 1] = 1000
    with pytest.raises(coldrow.ExportError, match=r"cannot take item 41 of the catalog.*id 1200"):
        coldrow.export(model, tmp_path, example, storage={"*": "ssd"}, catalog=catalog)


class Summing(nn.Module):
    def forward(self, numbers):
        return (numbers * numbers).sum(1)


def test_items_give_columns_of_an_input_that_the_model_takes_in_any_width(tmp_path):
    catalog = coldrow.Catalog([5, 6], dense=[[1.0], [2.0]], columns={"dense": [-1]})
    with coldrow.load(coldrow.export(Summing(), tmp_path, (torch.ones(4, 3),), catalog=catalog)) as served:
        assert served.rank([3.0, 4.0], None, [6, 5])["default"].tolist() == [29, 26]


class Tasks(nn.Module):
    def forward(self, price):
        tasks = torch.stack([price, -price])
        return {"price": price, "tasks": tasks, "flat": tasks.flatten(), "total": price.sum()}


def test_top_k_cuts_each_output_along_its_own_axis_of_candidates(tmp_path):
    catalog = coldrow.Catalog(range(4), dense=[1.0, 4.0, 2.0, 3.0])
    with coldrow.load(coldrow.export(Tasks(), tmp_path, (torch.ones(3),), catalog=catalog)) as served:
        result = served.rank(None, None, range(4), top_k=2, by="price")
    expected = {"candidates": [1, 3], "price": [4, 3], "tasks": [[4, 3], [-4, -3]], "total": 10}
    assert {name: array.tolist() for name, array in result.items()} == expected


def test_items_whose_axes_are_in_another_order_are_refused(tmp_path):
    with pytest.raises(coldrow.ExportError, match=r"shape \[3, 2\] in the dense input 'input', and needs \[2, 3\]"):
        catalog = coldrow.Catalog([5], dense=np.ones((1, 3, 2)))
        coldrow.export(nn.LayerNorm([2, 3]), tmp_path, (torch.ones(4, 2, 3),), catalog=catalog)


def test_a_slice_of_large_items_is_halved_until_it_fits(world):
    host = Host(RowStore(0), request_memory=RequestMemory(2 << 20, 1 << 20))
    loaded, largest = LoadedModel(ModelFolder.at(world.path).open(), host), list(world.items)[7]
    user = gather_inputs(world.user_dense, {name: coldrow.bags([bag]) for name, bag in world.user.items()}, None)
    (result,), _ = loaded.run([loaded.check("rank", gather_ranking(user, [largest] * 300))])
    np.testing.assert_allclose(result["default"], world.scores([largest]).repeat(300), atol=2e-5)
    assert host.request_memory.held_bytes == 0


class Weighing(nn.Module):
    def forward(self, grid):
        return (grid.squeeze() * torch.arange(3)).sum((1, 2))


def test_the_last_slice_is_no_lone_sample_and_a_live_item_keeps_its_shape(tmp_path):
    catalog = coldrow.Catalog([5], dense=np.ones((1, 2, 3)))
    with coldrow.load(coldrow.export(Weighing(), tmp_path, (torch.ones(4, 2, 3),), catalog=catalog)) as served:
        assert served.rank(None, None, [5] * 513)["default"].tolist() == [6] * 513
    request = add_items(pb.UpdateRequest(), coldrow.Catalog([5], dense=np.ones((1, 3, 2))), None)
    with pytest.raises(coldrow.InvalidArgumentError, match=r"shape \[3, 2\] in 'grid', and needs \[2, 3\]"):
        checked_items(request, ModelFolder.at(tmp_path).open().manifest)
