"""One rank of a two-process training run. It trains, saves a checkpoint, exports, and notes what happened."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.types import ShardingEnv, ShardingPlan

import coldrow
from coldrow.export.write import tables
from tests.export.models import TRAINED_LIMITS, Around, Scorer, Trained, bags, chained
from tests.support.reference import kjt, on_ssd


def sharded_model():
    model = Trained()
    fused = [model.bags.embedding_bags[name].weight for name in ("rows", "columns", "whole")]
    fused += [*model.raw.parameters(), *model.placed._embedding_bag_collection.parameters()]
    _apply_optimizer_in_backward(torch.optim.SGD, fused, {"lr": 0.1})
    cuts = {
        "bags": {
            "rows": plans.row_wise(),
            "columns": plans.column_wise(ranks=[1, 0]),
            "whole": plans.table_wise(rank=1),
            "copied": plans.data_parallel(),
        },
        "tiny": {"tiny": plans.row_wise()},
        "placed": {"placed": plans.table_wise(rank=1)},
        "raw": {"raw": plans.row_wise()},
    }
    sharders = [
        EmbeddingBagCollectionSharder(),
        EmbeddingBagCollectionSharder(),
        FeatureProcessedEmbeddingBagCollectionSharder(),
        ManagedCollisionEmbeddingCollectionSharder(),
    ]
    plan = {
        path: plans.construct_module_sharding_plan(getattr(model, path), by_table, sharder, 2, 2, "cpu")
        for (path, by_table), sharder in zip(cuts.items(), sharders, strict=True)
    }
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan), sharders=sharders[1:])


def sharded_inside():
    """Only the collection is wrapped, and its shards are DTensors."""
    model, sharder = Scorer(), EmbeddingBagCollectionSharder(fused_params={"output_dtensor": True})
    state = model.tables.state_dict()
    cuts = {"user": plans.column_wise(ranks=[0, 1]), "item": plans.table_wise(rank=1)}
    plan = ShardingPlan({"": plans.construct_module_sharding_plan(model.tables, cuts, sharder, 2, 2, "cpu")})
    env = ShardingEnv(2, dist.get_rank(), dist.group.WORLD, output_dtensor=True)
    model.tables = DistributedModelParallel(model.tables, env, torch.device("cpu"), plan, [sharder])
    assert isinstance(model.tables.state_dict()["embedding_bags.user.weight"], DTensor)
    model.tables.load_state_dict(state)
    return model


def main(folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = sharded_model()
    model.module.raw._evict = lambda _: None  # It resets the optimizer state of evicted rows, which needs a GPU.
    optimizer = torch.optim.SGD([p for name, p in model.named_parameters() if "top" in name or "position" in name], 0.1)
    for step in range(3):
        optimizer.zero_grad()
        (model(kjt(bags(16, TRAINED_LIMITS, seed=2 * step + rank))) - 1).square().mean().backward()
        optimizer.step()
    dcp.save({"model": model.state_dict(), "step": 3}, checkpoint_id=folder / "checkpoint")

    coldrow.export(sharded_inside(), folder / "inside", kjt(bags()))

    coldrow.export(Around(sharded_inside().tables, chained), folder / "chained", kjt(bags()))

    notes = {"wrote": []}
    real_writer = tables.TableWriter

    def noting_writer(path, geometry):
        notes["wrote"].append(path.name.rpartition("-")[2])
        return real_writer(path, geometry)

    def export(name, example=None, **options):
        example = kjt(bags(4, TRAINED_LIMITS, seed=rank)) if example is None else example
        try:
            notes[name] = str(coldrow.export(model, folder / name, example, **options))
        except coldrow.ExportError as error:
            notes[name] = str(error)
        (folder / f"{rank}.json").write_text(json.dumps(notes))

    def broken_writer(*_):
        raise OSError(28, "No space left on device")

    tables.TableWriter = noting_writer
    export("live", fused_params=on_ssd("rows", "columns"), dtype={"columns": "int4"}, shard_dirs=[folder / "disk"])
    tables.TableWriter = real_writer
    export("bad_example", example=kjt(bags()) if rank == 1 else None)
    export("other_options", dtype=["int8", "fp16"][rank])
    export("across_ranks", sharding={"rows": "table_wise"})
    tables.TableWriter = broken_writer if rank == 1 else real_writer
    export("full_disk")
    notes["trains_on"] = bool(model(kjt(bags(4, TRAINED_LIMITS))).isfinite().all())
    tables.TableWriter = (lambda *_: os._exit(0)) if rank == 1 else real_writer
    export("dead_rank")
    os._exit(0)  # The process group has lost a member, and cannot be shut down in order.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
