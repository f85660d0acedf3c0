"""Calls a server with KServe's own clients, in their own environment. It reads a request, and prints the answers."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


def request_of(model, tensors, is_raw):
    inputs = []
    for name, (datatype, dtype, values) in tensors.items():
        array = np.array(values, dtype)
        inputs.append(InferInput(name, list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array, binary_data=is_raw)
    outputs = [RequestedOutput("default", parameters={"binary_data": is_raw})]
    return InferRequest(model, inputs, request_id="r1", request_outputs=outputs)


async def main(url, target, model):
    tensors, answers = json.load(sys.stdin), {}
    rest, rpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(target)
    assert await rest.is_server_live(url) and await rest.is_server_ready(url) and await rest.is_model_ready(url, model)
    assert await rpc.is_server_live() and await rpc.is_server_ready() and await rpc.is_model_ready(model)
    assert not await rest.is_model_ready(url, "none")
    for form, is_raw in (("json", False), ("binary", True)):
        answers[f"http {form}"] = await rest.infer(url, request_of(model, tensors, is_raw), model_name=model)
        answers[f"grpc {form}"] = await rpc.infer(request_of(model, tensors, is_raw))
    print(json.dumps({name: answer.outputs[0].as_numpy().tolist() for name, answer in answers.items()}))
    await rest.close()
    await rpc.close()


asyncio.run(main(*sys.argv[1:]))
