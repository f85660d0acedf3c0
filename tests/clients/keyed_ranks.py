"""One rank of a two-process training run with virtual tables and managed collisions. It checks the server itself."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import coldrow
from tests.export.models import sequence_table
from tests.support.reference import bag_collection, kjt, table
from tests.support.servers import singles
from tests.support.updates import DIM

VIRTUAL = ("first", "second", "listed")
KNOWN = np.array([900, 5, 77, 640, 12, 501])
EXAMPLE = kjt({"raw": singles(KNOWN)})


class Rows(torch.nn.Module):
    """Gives each feature's rows by name."""

    def __init__(self, **collections):
        super().__init__()
        self.parts = torch.nn.ModuleDict(collections)

    def forward(self, features):
        rows = {}
        for name, collection in self.parts.items():
            found = collection(features)[0] if name == "raw" else collection(features)
            rows |= found.to_dict() if name == "bags" else {key: bag.values() for key, bag in found.items()}
        return rows


def managed_model():
    configs = [sequence_table("raw", 32, DIM)]
    remap = MCHManagedCollisionModule(32, torch.device("cpu"), LFU_EvictionPolicy(), 1, input_hash_size=1000)
    remap({"raw": EXAMPLE["raw"]})
    remap.evict()
    collisions = ManagedCollisionCollection({"raw": remap}, configs)
    return Rows(raw=ManagedCollisionEmbeddingCollection(EmbeddingCollection(configs), collisions)).eval()


def sharded(model, tables, sharders):
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    plan = {
        f"parts.{name}": plans.construct_module_sharding_plan(
            model.parts[name], {table: plans.row_wise() for table in tables[name]}, sharder, 2, 2, "cpu"
        )
        for name, sharder in zip(tables, sharders, strict=True)
    }
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan), sharders=sharders)


def train_and_compare(model, target, name, ids, features):
    def batch(ids):
        return kjt({feature: singles(ids) for feature in features})

    with coldrow.Streamer(target, name).follow(model) as streamer:
        for _ in range(3):
            sum(rows.square().sum() for rows in model(batch(ids[dist.get_rank() :: 2])).values()).backward()
        streamer.step()
    dist.barrier()
    with coldrow.Client(target, name) as client, torch.no_grad():
        served = client.lookup({feature: singles(ids) for feature in features})
        for feature, rows in model.eval()(batch(ids)).items():
            assert len(rows.unique(dim=0)) == len(ids)
            np.testing.assert_array_equal(served[feature], rows)


def main(folder, target, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    bags = bag_collection(table("first", 1000, DIM), table("second", 1000, DIM))
    model = Rows(bags=bags, lists=EmbeddingCollection([sequence_table("listed", 1000, DIM)]))
    sharders = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
    model = sharded(model, {"bags": VIRTUAL[:2], "lists": VIRTUAL[2:]}, sharders)
    # FBGEMM's key-value kernels need a GPU. Its ordinary kernel stands in, and is read in the same way.
    for part in model.module.parts.values():
        for config in part._table_name_to_config.values():
            config.use_virtual_table = True
    train_and_compare(model, target, "virtual", KNOWN, VIRTUAL)

    # The sharded id map starts empty, so it gives the ids other rows than the exported one does.
    model = sharded(managed_model().train(), {"raw": ["raw"]}, [ManagedCollisionEmbeddingCollectionSharder()])
    model.module.parts["raw"]._evict = lambda _: None  # It resets the optimizer state of evicted rows, on a GPU.
    train_and_compare(model.train(), target, "managed", KNOWN, ["raw"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
