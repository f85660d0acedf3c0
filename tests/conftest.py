"""Fixtures that the tests of several folders share."""

import logging

import pytest

from coldrow.system.imports import lasting_objects

pytest_plugins = ["tests.support.shop", "tests.support.shared_server", "tests.support.plain"]

with lasting_objects():
    import torchrec  # noqa: F401  The plugins need it in any case.

# pytest gives a handler to each logger that does not propagate. With a handler on this one, PyTorch describes every
# tensor and graph of a trace.
logging.getLogger("torch.__trace").propagate = True


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Otherwise each full collection of garbage, and a trace causes several, goes through every imported module."""
    with lasting_objects():
        return (yield)


@pytest.fixture(autouse=True)
def _usual_log_level():
    """A command that runs in this process sets it, and later tests would then capture more lines."""
    logging.getLogger("coldrow").setLevel(logging.NOTSET)
