"""Fixtures that the tests of several folders share."""

pytest_plugins = ["tests.support.shop", "tests.support.shared_server", "tests.support.plain"]
