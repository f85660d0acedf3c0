"""Arrow tables as the inputs of a loaded model and of the clients."""

import asyncio

import numpy as np
import pyarrow as pa
import pytest

import coldrow
from tests.catalog.shop import World
from tests.support import plain
from tests.support.reference import assert_close
from tests.support.servers import rows_of
from tests.support.tables import plain_table, table_of

SUMS = {"dense": [[1, 2, 3], [0, 0, 0]], "clicks": [[1, 2], None], "clicks.weights": [[0.5, 2], None], "page": [5, 6]}


@pytest.fixture(params=["local", "served"])
def opened(request, server, models):
    is_local = request.param == "local"
    return lambda name: coldrow.load(models / name, "1MiB") if is_local else coldrow.Client(server.target, name)


def test_a_table_gives_the_answers_of_its_arrays(opened, dlrm):
    dense, sparse = dlrm.batch(9)
    table, expected = (
        table_of(dense, sparse).append_column("note", pa.array(list("abcdefghi"))),
        dlrm.expected(dense, sparse),
    )
    in_pieces = pa.concat_tables([table[:4], table[4:]]).rename_columns([name.upper() for name in table.column_names])
    matrix = pa.table({f"I{number}": column for number, column in enumerate(dense.T)})
    with opened("dlrm") as served:
        for arguments in (
            (table,),
            (None, in_pieces),
            (dense, table),
            (table, sparse),
            (matrix, table.to_batches()[0]),
        ):
            assert_close(served.predict(*arguments)["default"], expected)
        assert_close(served.predict(table[3:5])["default"], expected[3:5])
        assert served.predict(table[:0])["default"].shape == (0, 1)
        np.testing.assert_array_equal(served.lookup(table.select(["item"]))["item"], served.lookup(sparse)["item"])


def test_ids_that_pandas_made_floats_for_a_missing_one(server):
    with coldrow.Client(server.target, "items") as client:
        rows = client.lookup(pa.table({"item": [7.0, None]}))["item"]
    assert rows.tolist() == [rows_of(1)[7].tolist(), [0] * 16]


@pytest.mark.parametrize("weights", ["clicks.weights", "Clicks_Weights"])
def test_weights_and_nulls(server, weights):
    async def vectors():
        async with coldrow.AsyncClient(server.target, "sums") as client:
            return (await client.predict(pa.table(SUMS).rename_columns({"clicks.weights": weights})))["vector"]

    assert_close(asyncio.run(vectors()), rows_of(4)[5:7] + np.outer([1, 0], 0.5 * rows_of(3)[1] + 2 * rows_of(3)[2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page": None, "pages": [5, 6]}, "needs a column 'page'. Did you mean 'pages'"),
        ({"page": [5.5, 6.0]}, "must be integers"),
        ({"page": pa.array([5, 2**24], pa.float32())}, "Floats lose the low bits"),
        ({"page": ["a", "b"]}, "'page' holds string"),
        ({"page": [[5, None], [6]]}, "nulls inside its lists"),
        ({"clicks.weights": [[0.5], [2.0]]}, "one weight for each"),
        ({"dense": [[1, 2, 3], None]}, "'dense' has a null"),
        ({"dense": [[1, 2], [3, 4, 5, 6]]}, "lists of 2 and of 4"),
        ({"dense": [[1, 2], [3, 4]]}, r"takes \[2, 3\]"),
    ],
)
def test_a_table_that_does_not_fit(server, change, message):
    with coldrow.Client(server.target, "sums") as client, pytest.raises(coldrow.InvalidArgumentError, match=message):
        client.predict(pa.table({name: column for name, column in (SUMS | change).items() if column}))


def test_a_plain_models_offsets_follow_from_its_lists(plain_version):
    arguments = plain.batch(6)
    with coldrow.load(plain_version, "1MiB") as served:
        assert_close(served.predict(plain_table(*arguments))["default"], plain.ranker()(*arguments).detach().numpy())


@pytest.mark.long
def test_the_user_of_a_ranking(tmp_path):
    world = World(20)
    user = pa.table({"dense": [world.user_dense], "user": [5], "history": [world.user["history"]]})
    with coldrow.load(world.export(tmp_path / "shop"), "1MiB") as served:
        assert_close(served.rank(user, candidates=list(world.items))["default"], world.scores(list(world.items)))
