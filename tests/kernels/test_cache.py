"""The row cache and the reads behind it."""

import ctypes
import gc
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coldrow
from coldrow import _native
from coldrow.bundle import table_file
from coldrow.bundle.encoding import decode, encode
from tests.faults.shim import READ, SHORTEN, Shim
from tests.support.bundles import singles, weights

ROWS = 40_000
ROWS_IN_A_PAGE = 4092 // (4 + 64)
WEIGHTS = {"wide": weights(ROWS, 64), "narrow": weights(ROWS, 4, seed=1)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    tables = [coldrow.Table("wide", WEIGHTS["wide"], ["wide", "twin"]), coldrow.Table("narrow", WEIGHTS["narrow"])]
    return coldrow.export_tables(folder, tables)


@pytest.fixture(scope="module")
def look_up():
    """Looks ids up, checks the rows, and returns what the counters gained."""
    stored = {name: decode(encode(rows, "int8"), "int8") for name, rows in WEIGHTS.items()}

    def checked(model, ids, features=("wide",)):
        before = model.stats()
        for feature, rows in model.lookup(dict.fromkeys(features, singles(ids))).items():
            assert np.array_equal(rows, stored.get(feature, stored["wide"])[ids])
        return {name: count - before[name] for name, count in model.stats().items() if type(count) is int}

    return checked


def test_a_second_lookup_reads_nothing(path, look_up):
    ids = np.arange(0, ROWS, 100)
    with coldrow.load(path, "1MB") as model:
        cold, warm = look_up(model, ids), look_up(model, ids)
        stats = model.stats()
    assert (cold["cache_misses"], cold["ssd_reads"], cold["cache_rows"]) == (400, 400, 400)
    assert (warm["cache_hits"], warm["ssd_reads"]) == (400, 0)
    assert (stats["requests"], stats["ids"], stats["lookups"], stats["hit_rate"]) == (2, 800, 800, 0.5)
    assert (stats["tables"]["wide"]["lookups"], stats["tables"]["narrow"]["lookups"]) == (800, 0)


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_duplicates_and_rows_of_one_page_cost_one_read(path, look_up, io):
    with coldrow.load(path, 0, io=io) as model:
        same = look_up(model, [7] * 1000, ["wide", "twin"])
        page = look_up(model, np.arange(ROWS_IN_A_PAGE)[::-1])
        beyond = look_up(model, [0, ROWS_IN_A_PAGE, 1])
    assert (same["ssd_reads"], same["ssd_rows_read"]) == (1, 1)
    assert (page["ssd_reads"], page["ssd_rows_read"]) == (1, ROWS_IN_A_PAGE)
    assert beyond["ssd_reads"] == 2


def test_callers_make_their_own_reads_unless_they_use_pread(path, look_up):
    ids = np.arange(0, ROWS, 400)
    for io in ("auto", "pread"):
        with coldrow.load(path, 0, io=io) as model:
            gained = look_up(model, ids)
            assert gained["ssd_reads"] == len(ids)
            assert gained["handed_over_reads"] == (
                0 if starts_reads_without_waiting(path) and io == "auto" else len(ids)
            )


def starts_reads_without_waiting(path):
    try:
        with open(os.open(next(path.glob("wide*")), os.O_RDONLY | os.O_DIRECT), "rb") as file:
            return os.preadv(file.fileno(), [mmap.mmap(-1, 4096)], 0, os.RWF_NOWAIT) == 4096
    except (OSError, AttributeError):
        return False


def test_a_read_that_stops_early_rather_than_wait_is_made_again(path, tmp_path):
    if not starts_reads_without_waiting(path):
        pytest.skip("only I/O threads read this file system")
    program = """
import sys, coldrow
with coldrow.load(sys.argv[1], 0) as model:
    input("loaded\\n")
    print(model.lookup({"wide": ([7], [1])})["wide"].tobytes().hex(), model.stats()["handed_over_reads"])
"""
    shim, pipes = Shim(tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, path], env=os.environ | shim.environment, **pipes) as child:
        assert child.stdout.readline() == "loaded\n"
        with shim.doing(SHORTEN, READ, "/wide", times=1):
            printed, _ = child.communicate("\n")
    assert printed.split() == [decode(encode(WEIGHTS["wide"][7:8], "int8"), "int8").tobytes().hex(), "1"]


def test_threads_get_the_right_rows_while_several_partitions_evict(tmp_path):
    rows, cache_bytes = np.arange(12_000 * 512, dtype=np.float32).reshape(-1, 512), 16 << 20
    assert _native.RowCache.partitions_for(cache_bytes) == 2

    def check(seed):
        ids = np.random.default_rng(seed).integers(len(rows), size=500)
        assert np.array_equal(model.lookup({"t": singles(ids)})["t"], rows[ids])

    path = coldrow.export_tables(tmp_path, [coldrow.Table("t", rows, dtype="fp32")])
    with coldrow.load(path, cache_bytes) as model, ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(80)))
        assert model.stats()["cache_evictions"] > 3000 and model.stats()["cache_hits"] > 10_000


def test_more_callers_than_queues_all_get_their_rows(path, look_up):
    with coldrow.load(path, 0) as model, ThreadPoolExecutor(24) as pool:
        list(pool.map(lambda first: look_up(model, np.arange(first, ROWS, 100)), range(48)))
        assert model.stats()["ssd_reads"] == 48 * 400


