"""One rank of a two-process training run that streams its rows, and saves its checkpoint for the test."""

import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.types import ShardingPlan

import coldrow
from tests.support import reference

LIMITS = {"rows": 301, "columns": 200, "whole": 200, "copied": 200}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = reference.bag_collection(*(reference.table(name, rows, 8) for name, rows in LIMITS.items()))

    def forward(self, features):
        return self.bags(features).values().square().sum(1)


def main(folder, target, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, sharder = Model(), EmbeddingBagCollectionSharder()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    fused = [model.bags.embedding_bags[name].weight for name in ("rows", "columns", "whole")]
    _apply_optimizer_in_backward(torch.optim.SGD, fused, {"lr": 0.1})
    cuts = {
        "rows": plans.row_wise(),
        "columns": plans.column_wise(ranks=[1, 1]),
        "whole": plans.table_wise(rank=0),
        "copied": plans.data_parallel(),
    }
    plan = ShardingPlan({"bags": plans.construct_module_sharding_plan(model.bags, cuts, sharder, 2, 2, "cpu")})
    model = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=[sharder])
    model.load_state_dict(state)
    optimizer = torch.optim.SGD([p for name, p in model.named_parameters() if "copied" in name], 0.1)
    tracker, random = ModelDeltaTrackerTrec(model), np.random.default_rng(rank)

    with coldrow.Streamer(target, publisher="job").follow(model) as streamer:
        for step in range(6):
            optimizer.zero_grad()
            model(reference.kjt(reference.random_bags(random, LIMITS, 8))).mean().backward()
            optimizer.step()
            if step % 2:
                streamer.step()
    assert any(map(len, tracker.get_unique_ids().values()))
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
