"""Writes a model in each lower precision, with its scores:
`python -m tests.formats.make_precisions tests/formats/NAME`.

Run it when the manifest's format changes, and keep the older folders as they are.
"""

import json
import sys
from pathlib import Path

import coldrow
from tests.dense.test_precision import Ranker, batch, export

if __name__ == "__main__":
    for dtype in ("int8", "bf16"):
        folder, (user, items) = Path(sys.argv[1], "precisions", dtype), batch(8, 3)
        with coldrow.load(export(folder, dense_dtype=dtype)) as model:
            call = {"user": user.tolist(), "items": items.tolist(), "scores": model(user, items)["default"].tolist()}
        call["model's scores"] = Ranker()(user, items).tolist()
        folder.with_suffix(".json").write_text(json.dumps(call) + "\n")
