"""Three nats-servers, two shards of two replicas and a front, each on a host of its own."""

import shutil
import subprocess
import sys

import psutil

import coldrow
from coldrow.clients.admin import AdminClient
from tests.support.brokers import NATS_SERVER, ask_nats
from tests.support.servers import eventually

from .rig import MODEL

BROKERS = ("nats0", "nats1", "nats2")
SHARDS = (("a0", "a1"), ("b0", "b1"))
REPLICAS = (*SHARDS[0], *SHARDS[1])
HOSTS = ("caller", *BROKERS, *REPLICAS, "front")
STREAM = "updates"
PATIENCE = 300
_SETTINGS = {"cache_size": "1MiB", "update_index_size": "512KiB", "update_log_size": "256KiB", "log_format": "json"}


class Cluster:
    """It is used from the host `caller`. Each process logs to a file that has its host's name."""

    def __init__(self, folder, network):
        self._folder, self._network, self._processes = folder, network, {}
        brokers = ",".join(f"{network.address(host)}:4222" for host in BROKERS)
        self.url = f"nats://{brokers}/{STREAM}?message_bytes=4KiB"  # So every batch goes in parts.
        (folder / "token").write_text("admin\n")

    def start(self, *hosts):
        for host in hosts:
            command = self._broker_command(host) if host in BROKERS else self._server_command(host)
            with (self._folder / f"{host}.log").open("ab") as log:
                self._processes[host] = subprocess.Popen([*self._network.inside(host), *command], stderr=log)

    def wait_for(self, *hosts):
        def is_ready(host):
            assert self._processes[host].poll() is None, f"{host} has ended"
            with self.connect(host) as client:
                try:
                    return client.models()[0].serving_version
                except coldrow.ColdrowError:
                    return False

        eventually(lambda: all(map(is_ready, hosts)), PATIENCE, pause=0.5)

    def kill(self, *hosts, with_disk=False):
        for host in hosts:
            children = self.children_of(host)
            self._processes[host].kill()
            self._processes.pop(host).wait()
            psutil.wait_procs(children, 10)  # A writer ends with its server.
            if with_disk:
                shutil.rmtree(self._folder / host)

    def children_of(self, host):
        return psutil.Process(self._processes[host].pid).children() if self._processes[host].poll() is None else []

    def close(self):
        self.kill(*self._processes)

    def connect(self, host):
        return AdminClient(f"{self._network.address(host)}:50051", MODEL, token="admin", retries=0)

    def ask_brokers(self, work):
        """Until one of them answers."""
        answers = (ask_nats(f"{self._network.address(host)}:4222", work) for _ in range(PATIENCE) for host in BROKERS)
        return eventually(lambda: next(answers), PATIENCE, pause=0.3)

    def leader(self):
        async def ask(js):
            return (await js.stream_info(STREAM)).cluster.leader

        return self.ask_brokers(ask)

    def logged(self, host, text):
        return text in (self._folder / f"{host}.log").read_text(errors="replace")

    def _broker_command(self, host):
        address = self._network.address(host)
        routes = ",".join(f"nats://{self._network.address(other)}:6222" for other in BROKERS if other != host)
        cluster = ["--cluster_name", "log", "--cluster", f"nats://{address}:6222", "--routes", routes]
        return [NATS_SERVER, "-js", "-sd", self._folder / host, "-n", host, "-a", address, *cluster]

    def _server_command(self, host):
        settings = _SETTINGS | {"host": self._network.address(host), "admin_token_file": self._folder / "token"}
        settings["update_log"] = self.url
        settings["shard_servers"] = ";".join(
            ",".join(f"{self._network.address(replica)}:50051" for replica in replicas) for replicas in SHARDS
        )
        if host != "front":
            shard, replica = divmod(REPLICAS.index(host), 2)
            settings |= {"shard": shard, "replica": replica, "state_dir": self._folder / host}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return [sys.executable, "-m", "coldrow", "serve", self._folder / MODEL, *flags]
