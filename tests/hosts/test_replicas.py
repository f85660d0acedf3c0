"""Replicas of a whole model, with TLS and tokens on the calls between them."""

import contextlib
import signal

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.admin import AdminClient
from coldrow.clients.updates import update_request
from coldrow.config.settings import Settings
from coldrow.process import ServerProcess
from coldrow.updates.live import LiveModel
from coldrow.updates.state_folder import folder_of
from tests.rpc.test_access import issue
from tests.support.hosts import SETTINGS, addresses, health, reserved_ports
from tests.support.servers import events, eventually
from tests.support.updates import Mirror, export_items, random_rows, writer_of

ROWS = 2000
ACCESS = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "ca.pem", "admin_token_file": "token"}
SMALL = {"update_index_size": "64KiB", "update_log_size": "8KiB"}


def leave_a_history(state, origin, batches):
    """As a lone server would, which has folded its updates in and dropped them from its log."""
    model = LiveModel(folder_of(state, origin.name), Settings(path="m", **SMALL))
    model.open(origin)
    for sequence, batch in enumerate(batches):
        model.commit(origin.manifest.digest(), update_request("", batch, None, "trainer", sequence))
    model.compact(origin)
    model.trim(0)
    assert model.log.state.trimmed == len(batches)
    model.close()


def test_an_empty_disk_starts_from_a_snapshot_and_then_replicas_share_updates(tmp_path):
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    rows = random_rows(random, ROWS)
    mirror = Mirror(ids, rows)
    origin = ModelFolder.at(export_items(tmp_path, rows, table={"sharding": ("row_wise", 2)})).open()
    authority = issue(tmp_path, "ca")
    for name in ("server", "trainer"):
        issue(tmp_path, name, authority)
    (tmp_path / "token").write_text("secret\n")
    tls = coldrow.Tls(*(tmp_path / name for name in ("ca.pem", "trainer.pem", "trainer.key")))

    def batch():
        """In the first shard only, so that the second's file stays the version's own."""
        changed, rows = random.choice(ROWS // 2, 200, replace=False), random_rows(random, 200)
        mirror.update(changed, rows)
        return {"item": (changed, rows)}

    def start(replica, **settings):
        settings |= {name: tmp_path / file for name, file in ACCESS.items()} | {"replicas": addresses(ports)}
        settings |= {"replica": replica, "port": ports[replica], "state_dir": tmp_path / f"state-{replica}"}
        return stack.enter_context(ServerProcess(tmp_path / "models", wait=False, **SETTINGS | SMALL | settings))

    def connect(replica, token="secret"):
        return stack.enter_context(AdminClient(f"127.0.0.1:{ports[replica]}", tls=tls, token=token, retries=0))

    def failed_orders():
        by_status = first.metrics().by("status", "requests_total", method="coldrow.links.v1.Replication/Order")
        return sum(by_status.values()) - by_status["OK"]

    leave_a_history(tmp_path / "state-0", origin, [batch(), batch()])
    with reserved_ports(2) as ports, contextlib.ExitStack() as stack:
        empty = start(1, workers=2, health_port=0).wait("listening")
        probe_port = events(empty, "answering probes")[0]["health_port"]
        assert (health(probe_port), health(probe_port, "grpc.health.v1.Health")) == ("NOT_SERVING", "SERVING")
        with pytest.raises(coldrow.BundleError, match="has an empty disk"):
            connect(1).load("")
        orderer = start(0).wait()
        assert events(empty.wait(), "joined")[0]["snapshot"]
        assert health(probe_port) == "SERVING"
        first, second = clients = connect(0), connect(1)
        mirror.assert_served(second, "item", ids)
        unchanged = origin.path / origin.manifest.tables[0].shards[1].file
        (copy,) = (tmp_path / "state-1").glob(f"updates/*/bases/*/{unchanged.name}")
        assert copy.samefile(unchanged)

        for writer in clients * 6:  # Several compactions.
            writer.update(batch())
            for reader in clients:
                mirror.assert_served(reader, "item", ids)
        with pytest.raises(coldrow.PermissionDeniedError):
            connect(1, token=None).update(deletes={"item": [1]})
        eventually(lambda: all(client.metrics().total("update_log_bytes") <= 16384 for client in clients))
        with pytest.raises(coldrow.InvalidArgumentError, match="have left the log"):
            second.discard_updates("", 2)

        known = failed_orders()
        last, writer = first.update(deletes={"item": []}).update_sequence, writer_of(orderer)
        writer.send_signal(signal.SIGSTOP)
        given_up = second._updates.Update.future(
            update_request("", None, {"item": ids[:9]}, None, None), metadata=second._metadata
        )
        with pytest.raises(coldrow.DeadlineExceededError):
            second.update(deletes={"item": ids[:9]}, timeout=0.5)
        given_up.cancel()
        eventually(lambda: failed_orders() == known + 2)
        writer.send_signal(signal.SIGCONT)
        assert second.update(deletes={"item": []}).update_sequence == last + 1
        assert second.discard_updates("", last) == 1

        empty.stop()
        with pytest.raises(coldrow.UnavailableError, match=r"From replica 1 .* will reach that one"):
            first.update(batch())
        with pytest.raises(coldrow.UnavailableError, match="Nothing was changed"):
            first.update(deletes={"item": [1]})
        mirror.assert_served(first, "item", ids)
