"""Virtual tables: their sources, their index, and their answers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.modules.embedding_configs import CountBasedEvictionPolicy, FeatureScoreBasedEvictionPolicy

import coldrow
from coldrow.bundle import virtual
from coldrow.bundle.encoding import ROW_TYPES
from coldrow.bundle.folder import ModelFolder
from coldrow.export.write import hash_order
from tests.support import reference
from tests.support.servers import singles
from tests.support.updates import DIM, Mirror, random_ids, random_rows


def stored_tails(path):
    bundle = ModelFolder.at(path).open()
    (table,) = bundle.manifest.tables
    with bundle.open_shard(table, table.shards[0]) as file:
        return np.sort(virtual.tails_of(file.read_rows(0, table.rows)), order="id")


@pytest.mark.parametrize("seed", range(15))
def test_any_virtual_table_answers_as_an_ordinary_table_of_the_same_rows(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(hash_order, "SORTED_BYTES", 4000)
    monkeypatch.setattr(virtual, "_HASHES_AT_ONCE", 50)
    random = np.random.default_rng(seed)
    count, shards = random.choice([1, 3, 700, 2000]), int(random.choice([1, 2, 7]))
    ids, rows = random_ids(random, count), random_rows(random, count)
    options = {"dtype": ROW_TYPES[seed % 5], "pooling": ["sum", "mean", "none"][seed % 3], "weighted": seed % 6 == 0}
    storage = random.choice(["ssd", "cpu"], shards).tolist()
    keyed = coldrow.Table("v", rows, ids=ids, sharding=("row_wise", shards), storage=storage, **options)
    coldrow.export_tables(tmp_path, [keyed, coldrow.Table("o", rows, **options)])

    with coldrow.load(tmp_path, int(random.choice([0, 3000, 1 << 20]))) as model:
        unknown = 0
        for _ in range(4):
            bags = reference.random_bags(random, {"o": count}, 60, weighted=["o"] * options["weighted"], lowest=-1)
            numbers, *rest = bags["o"]
            strangers = random.integers(2**40, 2**62, len(numbers))
            answer = model.lookup(bags | {"v": (np.where(numbers < 0, strangers, ids[numbers]), *rest)})
            assert np.array_equal(answer["v"], answer["o"])
            unknown += np.count_nonzero(numbers < 0)
        assert model.stats()["unknown_ids"] == unknown


def inverse_of_the_hash(hashes):
    bits = np.array(hashes, np.uint64)
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * np.uint64(pow(factor, -1, 2**64))
    return bits.view(np.int64)


@pytest.mark.parametrize("storage", ["ssd", "cpu"])
def test_ids_whose_hashes_nearly_collide_are_told_apart(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(virtual, "_HASHES_AT_ONCE", 3)
    stored = [0, 2, 4, 6, 8, 2**40, 2**63 + 4, 2**64 - 1]  # The cache's keys drop the top bit.
    ids = inverse_of_the_hash([*stored, 1, 3, 2**40 + 1, 2**63 + 2**40, 2**64 - 2])
    assert virtual.hashes_of(ids[:8]).tolist() == stored
    mirror = Mirror(ids[:8], rows := random_rows(np.random.default_rng(0), 8))
    coldrow.export_tables(tmp_path, [coldrow.Table("v", rows, ids=ids[:8], storage=storage)])
    with coldrow.load(tmp_path, "1MiB") as model:
        for _ in range(3):
            mirror.assert_served(model, "v", ids)
        assert model.stats()["unknown_ids"] == 15


def test_reads_and_memory(tmp_path):
    random, count = np.random.default_rng(0), 100_000
    ids = np.arange(count) << 32
    version = coldrow.export_tables(tmp_path, [coldrow.Table("v", random_rows(random, count), ids=ids)])
    assert sum(file.stat().st_size for file in version.glob("*.index")) <= 2.6 * count
    with coldrow.load(tmp_path, "8MiB") as model:
        for row_id in ids[:200]:
            model.lookup({"v": singles([row_id, row_id])})
        model.lookup({"v": singles(ids[:200])})
        assert (model.stats()["ssd_reads"], model.stats()["cache_hits"]) == (200, 200)
        assert not model.lookup({"v": singles(ids[:20_000] + 1)})["v"].any()
        assert model.stats()["ssd_reads"] < 200 + 20_000 / 1000


def test_an_empty_table_and_unsigned_ids(tmp_path):
    rows = random_rows(np.random.default_rng(0), 2)
    tables = [coldrow.Table("none", rows[:0], ids=[]), coldrow.Table("big", rows, ids=[2**64 - 5, 3], dtype="fp32")]
    coldrow.export_tables(tmp_path, tables)
    with coldrow.load(tmp_path) as model:
        answer = model.lookup({"none": singles([0, 7]), "big": (np.array([2**64 - 5, 3], np.uint64), [1, 1])})
    assert not answer["none"].any() and np.array_equal(answer["big"], rows)


def test_an_unchanged_table_is_linked_and_a_damaged_index_is_named(tmp_path):
    rows = random_rows(np.random.default_rng(0), 500)
    first, second = (coldrow.export_tables(tmp_path, [coldrow.Table("v", rows, ids=np.arange(500))]) for _ in range(2))
    assert next(first.glob("*.rows")).samefile(next(second.glob("*.rows")))
    index = next(second.glob("*.index"))
    index.write_bytes(index.read_bytes()[::-1])
    assert index.name in ModelFolder.at(second).open().verify()[0]
    with pytest.raises(coldrow.StorageError, match=index.name):
        coldrow.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [5, -77, 6, -77]}, "id -77 more than once"),
        ({"ids": [1, 2, 3]}, "one for each row"),
        ({"ids": np.ones(4)}, "must be integers"),
        ({"ids": range(4), "storage": "cuda"}, "'ssd' or 'cpu'"),
        ({"ids": range(4), "sharding": ("column_wise", 2)}, "row_wise"),
        ({"ids": range(4), "eviction": {"kind": "lru"}}, "'kind' is one of"),
        ({"ids": range(4), "eviction": {"kind": "count", "treshold": 1}}, "treshold"),
        ({"ids": range(4), "eviction": {"kind": "count", "decay_rate": 2}}, "bad decay_rate"),
        ({"ids": range(4), "timestamps": [1.7e12] * 4}, "in seconds"),
        ({"eviction": {"kind": "count"}}, "needs ids="),
    ],
)
def test_refusals(options, message, tmp_path):
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.export_tables(tmp_path, [coldrow.Table("v", np.ones((4, DIM), np.float32), **options)])
    assert not list(tmp_path.iterdir())


def test_parquet_parts_in_any_list_type(tmp_path):
    random = np.random.default_rng(0)
    ids, rows = random_ids(random, 30_000), random_rows(random, 30_000)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    for number, kind in enumerate([pa.list_(pa.float32()), pa.list_(pa.float64(), DIM), pa.large_list(pa.float32())]):
        span = slice(10_000 * number, 10_000 * (number + 1))
        table = pa.table({"ID": ids[span], "Embedding": pa.array(rows[span].tolist(), kind)})
        pq.write_table(table, tmp_path / f"parts/{number}.parquet", row_group_size=9000)
    coldrow.export_tables(tmp_path / "model", [coldrow.Table.from_parquet("v", tmp_path / "parts")])
    with coldrow.load(tmp_path / "model") as model:
        Mirror(ids, rows).assert_served(model, "v", ids)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"key": [1], "embedding": [[1.0]]}, "needs one column 'id'"),
        ({"id": [1, None], "embedding": [[1.0], [2.0]]}, "nulls"),
        ({"id": [1, 2], "embedding": [[1.0], None]}, "nulls"),
        ({"id": [1, 2], "embedding": [[1.0], [2.0, 3.0]]}, "different lengths"),
        ({"id": ["a"], "embedding": [[1.0]]}, "holds string"),
    ],
)
def test_bad_parquet(columns, message, tmp_path):
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.Table.from_parquet("v", tmp_path / "rows.parquet")


def kv_zch_state(ids, rows, words, backend):
    """As upstream documents it. The CPU build of FBGEMM cannot write one."""
    ids = torch.from_numpy(ids).reshape(-1, 1)
    tails = torch.from_numpy(np.asarray(words, np.uint32) | np.uint32([0, 2**31])).view(torch.int64)
    state = {"weight": rows, "weight_id": ids, "bucket": torch.tensor([[1], [len(ids) - 1]])}
    if backend == "dram":
        header = torch.cat([ids, tails], dim=1).view(rows.dtype)
        state["weight"] = torch.cat([header, rows, torch.full((len(ids), 6), 9, dtype=rows.dtype)], dim=1)
    return state | ({"metadata": tails} if backend == "metadata" else {})


@pytest.mark.parametrize("backend", ["ssd", "metadata", "dram"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_kv_zch_state_dict(backend, dtype, tmp_path):
    ids, rows = np.array([0, 9, 2**49]), torch.randn(3, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    by_score = dtype == torch.float16
    counts = np.float32([4, 5, 6]).view(np.uint32) if by_score else [4, 5, 6]
    state = kv_zch_state(ids, rows, np.column_stack([[100, 200, 300], counts]), backend)
    state = {f"model.embeddings.v.{key}": value for key, value in state.items()}
    policy = FeatureScoreBasedEvictionPolicy() if by_score else None
    coldrow.export_tables(tmp_path, [coldrow.Table.from_state_dict("v", state, 6, eviction=policy)])
    with coldrow.load(tmp_path) as model:
        Mirror(ids, rows.float().numpy()).assert_served(model, "v", [0, 9, 2**49, 1])
    if backend != "ssd":
        assert stored_tails(tmp_path)[["time", "score"]].tolist() == [(100, 4), (200, 5), (300, 6)]
    if backend == "dram":
        with pytest.raises(coldrow.ExportError, match="Give dim="):
            coldrow.Table.from_state_dict("v", state)


@pytest.mark.parametrize("computed", [False, True])
def test_a_torchrec_model_with_a_virtual_table_from_its_checkpoint(tmp_path, computed):
    def with_signs_turned(_, given):
        return (KeyedJaggedTensor(given[0].keys(), given[0].values().abs(), lengths=given[0].lengths()),)

    def dlrm(user, device):
        tables = EmbeddingBagCollection([user, reference.table("item", 30, DIM)], device=torch.device(device))
        model = DLRM(tables, 3, [DIM], [4, 1])
        if computed:
            model.sparse_arch.register_forward_pre_hook(with_signs_turned)
        return model

    random = np.random.default_rng(0)
    twin, ids = reference.randomized(dlrm(reference.table("user", 50, DIM), "cpu")), random.permutation(50) << 40
    state, stem = twin.state_dict(), "sparse_arch.embedding_bag_collection.embedding_bags.user."
    keyed = kv_zch_state(ids, state[stem + "weight"], np.ones((50, 2)), "dram")
    torch.save(state | {stem + key: value for key, value in keyed.items()}, tmp_path / "checkpoint")

    policy = CountBasedEvictionPolicy(eviction_threshold=3, inference_eviction_threshold=4)
    config = reference.table("user", 2**50, DIM, use_virtual_table=True, virtual_table_eviction_policy=policy)
    dense, bags = torch.rand(9, 3), reference.random_bags(random, {"user": 50, "item": 30}, 9)
    raw = bags | {"user": (ids[bags["user"][0]] * (-1 if computed else 1), bags["user"][1])}
    options = {"fused_params": reference.on_ssd("user"), "sharding": {"user": ("row_wise", 3)}}
    arguments = (dlrm(config, "meta"), tmp_path / "model", (dense, reference.kjt(raw)))
    coldrow.export(*arguments, checkpoint=tmp_path / "checkpoint", **options)
    with coldrow.load(tmp_path / "model") as model:
        expected = reference.run(reference.quantized(twin), dense, reference.kjt(bags))
        reference.assert_close(model.predict(dense, raw)["default"], expected)
    assert ModelFolder.at(tmp_path / "model").open().manifest.tables[0].eviction.threshold == 4


@pytest.mark.parametrize("offsets", [[2**50] * 4, [2**50, 2**50, -7, -7]], ids=["second table", "two ranks"])
def test_row_headers_hold_keys_that_are_offset_from_the_ids(offsets, tmp_path):
    ids, rows = np.array([3, 9, 40, 17]), torch.from_numpy(random_rows(np.random.default_rng(0), 4))
    state = kv_zch_state(ids + offsets, rows, [[100, 4]] * 4, "dram") | {"weight_id": torch.from_numpy(ids)[:, None]}
    coldrow.export_tables(tmp_path, [coldrow.Table.from_state_dict("v", state, DIM)])
    with coldrow.load(tmp_path) as model:
        Mirror(ids, rows.numpy()).assert_served(model, "v", ids)
    with pytest.raises(coldrow.ExportError, match="no row headers that match"):
        coldrow.Table.from_state_dict("v", state | {"weight_id": torch.tensor([[1], [5], [2], [70]])}, DIM)


def test_parquet_as_pipelines_leave_it(tmp_path):
    ids, rows = np.array([3, -1, 5]), random_rows(np.random.default_rng(0), 3)
    for number, (file, kind) in enumerate([("_day=1/a", "i8"), ("_day=2/a", "u8"), ("_temporary/0/a", "i8")]):
        span, path = slice(number, number + 1), tmp_path / "parts" / file
        path.parent.mkdir(parents=True)
        columns = {"id": ids[span].view(kind), "embedding": pa.FixedShapeTensorArray.from_numpy_ndarray(rows[span])}
        pq.write_table(pa.table(columns | {"seen": np.array([7000], "datetime64[ms]")}), path)
    for given in (tmp_path / "parts", sorted(tmp_path.glob("parts/_day*"))):
        version = coldrow.export_tables(tmp_path / "m", [coldrow.Table.from_parquet("v", given, timestamps="seen")])
        assert stored_tails(version)[["id", "time"]].tolist() == [(-1, 7), (3, 7)]
    (tmp_path / "parts/_delta_log").mkdir()
    with pytest.raises(coldrow.ExportError, match="Delta Lake"):
        coldrow.Table.from_parquet("v", tmp_path / "parts")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": ["a"]}, "finite scores"),
        ({"scores": [1e300]}, "finite scores"),
        ({"eviction": {"kind": "count", "eviction_ttl_mins": 5}}, "ignores 'eviction_ttl_mins'"),
    ],
)
def test_bad_eviction_inputs(options, message, tmp_path):
    with pytest.raises(coldrow.ExportError, match=message):
        coldrow.export_tables(tmp_path, [coldrow.Table("v", np.ones((1, DIM)), ids=[1], **options)])
