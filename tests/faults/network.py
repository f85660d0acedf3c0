"""Hosts in network namespaces, joined by a bridge that has one too. Nothing connects them to the real network."""

import contextlib
import itertools
import subprocess

from .mounts import NotAllowedError

_NOWHERE = "02:00:00:00:ff:ff"


class Network:
    def __init__(self, prefix, hosts):
        self._prefix, self._hosts = prefix, list(hosts)

    def address(self, host):
        return f"192.0.2.{self._hosts.index(host) + 1}"  # A range that is set aside for examples.

    def inside(self, host):
        """The start of a command line."""
        return ["ip", "netns", "exec", self._prefix + host]

    @contextlib.contextmanager
    def made(self):
        with contextlib.ExitStack() as stack:
            for host in ("switch", *self._hosts):
                try:
                    subprocess.run(["ip", "netns", "add", self._prefix + host], check=True, capture_output=True)
                except (OSError, subprocess.CalledProcessError) as error:
                    raise NotAllowedError(f"it needs root and iproute2: {error}") from None
                stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + host])
            self._ip("switch", "link add hub type bridge", "link set hub up")
            for number, host in enumerate(self._hosts):
                cable = f"link add port{number} type veth peer name eth0 netns {self._prefix}{host}"
                self._ip("switch", cable, f"link set port{number} master hub up")
                self._ip(host, f"address add {self.address(host)}/24 dev eth0", "link set eth0 up", "link set lo up")
            yield self

    @contextlib.contextmanager
    def parted(self, some, others):
        """Packets between the two sides vanish without a word, as they go to an Ethernet address that nobody has."""
        pairs = [*itertools.product(some, others), *itertools.product(others, some)]
        for host, peer in pairs:
            self._ip(host, f"neighbour replace {self.address(peer)} lladdr {_NOWHERE} dev eth0 nud permanent")
        try:
            yield
        finally:
            for host, peer in pairs:
                self._ip(host, f"neighbour delete {self.address(peer)} dev eth0")

    def _ip(self, host, *commands):
        subprocess.run(
            ["ip", "-n", self._prefix + host, "-batch", "-"], input="\n".join(commands), text=True, check=True
        )
