"""Rollbacks and kept pins outlast a restart."""

import shutil

import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from coldrow.models.pins import Pins, RolledBack
from coldrow.models.repository import Repository
from coldrow.models.versions import VersionPolicy
from coldrow.process import ServerProcess
from tests.support.servers import ROOT, command, events, export_rows, status_of


@pytest.fixture
def model(tmp_path):
    for seed in (1, 2, 3):
        export_rows(tmp_path / "items", rows=10, item=seed)
    return tmp_path / "items"


def started(model, keeps_state=True, **pins):
    loader = Loader(Host(RowStore(1 << 16)), 0, model.with_name("state") if keeps_state else None, lambda: False, None)
    repository = Repository(
        model, loader, {name: VersionPolicy(pinned=version) for name, version in pins.items()}, 2, None
    )
    repository.start()
    return repository.find("items")


def test_a_rolled_back_version_stays_away_and_a_newer_one_serves(model):
    served = started(model)
    served.roll_back()
    served.roll_back()
    assert started(model).serving.version == 1
    assert started(model, keeps_state=False).serving.version == started(model, items=3).serving.version == 3
    export_rows(model, rows=10, item=4)
    served = started(model)
    assert served.serving.version == 4
    served.roll_back()
    assert served.serving.version == 1


def test_a_new_export_under_the_same_number_is_another_version(model):
    started(model).roll_back()
    shutil.rmtree(model / "3")
    export_rows(model, rows=10, item=5)
    assert started(model).serving.version == 3


@pytest.mark.parametrize("version", [None, 3])
def test_asking_for_it_again_undoes_a_rollback(model, version):
    served = started(model)
    served.roll_back()
    served.pin(version, keep=False)
    assert served.serving.version == started(model).serving.version == 3


def test_a_kept_pin_lasts_until_the_next_command(model):
    started(model).pin(2, keep=True)
    served = started(model)
    with pytest.raises(coldrow.NotFoundError):
        served.pin(9, keep=True)
    assert served.serving.version == started(model).serving.version == 2
    served.roll_back()
    assert started(model).policy.pinned == 1
    served.pin(None, keep=False)
    assert started(model).serving.version == 3
    with pytest.raises(coldrow.InvalidArgumentError, match="--state-dir"):
        started(model, keeps_state=False).pin(2, keep=True)


def test_a_start_that_cannot_honour_them_says_why(model):
    started(model).roll_back()
    for version in "12":
        shutil.rmtree(model / version)
    assert ModelFolder.at(model).versions() == [3]
    with pytest.raises(coldrow.BundleError, match=r"3, which was rolled back.*--pin"):
        started(model)
    (file,) = model.with_name("state").glob("pins/*")
    file.write_text(file.read_text().replace('"version": 3', '"version": 4'))
    with pytest.raises(coldrow.StorageError, match="rollbacks of model 'items' cannot be read"):
        started(model)


def test_a_kept_pin_to_a_deleted_version_names_the_way_out(model):
    started(model).pin(1, keep=True)
    shutil.rmtree(model / "1")
    with pytest.raises(coldrow.BundleError, match=r"keeps a pin to version 1. Start with --pin items=VERSION"):
        started(model)
    started(model, items=2).pin(None, keep=False)
    assert started(model).serving.version == 3


def test_a_file_of_format_1_is_read():
    pins = Pins.read(ROOT / "tests/formats/pins-1.json")
    assert pins == Pins(pinned=2, rolled_back=[RolledBack(version=3, digest="0123456789abcdef")])


@pytest.mark.long
def test_through_the_commands_and_two_workers(model):
    settings = {"cache_size": "1MiB", "state_dir": model.with_name("state")}
    with ServerProcess(model, workers=2, **settings) as server:
        assert "version 3 was rolled back" in command("models", "rollback", "--target", server.target).stdout
    with ServerProcess(model, **settings) as server:
        assert status_of(server, "items").serving_version == 2 and events(server, "versions were rolled back")
        said = command("models", "pin", "items", 1, "--keep", "--target", server.target).stdout
        assert "pinned to 1, kept" in said and "forgets" not in said
    assert started(model).serving.version == 1
