"""A bundle that is damaged or not to be trusted gives an error that names the file, never a wrong row."""

import json
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

import coldrow
from coldrow import _native
from coldrow.bundle.documents import crc32c
from tests.support.bundles import flip_bit, overwrite, rewrite, singles, weights

PAGE = 4096
ROWS_IN_A_PAGE = 4092 // (4 + 64)


@pytest.fixture
def bundle(tmp_path):
    """Two tables on SSD and one in DRAM, all of one shape."""
    storages = {"a": "ssd", "b": "ssd", "dram": "cpu"}
    tables = [coldrow.Table(name, weights(600, 64, len(name)), storage=storage) for name, storage in storages.items()]
    return coldrow.export_tables(tmp_path / "model", tables)


@pytest.fixture
def shop_copy(shop, tmp_path):
    return shutil.copytree(shop.path / "1", tmp_path / "shop" / "1")


def file_of(bundle, table):
    (file,) = bundle.glob(f"{table}.*.rows")
    return file


def names(file, fault):
    return pytest.raises(coldrow.StorageError, match=f"{re.escape(str(file))}.*{fault}")


def page_of(file, number):
    return file.read_bytes()[number * PAGE :][:PAGE]


@pytest.mark.parametrize("io", ["auto", "pread"])
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda a, b: flip_bit(a, 3 * PAGE + 100), id="a bit of a row"),
        pytest.param(lambda a, b: flip_bit(a, 4 * PAGE - 1), id="a bit of the checksum"),
        pytest.param(lambda a, b: overwrite(a, 3 * PAGE, bytes(PAGE)), id="zeros"),
        pytest.param(lambda a, b: overwrite(a, 3 * PAGE, page_of(a, 4)), id="the next page"),
        pytest.param(lambda a, b: overwrite(a, 3 * PAGE, page_of(b, 3)), id="another file's page"),
    ],
)
def test_a_bad_page_fails_the_requests_that_need_it_and_no_others(bundle, damage, io):
    file = file_of(bundle, "a")
    with coldrow.load(bundle, 0) as model:
        expected = model.lookup({"a": singles([0, 599])})["a"]
    damage(file, file_of(bundle, "b"))
    with coldrow.load(bundle, "1MB", io=io) as model:
        for _ in ("read", "not cached"):
            with names(file, f"byte {3 * PAGE} fails its checksum"):
                model.lookup({"a": singles([0, 2 * ROWS_IN_A_PAGE, 599])})
        np.testing.assert_array_equal(model.lookup({"a": singles([0, 599])})["a"], expected)


@pytest.mark.parametrize("io", ["auto", "pread"])
@pytest.mark.parametrize("size", [2 * PAGE, 10 * PAGE + 512])
def test_a_file_that_is_cut_while_it_serves(bundle, io, size):
    with coldrow.load(bundle, 0, io=io) as model:
        os.truncate(file_of(bundle, "a"), size)
        with names(file_of(bundle, "a"), "cut short"):
            model.lookup({"a": singles([599])})


@pytest.mark.parametrize("table", ["a", "dram"])
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda file, _: os.truncate(file, 5 * PAGE), "is truncated"),
        (lambda file, _: os.truncate(file, 100), "is truncated"),
        (lambda file, _: os.truncate(file, 0), "is truncated"),
        (lambda file, _: os.truncate(file, 50 * PAGE), "is too long"),
        (lambda file, _: flip_bit(file, 20), "damaged header"),
        (lambda file, other: shutil.copy(other, file), "another table's file"),
        (lambda file, _: file.unlink(), "cannot be opened"),
        (lambda file, _: (file.unlink(), file.mkdir()), "not a regular file"),
        (lambda file, _: (file.unlink(), os.mkfifo(file)), "not a regular file"),
    ],
)
def test_a_wrong_table_file_fails_the_load(bundle, table, damage, fault):
    file = file_of(bundle, table)
    damage(file, file_of(bundle, "b"))
    with names(file, fault):
        coldrow.load(bundle)


def test_a_bad_page_of_a_table_in_dram_fails_the_load(bundle):
    flip_bit(file_of(bundle, "dram"), 7 * PAGE + 5)
    with names(file_of(bundle, "dram"), f"byte {7 * PAGE} fails its checksum"):
        coldrow.load(bundle)


def test_a_table_file_is_laid_out_as_the_format_page_says(bundle):
    file, shard = file_of(bundle, "a"), json.loads((bundle / "manifest.json").read_text())["tables"][0]["shards"][0]
    header, file_id = page_of(file, 0), bytes.fromhex(shard["file_id"])
    assert struct.unpack_from("<8sI4s16sQI", header) == (b"coldrow\0", 1, b"int8", file_id, 600, 64)
    assert header[-4:] == struct.pack("<I", crc32c(header[:-4]))
    block, seed = page_of(file, 3), (int.from_bytes(file_id[:4], "little") + 2) % 2**32
    assert block[-4:] == struct.pack("<I", _native.crc32c(np.frombuffer(block[:-4], np.uint8), seed))
    scale, bias = np.frombuffer(block[68:72], "<f2").astype(float)
    row = np.frombuffer(block[72:136], np.uint8) * scale + bias
    np.testing.assert_allclose(row, weights(600, 64, 1)[2 * ROWS_IN_A_PAGE + 1], atol=scale)


