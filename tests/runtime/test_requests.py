"""The forms that a request may take, and the errors for those that it may not."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torchrec import KeyedJaggedTensor

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.runtime.check import Limits
from coldrow.sizes import format_size, parse_size
from coldrow.wire.inputs import as_integers
from tests.support import reference
from tests.support.bundles import singles, torchrec_answer, weights

DENSE = weights(2, 3)
SPARSE = {
    "user": ([1, 999], [1, 1]),
    "item": ([5, 6, 7], [0, 3]),
    "tags": ([0, 49], [2, 0], [0.5, -2]),
    "history": ([299, 0, 150], [2, 1]),
}


@pytest.fixture(scope="module")
def model(shop):
    with coldrow.load(shop.path, "1MB", device="cpu") as loaded:
        yield loaded


def test_predict_is_the_dense_module_over_torchrecs_embeddings(shop, model):
    sparse = reference.random_bags(np.random.default_rng(0), shop.limits, 33, weighted=["tags"], lowest=-1)
    embeddings = {table.name: torch.from_numpy(torchrec_answer(table, sparse[table.name])) for table in shop.tables}
    embeddings["history"] = (embeddings["history"], torch.from_numpy(sparse["history"][1]))
    dense = weights(33, 3)
    answer = model.predict(dense, sparse)
    assert (list(answer), answer.version, answer.update_sequence) == (["default"], 1, 0)
    reference.assert_close(answer["default"], reference.run(shop.scorer, torch.from_numpy(dense), embeddings))


def test_a_list_of_keyed_jagged_tensors(shop, model):
    sparse = reference.random_bags(np.random.default_rng(0), shop.limits, 2, weighted=["tags"])
    parts = [reference.kjt({name: bags for name, bags in sparse.items() if len(bags) == size}) for size in (2, 3)]
    assert_array_equal(model.predict(DENSE, parts)["default"], model.predict(DENSE, sparse)["default"])


def test_a_variable_batch_gives_each_sample_the_bag_that_it_names(model):
    def deduplicated(inverse_indices):
        parts = torch.tensor([1, 999, 5, 0, 49]), torch.tensor([1, 1, 1, 0.5, -2]), torch.tensor([1, 2, 2, 0])
        return KeyedJaggedTensor(
            ["user", "tags"], *parts, stride_per_key_per_rank=[[2], [2]], inverse_indices=inverse_indices
        )

    answer = model.lookup(deduplicated((["tags", "user"], torch.tensor([[1, 0, 0], [1, 0, 1]]))))
    user, tags = ([999, 5, 1, 999, 5], [2, 1, 2]), ([0, 49, 0, 49], [0, 2, 2], [0.5, -2, 0.5, -2])
    np.testing.assert_equal(dict(answer), dict(model.lookup({"user": user, "tags": tags})))
    for wrong in [(["user", "tags"], torch.tensor([[0], [2]])), (["user"], torch.tensor([[0]]))]:
        with pytest.raises(coldrow.InvalidArgumentError, match="inverse_indices of feature 'tags' must name one of"):
            model.lookup(deduplicated(wrong))


@pytest.mark.parametrize("cpu_kernel", ["native", "fbgemm"])
@pytest.mark.parametrize("on_ssd", [["a", "b"], ["b"], []])
def test_shared_tables_and_shared_features_have_torchrecs_names(tmp_path, on_ssd, cpu_kernel):
    collection = reference.bag_collection(
        reference.table("a", 100, 8, ["x", "both"]), reference.table("b", 40, 16, ["both", "y"])
    )
    tables = [
        coldrow.Table(
            config.name,
            collection.embedding_bags[config.name].weight,
            config.feature_names,
            storage="ssd" if config.name in on_ssd else "cpu",
        )
        for config in collection.embedding_bag_configs()
    ]
    coldrow.export_tables(tmp_path, tables)
    sparse = reference.kjt(reference.random_bags(np.random.default_rng(0), {"y": 40, "both": 40, "x": 100}, 9))
    expected = reference.run(reference.quantized(collection), sparse).to_dict()
    with coldrow.load(tmp_path, "1MB", cpu_kernel=cpu_kernel, device="cpu") as loaded:
        answer = loaded.lookup(sparse)
        assert answer.keys() == expected.keys() == {"x", "both@a", "both@b", "y"}
        for name, rows in expected.items():
            assert_array_equal(answer[name], rows)
        assert list(loaded.lookup({"both": singles([1])})) == ["both@a", "both@b"]
        with pytest.raises(coldrow.InvalidArgumentError, match=r"'both' has the id 40.*table 'b' takes 0 to 39"):
            loaded.lookup({"both": singles([40])})


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda x, kind=kind: np.array(x, kind) for kind in ("i2", "i4", "i8", "u4", "u8", ">i8")),
        *(lambda x, kind=kind: torch.tensor(x, dtype=kind) for kind in (torch.int32, torch.int64, torch.uint64)),
        lambda x: np.repeat(x, 2)[::2],
        lambda x: np.frombuffer(b"-" + np.array(x).tobytes(), np.int64, offset=1),
        lambda x: np.array(x, object),
        tuple,
    ],
)
def test_ids_and_lengths_of_any_integer_type(model, convert):
    sparse = {name: (convert(ids), convert(lengths), *rest) for name, (ids, lengths, *rest) in SPARSE.items()}
    assert_array_equal(model.predict(DENSE, sparse)["default"], model.predict(DENSE, SPARSE)["default"])


def test_keyed_jagged_tensors_in_any_order_and_their_dicts(model):
    expected = model.predict(DENSE, SPARSE)["default"]
    # The features that are not weighted ignore their weights.
    weighted = {n: (np.array(f[0]), np.array(f[1]), np.array(f[2] if f[2:] else f[0], "f4")) for n, f in SPARSE.items()}
    batch = reference.kjt(dict(reversed(weighted.items())))
    by_offsets = KeyedJaggedTensor.from_offsets_sync(
        batch.keys(), batch.values().int(), batch.offsets(), batch.weights()
    )
    for sparse in (batch, by_offsets, batch.to_dict()):
        assert_array_equal(model.predict(DENSE, sparse)["default"], expected)


def test_dense_inputs_of_any_form(model):
    expected = model.predict(DENSE, SPARSE)["default"]
    tensor = torch.tensor(DENSE, requires_grad=True)
    for dense in (DENSE.tolist(), DENSE.astype(">f8"), np.asfortranarray(DENSE), tensor, {"dense": DENSE}):
        assert_array_equal(model.predict(dense, SPARSE)["default"], expected)


def test_unsigned_ids_keep_their_bits():
    ids = [1, 2**63, 2**64 - 2]
    for given in (ids, np.array(ids, np.uint64), np.array(ids, object)):
        assert as_integers(given, "ids").tolist() == [1, -(2**63), -2]


@pytest.mark.parametrize("shared", [["user"], "history", ["dense", "tags", "history"], ["user", "item", "tags"]])
def test_shared_inputs_are_as_if_sent_for_each_sample(shop, model, shared):
    names = [shared] if isinstance(shared, str) else shared
    sparse = reference.random_bags(np.random.default_rng(0), shop.limits, 5, weighted=["tags"])
    once = {"user": ([3], [1]), "item": ([], [0]), "tags": ([1, 2], [2], [3.0, 4.0]), "history": ([9, 150, 250], [3])}
    sent = sparse | {name: once[name] for name in names if name in once}
    repeated = sparse | {name: tuple(np.tile(part, 5).tolist() for part in once[name]) for name in once.keys() & names}
    dense = weights(1 if "dense" in names else 5, 3)

    expected = model.predict(np.broadcast_to(dense, (5, 3)), repeated)["default"]
    # The user's side runs on one sample, and a matrix product's order of summation varies with the batch size.
    np.testing.assert_allclose(model.predict(dense, sent, shared=shared)["default"], expected, atol=1e-6)
    answer = model.lookup(sent, shared=once.keys() & names)
    for name, rows in model.lookup(repeated).items():
        assert_array_equal(answer[name], rows)


def test_a_request_without_samples(model):
    sparse = dict.fromkeys(SPARSE, ([], [], []))
    assert model.predict(np.empty((0, 3)), sparse)["default"].shape == (0,)
    assert [rows.shape for rows in model.lookup(sparse).values()] == [(0, 8), (0, 12), (0, 4), (0, 8)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": ([5, 6, 7], [0, 2])}, "feature 'item' add up to 2, but it has 3 ids"),
        ({"user": ([1, 2, 3], [1, 1]), "item": ([5, 6], [0, 3])}, "feature 'user' add up to 2, but it has 3"),
        ({"item": ([5, 6, 7], [4, -1])}, "'item' has a negative length, -1"),
        ({"item": ([], [2**63 - 1, 2**63 - 1])}, "feature 'item' add up to"),
        ({"item": ([5], [0, 0, 1])}, "batch size.*'item' has 3"),
        ({"item": ([500], [0, 1])}, "'item' has the id 500.*0 to 499"),
        ({"item": ([-2], [0, 1])}, "'item' has the id -2"),
        ({"history": ([2**32], [0, 1])}, "'history' has the id 4294967296"),
        ({"user": ([-(2**63), 0], [1, 1])}, "'user' has the id -9223372036854775808"),
        ({"user": ([2**64, 0], [1, 1])}, "'user' must fit in 64 bits"),
        ({"user": ([1.0, 2.0], [1, 1])}, "'user' must be integers, not float64"),
        ({"user": (torch.ones(2), [1, 1])}, "'user' must be integers, not float32"),
        ({"user": (["1", "2"], [1, 1])}, "'user' must be integers"),
        ({"user": ([1, None], [1, 1])}, "'user' must be integers"),
        ({"user": ([[1], [2]], [1, 1])}, "'user' must be flat"),
        ({"user": ([[1], [2, 3]], [1, 1])}, "'user' must be a rectangular"),
        ({"user": (torch.ones(2, dtype=torch.int64, device="meta"), [1, 1])}, "'user' must be a rectangular"),
        ({"user": np.array([1, 2])}, r"'user' must be .* \(values, lengths\)"),
        ({"user": [1, 2]}, r"'user' must be .* given as \(values, lengths\)"),
        ({"tags": ([0, 49], [2, 0])}, "'tags' need a weight for each id"),
        ({"tags": ([0, 49], [2, 0], [1.0])}, "'tags' has 2 ids but 1 weights"),
        ({"User": ([1, 2], [1, 1])}, "no feature 'User'. Did you mean 'user'"),
        ({"history": None}, "lacks the feature.*'history'"),
    ],
)
def test_bad_features_are_named(model, change, message):
    sparse = {name: feature for name, feature in (SPARSE | change).items() if feature is not None}
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        model.predict(DENSE, sparse)
    assert model.predict(DENSE, SPARSE)["default"].shape == (2,)


@pytest.mark.parametrize(
    ("dense", "sparse", "keywords", "message"),
    [
        (np.ones((2, 4)), SPARSE, {}, r"'dense' has the shape \[2, 4\], but the model takes \[2, 3\]"),
        (np.ones(3), SPARSE, {}, r"'dense' has the shape \[3\]"),
        (np.ones((3, 3)), SPARSE, {}, "batch size.*'dense' has 3"),
        (None, SPARSE, {}, "lacks the dense input"),
        ({"other": DENSE}, SPARSE, {}, "no dense input 'other'"),
        ("text", SPARSE, {}, "hold numbers"),
        (SPARSE, DENSE, {}, "'item' must be a rectangular"),
        (DENSE, [1, 2], {}, "must be a KeyedJaggedTensor"),
        (DENSE, {}, {}, "lacks the feature"),
        (DENSE, SPARSE, {"shared": ["user"]}, "'user' is shared, so it takes one bag, not 2"),
        (DENSE, SPARSE, {"shared": ["nobody"]}, "`shared` names 'nobody'"),
        (DENSE, SPARSE, {"shared": True}, "`shared` must be a list of names"),
        (DENSE, SPARSE, {"version": "1"}, "A version is a whole number"),
        (DENSE, SPARSE, {"version": [1]}, "A version is a whole number"),
    ],
)
def test_other_bad_requests(model, dense, sparse, keywords, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        model.predict(dense, sparse, **keywords)


@pytest.mark.parametrize(
    ("keys", "ids", "message"),
    [
        (["user", "item"], [1, 2, 3], "'user', 'item' do not fit their 3 ids"),
        (["user", "user"], [1, 2], "'user' twice"),
    ],
)
def test_a_wrong_keyed_jagged_tensor_with_shared_features(model, keys, ids, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        model.lookup(KeyedJaggedTensor(keys, torch.tensor(ids), lengths=torch.tensor([1, 1])), shared=["user"])


@pytest.mark.parametrize("limit", ["max_samples", "max_ids", "max_reply_bytes"])
def test_a_limit_names_its_flag(shop, limit):
    host = Host(RowStore(0), limits=Limits(**{limit: 1}))
    with pytest.raises(coldrow.ResourceExhaustedError, match=f"--{limit.replace('_', '-')}"):
        coldrow.Model(ModelFolder.at(shop.path), None, host).lookup(SPARSE)


def test_versions(tmp_path):
    def export(value):
        return coldrow.export_tables(tmp_path, [coldrow.Table("t", np.full((3, 4), float(value)))])

    def answer(model, **keywords):
        result = model.lookup({"t": singles([2])}, **keywords)
        return result.version, result["t"][0, 0]

    first, _ = export(10), export(20)
    with coldrow.load(tmp_path, "1MB") as model:
        export(30)
        assert [answer(model, version=v) for v in (None, 1, np.int64(3), None)] == [(2, 20), (1, 10), (3, 30), (2, 20)]
        with pytest.raises(coldrow.NotFoundError, match=r"no version 4\. It has: 1, 2, 3"):
            answer(model, version=4)
        with pytest.raises(coldrow.InvalidArgumentError, match="Call lookup"):
            model.predict(None, {"t": singles([2])})
    assert answer(coldrow.load(first)) == answer(coldrow.load(tmp_path, version=1)) == (1, 10)


def test_wrong_paths_and_options(shop, tmp_path):
    for path, message in (
        (tmp_path / "no", "not a folder"),
        (tmp_path, "holds no model"),
        (shop.path.parent, "'shop'"),
    ):
        with pytest.raises(coldrow.NotFoundError, match=message):
            coldrow.load(path)
    for option in ("out_of_range", "cpu_kernel", "io", "device", "cache_size", "version"):
        with pytest.raises(coldrow.InvalidArgumentError, match="'other'"):
            coldrow.load(shop.path, **{option: "other"})
    with pytest.raises(coldrow.ResourceExhaustedError, match="smaller cache"):
        coldrow.load(shop.path, 2**62)


def test_the_python_page_lists_every_statistic(model):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")
    assert [key for key in model.stats() if f"`{key}`" not in page] == []


def test_sizes():
    sizes = {"256MiB": 2**28, " 1.5 gb ": 1_500_000_000, "2Gi": 2**31, "1_000": 1000, "0": 0, 2e9: 2 * 10**9}
    assert {text: parse_size(text) for text in sizes} == sizes
    for wrong in ("", "5%", "-1", "1,5GB", "1.5", "GiB", 0.05, -1, True, None, float("nan"), float("inf")):
        with pytest.raises(coldrow.InvalidArgumentError, match="is not a size"):
            parse_size(wrong)
    assert [format_size(size) for size in (1023, 1536, 2**30 - 1)] == ["1023 B", "1.5 KiB", "1.0 GiB"]
