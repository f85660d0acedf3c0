"""Every plan, storage and cache size gives the answer of the unsharded TorchRec module."""

import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import coldrow
from coldrow.bundle.encoding import ROW_TYPES
from tests.support.bundles import load_on_mock_gpu, seeded, torchrec_answer, weights
from tests.support.reference import assert_close, random_bags


@st.composite
def sizes(draw, total, cuts):
    edges = sorted(draw(cuts))
    return np.diff([0, *edges, total]).tolist()


@st.composite
def tables(draw, name):
    rows, quarters = draw(st.integers(1, 400)), draw(st.integers(1, 10))
    column_cuts = st.sets(st.integers(1, quarters - 1), max_size=3) if quarters > 1 else st.just([])
    kind, cut = draw(
        st.tuples(st.just("table_wise"), st.just(1))
        | st.tuples(st.just("row_wise"), st.integers(1, 6))
        | st.tuples(st.just("row_wise"), sizes(rows, st.lists(st.integers(0, rows), max_size=4)))
        | st.tuples(st.just("column_wise"), st.integers(1, min(4, quarters)))
        | st.tuples(st.just("column_wise"), sizes(quarters, column_cuts).map(lambda s: [4 * size for size in s]))
    )
    pooling = draw(st.sampled_from(["mean", "sum", "none"]))
    shards = cut if isinstance(cut, int) else len(cut)
    return coldrow.Table(
        name,
        weights(rows, 4 * quarters, seed=rows),
        features=[f"{name}{index}" for index in range(draw(st.integers(1, 2)))],
        pooling=pooling,
        dtype=draw(st.sampled_from(ROW_TYPES)),
        storage=draw(st.lists(st.sampled_from(["ssd", "cpu", "cuda"]), min_size=shards, max_size=shards)),
        weighted=pooling != "none" and draw(st.booleans()),
        sharding=(kind, cut),
    )


@seeded(60)
@given(
    st.tuples(tables("a"), tables("b"), tables("c")),
    st.sampled_from([0, 1, 100, 700, 5000, 1 << 20]),
    st.integers(1, 40),
)
def test_every_plan_gives_the_unsharded_answer(model_tables, cache_bytes, samples):
    table_of = {feature: table for table in model_tables for feature in table.features}
    limits = {feature: len(table.weights) for feature, table in table_of.items()}
    weighted = [feature for feature, table in table_of.items() if table.weighted]
    sparse = random_bags(np.random.default_rng(samples), limits, samples, 6, weighted, lowest=-1)
    expected = {feature: torchrec_answer(table, sparse[feature]) for feature, table in table_of.items()}

    with tempfile.TemporaryDirectory() as path:
        coldrow.export_tables(path, model_tables)
        for cpu_kernel in ("native", "fbgemm"):
            with coldrow.load(path, cache_bytes, cpu_kernel=cpu_kernel, device="cpu") as model:
                for answer in (model.lookup(sparse), model.lookup(sparse)):
                    for feature, rows in expected.items():
                        assert_array_equal(answer[feature], rows)
        # A bag with rows on both devices is the sum of two parts, so its last bits may differ.
        with load_on_mock_gpu(path, cache_bytes) as model:
            answer = model.lookup(sparse)
            for feature, rows in expected.items():
                assert_close(answer[feature], rows)


@pytest.mark.parametrize("storage", [["ssd", "ssd"], ["ssd", "cpu"], ["cuda", "ssd"], ["cpu", "cuda"]])
def test_a_mean_over_two_shards_is_not_the_sum_of_their_means(tmp_path, storage):
    rows = np.array([[2.0], [9.0]])
    coldrow.export_tables(
        tmp_path, [coldrow.Table("t", rows, pooling="mean", dtype="fp32", storage=storage, sharding=("row_wise", 2))]
    )
    with load_on_mock_gpu(tmp_path) as model:
        assert model.lookup({"t": ([0, 1], [2])})["t"].tolist() == [[5.5]]


@pytest.mark.parametrize("cpu_kernel", ["native", "fbgemm"])
@pytest.mark.parametrize("storage", ["ssd", "cpu"])
def test_ids_out_of_range_give_zeros_under_every_plan_when_asked_to(tmp_path, storage, cpu_kernel):
    plans = {"whole": None, "rows": ("row_wise", [3, 0, 7]), "columns": ("column_wise", 2)}
    rows = np.ones((10, 4))
    coldrow.export_tables(tmp_path, [coldrow.Table(n, rows, storage=storage, sharding=s) for n, s in plans.items()])
    ids = [9, 10, -2, 2**32, 2**63 - 1, -(2**63), -1]
    with coldrow.load(tmp_path, "1MB", out_of_range="zeros", cpu_kernel=cpu_kernel, device="cpu") as model:
        for answer in model.lookup(dict.fromkeys(plans, (ids, [1] * 7))).values():
            assert answer.tolist() == [[1] * 4] + [[0] * 4] * 6
        assert model.stats()["out_of_range_ids"] == 3 * 5
