"""The baseline: quantized TorchRec with every table in DRAM, behind a plain threaded grpcio server.

It speaks `coldrow.v1`, so that one client drives both. To give it its best settings, it listens
once for each of them, and the benchmark keeps the fastest.
"""

import contextlib
import multiprocessing
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import grpc
import torch
from torchrec import KeyedJaggedTensor
from torchrec.fx import symbolic_trace
from torchrec.modules.embedding_configs import DataType
from torchrec.quant.embedding_modules import EmbeddingBagCollection

from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.protos import coldrow_v1_pb2_grpc as stubs
from coldrow.system.allocator import keep_freed_memory
from coldrow.wire.messages import read_inputs, write_tensor

from .workloads import Workload, fill_quantized

# Threads that take requests, and threads inside each operator.
_CORES = len(os.sched_getaffinity(0))
_THREADS = ((_CORES, 1), (2 * _CORES, 1), (max(1, _CORES // 2), 2))


class Baseline(NamedTuple):
    pid: int
    targets: dict[str, str]  # By setting.


class _Service(stubs.InferenceServicer):
    def __init__(self, model: Any, metadata: bytes) -> None:
        self._model, self._metadata = model, metadata

    def GetModel(self, request: Any, context: Any) -> pb.ModelMetadata:
        return pb.ModelMetadata.FromString(self._metadata)

    def Predict(self, request: pb.PredictRequest, context: Any) -> pb.PredictResponse:
        dense, (group,), _ = read_inputs(request)
        values, lengths = torch.from_numpy(group.values), torch.from_numpy(group.lengths)
        with torch.inference_mode():
            features = KeyedJaggedTensor(list(group.names), values, lengths=lengths)
            scores = self._model(torch.from_numpy(*dense.values()), features)
        response = pb.PredictResponse()
        write_tensor(response.outputs["default"], scores.numpy())
        return response


def quantized_model(workload: Workload) -> Any:
    model = workload.model()
    configs = model.sparse_arch.embedding_bag_collection.embedding_bag_configs()
    for config in configs:
        config.data_type = DataType.INT8
    tables = EmbeddingBagCollection(configs, False, torch.device("cpu"), register_tbes=True)
    fill_quantized(*tables.tbes, workload)
    model.sparse_arch.embedding_bag_collection = tables
    return model


@contextlib.contextmanager
def started_baseline(workload: Workload, metadata: pb.ModelMetadata) -> Iterator[Baseline]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(workload, metadata.SerializeToString(), theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _serve(workload: Workload, metadata: bytes, parent: Connection) -> None:
    warnings.simplefilter("ignore")
    eager = quantized_model(workload)
    # As TorchRec's own inference example prepares its model.
    scripted = torch.jit.script(symbolic_trace(eager, leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]))
    keep_freed_memory()
    servers, targets = [], {}
    frozen = torch.jit.optimize_for_inference(torch.jit.freeze(scripted.eval()))
    for form, model, tried in (("eager", eager, 1), ("TorchScript", scripted, 3), ("frozen TorchScript", frozen, 2)):
        for takers, inner in _THREADS[: tried if workload.scale == 1 else 1]:
            server = grpc.server(ThreadPoolExecutor(takers, initializer=_use_threads, initargs=(inner,)))
            stubs.add_InferenceServicer_to_server(_Service(model, metadata), server)
            targets[f"{form}, {takers} × {inner} threads"] = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            servers.append(server)
    parent.send(Baseline(multiprocessing.current_process().pid or 0, targets))
    with contextlib.suppress(EOFError):
        parent.recv()


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first use would otherwise replace its own count by the process's.
    torch.set_num_threads(count)
