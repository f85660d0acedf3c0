"""The blocking and the asyncio client."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import grpc

from ..protos import coldrow_v1_pb2 as pb
from ..result import Result
from ..wire.arguments import inputs_of_call
from ..wire.arrow_tables import has_table, read_tables
from ..wire.catalog import Catalog
from ..wire.inputs import gather_inputs
from ..wire.lineage import add_lineage
from ..wire.outputs import Outputs, take_outputs
from ..wire.ranking import Unknown, gather_ranking
from .connection import Connection, result_of
from .updates import Acknowledgement, add_items, update_request


class Client(Connection):
    """A client of `coldrow serve`. Many threads may call it at once.

    `model` may be left out when the server has one. `timeout` is each call's deadline in seconds.
    Calls that only read are tried again `retries` times while the server is unavailable.
    A server with several workers gives each connection to one, so raise `connections` to reach all.
    With `min_update_sequence`, an answer includes at least that update, whichever replica gives it.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        """Takes the arguments that the exported model takes, and gives its outputs in their order."""
        outputs = take_outputs(kwargs)
        request = self._request(pb.PredictRequest, inputs_of_call(args, kwargs), outputs or None)
        response = self._call(next(self._inference).Predict, request, None)
        return result_of(response, response.output_order)

    def predict(
        self,
        dense: Any,
        sparse: Any = None,
        *,
        shared: Iterable[str] | None = None,
        outputs: Outputs = None,
        version: int | None = None,
        min_update_sequence: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        split_key: str | int | None = None,
    ) -> Result:
        if has_table(dense, sparse):
            dense, sparse = read_tables(self.metadata(version=version, timeout=timeout), "predict", dense, sparse)
        inputs = gather_inputs(dense, sparse, shared)
        request = self._request(pb.PredictRequest, inputs, outputs, version, min_update_sequence)
        response = self._call(next(self._inference).Predict, request, timeout, request_id, split_key=split_key)
        return result_of(response, request.outputs)

    def rank(
        self,
        dense: Any = None,
        sparse: Any = None,
        candidates: Any = None,
        top_k: int | None = None,
        by: str | None = None,
        *,
        unknown: Unknown = "error",
        outputs: Outputs = None,
        version: int | None = None,
        min_update_sequence: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        split_key: str | int | None = None,
    ) -> Result:
        """Scores items of the catalog for one user. See `Model.rank`."""
        if has_table(dense, sparse):
            dense, sparse = read_tables(self.metadata(version=version, timeout=timeout), "rank", dense, sparse)
        ranking = gather_ranking(gather_inputs(dense, sparse, None), candidates, top_k, by, unknown)
        request = self._request(pb.RankRequest, ranking, outputs, version, min_update_sequence)
        response = self._call(next(self._inference).Rank, request, timeout, request_id, split_key=split_key)
        return result_of(response, response.output_order)

    def lookup(
        self,
        sparse: Any,
        *,
        shared: Iterable[str] | None = None,
        outputs: Outputs = None,
        version: int | None = None,
        min_update_sequence: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        split_key: str | int | None = None,
    ) -> Result:
        if has_table(None, sparse):
            _, sparse = read_tables(self.metadata(version=version, timeout=timeout), "lookup", None, sparse)
        inputs = gather_inputs(None, sparse, shared)
        request = self._request(pb.LookupRequest, inputs, outputs, version, min_update_sequence)
        response = self._call(next(self._inference).Lookup, request, timeout, request_id, split_key=split_key)
        return result_of(response, request.outputs)

    def update(
        self,
        rows: Mapping[str, Any] | None = None,
        deletes: Mapping[str, Any] | None = None,
        *,
        items: Catalog | None = None,
        deleted_items: Any = None,
        by_id: bool | Iterable[str] = False,
        publisher: str | None = None,
        sequence: int | None = None,
        lineage: str | None = None,
        timeout: float | None = None,
    ) -> Acknowledgement:
        """Applies `{table: (ids, rows)}` and `{table: ids}` as one atomic batch, which is durable on return.

        `items` adds or replaces items of the catalog, and `deleted_items` removes some, in the same batch.
        The ids of rows are row numbers. With `by_id`, which is True or names some tables, they are the ids that
        requests send. With a `publisher` and its rising `sequence`, the batch is safe to send again, and is retried.
        With a `lineage`, only the versions that were exported with it take the batch.
        """
        request = update_request(self._model, rows, deletes, publisher, sequence, by_id)
        add_lineage(add_items(request, items, deleted_items), lineage)
        response = self._call(self._updates.Update, request, timeout, safe=bool(publisher))
        return Acknowledgement(response.update_sequence, response.duplicate)

    def metadata(self, *, version: int | None = None, timeout: float | None = None) -> pb.ModelMetadata:
        """The model's features, inputs, outputs and tables."""
        request = pb.GetModelRequest(model=self._model, version=version or 0)
        return self._call(next(self._inference).GetModel, request, timeout)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self,
        method: Any,
        request: Any,
        timeout: float | None,
        request_id: str | None = None,
        safe: bool = True,
        split_key: str | int | None = None,
    ) -> Any:
        for attempt, keywords in enumerate(self._attempts(timeout, request_id, split_key)):
            try:
                return method(request, **keywords)
            except grpc.RpcError as error:
                time.sleep(self._pause_or_raise(error, attempt, keywords, safe))
        raise AssertionError("the attempts never run out")