@pytest.mark.parametrize("cache_bytes", [0, 1, 64, 300, 5000, 200_000])
def test_batches_larger_than_the_cache_keep_it_within_its_budget(path, look_up, cache_bytes):
    random = np.random.default_rng(0)
    with coldrow.load(path, cache_bytes) as model:
        for _ in range(4):
            look_up(model, random.integers(0, 10_000, 6000), ["wide", "narrow"])
            stats = model.stats()
            assert stats["cache_index_bytes"] + stats["cache_row_bytes"] <= stats["cache_used_bytes"] <= cache_bytes
    assert stats["cache_size_bytes"] == cache_bytes
    assert (stats["cache_rows"] > 0 and stats["cache_evictions"] > 0) or cache_bytes <= 64


def test_bookkeeping_takes_at_most_18_bytes_a_row(tmp_path):
    coldrow.export_tables(tmp_path, [coldrow.Table("t", weights(20_000, 128))])
    with coldrow.load(tmp_path, "1MB") as model:
        model.lookup({"t": singles(np.arange(20_000))})
        stats = model.stats()
    assert stats["cache_row_bytes"] == 132 * stats["cache_rows"]
    assert (stats["cache_size_bytes"] - stats["cache_row_bytes"]) / stats["cache_rows"] <= 18


def test_a_scan_leaves_hot_rows_in_the_cache(path, look_up):
    ids = np.random.default_rng(0).permutation(ROWS)
    hot, cold = ids[:1000], ids[1000:]
    with coldrow.load(path, "200KB") as model:
        for _ in range(4):
            look_up(model, hot)
        for batch in np.array_split(cold, 5):
            look_up(model, batch)
        assert model.stats()["cache_rows"] < len(cold) / 10
        assert look_up(model, hot)["cache_hits"] >= 0.95 * len(hot)


def test_the_cache_follows_a_change_of_hot_rows(path, look_up):
    with coldrow.load(path, "200KB") as model:
        for first in (0, 10_000):
            random = np.random.default_rng(0)
            hits = [look_up(model, first + random.integers(0, 1500, 500))["cache_hits"] for _ in range(40)]
            assert hits[-1] >= 450


@pytest.mark.parametrize(("cache_bytes", "io"), [(2000, "auto"), (30_000, "auto"), (30_000, "pread")])
def test_concurrent_callers_on_a_tiny_cache(path, look_up, cache_bytes, io):
    def call(seed):
        random = np.random.default_rng(seed)
        for _ in range(25):
            look_up(model, random.zipf(1.2, 2000) % 1500, ["wide", "narrow"])

    with coldrow.load(path, cache_bytes, io=io) as model, ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(6)))
        stats = model.stats()
    assert stats["lookups"] == stats["cache_hits"] + stats["cache_misses"] == 6 * 25 * 2000 * 2
    assert stats["cache_hits"] > 0 and stats["cache_evictions"] > 0
    assert all(counts["repeated_lookups"] <= counts["lookups"] for counts in stats["tables"].values())


def test_pread_takes_over_where_direct_io_is_refused(path, look_up, monkeypatch, caplog):
    monkeypatch.delattr(os, "O_DIRECT", raising=False)
    with coldrow.load(path, 0) as model:
        assert look_up(model, np.arange(0, ROWS, 100))["ssd_reads"] == 400
        assert model.stats()["io"] == ["pread"]
    assert "direct I/O is not available" in caplog.text


def pages_in_memory(file):
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        flags = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), flags.ctypes) == 0
    return int((flags & 1).sum())


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_lookups_do_not_grow_the_page_cache(path, look_up, io, on_linux, monkeypatch):
    (file,) = path.glob("wide*")
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if pages_in_memory(file):
        pytest.skip("the temporary folder is in memory")
    direct, bypass = [], table_file.bypass_page_cache
    monkeypatch.setattr(table_file, "bypass_page_cache", lambda fd: direct.append(bypass(fd)) or direct[-1])
    with coldrow.load(path, "100KB", io=io) as model:
        if not all(direct):
            pytest.skip("the temporary folder has no direct I/O")
        look_up(model, np.arange(ROWS))
    assert pages_in_memory(file) == 0


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_close_frees_threads_and_descriptors(shop, io, on_linux):
    def threads_and_files():
        return {(kind, name) for kind in ("task", "fd") for name in os.listdir(f"/proc/self/{kind}")}

    gc.collect()
    gc.disable()  # Nothing may wait for the collector.
    try:
        before = threads_and_files()
        model = coldrow.load(shop.path, "1MB", io=io, device="cpu")
        answer = model.lookup({"user": singles([1, 2])})
        rows = answer["user"].copy()
        with pytest.raises(coldrow.InvalidArgumentError):
            model.lookup({"user": singles([-5])})
        assert {kind for kind, _ in threads_and_files() - before} == {"task", "fd"}
        model.close()
        # A thread that has been joined may be listed a moment longer.
        assert any(threads_and_files() <= before for _ in range(10_000))
    finally:
        gc.enable()
    assert_array_equal(answer["user"], rows)
    model.close()
    for call in (model.stats, lambda: model.lookup({"user": singles([1])})):
        with pytest.raises(coldrow.InvalidArgumentError, match="closed"):
            call()
