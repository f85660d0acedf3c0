"""A plain model's own arguments reach it through both clients and through KServe."""

import asyncio

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

import coldrow
from coldrow.process import ServerProcess
from tests.support import plain

NAMES = ("x", "item", "history", "tags", "offsets")


def test_inputs_without_a_batch_axis_and_of_any_padded_length(plain_version):
    model, calls = plain.ranker(), [plain.batch(samples, length, 1) for samples, length in ((9, 7), (1, 2), (3, 30))]

    async def by_keyword(target):
        async with coldrow.AsyncClient(target) as served:
            return await asyncio.gather(*(served(**dict(zip(NAMES, call, strict=True))) for call in calls))

    def through_kserve(client, call):
        arrays = dict(zip(NAMES, (tensor.numpy() for tensor in call), strict=True))
        inputs = [triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
        return client.infer("plain", [one.set_data_from_numpy(arrays[one.name()]) for one in inputs]).as_numpy(
            "default"
        )

    with ServerProcess(plain_version.parent, cache_size="1MiB") as server, coldrow.Client(server.target) as served:
        with triton.InferenceServerClient(server.target) as client:
            for call, result in zip(calls, asyncio.run(by_keyword(server.target)), strict=True):
                for scores in (result["default"], served(*call)["default"], through_kserve(client, call)):
                    np.testing.assert_allclose(scores, model(*call).detach(), atol=1e-5)
        with pytest.raises(coldrow.InvalidArgumentError, match=r"without the argument 'itme'.*Did you mean 'item'"):
            served(calls[0][0], itme=calls[0][1])
        with pytest.raises(coldrow.InvalidArgumentError, match="lead to the id -1"):
            served(calls[0][0], -np.ones(9, int), *calls[0][2:])
