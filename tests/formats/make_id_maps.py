"""Writes two versions with different id maps, and a state folder with an update by id that the first one took:
`python -m tests.formats.make_id_maps tests/formats/NAME`.

Run it when the update log's format changes, and keep the older folders as they are.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.updates import update_request
from coldrow.models.rows_by_id import resolve_ids
from tests.export.models import Around
from tests.support.reference import bag_collection, kjt, table
from tests.support.servers import singles
from tests.support.updates import InProcess

MAPS = {1: np.array([0, 1, 2, 3]), 2: np.array([3, 2, 0, 1])}


def make(folder, scratch):
    model, path = Around(bag_collection(table("raw", 4, 4, num_embeddings_post_pruning=4))), folder / "models/mapped"
    weights, expected = model.collection.embedding_bags["raw"].weight.detach().numpy(), {}
    for version, rows in MAPS.items():
        coldrow.export(model, path, kjt({"raw": singles([1, 2])}), dtype="fp32", index_remapping={"raw": rows})
        expected[version] = [[7] * 4, weights[rows[1]].tolist(), [0] * 4, weights[rows[3]].tolist()]
    request = update_request("", {"raw": ([0], np.full((1, 4), 7))}, {"raw": [2]}, None, None, by_id=True)
    with contextlib.closing(InProcess(scratch, ModelFolder.at(path).open(1), update_index_size="64KiB")) as served:
        resolve_ids(request, served.loaded)
        served.model.commit(served.loaded.digest, request)
    shutil.copytree(scratch / "state", folder / "mapped-state", ignore=shutil.ignore_patterns("overlays", "LO[CG]*"))
    (folder / "mapped.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
