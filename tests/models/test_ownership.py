"""A version's files and memory go with its last holder, whoever else still refers to it."""

import gc
import weakref

import numpy as np
import psutil
import pytest
import torch

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.manifest import RemapSpec
from coldrow.bundle.remap import make_remap
from coldrow.kernels.memory import SharedMemory
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from coldrow.models.versions import ServedModel, VersionPolicy
from coldrow.wire.inputs import gather_inputs
from tests.support.reference import assert_close
from tests.support.servers import export_rows, rows_of, singles, table_file, wipe_rows


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def descriptors():
    return psutil.Process().num_fds()


@pytest.mark.parametrize(("storage", "is_shared"), [("ssd", False), ("cpu", False), ("cpu", True)])
def test_swaps_failed_loads_and_side_versions_leave_nothing(tmp_path, storage, is_shared):
    store = RowStore(1 << 16, memory=SharedMemory(tmp_path) if is_shared else None)
    export_rows(tmp_path / "m", storage=storage, item=1)
    served = ServedModel(ModelFolder.at(tmp_path / "m"), Loader(Host(store), 1 << 30, None, lambda: False, None), 1)
    served.follow()
    before, seen = descriptors(), [served.get()]
    rows = [weakref.ref(resident) for resident in store._resident.values()]
    assert len(rows) == (storage == "cpu")

    under_way = served.hold()
    for seed in (2, 3, 4):
        export_rows(tmp_path / "m", storage=storage, item=seed)
        served.follow()
        served.tidy()
        seen += [served.get(), served.hold(seed - 1)]
        seen[-1].release()
    (answer,), _ = under_way.run([under_way.check("lookup", gather_inputs(None, {"item": singles([3])}, None))])
    assert_close(answer["item"], rows_of(1)[3:4])
    under_way.release()
    assert not under_way.hold() and not any(reference() is not None for reference in rows)

    wipe_rows(table_file(export_rows(tmp_path / "m", storage=storage, item=5)))
    with pytest.raises(coldrow.BundleError) as kept:
        served.follow(VersionPolicy(pinned=5))
    served.follow(VersionPolicy(unloaded=True))
    served.follow(VersionPolicy(pinned=4))
    assert descriptors() == before and kept.value and seen
    assert len(list(tmp_path.glob("*/coldrow-*"))) == is_shared


def test_a_worker_finds_the_memory_that_another_has_filled(tmp_path):
    workers = SharedMemory(tmp_path), SharedMemory(tmp_path)
    for key in range(50):
        first = workers[0].obtain(str(key), 8, "rows", lambda memory, key=key: memory.fill(key))
        second = workers[1].obtain(str(key), 8, "rows", lambda memory: memory.fill(99))
        assert second.tolist() == [key] * 8
        workers[0].release(first)
        workers[1].release(second)
    assert not list(tmp_path.glob("*/coldrow-*"))


class Ranker(torch.nn.Module):
    """It has a chain for the native kernel, layers for ONNX Runtime, and a user's side."""

    def __init__(self):
        super().__init__()
        self.user, self.tags = torch.nn.Embedding(50, 16), torch.nn.EmbeddingBag(50, 16)
        layers = [torch.nn.Linear(32, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256), torch.nn.Tanh()]
        self.top = torch.nn.Sequential(*layers, torch.nn.Linear(256, 1))

    def forward(self, user, tags):
        return self.top(torch.cat([self.user(user), self.tags(tags)], 1))


def arrays_that_only_a_collection_frees():
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        held = [*gc.garbage, *gc.get_referents(*gc.garbage)]
        return [item.shape for item in held if type(item) in (torch.Tensor, np.ndarray)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_closed_version_leaves_no_weights_to_the_collector(tmp_path):
    user, tags = torch.arange(4), torch.arange(12).view(4, 3)
    catalog = coldrow.Catalog(user, dense={"tags": tags})
    coldrow.export(Ranker(), tmp_path / "m", (user, tags), storage={"*": "ssd"}, catalog=catalog)
    gc.collect()
    with coldrow.load(tmp_path / "m", "1MiB") as model:
        for _ in range(2):
            model(user, tags)
            model.rank({"user": [7]}, None, [0, 1, 2])
    del model
    assert not arrays_that_only_a_collection_frees()


def test_an_id_map_is_not_left_to_the_collector():
    tensors = {"item.ids": np.array([5, 9]), "item.rows": np.array([1, 0])}
    arrays = [weakref.ref(array) for array in tensors.values()]
    make_remap(RemapSpec(kind="sorted", key="item"), tensors)
    del tensors
    assert all(array() is None for array in arrays)
