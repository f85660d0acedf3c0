"""Each benchmark runs in miniature. They check answers themselves, and no test here looks at a speed."""

import sys

import pytest

SCALE = 0.001
collect_ignore_glob = [] if sys.platform == "linux" else ["*"]


def assert_ratio(results, ours, other):
    """After a single round, the reported ratio is that of the two reported figures, whatever they are."""
    assert results[f"{ours} / {other}"] == pytest.approx([results[ours].median / results[other].median] * 3)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")
