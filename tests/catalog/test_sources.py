"""Catalogs from arrays and from Parquet, as people have them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import coldrow
from coldrow.bundle.catalog_spec import CatalogSpec, ItemFeature, ItemInput
from coldrow.bundle.items import conformed
from coldrow.cli import main
from coldrow.export.catalog import write
from coldrow.export.write import hash_order
from tests.catalog.shop import ITEM_COLUMNS, OF_ITEMS, World, catalog_of


def table_of(items, **renamed):
    columns = {feature: [item[feature] or None for item in items.values()] for feature in OF_ITEMS}
    columns |= {"dense": [item["dense"].tolist() for item in items.values()], "title": ["x"] * len(items)}
    return pa.table({renamed.get(name, name): cells for name, cells in ({"item_id": list(items)} | columns).items()})


def test_parquet_files_in_any_letter_case_give_the_same_answers_through_many_piles(tmp_path, monkeypatch):
    monkeypatch.setattr(hash_order, "SORTED_BYTES", 1 << 20)
    monkeypatch.setattr(write, "_SHARD_BYTES", 1 << 18)
    world = World(8000)
    items, folder = list(world.items.items()), tmp_path / "items"
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    pq.write_table(table_of(dict(items[:5000]), tags="Tags"), folder / "a.parquet", row_group_size=700)
    pq.write_table(table_of(dict(items[5000:]), item_id="ITEM_ID"), folder / "b.parquet")
    version = world.export(
        tmp_path / "m", catalog=coldrow.Catalog.from_parquet(folder, columns={"dense": ITEM_COLUMNS})
    )
    assert len(list(version.glob("catalog.0.*.records"))) > 1 and not list(version.glob(".*"))
    with coldrow.load(version, "1MiB") as served:
        world.check(served)


def test_partitions_decimals_and_ids_that_pandas_made_floats_are_read(tmp_path):
    features = [ItemFeature(name=name, id_limit=None, max_length=None, weighted=False) for name in ("brand", "shop")]
    price = ItemInput(name="price", dtype="float32", shape=[1], columns=[2], width=3)
    spec = CatalogSpec(tables=["-"], features=features, inputs=[price])

    def read(folder, shops):
        prices = pa.array([1.5, 2.0, 3.0]).cast(pa.decimal128(9, 2))
        table = pa.table({"item_id": [7, 8, 9], "brand": [3, 2**60 + 1, None], "shop": shops, "price": prices})
        pq.write_to_dataset(table.append_column("day", [["mon"] * 3]), folder, partition_cols=["day", "brand"])
        chunks = coldrow.Catalog.from_parquet(folder).chunks()
        found = [conformed(items._replace(meant_for={"price": [-1]}), spec) for items in chunks]
        return {items.ids.item(): [column.values.tolist() for column in items.columns.values()] for items in found}

    expected = {7: [[3], [5], [1.5]], 8: [[2**60 + 1], [], [2]], 9: [[], [6], [3]]}
    assert read(tmp_path / "exact", [5.0, None, 6.0]) == expected
    with pytest.raises(coldrow.InvalidArgumentError, match="Floats lose the low bits"):
        read(tmp_path / "rounded", [5.0, None, 2.0**53])


def test_ids_that_pandas_wrote_as_a_range_are_read(tmp_path):
    index = '{"index_columns": [{"kind": "range", "name": "item_id", "start": 7, "stop": 13, "step": 2}]}'
    table = pa.table({"price": [1.0, 2.0, 3.0]}, metadata={"pandas": index})
    pq.write_table(table, tmp_path / "items", row_group_size=2)
    assert [items.ids.tolist() for items in coldrow.Catalog.from_parquet(tmp_path).chunks()] == [[7, 9], [11]]


class Weighted(torch.nn.Module):
    def forward(self, dense, embeddings):
        return embeddings["tags"].sum(1) + dense.sum(1)


@pytest.mark.parametrize("column", ["tags.weights", "Tags_weights"])
def test_plain_arrays_take_a_catalog_with_either_name_for_its_weights(tmp_path, column):
    pq.write_table(pa.table({"item_id": [8, 9], "tags": [[1, 2], [3]], column: [[0.5, 2], [3]]}), tmp_path / "items")
    table = coldrow.Table("tags", np.arange(4.0).repeat(4).reshape(4, 4), dtype="fp32", weighted=True)
    catalog, path = coldrow.Catalog.from_parquet(tmp_path / "items"), tmp_path / "model"
    with pytest.raises(coldrow.ExportError, match="Pass dense="):
        coldrow.export_tables(path, [table], catalog=catalog)
    coldrow.export_tables(path, [table], dense=Weighted(), example_dense=np.ones((2, 1), np.float32), catalog=catalog)
    with coldrow.load(path) as served:
        assert served.rank([1.0], None, [8, 9])["default"].tolist() == [19, 37]


def test_a_catalog_in_text_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "items.csv").write_text("item_id,tags\n1,2 3\n")
    with pytest.raises(coldrow.ExportError, match="Convert it"):
        coldrow.Catalog.from_parquet(tmp_path / "items.csv")


def test_a_catalog_without_the_id_column_is_refused_with_the_option_that_names_it(tmp_path):
    pq.write_table(pa.table({"sku": [8], "tags": [[1]]}), tmp_path / "items")
    with pytest.raises(coldrow.ExportError, match=r"has 'sku', 'tags'.*id_column=.*--catalog-id-column"):
        coldrow.Catalog.from_parquet(tmp_path / "items")


def twice(items):
    """The two have bags of such different sizes that they go to different tables."""
    sparse = {name: coldrow.bags([[1]] * 40 + [[1] * 300]) for name in OF_ITEMS}
    return coldrow.Catalog([*range(40), 3], sparse)


BAD = {
    "the item 3 more than once": twice,
    "Item 5 has the id 300 in feature 'tags'": lambda _: coldrow.Catalog([4, 5], {"tags": ([1, 300], [1, 1])}),
    "has 'tag'.*Did you mean 'tags'": lambda _: coldrow.Catalog([4], {"tag": ([1], [1])}),
    "Item 4 takes 78.*limit is 64": lambda _: coldrow.Catalog([4], {"tags": ([1] * 20_000, [20_000])}),
    "needs 4.*columns=": lambda _: coldrow.Catalog([4], dense=np.ones((1, 2))),
    "are not among": lambda _: coldrow.Catalog([4], dense=np.ones((1, 1)), columns={"dense": [4]}),
    "takes a coldrow.Catalog": lambda _: "items.parquet",
}


@pytest.mark.parametrize("message", BAD)
def test_a_catalog_that_does_not_fit_is_refused_and_leaves_nothing(message, tmp_path):
    world = World(3)
    with pytest.raises(coldrow.ExportError, match=message):
        world.export(tmp_path, catalog=BAD[message](world.items))
    assert not list(tmp_path.iterdir())


def test_arrays_that_disagree_are_refused_at_once():
    with pytest.raises(coldrow.InvalidArgumentError, match="2 ids, but 1 bags or rows of 'tags'"):
        coldrow.Catalog([1, 2], {"tags": ([1], [1])})
    with pytest.raises(coldrow.InvalidArgumentError, match="add up to its 1 values"):
        coldrow.Catalog([1], {"tags": ([1], [2])})


def test_a_keyed_jagged_tensor_is_a_catalogs_features():
    world = World(5)
    (items,) = coldrow.Catalog(torch.arange(5), world.batch(list(world.items))[1]).chunks(["words"])
    (expected,) = catalog_of(world.items).chunks(["words"])
    assert [part.tolist() for part in items.columns["words"][:2]] == [p.tolist() for p in expected.columns["words"][:2]]


def test_an_empty_catalog_exports_for_items_that_come_later(tmp_path):
    world = World(3)
    with coldrow.load(world.export(tmp_path, catalog=catalog_of({}))) as served:
        assert world.rank(served, [1], unknown="skip")["unknown_candidates"].tolist() == [1]


def build():
    world = World(3)
    return world.model, world.batch(list(world.items))


def test_the_commands_export_inspect_verify_and_copy_a_catalog(tmp_path, capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["coldrow", *map(str, arguments)])
        with pytest.raises(SystemExit, match=r"^0$"):
            main()
        return " ".join(capsys.readouterr().out.split())

    world, items, model = World(30), tmp_path / "items.parquet", tmp_path / "models" / "shop"
    pq.write_table(table_of(world.items, item_id="sku"), items)
    flags = ["--catalog", items, "--catalog-id-column", "sku", "--catalog-columns", "dense=1,3"]
    run("export", f"{__name__}:build", model, "--ssd", "tags,words", "--dtype", "fp32", *flags)
    shown = run("inspect", model)
    assert "The catalog has 30 items" in shown and "store the vectors of 'tags', 'words'" in shown
    assert "is sound" in run("verify", model)
    run("sync", model, tmp_path / "copy")
    with coldrow.load(tmp_path / "copy") as served:
        world.check(served)
