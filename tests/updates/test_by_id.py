"""Updates that name rows by the ids of requests, and tables that take no updates."""

import asyncio
import contextlib
import dataclasses

import numpy as np
import pytest
import torch

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.manifest import MANIFEST_NAME, Manifest
from coldrow.clients.updates import update_request
from coldrow.models.rows_by_id import resolve_ids
from coldrow.updates.live import LiveModel
from tests.export.models import Around
from tests.export.test_modules import hash_zch, managed, mch
from tests.support.reference import bag_collection, kjt, table
from tests.support.servers import singles
from tests.support.updates import DIM, InProcess, connect, export_items, random_rows, serve

KNOWN = np.array([500, 7, 10**15, 33, 2, -9])
PRUNED_ROWS = np.array([3, -1, 0, 2, 2, 1])  # The id 1 is pruned, and the ids 3 and 4 share a row.
MAPS = np.array([0, 1, 2, 3, -1, -1]), np.array([3, -1, 0, 1, 1, 2])


def with_dense_copy(version):
    manifest = Manifest.read(version / MANIFEST_NAME)
    tables = [spec.model_copy(update={"has_dense_copy": True}) for spec in manifest.tables]
    (version / MANIFEST_NAME).write_bytes(manifest.model_copy(update={"tables": tables}).to_bytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("by-id"), kjt({"a": singles([1]), "b": singles([2])})
    for remap in (mch, hash_zch):
        coldrow.export(managed(remap(KNOWN)), folder / "models" / remap.__name__, example, dtype="fp32")
    pruned = Around(bag_collection(table("raw", 6, DIM, ["a", "b"], num_embeddings_post_pruning=4)))
    coldrow.export(pruned, folder / "models" / "pruned", example, dtype="fp32", index_remapping={"raw": PRUNED_ROWS})
    for rows in (*MAPS, None):
        remapping = {} if rows is None else {"index_remapping": {"raw": rows}}
        model = Around(bag_collection(table("raw", 6, DIM, ["a", "b"]))) if rows is None else pruned
        coldrow.export(model, folder / "models" / "remapped", example, dtype="fp32", **remapping)
    for name in ("plain", "retied"):
        export_items(folder, np.ones((9, DIM)), name, table={"dtype": "fp32"})
    with_dense_copy(export_items(folder, np.ones((9, DIM)), "tied", table={"dtype": "fp32"}))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as running:
        yield running


@pytest.mark.parametrize(("model", "ids"), [("mch", KNOWN), ("hash_zch", KNOWN), ("pruned", np.array([0, 2, 5]))])
def test_only_the_named_ids_change(server, model, ids):
    async def delete():
        async with coldrow.AsyncClient(server.target, model) as client:
            await client.update(deletes={"raw": ids[1:2]}, by_id=["raw"])

    with connect(server, model) as client:
        expected = client.lookup({"a": singles(ids)})["a"].copy()
        expected[[0, 2]], expected[1] = random_rows(np.random.default_rng(0), 2), 0
        client.update({"raw": (ids[[0, 2]], expected[[0, 2]])}, by_id=True)
        asyncio.run(delete())
        np.testing.assert_array_equal(client.lookup({"a": singles(ids)})["a"], expected)


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [("mch", 500, 501), ("hash_zch", 500, 501), ("hash_zch", 500, -1), *(("pruned", 0, bad) for bad in (1, 3, 6, -1))],
)
def test_an_id_without_a_row_of_its_own_changes_nothing(server, model, good, bad):
    with connect(server, model) as client:
        before = client.lookup({"a": singles([good])})
        for rows, deletes in [({"raw": ([good, bad], np.ones((2, DIM)))}, None), (None, {"raw": [good, bad]})]:
            with pytest.raises(coldrow.InvalidArgumentError, match=f"no row of their own.*such as {bad}.*Nothing was"):
                client.update(rows, deletes, by_id=True)
        after = client.lookup({"a": singles([good])})
    assert after.update_sequence == before.update_sequence and np.array_equal(after["a"], before["a"])


