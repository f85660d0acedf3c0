"""Each limit on a model, a file or a shared log's batch, at its value and one past it."""

import json
import shutil
import zlib

import numpy as np
import pytest
import torch

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.manifest import TensorSpec
from coldrow.bundle.plan_file import choices_of
from coldrow.config.log_address import LogAddress
from coldrow.config.settings import read_config
from coldrow.graph.wiring import check_shapes
from coldrow.protos import shared_log_pb2 as pb
from coldrow.updates.batch import Batch, TableChange
from coldrow.updates.shared_log.messages import Assembler, BadMessageError, parsed
from coldrow.workload.traces.reader import Trace
from tests.fuzz.corpus import CORPUS
from tests.fuzz.shared_log import Listed
from tests.support.bundles import singles, weights

from .caps import MIB, capped, refused

long = pytest.mark.long


def test_the_dimension(tmp_path):
    rows = weights(3, 16_384)
    with capped(), coldrow.load(coldrow.export_tables(tmp_path, [coldrow.Table("f", rows, dtype="fp32")])) as model:
        assert np.array_equal(model.lookup({"f": singles([2])})["f"], rows[2:])
    with refused(r"is \[3, 16385\]. It needs rows, and 1 to 16384 columns"):
        coldrow.export_tables(tmp_path, [coldrow.Table("f", weights(3, 16_385))])


@long
@pytest.mark.parametrize("is_virtual", [False, True])
def test_the_shards_of_a_table(tmp_path, is_virtual):
    rows, ids = weights(9000, 4), np.arange(9000) * (1 + is_virtual)

    def export(shards):
        options = {"dtype": "fp32", "storage": "cpu", "sharding": ("row_wise", shards)}
        return coldrow.export_tables(tmp_path, [coldrow.Table("f", rows, ids=ids if is_virtual else None, **options)])

    # Each shard and each index in DRAM maps 2 MiB that it never touches.
    with capped(seconds=100, mapped_gib=24), coldrow.load(export(4096), 0) as model:
        assert np.array_equal(model.lookup({"f": singles(ids)})["f"], rows)
    with refused("(Cut|Give) .* 1 to 4096"):
        export(4097)


class Sum(torch.nn.Module):
    def forward(self, x):
        return x.flatten(1).sum(1)


@long
def test_the_axes_of_a_dense_input(tmp_path):
    most = torch.ones(2, *[1] * 15)
    with capped(seconds=60, mib=1000), coldrow.load(coldrow.export(Sum(), tmp_path, (most,))) as model:
        assert model(most)["default"].tolist() == [1, 1]
    with refused("'x' has more than 16 axes .* Reshape that input", mib=256):
        coldrow.export(Sum(), tmp_path, (most[..., None],))


def test_the_values_of_a_dense_input():
    """Export's check alone, as an export at the limit takes 6 GiB."""
    spec = ModelFolder.at(CORPUS / "attention").open().manifest.dense

    def check(values):
        check_shapes(spec.model_copy(update={"inputs": [TensorSpec(name="x", dtype="bool", shape=[-1, values])]}))

    check(2**24)
    with pytest.raises(ValueError, match="or 16777216 values"):
        check(2**24 + 1)


def test_a_config_file(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("port = 1".ljust(MIB))
    with capped():
        assert read_config(path) == {"port": 1}
    path.write_text("port = 1".ljust(MIB + 1))
    with refused("is larger than 1 MiB. Is it the right file"):
        read_config(path)


def test_a_plan(tmp_path):
    path, text = tmp_path / "plan.json", json.dumps({"tables": {"f": {"storage": "cpu"}}})
    path.write_text(text.ljust(16 * MIB))
    with capped():
        assert list(choices_of(path).tables) == ["f"]
    path.write_text(text.ljust(16 * MIB + 1))
    with refused("is larger than 16 MiB. Is it the right file"):
        choices_of(path)


@long
def test_a_manifest(tmp_path):
    path = shutil.copytree(CORPUS / "weighted/1", tmp_path / "1") / "manifest.json"
    path.write_bytes(path.read_bytes().ljust(64 * MIB))
    with capped(mib=400):
        assert ModelFolder.at(tmp_path).open().manifest.catalog
    path.write_bytes(path.read_bytes() + b" ")
    with refused("is larger than the 67108864 bytes expected. Copy the bundle again"):
        ModelFolder.at(tmp_path).open()


@long
def test_a_line_of_a_trace(tmp_path):
    def read(size):
        (tmp_path / "trace").write_text("f,g\n1,2\n" + ("1," + "123456789 " * (size // 10)).ljust(size - 1) + "\n")
        return np.concatenate([block["g"].lengths for block in Trace(tmp_path / "trace", ["f", "g"]).blocks(16)])

    with capped(seconds=60, mib=1000):
        assert read(16 * MIB).tolist() == [1, 16 * MIB // 10]
    with refused("line 3 is over 16 MiB. Give each sample a line", mib=256):
        read(16 * MIB + 1)


def batch_of(size_bytes):
    """A publisher's name makes up the bytes that are less than a row."""

    def made(rows, name):
        ids, values = np.arange(rows), np.zeros((rows, 116), np.uint8)
        change = TableChange("f", "fp32", 29, ids, ids[:0], np.ones(rows, np.float32), values)
        return Batch(0, 0, [change], name, 1)

    rows = size_bytes // 128 - 1
    return made(rows, "p" * (1 + size_bytes - len(made(rows, "p").to_bytes())))


@long
def test_a_batch_in_a_shared_log():
    log, most, more = Listed(), batch_of(256 * MIB), batch_of(256 * MIB + 1)
    log.address = LogAddress.parse("nats://localhost:4222/updates")
    with capped(mib=2500):
        sequence = log.publish("m", most)
        assert Assembler(log, "m").batch_of(sequence, parsed(log.messages[-1])).size == most.size
    with refused("has 268435457 bytes, and the shared log takes 268435456. Split it", mib=1000):
        log.publish("m", more)


def test_the_distance_between_a_batchs_messages():
    log, data = Listed(), Batch(0, 0, [], "p", 1).to_bytes()
    log._append(pb.LogMessage(model="m", part=data))
    last = pb.LogMessage(model="m", parts=pb.Parts(last=1, distances=[0]), crc32=zlib.crc32(data))
    with capped():
        assert Assembler(log, "m").batch_of(1 + 16_384, last).publisher == "p"
    with pytest.raises(BadMessageError, match="list of parts is not valid"):
        Assembler(log, "m").batch_of(2 + 16_384, last)
