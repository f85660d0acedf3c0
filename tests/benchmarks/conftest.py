"""Each benchmark runs in miniature. They check answers themselves, and no test here looks at a speed."""

import sys

import pytest

SCALE = 0.001
collect_ignore_glob = [] if sys.platform == "linux" else ["*"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")