class AsyncClient(Connection):
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        outputs = take_outputs(kwargs)
        request = self._request(pb.PredictRequest, inputs_of_call(args, kwargs), outputs or None)
        response = await self._call(next(self._inference).Predict, request, None)
        return result_of(response, response.output_order)

    async def predict(
        self,
        dense: Any,
        sparse: Any = None,
        *,
        shared: Iterable[str] | None = None,
        outputs: Outputs = None,
        version: int | None = None,
        min_update_sequence: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        split_key: str | int | None = None,
    ) -> Result:
        if has_table(dense, sparse):
            dense, sparse = read_tables(await self.metadata(version=version, timeout=timeout), "predict", dense, sparse)
        inputs = gather_inputs(dense, sparse, shared)
        request = self._request(pb.PredictRequest, inputs, outputs, version, min_update_sequence)
        response = await self._call(next(self._inference).Predict, request, timeout, request_id, split_key=split_key)
        return result_of(response, request.outputs)

    async def rank(
        self,
        dense: Any = None,
        sparse: Any = None,
        candidates: Any = None,
        top_k: int | None = None,
        by: str | None = None,
        *,
        unknown: Unknown = "error",
        outputs: Outputs = None,
        version: int | None = None,
        min_update_sequence: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        split_key: str | int | None = None,
    ) -> Result:
        if has_table(dense, sparse):
            dense, sparse = read_tables(await self.metadata(version=version, timeout=timeout), "rank", dense, sparse)
        ranking = gather_ranking(gather_inputs(dense, sparse, None), candidates, top_k, by, unknown)
        request = self._request(pb.RankRequest, ranking, outputs, version, min_update_sequence)
        response = await self._call(next(self._inference).Rank, request, timeout, request_id, split_key=split_key)
        return result_of(response, response.output_order)

    async def lookup(
        self,
        sparse: Any,
        *,
        shared: Iterable[str] | None = None,
        outputs: Outputs = None,
        version: int | None = None,
        min_update_sequence: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        split_key: str | int | None = None,
    ) -> Result:
        if has_table(None, sparse):
            _, sparse = read_tables(await self.metadata(version=version, timeout=timeout), "lookup", None, sparse)
        inputs = gather_inputs(None, sparse, shared)
        request = self._request(pb.LookupRequest, inputs, outputs, version, min_update_sequence)
        response = await self._call(next(self._inference).Lookup, request, timeout, request_id, split_key=split_key)
        return result_of(response, request.outputs)

    async def update(
        self,
        rows: Mapping[str, Any] | None = None,
        deletes: Mapping[str, Any] | None = None,
        *,
        items: Catalog | None = None,
        deleted_items: Any = None,
        by_id: bool | Iterable[str] = False,
        publisher: str | None = None,
        sequence: int | None = None,
        lineage: str | None = None,
        timeout: float | None = None,
    ) -> Acknowledgement:
        request = update_request(self._model, rows, deletes, publisher, sequence, by_id)
        add_lineage(add_items(request, items, deleted_items), lineage)
        response = await self._call(self._updates.Update, request, timeout, safe=bool(publisher))
        return Acknowledgement(response.update_sequence, response.duplicate)

    async def metadata(self, *, version: int | None = None, timeout: float | None = None) -> pb.ModelMetadata:
        request = pb.GetModelRequest(model=self._model, version=version or 0)
        return await self._call(next(self._inference).GetModel, request, timeout)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(
        self,
        method: Any,
        request: Any,
        timeout: float | None,
        request_id: str | None = None,
        safe: bool = True,
        split_key: str | int | None = None,
    ) -> Any:
        for attempt, keywords in enumerate(self._attempts(timeout, request_id, split_key)):
            try:
                return await method(request, **keywords)
            except grpc.RpcError as error:
                await asyncio.sleep(self._pause_or_raise(error, attempt, keywords, safe))
        raise AssertionError("the attempts never run out")