def test_each_version_finds_an_ids_row_by_its_own_map(server):
    """In version 2, the id 1 is pruned and the id 3 shares its row. Version 3 has no map."""

    def rows(version):
        return client.lookup({"a": singles(range(6))}, version=version)["a"].copy()

    with connect(server, "remapped") as client:
        expected = {version: rows(version) for version in (1, 2, 3)}
        client.pin("remapped", 1)
        client.update({"raw": ([0, 1, 3], np.full((3, DIM), 7))}, {"raw": [2]}, by_id=True)
        expected[1][[0, 1, 3]] = expected[2][0] = expected[3][[0, 1, 3]] = 7
        expected[1][2] = expected[2][2] = expected[3][2] = 0
        client.pin("remapped", 3)
        client.update({"raw": ([5], np.full((1, DIM), 9))}, by_id=True)
        expected[2][5] = expected[3][5] = 9
        for version in expected:
            np.testing.assert_array_equal(rows(version), expected[version])
            client.pin("remapped", version)
            client.compact("remapped")
            np.testing.assert_array_equal(rows(version), expected[version])


def test_a_shard_server_leaves_out_the_rows_of_another_map(folder, caplog):
    model = ModelFolder.at(folder / "models" / "remapped")
    request = update_request("", {"raw": ([2], np.full((1, DIM), 7))}, None, None, None, by_id=True)
    with contextlib.closing(InProcess(folder / "whole", model.open(1), update_index_size="1MiB")) as front:
        resolve_ids(request, front.loaded)
    first, second = (dataclasses.replace(model, part=(0, 1)).open(version) for version in (1, 2))
    with contextlib.closing(LiveModel(folder / "shard", front.settings)) as live:
        feeds = [live.open(version) for version in (first, second)]
        live.commit(feeds[0].digest, request)
        assert [feed.changes.used for feed in feeds] == [1, 0] and "left out" in caplog.text
    known_before = first.manifest.part.model_copy(update={"id_maps": {}})
    assert first.manifest.model_copy(update={"part": known_before}).digest() == first.manifest.digest()


def test_without_by_id_the_ids_are_row_numbers(server):
    with connect(server, "pruned") as client:
        client.update({"raw": ([2], np.full((1, DIM), 7))})
        assert (client.lookup({"a": singles([3, 4])})["a"] == 7).all()


def test_in_a_table_without_an_id_map_an_id_is_its_row(server):
    with connect(server, "plain") as client:
        client.update({"item": ([4], np.full((1, DIM), 7))}, by_id=True)
        assert client.lookup({"item": singles([3, 4])})["item"][:, 0].tolist() == [1, 7]
        with pytest.raises(coldrow.InvalidArgumentError, match=r"no table 'itme'.*Did you mean 'item'"):
            client.update(deletes={"itme": [4]}, by_id=True)
        with pytest.raises(coldrow.InvalidArgumentError, match="'itme' is not among 'item'"):
            client.update(deletes={"item": [4]}, by_id=["itme"])


def test_a_table_with_a_copy_in_the_dense_part_takes_no_update_and_no_delta(server, folder):
    with connect(server, "tied") as client:
        with pytest.raises(coldrow.InvalidArgumentError, match=r"'item' takes no updates.*copy.*whole version"):
            client.update({"item": ([4], torch.zeros(1, DIM))})
        assert client.lookup({"item": singles([4])})["item"].all()
    with pytest.raises(coldrow.ExportError, match=r"cannot change table 'item'.*copy.*whole version"):
        export_items(folder, np.zeros((9, DIM)), "tied", table={"dtype": "fp32"}, base=1, changed={"item": [4]})


def test_earlier_updates_stay_out_of_a_version_that_has_a_copy(server, folder):
    with connect(server, "retied") as client:
        client.update({"item": ([4], np.zeros((1, DIM)))})
        with_dense_copy(export_items(folder, np.full((9, DIM), 2.0), "retied", table={"dtype": "fp32"}))
        assert (client.lookup({"item": singles([4])}, version=2)["item"] == 2).all()
