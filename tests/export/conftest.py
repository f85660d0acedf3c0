"""Whatever exports also serves: each version that a test here publishes is opened as a server opens it."""

import pytest

from coldrow.bundle.folder import ModelFolder
from coldrow.export.write.staging import Staging
from tests.export.models import opened_as_a_server


@pytest.fixture(autouse=True, scope="package")
def every_export_serves():
    """At once, as a test may go on to damage or remove the version."""
    publish = Staging.publish

    def publish_and_serve(staging, manifest):
        version = publish(staging, manifest)
        opened_as_a_server(ModelFolder.at(version).open())
        return version

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Staging, "publish", publish_and_serve)
        yield
