"""Brokers on loopback: librdkafka's mock of a Kafka cluster, and a real nats-server."""

import asyncio
import contextlib
import os
import shutil
import subprocess

import confluent_kafka
import nats

from tests.support.hosts import reserved_ports
from tests.support.servers import eventually

NATS_SERVER = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
NO_NATS = "nats-server is not installed: see tests/install-nats.sh"


class MockKafka:
    """It makes topics as they are asked for, and keeps the last 5 MiB of each."""

    def __init__(self, folder):
        self._owner = confluent_kafka.Producer({"test.mock.num.brokers": 3, "log_level": 0})
        self.servers = ",".join(f"{b.host}:{b.port}" for b in self._owner.list_topics(timeout=60).brokers.values())
        self.config = folder / "kafka.properties"
        self.config.write_text("# The mock lets an empty fetch wait to its end.\nfetch.wait.max.ms = 10\n")

    def create(self, name):
        self._owner.list_topics(name, timeout=60)
        return f"kafka://{self.servers}/{name}"

    def close(self):
        self._owner = None


class NatsServer:
    """`client` has the keywords with which the test itself connects."""

    config = None

    def __init__(self, folder, *flags, client=None):
        self._stack, self._client = contextlib.ExitStack(), client or {}
        (port,) = self._stack.enter_context(reserved_ports(1))
        self.servers = f"127.0.0.1:{port}"
        self._command = [NATS_SERVER, "-js", "-sd", folder / "nats", "-a", "127.0.0.1", "-p", str(port), *flags]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        eventually(lambda: self.try_to(lambda js: js.account_info()), pause=0.05)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def create(self, name, **limits):
        eventually(lambda: self.try_to(lambda js: js.add_stream(name=name, subjects=[name], **limits)), pause=0.05)
        return f"nats://{self.servers}/{name}"

    def try_to(self, work):
        return ask_nats(self.servers, work, **self._client)

    def close(self):
        self.kill()
        self._stack.close()


def ask_nats(server, work, **keywords):
    """Gives `work` a JetStream context. Returns None if it fails."""

    async def ignore(_):
        pass

    async def ask():
        client = await nats.connect(f"nats://{server}", allow_reconnect=False, error_cb=ignore, **keywords)
        try:
            return await work(client.jetstream(timeout=2))
        finally:
            await client.close()

    with contextlib.suppress(nats.errors.Error, OSError):
        return asyncio.run(asyncio.wait_for(ask(), 5))
