"""A shard server that has been started without its state."""

import pytest

import coldrow
from coldrow.process import ServerProcess
from tests.support.hosts import SETTINGS, addresses, reserved_ports
from tests.support.servers import events, eventually, export_rows, singles


def test_a_front_takes_no_rows_from_a_server_that_lacks_the_updates(tmp_path):
    export_rows(tmp_path / "m", a=1, b=2)
    with reserved_ports(2) as ports:
        listing = addresses(ports).replace(",", ";")

        def start(**overrides):
            return ServerProcess(tmp_path / "m", shard_servers=listing, wait=False, **SETTINGS | overrides)

        def shard(number, state):
            return start(shard=number, replica=0, port=ports[number], state_dir=state)

        with shard(0, tmp_path / "0"), start() as front:
            with shard(1, tmp_path / "1"):
                front.wait()
            with shard(1, None) as bare, coldrow.Client(front.target) as client:
                eventually(lambda: events(bare, "ready"))
                with pytest.raises(coldrow.UnavailableError, match="has no --state-dir"):
                    client.lookup(dict.fromkeys("ab", singles([1])))
