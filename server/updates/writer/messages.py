"""Bundles as the messages that workers and the writer process exchange."""

import os
from pathlib import Path

from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME, Manifest
from ...protos import processes_pb2

SERVICE = processes_pb2.DESCRIPTOR.services_by_name["Writer"]


def bundle_to_message(bundle: Bundle) -> processes_pb2.Bundle:
    name, path = os.fsencode(bundle.name), os.fsencode(bundle.path)
    return processes_pb2.Bundle(name=name, path=path, version=bundle.version, manifest=bundle.manifest.to_bytes())


def bundle_from_message(message: processes_pb2.Bundle) -> Bundle:
    path = Path(os.fsdecode(message.path))
    manifest = Manifest.from_bytes(message.manifest, path / MANIFEST_NAME)
    return Bundle(os.fsdecode(message.name), path, message.version, manifest)