def test_a_table_file_of_a_newer_format(bundle):
    header = bytearray(page_of(file_of(bundle, "a"), 0))
    header[8] = 2
    overwrite(file_of(bundle, "a"), 0, header[:-4] + struct.pack("<I", crc32c(bytes(header[:-4]))))
    with pytest.raises(coldrow.BundleError, match=r"a\..*rows has format version 2.*Upgrade coldrow"):
        coldrow.load(bundle)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda text: text.replace('"sum"', '"mean"'), "fails its checksum"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "version 3.*Upgrade coldrow"),
        (lambda text: text.replace('"format_version": 2', '"format_version": "2"'), "is damaged"),
        (lambda text: text[:200], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[1]", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
    ],
)
def test_an_edited_manifest(bundle, change, fault):
    manifest = bundle / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(coldrow.BundleError, match=f"{re.escape(str(manifest))}.*{fault}"):
        coldrow.load(bundle)


def test_a_manifest_that_was_only_reformatted_loads(bundle):
    manifest = bundle / "manifest.json"
    text = json.dumps(json.loads(manifest.read_text()), indent="\t", sort_keys=True)
    manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
    with coldrow.load(bundle, 0) as model:
        assert model.version == 1


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        *(({"file": name}, "shards.0.file") for name in ("../a.rows", "/a.rows", "x/../../a.rows", "..", "", "a\n")),
        ({"rows": 599}, "do not cover"),
        ({"first_column": 4}, "do not cover"),
        ({"rows": -1}, "shards.0.rows"),
        ({"storage": "tape"}, "shards.0.storage"),
        ({"colour": "red"}, "shards.0.colour"),
    ],
)
def test_a_manifest_with_a_right_checksum_is_still_validated(bundle, changes, fault):
    rewrite(bundle / "manifest.json", lambda content: content["tables"][0]["shards"][0].update(changes))
    with pytest.raises(coldrow.BundleError, match=f"manifest.json is not valid.*{fault}"):
        coldrow.load(bundle)


@pytest.mark.parametrize("name", ["dense.json", "dense.safetensors"])
def test_a_damaged_dense_part(shop_copy, name):
    flip_bit(shop_copy / name, 100)
    with names(shop_copy / name, "fails its checksum"):
        coldrow.load(shop_copy, device="cpu")
    os.truncate(shop_copy / name, 50)
    with names(shop_copy / name, "is truncated"):
        coldrow.load(shop_copy, device="cpu")


def vouch_for(bundle, part, name):
    data = (bundle / name).read_bytes()
    sums = {"size_bytes": len(data), "crc32c": crc32c(data)}
    rewrite(bundle / "manifest.json", lambda content: content["dense"][part].update(sums))


@pytest.mark.parametrize(
    "operator",
    ["aten.no_such.default", "aten.from_file.default", "aten.add_.Tensor", "python.eval", "os.getcwd", "aten"],
)
def test_unknown_operators_are_refused(shop_copy, operator):
    rewrite(shop_copy / "dense.json", lambda content: content["nodes"][0].update(op=operator))
    vouch_for(shop_copy, "graph", "dense.json")
    with pytest.raises(coldrow.BundleError, match=f"'{operator}', which coldrow does not run"):
        coldrow.load(shop_copy, device="cpu")


def test_pickled_weights_are_refused(shop_copy):
    torch.save({"top.weight": torch.ones(1)}, shop_copy / "dense.safetensors", pickle_module=pickle)
    vouch_for(shop_copy, "weights", "dense.safetensors")
    with pytest.raises(coldrow.BundleError, match=r"dense part of .* is not valid"):
        coldrow.load(shop_copy, device="cpu")


def test_loading_unpickles_nothing_and_imports_no_torchrec(shop):
    program = """
import sys
import coldrow
assert "torch" not in sys.modules
load, unpickled = coldrow.load, []
sys.addaudithook(lambda event, details: event == "pickle.find_class" and unpickled.append(details))
sparse = dict.fromkeys(["user", "item", "tags", "history"], ([1], [1], [1.0]))
print(load(sys.argv[1], device="cpu").predict([[1, 2, 3]], sparse)["default"].shape, unpickled)
print([name for name in ("torchrec", "fbgemm_gpu", "coldrow.export", "tests") if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", program, shop.path], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["(1,) []", "[]"], done.stderr
