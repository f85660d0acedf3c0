"""Lookups have the bits of quantized TorchRec's, on every instruction set and whatever the cache holds."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coldrow
from coldrow import _native
from coldrow.bundle.encoding import ROW_TYPES, codes_per_byte, decode, encode
from tests.support.bundles import singles, torchrec_answer, weights
from tests.support.reference import assert_close, random_bags

ROWS = 60
MODES = [("sum", False), ("mean", False), ("sum", True), ("mean", True), ("none", False)]
# Between them, every tile of the vector loops and every remainder. The last has rows larger than a page.
DIMS = {dtype: (4, 28, 128, 252, 16384 if dtype == "int2" else 8200) for dtype in ROW_TYPES}


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    _native.use_instruction_set(request.param)
    yield
    _native.use_instruction_set(_native.instruction_sets()[0])


@pytest.fixture(scope="module", params=ROW_TYPES)
def case(request, tmp_path_factory):
    """A bundle with a table for each mode and width, a request, and TorchRec's answers."""
    dtype, path = request.param, tmp_path_factory.mktemp("pooling")
    tables = [
        coldrow.Table(f"{mode}-{weighted}-{dim}", weights(ROWS, dim), None, mode, dtype, weighted=weighted)
        for dim in DIMS[dtype]
        for mode, weighted in MODES
    ]
    coldrow.export_tables(path, tables)
    limits, weighted = {t.name: ROWS for t in tables}, [t.name for t in tables if t.weighted]
    sparse = random_bags(np.random.default_rng(0), limits, 16, longest=7, weighted=weighted, lowest=-1)
    return path, sparse, {table.name: torchrec_answer(table, sparse[table.name]) for table in tables}


@pytest.mark.parametrize("cache_size", [0, "200KB", "32MB"])
def test_the_native_kernel_has_torchrecs_bits(case, instruction_set, cache_size):
    path, sparse, expected = case
    with coldrow.load(path, cache_size, device="cpu") as model:
        model.lookup(dict.fromkeys(sparse, (*singles(range(0, ROWS, 2)), np.ones(ROWS // 2))))
        for _ in ("some rows cached", "all that fit"):
            answer = model.lookup(sparse)
            for name, rows in expected.items():
                assert answer[name].dtype == np.float32
                assert_array_equal(answer[name], rows, err_msg=name)


@pytest.mark.parametrize("cpu_kernel", ["native", "fbgemm"])
@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_both_kernels_serve_tables_in_dram_of_any_width(tmp_path, dtype, cpu_kernel):
    dims = [size * codes_per_byte(dtype) for size in (1, 3, 17)]
    tables = [
        coldrow.Table(f"{mode}-{weighted}-{dim}", weights(ROWS, dim), None, mode, dtype, None, "cpu", weighted=weighted)
        for dim in dims
        for mode, weighted in MODES
    ]
    coldrow.export_tables(tmp_path, tables)
    limits, weighted = {t.name: ROWS for t in tables}, [t.name for t in tables if t.weighted]
    sparse = random_bags(np.random.default_rng(1), limits, 30, weighted=weighted, lowest=-1)
    with coldrow.load(tmp_path, cpu_kernel=cpu_kernel, device="cpu") as model:
        answer = model.lookup(sparse)
    for table in tables:
        assert_array_equal(answer[table.name], torchrec_answer(table, sparse[table.name]), err_msg=table.name)


@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_odd_widths_on_every_instruction_set(tmp_path, dtype, instruction_set):
    dims = [size * codes_per_byte(dtype) for size in (1, 3, 7, 31, 255)]
    tables = [coldrow.Table(str(dim), weights(ROWS, dim), pooling="none", dtype=dtype) for dim in dims]
    coldrow.export_tables(tmp_path, tables)
    with coldrow.load(tmp_path, "1MB", device="cpu") as model:
        answer = model.lookup({table.name: singles(range(ROWS)) for table in tables})
    for table in tables:
        assert_array_equal(answer[table.name], decode(encode(table.weights, dtype), dtype))


@pytest.mark.parametrize(("dim", "reads"), [(4087, 5), (4088, 5), (4089, 3), (8184, 5), (8185, 5)])
def test_rows_at_the_edge_of_a_page(tmp_path, dim, reads):
    table = coldrow.Table("t", weights(5, dim))
    coldrow.export_tables(tmp_path, [table])
    with coldrow.load(tmp_path, 0, device="cpu") as model:
        assert_array_equal(model.lookup({"t": singles(range(5))})["t"], decode(encode(table.weights, "int8"), "int8"))
        assert model.stats()["ssd_reads"] == reads


def test_long_bags_between_empty_ones(tmp_path):
    table = coldrow.Table("t", weights(3000, 16), pooling="mean")
    coldrow.export_tables(tmp_path, [table])
    lengths = np.array([0, 127, 1, 128, 129, *[0] * 300, 5000, 0, 1])
    bags = np.random.default_rng(0).integers(-1, 3000, lengths.sum()), lengths
    with coldrow.load(tmp_path, "20KB", device="cpu") as model:
        for _ in range(2):
            assert_array_equal(model.lookup({"t": bags})["t"], torchrec_answer(table, bags))


@pytest.mark.parametrize(("storage", "cpu_kernel"), [("ssd", "native"), ("cpu", "native"), ("cpu", "fbgemm")])
def test_minus_one_adds_nothing_but_counts_in_a_mean(tmp_path, storage, cpu_kernel):
    rows = np.array([[2.0] * 4, [9.0] * 4])
    modes = ("sum", "mean", "none")
    coldrow.export_tables(tmp_path, [coldrow.Table(mode, rows, None, mode, "fp32", None, storage) for mode in modes])
    with coldrow.load(tmp_path, 0, cpu_kernel=cpu_kernel, device="cpu") as model:
        answer = model.lookup(dict.fromkeys(modes, ([0, 1, 1, -1, -1], [2, 0, 2, 1])))
        nothing = model.lookup(dict.fromkeys(modes, ([], [0, 0])))
    assert_close(answer["sum"][:, 0], np.array([11, 0, 9, 0]))
    assert_close(answer["mean"][:, 0], np.array([5.5, 0, 4.5, 0]))
    assert_close(answer["none"][:, 0], np.array([2, 9, 9, 0, 0]))
    assert [nothing[mode].tolist() for mode in modes] == [[[0] * 4] * 2, [[0] * 4] * 2, []]
