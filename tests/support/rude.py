"""Clients that misbehave as real ones do, and a model whose dense part takes much memory."""

import contextlib
import itertools
import math
import socket
import threading

import grpc
import numpy as np
import torch
from torchrec import EmbeddingCollection, EmbeddingConfig

import coldrow
from tests.support import reference

LOOKUP = "/coldrow.v1.Inference/Lookup"
STREAM_UPDATES = "/coldrow.v1.Updates/StreamUpdates"
WATCH = "/grpc.health.v1.Health/Watch"
CHECK = "/grpc.health.v1.Health/Check"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


def channel_to(target, *options):
    return grpc.insecure_channel(target, [*OWN_CONNECTION, *options])


def health_of(target, timeout=30):
    with channel_to(target) as channel:
        return channel.unary_unary(CHECK)(b"", timeout=timeout)


@contextlib.contextmanager
def unread(target):
    """Gives a function that calls Lookup as a stream, whose reply gRPC leaves with the server until `next`."""
    with channel_to(target, ("grpc.http2.bdp_probe", 0)) as channel:
        yield channel.unary_stream(LOOKUP)


class Relay:
    """Passes connections on to a port of loopback, and falls silent on each after its client has sent `most_bytes`."""

    def __init__(self, port, most_bytes=math.inf):
        self._port, self.most_bytes = port, most_bytes
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.target, self.stalled = f"127.0.0.1:{self._listener.getsockname()[1]}", 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_limited):
        passed = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (passed := passed + len(data)) > (
                    self.most_bytes if is_limited or not self.most_bytes else math.inf
                ):
                    self.stalled += 1
                    return
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def stalled_uploads(port, count, sent_bytes, method=LOOKUP):
    """Each has a connection of its own, and stops after `sent_bytes` of a message. Gives the calls' futures."""
    message = bytes(sent_bytes + (1 << 20))
    with Relay(port, sent_bytes) as relay, contextlib.ExitStack() as channels:
        opened = [channels.enter_context(channel_to(relay.target)) for _ in range(count)]
        yield [channel.unary_unary(method).future(message) for channel in opened]


@contextlib.contextmanager
def pipelined_updates(target, request, streams):
    """Each stream sends the batch over and over, as fast as gRPC takes it. Gives a function that counts them."""
    message, sent = request.SerializeToString(), itertools.count(1)
    last = [0]

    def messages():
        while True:
            last[0] = next(sent)
            yield message

    with channel_to(target) as channel:
        calls = [channel.stream_stream(STREAM_UPDATES)(messages()) for _ in range(streams)]
        yield lambda: last[0]
        for call in calls:
            call.cancel()


class History(torch.nn.Module):
    """A sample takes 150 KiB while it runs. `pairs` takes memory by the square of a request's ids instead."""

    ROWS = 1000

    def __init__(self, pairs=False):
        super().__init__()
        self.rows = EmbeddingCollection([EmbeddingConfig(self.ROWS, 64, "seen", feature_names=["seen"])])
        self.layer, self.pairs = torch.nn.Linear(64, 64), pairs

    def forward(self, dense, features):
        seen = self.rows(features)["seen"]
        if self.pairs:
            return dense.sum(1) + (seen.values() @ seen.values().T).relu().mean()
        return dense.sum(1) + self.layer(seen.to_padded_dense(200)).relu().mean((1, 2))


def export_history(path, pairs=False):
    """Returns the quantized model."""
    torch.manual_seed(0)
    model = History(pairs).eval()
    dense, sparse = history_batch(4, 0)
    twin = reference.quantized(model)
    coldrow.export(model, path, (torch.from_numpy(dense), reference.kjt(sparse)), fused_params=reference.on_ssd("seen"))
    return twin


def history_batch(samples, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 4, samples)
    return random.random((samples, 2), np.float32), {"seen": (random.integers(0, History.ROWS, lengths.sum()), lengths)}


def expected_scores(twin, dense, sparse):
    return reference.run(twin, torch.from_numpy(dense), reference.kjt(sparse)).numpy()
