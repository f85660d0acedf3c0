"""Writes a catalog and its state folder in today's formats: `python -m tests.formats.make_catalog tests/formats/NAME`.

Run it when the records' or the update log's format changes, and keep the older folders as they are. The answers come
from the model itself.
"""

import json
import shutil
import sys
from pathlib import Path

from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from tests.catalog.shop import World


def make(folder):
    world = World(30)

    def case():
        return {
            "candidates": list(world.items),
            "scores": world.scores(list(world.items)).astype(float).round(6).tolist(),
        }

    world.export(folder / "models/catalog")
    cases = {"user": world.user, "dense": world.user_dense.tolist(), "exported": case()}
    settings = {"state_dir": folder / "catalog-state", "update_index_size": "1MiB"}
    with ServerProcess(folder / "models/catalog", **settings) as server, AdminClient(server.target) as client:
        world.change_anything(client)
        client.compact("catalog")
        world.change_anything(client)
    cases["updated"] = case()
    (folder / "ranks.json").write_text(json.dumps(cases) + "\n")
    for pattern in ("reserve", "lock", "updates/*/overlays", "updates/*/log/LOCK", "updates/*/log/LOG*"):
        for path in settings["state_dir"].glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
