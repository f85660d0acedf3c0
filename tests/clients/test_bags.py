"""`coldrow.bags`, the plain way to give a list of bags."""

import subprocess
import sys

import numpy as np
import pytest

import coldrow


def test_a_list_of_bags_is_pooled_bag_by_bag(tmp_path):
    rows = np.arange(40, dtype=np.float32).reshape(10, 4)
    tables = [coldrow.Table(name, rows, dtype="fp32", weighted=name == "weighted") for name in ("item", "weighted")]
    with coldrow.load(coldrow.export_tables(tmp_path, tables)) as served:

        def pooled(feature, given):
            return served.lookup({feature: given})[feature]

        np.testing.assert_array_equal(pooled("item", coldrow.bags([[5, 6], [1, 1]])), [rows[5] + rows[6], 2 * rows[1]])
        np.testing.assert_array_equal(pooled("item", [[5, 6], [1, 1]]), rows[[5, 6]])  # This is (values, lengths).
        np.testing.assert_array_equal(pooled("item", coldrow.bags(np.array([[2], [3]]))), rows[[2, 3]])
        weighted = coldrow.bags([[], (7, 2)], weights=[[], [0.5, 2]])
        np.testing.assert_array_equal(pooled("weighted", weighted), [np.zeros(4), rows[7] / 2 + 2 * rows[2]])


def test_large_ids_keep_their_bits_and_torch_is_not_imported():
    script = (
        "import coldrow, sys; values, lengths = coldrow.bags([[2**64 - 1, 2**60 + 1], []]);"
        "print(values.tolist(), lengths.tolist(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"[-1, {2**60 + 1}] [2, 0] False\n"


@pytest.mark.parametrize(
    ("ids", "weights", "message"),
    [
        ([5, 6], None, "a list of ids for each sample"),
        ([[5], [1.5]], None, "bag 1 must be integers"),
        ([[[5]]], None, "bag 0 must be flat"),
        ([[5], [6]], [[1]], r"2 bag\(s\) of ids, but 1 of weights"),
        ([[5], [6, 7]], [[1, 2], [3]], r"Bag 0 has 1 id\(s\) but 2 weight"),
    ],
)
def test_what_is_no_list_of_bags(ids, weights, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        coldrow.bags(ids, weights)
