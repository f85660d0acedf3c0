import json

import numpy as np
import pytest

from coldrow.clients.load.compare import CompareClient, Pairs
from coldrow.errors import InvalidArgumentError, NotFoundError
from coldrow.workload.traffic import Traffic

from .conftest import SHIFT


def test_the_command_shows_how_each_score_moved(cli, tmp_path):
    done = cli("compare 1 2 --model ranker --requests 20 --json out.json")
    assert done.returncode == 0, done.stderr
    assert "-1.00000" in done.stdout
    outputs = json.loads((tmp_path / "out.json").read_text())["outputs"]
    shifted, flipped = outputs["shifted"], outputs["flipped"]
    assert shifted["values"] == 20 * 32
    moves = [shifted["new_mean"] - shifted["old_mean"], shifted["mean_abs_diff"], shifted["max_abs_diff"]]
    assert moves == pytest.approx([SHIFT] * 3, abs=1e-4)
    assert [shifted["spearman"], shifted["same_top"]] == pytest.approx([1, 1])
    assert [flipped["pearson"], flipped["spearman"], flipped["same_top"]] == pytest.approx([-1, -1, 0])


def test_ids_fit_the_smaller_table_and_a_trace_ends_the_run(target, tmp_path):
    (tmp_path / "ids").write_text("\n".join(map(str, range(0, 1000, 100))))
    with CompareClient(target, "items") as client:
        result = client.compare(2, 3, Traffic(batch=4, trace=tmp_path / "ids"), 100)
    assert (result.requests, result.outputs["item"].values, result.outputs["item"].max_abs_diff) == (3, 160, 0)
    assert result.notes[0].startswith("70% of the trace's ids")


def test_versions_that_cannot_be_compared_are_refused(target):
    with CompareClient(target, "items") as client:
        with pytest.raises(InvalidArgumentError, match="only one of them has 'item', 'other'"):
            client.compare(1, 3, Traffic(), 1)
        with pytest.raises(NotFoundError):
            client.compare(3, 9, Traffic(), 1)


def test_ties_share_a_rank_and_nan_is_counted_apart():
    pairs = Pairs()
    pairs.add(np.array([1, 1, 2, 3, 9.0]), np.array([1, 2, 3, 100, np.nan]))
    movement = pairs.movement()
    assert (movement.values, movement.not_finite, movement.max_abs_diff) == (4, (0, 1), 97)
    assert movement.spearman == pytest.approx(np.corrcoef([1.5, 1.5, 3, 4], [1, 2, 3, 4])[0, 1])
