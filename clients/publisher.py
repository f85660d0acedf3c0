"""Appends live updates to a shared log, with no server between."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ..bundle.folder import ModelFolder
from ..errors import InvalidArgumentError
from ..protos import coldrow_v1_pb2 as pb
from ..updates.batch import checked_batch
from ..updates.shared_log.messages import SharedLog
from ..wire.catalog import Catalog
from .updates import add_items, update_request


class Publisher:
    """Sends batches straight to the shared log that servers follow. Many threads may call it at once.

    `path` is the model's folder. It gives the model its name, and batches are checked against its newest version,
    of which only the manifest is read. `config` is a file as for the servers' `--update-log-config`.
    """

    def __init__(
        self, update_log: str, path: str | os.PathLike[str], *, config: str | os.PathLike[str] | None = None
    ) -> None:
        self._bundle = ModelFolder.at(path).open()
        self._log = SharedLog(update_log, None if config is None else Path(config))

    def update(
        self,
        rows: Mapping[str, Any] | None = None,
        deletes: Mapping[str, Any] | None = None,
        *,
        items: Catalog | None = None,
        deleted_items: Any = None,
        publisher: str | None = None,
        sequence: int | None = None,
    ) -> int:
        """Works as `Client.update` does, and returns the batch's update sequence once the log has it.

        After an UnavailableError the batch may still take effect. With a `publisher`, it is safe to send it again.
        """
        request = update_request("", rows, deletes, publisher, sequence)
        add_items(request, items, deleted_items)
        return self._publish(request)

    def close(self) -> None:
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _publish(self, request: pb.UpdateRequest) -> int:
        batch = checked_batch(request, self._bundle.manifest)
        if batch.publisher and batch.publisher_sequence is None:
            raise InvalidArgumentError("Give a batch both `publisher` and `sequence`, or neither.")
        return self._log.publish(self._bundle.name, batch)
