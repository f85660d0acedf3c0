"""Files that earlier releases wrote, and the answers that TorchRec gives for them."""

import functools
import json
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/answers.json"))
CATALOG_RELEASES = sorted(path.parent for path in HERE.glob("*/ranks.json"))
LOG_RELEASES = sorted(path.parent for path in HERE.glob("*/lineages.json"))
TIERED_RELEASES = sorted(path.parent for path in HERE.glob("*/tiers.json"))
FEED_RELEASES = sorted(path.parent for path in HERE.glob("*/feed.json"))
RARE_RELEASES = sorted(path.parent for path in HERE.glob("*/rare"))
PLAIN_RELEASES = sorted(path.parent for path in HERE.glob("*/calls.json"))


def calls(release):
    """Returns the `arguments` and the right `answer` of each call of the release's plain model."""
    return json.loads((release / "calls.json").read_text())


@functools.cache
def answers(release, file="answers.json"):
    """By case: its `model` and `version`, a `dense` and a `sparse` input, and the right `lookup` and `predict`."""
    cases = json.loads((release / file).read_text())
    for case in cases.values():
        case["dense"] = case["dense"] and np.array(case["dense"], np.float32)
        case["sparse"] = {name: tuple(map(np.array, parts)) for name, parts in case["sparse"].items()}
    return cases


def ask(model, case, **keywords):
    """The case's calls to a loaded model or a client."""
    got = {}
    if "lookup" in case:
        got["lookup"] = model.lookup(case["sparse"], **keywords)
    if "predict" in case:
        got["predict"] = model.predict(case["dense"], case["sparse"], **keywords)
    return got


def assert_answers(model, case, **keywords):
    for call, got in ask(model, case, **keywords).items():
        assert set(got) == set(case[call])
        for name, expected in case[call].items():
            np.testing.assert_allclose(got[name], expected, rtol=1e-4, atol=1e-4, err_msg=f"{call} of {name}")


def logged(release):
    """The messages of the release's shared log, in order."""
    return [path.read_bytes() for path in sorted((release / "shared-log").iterdir())]
