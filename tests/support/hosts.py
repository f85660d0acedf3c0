"""Deployments of real servers on loopback."""

import contextlib
import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.manifest import MANIFEST_NAME
from coldrow.bundle.parts import part_of
from coldrow.process import ServerProcess
from tests.support.servers import eventually

SETTINGS = {"cache_size": "1MiB", "update_index_size": "1MiB", "poll_seconds": 0.1}


@contextlib.contextmanager
def reserved_ports(count):
    """They stay bound, so that nothing else is given one while its server is down."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for reserved in sockets:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
        yield [reserved.getsockname()[1] for reserved in sockets]


def addresses(ports):
    return ",".join(f"127.0.0.1:{port}" for port in ports)


def health(port, service=""):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


class Sharded:
    """Two shards of two replicas and a front. Each process has a folder with its own files only."""

    PLACES = ((0, 0), (0, 1), (1, 0), (1, 1))

    def __init__(self, folder, ports):
        self.folder, self.servers = folder, {}
        self._ports = dict(zip(self.PLACES, ports, strict=True))
        self._listing = f"{addresses(ports[:2])};{addresses(ports[2:])}"

    @property
    def front(self):
        return self.servers["front"]

    def deliver(self, version, *shards):
        """To those shards' folders, where None stands for the front's."""
        bundle = ModelFolder.at(version).open()
        for shard in shards:
            model = self.folder / f"models-{shard}" / bundle.name
            (model / "draft").mkdir(parents=True)
            for file in [*part_of(bundle.manifest, shard, 2).files(), MANIFEST_NAME]:
                os.link(version / file, model / "draft" / file)
            (model / "draft").rename(model / version.name)

    def start(self, place, **settings):
        shard, replica = (None, None) if place == "front" else place
        if place != "front":
            settings |= {"port": self._ports[place], "state_dir": self.state_of(place)}
        settings |= {"shard_servers": self._listing, "shard": shard, "replica": replica}
        self.servers[place] = ServerProcess(self.folder / f"models-{shard}", wait=False, **SETTINGS | settings)
        return self.servers[place]

    def state_of(self, place):
        return self.folder / "state-{}-{}".format(*place)

    def kill(self, place, with_disk=False):
        self.servers[place].process.kill()
        self.servers[place].stop()  # It returns when the writer has closed the log's pipe too.
        if with_disk:
            shutil.rmtree(self.state_of(place))

    def stop(self):
        with ThreadPoolExecutor(len(self.servers)) as threads:
            list(threads.map(ServerProcess.stop, self.servers.values()))


class Repeated:
    """Calls a function over and over in a thread, and passes its first error on."""

    def __init__(self, function):
        self._function, self._stop, self._count = function, threading.Event(), 0
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self):
        self._running = self._thread.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.shutdown()
        self._running.result()

    def some_more(self, times=10):
        goal = self._count + times
        eventually(lambda: self._count >= goal or (self._running.done() and self._running.result()))

    def _run(self):
        while not self._stop.is_set():
            self._function()
            self._count += 1
            time.sleep(0.02)  # Starting servers need the cores.


def succeeds(call):
    try:
        return call()
    except coldrow.UnavailableError:
        return None
