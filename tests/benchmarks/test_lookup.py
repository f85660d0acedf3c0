import json
import lzma

import numpy as np
import pytest

from benchmarks import cache, lookup
from benchmarks.__main__ import main
from tests.benchmarks.conftest import SCALE


def test_hot_lookups_read_nothing(folder):
    results = lookup.hot(folder, SCALE, rounds=1)
    assert [own["reads a round"] for own in results.values()] == [0, 0]


def test_the_kernels_and_the_cold_peers_agree(folder):
    assert "native / fbgemm" in lookup.cpu_kernels(folder, SCALE, rounds=1)
    assert {"coldrow / rocksdict", "coldrow / mmap"} <= lookup.cold(folder, SCALE, rounds=1).keys()


def test_a_larger_table_takes_no_more_memory(folder):
    small, large = cache.footprint(folder, 0.01).values()
    assert large["resident MiB"] < small["resident MiB"] + 10  # The larger one has 26 MB.


def test_s3_fifo_keeps_a_used_key_through_a_scan():
    hits = cache.s3_fifo_hits([0, 0, *range(1, 100), 0, 1], capacity=10)
    assert np.flatnonzero(hits).tolist() == [1, 101]


def test_the_command_replays_a_trace_and_leaves_only_results(tmp_path, capsys):
    keys = np.random.default_rng(0).zipf(1.1, 20_000).astype(">i8")
    (tmp_path / "keys.xz").write_bytes(lzma.compress(keys.tobytes()))
    places = ["--dir", str(tmp_path / "disk"), "--out", str(tmp_path / "out")]
    main(["hit-rates", "--scale", "0.01", "--trace", f"{tmp_path / 'keys.xz'}:>i8", *places])
    results = json.loads((tmp_path / "out/results.json").read_text())["hit-rates"]
    for name in ("keys.xz", "zipf"):
        assert results[name]["coldrow %"] > results[name]["S3-FIFO %"] - 1
    assert "S3-FIFO" in capsys.readouterr().out and not list((tmp_path / "disk").iterdir())


def test_an_unknown_benchmark_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["rnak"])
    assert "choose from single, rank" in capsys.readouterr().err
