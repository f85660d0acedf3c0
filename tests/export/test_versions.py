"""Numbering, files shared between versions, several disks, and exports that do not finish."""

import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from tests.export.models import manifest_of

WEIGHTS = np.random.default_rng(0).normal(size=(3000, 16)).astype(np.float32)
KILLED_EXPORT = """
import os, signal, sys, numpy, coldrow

class Dying:
    shape, dtype = (100_000, 16), numpy.dtype("float32")

    def narrow(self, dim, first, count):
        if first > 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return numpy.ones((count, 16), numpy.float32)

coldrow.export_tables(sys.argv[1], [coldrow.Table("item", Dying())], shard_dirs=[sys.argv[2]])
"""


def export(path, weights=WEIGHTS, **options):
    return coldrow.export_tables(path, [coldrow.Table("item", weights, dtype="fp32")], **options)


def assert_first_version_is_whole(path):
    assert ModelFolder.at(path).versions() == [1]
    assert ModelFolder.at(path).open().verify() == []
    with coldrow.load(path) as served:
        np.testing.assert_array_equal(served.lookup({"item": ([2999], [1])})["item"], WEIGHTS[-1:])


def test_versions_are_numbered_after_the_newest(tmp_path):
    assert [export(tmp_path), export(tmp_path)] == [tmp_path / "1", tmp_path / "2"]
    (tmp_path / "2").rename(tmp_path / "9")
    assert export(tmp_path) == tmp_path / "10"
    with pytest.raises(coldrow.ExportError, match="one version of a model"):
        export(tmp_path / "1")


def test_a_versions_folder_may_have_zeros_in_front(tmp_path):
    export(tmp_path).rename(tmp_path / "0001")
    assert_first_version_is_whole(tmp_path)
    export(tmp_path, WEIGHTS + 1).rename(tmp_path / "00000002")
    for base in (2, "00000002", tmp_path / "00000002"):
        version = export(tmp_path, WEIGHTS + 1, base=base, changed={"item": [0]})
    assert version == tmp_path / "5"
    assert ModelFolder.at(tmp_path / "00000002").name == "00000002"  # Alone, it is version 1 of that name.
    for path, version in ((tmp_path, 2), (tmp_path / "00000002", 1)):
        with coldrow.load(path, version=version) as served:
            answer = served.lookup({"item": ([7], [1])})
        assert answer.version == version
        np.testing.assert_array_equal(answer["item"], WEIGHTS[7:8] + 1)


def test_two_folders_of_one_version_are_named_once(tmp_path, caplog):
    export(tmp_path)
    export(tmp_path, WEIGHTS + 1).rename(tmp_path / "001")
    assert_first_version_is_whole(tmp_path)
    assert caplog.text.count("two folders of one version: 1 is used, and 001 is not") == 1


def test_there_is_no_version_0(tmp_path):
    export(tmp_path).rename(tmp_path / "000")
    with pytest.raises(coldrow.NotFoundError, match="000 is no version, as versions count from 1"):
        coldrow.load(tmp_path)


def test_unchanged_shards_are_hard_linked(tmp_path):
    changed = WEIGHTS.copy()
    changed[-1, 0] += 1
    files = []
    for weights in (WEIGHTS, changed):
        version = coldrow.export_tables(tmp_path, [coldrow.Table("item", weights, sharding=("row_wise", 2))])
        files.append([((version / s.file).stat().st_ino, s.file_id) for s in manifest_of(version).tables[0].shards])
    assert files[0][0] == files[1][0]
    assert not set(files[0][1]) & set(files[1][1])
    assert ModelFolder.at(tmp_path).open().verify() == []


def test_ssd_shards_alternate_between_shard_dirs(tmp_path):
    disks, storage = [tmp_path / "a", tmp_path / "b"], ["cpu", "ssd", "ssd", "ssd", "ssd"]
    item = coldrow.Table("item", WEIGHTS, dtype="fp32", sharding=("row_wise", 5), storage=storage)
    coldrow.export_tables(tmp_path / "model", [item], shard_dirs=disks)
    assert [len(list(disk.iterdir())) for disk in disks] == [2, 2]
    assert_first_version_is_whole(tmp_path / "model")


def test_a_killed_export_leaves_no_version_and_the_next_one_clears_up(tmp_path):
    model, disk = tmp_path / "model", tmp_path / "disk"
    export(model)
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, model, disk]).returncode == -signal.SIGKILL
    assert len(list(model.iterdir())) == 2 and len(list(disk.iterdir())) == 1
    assert_first_version_is_whole(model)

    export(model)
    assert sorted(entry.name for entry in model.iterdir()) == ["1", "2"]
    assert not list(disk.iterdir())


@pytest.mark.parametrize("room_bytes", [100_000, 100])
def test_a_full_disk_leaves_earlier_versions_whole(tmp_path, capsys, room_bytes):
    export(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, limits[1]))  # The kernel refuses writes past it.
    try:
        with pytest.raises(coldrow.ExportError, match="Free some space"):
            export(tmp_path, WEIGHTS + 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.name for entry in tmp_path.iterdir()] == ["1"]
    assert_first_version_is_whole(tmp_path)
