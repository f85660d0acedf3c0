"""Sends a trainer's changed rows to a server, in order, without holding the training up."""

import itertools
import queue
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from ..bundle.encoding import UnencodableRowError, encode
from ..errors import DeadlineExceededError, InvalidArgumentError, UnavailableError, listed, quoted, suggestion
from ..inputs import as_array, as_integers
from ..protos import coldrow_v1_pb2 as pb
from .client import Client
from .updates import unpacked, update_request

_CHUNK_VALUES = 1 << 19
_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 1 << 16
_LONGEST_PAUSE_SECONDS = 2


class Streamer:
    """Other keywords are those of `Client`. Use it from one thread.

    `publisher` names this stream of batches, and no two live streamers may share one. `send` and `step`
    wait while `max_pending` batches are unacknowledged. After `patience` seconds without an answer from
    the server, or if it refuses a batch, every call raises.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        model: str | None = None,
        *,
        publisher: str | None = None,
        copy_threads: int = 4,
        max_pending: int = 16,
        patience: float = 600,
        **keywords: Any,
    ) -> None:
        if copy_threads < 1 or max_pending < 1:
            raise InvalidArgumentError("`copy_threads` and `max_pending` are at least 1.")
        self._publisher, self._patience = publisher or secrets.token_hex(8), patience
        self._client = Client(target, model, **keywords)
        try:
            metadata = self._client.metadata()
        except BaseException:
            self._client.close()
            raise
        self._model, self._tables = metadata.name, {table.name: table for table in metadata.tables}
        self._update_sequence = metadata.update_sequence
        self._sequence: int | None = None  # The last one sent, once the server has told where this publisher stands.
        self._followed: Any = None
        self._error: BaseException | None = None
        self._copiers = ThreadPoolExecutor(copy_threads, "coldrow-copy")
        self._room = threading.Semaphore(max_pending)
        self._pending: queue.SimpleQueue[pb.UpdateRequest | Future[None] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._sender = threading.Thread(target=self._send_all, name="coldrow-streamer", daemon=True)
        self._sender.start()

    def follow(self, module: Any) -> Self:
        """From now on, `step` sends the rows that this TorchRec model has trained. Each rank follows its own."""
        from ..export.touched import TouchedRows

        if self._followed or self._sequence is not None:
            raise InvalidArgumentError("Call `follow` once, before anything is sent.")
        followed = TouchedRows(module)
        try:
            for name in followed.names.values():
                self._table(name)
        except InvalidArgumentError:
            followed.close()
            raise
        self._followed, self._publisher = followed, f"{self._publisher}/{followed.rank}"
        return self

    def step(self) -> None:
        """Call it after the optimizer's step, every time or less often, on every rank."""
        if self._followed is None:
            raise InvalidArgumentError("`step` needs a model. Call `follow(model)` first, or hand rows to `send`.")
        self.send({own.table: (own.ids, own.rows, own.lookups) for own in self._followed.drain()})

    def send(self, rows: Mapping[str, Any] | None = None, *, deletes: Mapping[str, Any] | None = None) -> None:
        """As `Client.update`, from any device. The arrays are free again on return.

        More than 65,536 rows, or 16 MiB of them, go as several batches.
        """
        self._raise_if_failed()
        for upserts, deleted in self._batches(rows or {}, deletes or {}):
            request = update_request(self._model, upserts, deleted, None, None)
            self._room.acquire()
            self._pending.put(request)

    def flush(self, timeout: float | None = None) -> int:
        """Waits until all that was sent is durable, and returns the model's update sequence after it."""
        self._raise_if_failed()
        reached: Future[None] = Future()
        self._pending.put(reached)
        try:
            reached.result(timeout)
        except TimeoutError:
            raise DeadlineExceededError(
                f"The updates are not all durable after {timeout} s. Sending goes on."
            ) from None
        self._raise_if_failed()
        return self._update_sequence

    def close(self) -> None:
        """Flushes first."""
        try:
            if not self._closing.is_set():
                self.flush()
        finally:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """An interrupt does not wait for a server that may be down."""
        if kind is None or (issubclass(kind, Exception) and not self._error):
            self.close()
        self._stop()

    def _stop(self) -> None:
        self._closing.set()
        self._pending.put(None)
        if self._followed:
            self._followed.close()
        self._copiers.shutdown()
        self._client.close()
        self._sender.join()

    def _table(self, name: str) -> pb.ModelMetadata.Table:
        if name not in self._tables:
            raise InvalidArgumentError(
                f"The served model has no table {quoted(name)}.{suggestion(name, self._tables)} "
                f"Its tables are {listed(self._tables)}."
            )
        return self._tables[name]

    def _batches(self, rows: Mapping[str, Any], deletes: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Everything is copied and checked before the first is given."""
        pieces = [(name, True, piece) for name, given in rows.items() for piece in self._copy(name, given)]
        for name, given in deletes.items():
            ids = as_integers(given, f"The deleted ids of table {quoted(self._table(name).name)}").copy()
            pieces += [(name, False, (part,)) for part in np.split(ids, range(_BATCH_ROWS, len(ids), _BATCH_ROWS))]
        pieces = [(name, upserts, p.result() if isinstance(p, Future) else p) for name, upserts, p in pieces]

        def batch_numbers() -> Iterator[int]:
            number = count = size_bytes = 0
            for _, _, arrays in pieces:
                own_bytes = sum(array.nbytes for array in arrays)
                if count and (count + len(arrays[0]) > _BATCH_ROWS or size_bytes + own_bytes > _BATCH_BYTES):
                    number, count, size_bytes = number + 1, 0, 0
                count, size_bytes = count + len(arrays[0]), size_bytes + own_bytes
                yield number

        for _, members in itertools.groupby(zip(batch_numbers(), pieces, strict=True), lambda pair: pair[0]):
            sides: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
            for (name, upserts), own in itertools.groupby((piece for _, piece in members), lambda piece: piece[:2]):
                arrays = tuple(map(np.concatenate, zip(*(piece[2] for piece in own), strict=True)))
                sides[not upserts][name] = arrays if upserts else arrays[0]
            yield sides

    def _copy(self, name: str, given: Any) -> list[Any]:
        table, (ids, rows, scores) = self._table(name), unpacked(name, given)
        rows = rows if hasattr(rows, "shape") else as_array(rows, f"The rows of table {quoted(name)}")
        if tuple(rows.shape) != (len(ids), table.dim) or "float" not in str(rows.dtype):
            raise InvalidArgumentError(
                f"Table {quoted(name)} takes floats of the shape {[len(ids), table.dim]} for {len(ids)} id(s), "
                f"not {rows.dtype} of the shape {list(rows.shape)}."
            )
        if getattr(rows, "is_cuda", False):
            as_array(rows[:1], "The rows")  # Waits for this thread's stream, of which the copy threads know nothing.

        def copy(part: slice) -> tuple[np.ndarray, ...]:
            values, row_type = as_array(rows[part], "The rows"), table.dtype
            try:
                encoded = encode(values, row_type)  # type: ignore[arg-type]
                if row_type.startswith("fp") and not (sound := np.isfinite(values).all(axis=1)).all():
                    raise UnencodableRowError(int(sound.argmin()))
            except UnencodableRowError as error:
                raise InvalidArgumentError(
                    f"In table {quoted(name)}, the row of id {ids[part][error.row]} holds a NaN, an infinity or a "
                    f"value that {row_type} cannot store. Nothing of this call was sent."
                ) from None
            return (ids[part], encoded) if scores is None else (ids[part], encoded, scores[part])

        step = min(_BATCH_ROWS, max(1, _CHUNK_VALUES // table.dim))
        return [self._copiers.submit(copy, slice(first, first + step)) for first in range(0, len(ids), step)]

    def _send_all(self) -> None:
        while (item := self._pending.get()) is not None:
            if isinstance(item, Future):
                item.set_result(None)
                continue
            try:
                if not (self._error or self._closing.is_set()):
                    self._deliver(item)
            except Exception as error:
                self._error = error
            self._room.release()

    def _deliver(self, request: pb.UpdateRequest) -> None:
        if self._sequence is None:  # A trainer that restarts under its old name goes on from there.
            self._sequence = self._insist(pb.UpdateRequest(model=self._model, publisher=self._publisher))[
                0
            ].publisher_sequence
        self._sequence += 1
        request.publisher, request.sequence = self._publisher, self._sequence
        response, was_repeated = self._insist(request)
        if response.duplicate and not was_repeated:
            raise InvalidArgumentError(
                f"Another streamer publishes as {quoted(self._publisher)}. Give each its own name."
            )
        self._update_sequence = response.update_sequence

    def _insist(self, request: pb.UpdateRequest) -> tuple[pb.UpdateResponse, bool]:
        deadline = time.monotonic() + self._patience
        for attempt in itertools.count():
            try:
                return self._client._call(self._client._updates.Update, request, None, safe=False), attempt > 0
            except Exception as error:
                may_pass = (
                    isinstance(error, UnavailableError | DeadlineExceededError)
                    or getattr(error, "status", "") == "CANCELLED"
                )
                pause = min(_LONGEST_PAUSE_SECONDS, 0.05 * 2 ** min(attempt, 10))
                if not may_pass or time.monotonic() > deadline or self._closing.wait(pause):
                    raise
        raise AssertionError("the attempts never run out")

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error
        if self._closing.is_set():
            raise InvalidArgumentError("This streamer is closed.")
