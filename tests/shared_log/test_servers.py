"""Whole servers on a log, and the brokers' TLS and credentials."""

import contextlib
import signal
import ssl

import numpy as np
import pytest

import coldrow
from coldrow.config.log_address import LogAddress
from coldrow.config.settings import gather_settings
from coldrow.process import ServerProcess
from coldrow.updates.shared_log import jetstream
from coldrow.updates.shared_log.messages import SharedLog
from tests.catalog.shop import World
from tests.rpc.test_access import issue
from tests.support.brokers import NATS_SERVER, NO_NATS, NatsServer
from tests.support.hosts import SETTINGS, addresses, reserved_ports, succeeds
from tests.support.servers import events, eventually, singles
from tests.support.updates import DIM, Mirror, connect, export_items, random_rows, serve, writer_of

ROWS = 2000


@pytest.fixture
def guarded(tmp_path):
    """A nats-server that wants TLS, a client certificate and a password."""
    if not NATS_SERVER:
        pytest.skip(NO_NATS)
    issue(tmp_path, "server", issue(tmp_path, "ca"))
    ca, cert, key = (tmp_path / name for name in ("ca.pem", "server.pem", "server.key"))
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(cert, key)
    flags = ["--tlsverify", "--tlscacert", ca, "--tlscert", cert, "--tlskey", key, "--user", "u", "--pass", "a=b"]
    broker = NatsServer(tmp_path, *flags, client={"tls": context, "user": "u", "password": "a=b"})
    with contextlib.closing(broker):
        broker.config = tmp_path / "nats.properties"
        broker.config.write_text(f"tls_ca={ca}\ntls_cert={cert}\ntls_key={key}\nuser=u\npassword=a=b\n")
        yield broker


@pytest.mark.long
def test_a_late_replica_starts_from_a_snapshot_and_both_outlast_the_broker(tmp_path, guarded):
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    mirror = Mirror(ids, rows := random_rows(random, ROWS))
    model, url = export_items(tmp_path, rows).parent, guarded.create("updates", max_msgs=2)

    def batch():
        changed, rows = random.choice(ROWS, 100, replace=False), random_rows(random, 100)
        mirror.update(changed, rows)
        return {"item": (changed, rows)}

    def start(replica):
        place = {"replicas": addresses(ports), "replica": replica, "port": ports[replica]}
        log = {"update_log": url, "update_log_config": guarded.config, "state_dir": tmp_path / f"state-{replica}"}
        server = stack.enter_context(ServerProcess(model, wait=False, **SETTINGS | place | log)).wait("listening")
        stack.callback(lambda: print(*server.events, sep="\n"))  # For a failure's report.
        eventually(lambda: events(server, "ready"))
        return server, stack.enter_context(connect(server, retries=0))

    with reserved_ports(2) as ports, contextlib.ExitStack() as stack:
        _, first = start(0)
        with coldrow.Streamer(f"127.0.0.1:{ports[0]}", publisher="job") as streamer:
            for _ in range(4):
                streamer.send(batch())
        first.compact("")
        assert first.update(batch()).update_sequence == 5
        mirror.assert_served(first, "item", ids)

        late, second = start(1)
        assert events(late, "joined")[0]["snapshot"]
        mirror.assert_served(second, "item", ids)
        assert second.update(deletes={"item": [1]}, publisher="job", sequence=4).duplicate
        for _ in range(2):  # The second stands for a trainer that has restarted.
            with coldrow.Streamer(url, str(model), publisher="job", config=guarded.config) as streamer:
                streamer.send(batch())
                last = streamer.flush()
            for client in (first, second):
                mirror.assert_served(client, "item", ids, min_update_sequence=last)
        with pytest.raises(coldrow.UnavailableError, match=f"up to {last}, and not yet {last + 1}"):
            first.lookup({"item": singles([0])}, min_update_sequence=last + 1)

        guarded.kill()
        eventually(lambda: second.metrics().total("update_lag_seconds") > 3, pause=0.2)
        mirror.assert_served(second, "item", ids)
        guarded.start()
        mirror.assert_served(second, "item", ids, min_update_sequence=first.update(batch()).update_sequence)
        eventually(lambda: second.metrics().total("update_lag_seconds") < 3, pause=0.2)


def test_two_models_share_a_kafka_topic_and_one_takes_items(tmp_path, kafka):
    world, url, rows = World(30), kafka.create("updates"), random_rows(np.random.default_rng(0), 10)
    world.export(tmp_path / "models/shop")
    export_items(tmp_path, rows)
    with (
        serve(tmp_path, update_log=url, update_log_config=kafka.config) as server,
        connect(server, "shop") as shop,
        connect(server, "items") as items,
        coldrow.Publisher(url, tmp_path / "models/shop", config=kafka.config) as direct,
    ):
        assert world.change_anything(shop).update_sequence == 1
        assert items.update({"item": (range(10), -rows)}).update_sequence == 2
        assert world.check(shop, min_update_sequence=world.change_anything(direct)).update_sequence == 3
        Mirror(range(10), -rows).assert_served(items, "item", range(10), min_update_sequence=3)
        assert shop.metrics().total("update_skipped_total") == 0


@pytest.mark.long
def test_a_discard_is_atomic_across_shards_and_needs_every_shard_to_be_able(tmp_path, nats):
    table = {"dtype": "fp32", "sharding": ("row_wise", 2)}
    model, ends = export_items(tmp_path, np.zeros((ROWS, DIM), np.float32), table=table).parent, [0, ROWS - 1]

    def start(**place):
        settings = SETTINGS | place | {"shard_servers": addresses(ports).replace(",", ";"), "update_log": url}
        return stack.enter_context(ServerProcess(model, wait=False, **settings))

    def write(value):
        return front.update({"item": (ends, np.full((2, DIM), value, np.float32))}).update_sequence

    def read(**keywords):
        return front.lookup({"item": singles(ends)}, **keywords)["item"][:, 0].tolist()

    with reserved_ports(2) as ports, contextlib.ExitStack() as stack:
        url = nats.create("updates")
        servers = [
            *(start(shard=n, replica=0, port=ports[n], state_dir=tmp_path / f"state-{n}") for n in (0, 1)),
            start(),
        ]
        first, second, front = (stack.enter_context(connect(server.wait(), retries=0)) for server in servers)
        kept = write(1)
        assert read(min_update_sequence=write(2)) == [2, 2]
        (slow := writer_of(servers[1])).send_signal(signal.SIGSTOP)
        try:
            assert first.discard_updates("items", kept) == 1
            assert read() == [1, 1], "the second shard has yet to hear of it"
        finally:
            slow.send_signal(signal.SIGCONT)
        last = write(3)
        assert read(min_update_sequence=last) == [3, 3]

        # The second shard folds everything in, and drops it from its log.
        servers[1].stop()
        servers[1] = start(shard=1, replica=0, port=ports[1], state_dir=tmp_path / "state-1", update_log_size=1).wait()
        eventually(lambda: succeeds(lambda: second.metrics().total("update_log_bytes") == 0), pause=0.2)
        with pytest.raises(coldrow.InvalidArgumentError, match=f"On .* the updates up to {last} are part of"):
            first.discard_updates("items", kept)


def test_nats_goes_without_tls_only_if_the_config_says_so(tmp_path, nats):
    url, config = nats.create("updates"), tmp_path / "nats.properties"
    config.write_text("tls=false")
    with contextlib.closing(SharedLog(url, config)) as log:
        assert log.bounds().last == 0
    config.write_text("tls=true")
    with contextlib.closing(SharedLog(url, config)) as log, pytest.raises(coldrow.UnavailableError, match="secure"):
        log.bounds()
    for text in ("tls=no", "tls=false\ntls_ca=ca.pem"):
        config.write_text(text)
        with pytest.raises(coldrow.InvalidArgumentError, match="`tls` is true, or false"):
            SharedLog(url, config)


def test_a_broker_that_refuses_the_credentials_is_named_with_the_cause(guarded, kafka):
    guarded.config.write_text(guarded.config.read_text().replace("a=b", "wrong"))
    kafka.config.write_text("security.protocol=sasl_plaintext\nsasl.mechanism=PLAIN\nsasl.username=u\nsasl.password=p")
    for broker, cause in ((guarded, "Authorization Violation"), (kafka, "SASL")):
        log = SharedLog(broker.create("updates"), broker.config)
        with contextlib.closing(log), pytest.raises(coldrow.UnavailableError, match=cause):
            log.bounds()


@pytest.mark.parametrize(
    ("config", "message"),
    [("secret", "Line 1 of .* is not KEY=VALUE"), ("sasl.pasword=secret", "sasl.pasword"), ("acks=0", None)],
)
def test_a_kafka_config_is_checked_and_cannot_weaken_acknowledgements(tmp_path, kafka, config, message):
    kafka.config.write_text(config)
    model = export_items(tmp_path, random_rows(np.random.default_rng(0), 10))
    refused = pytest.raises(coldrow.InvalidArgumentError, match=message) if message else contextlib.nullcontext()
    with refused as raised, coldrow.Publisher(kafka.create("updates"), model, config=kafka.config) as publisher:
        assert publisher.update(deletes={"item": [1]}) == 1  # Without an acknowledgement there would be no offset.
        with pytest.raises(coldrow.InvalidArgumentError, match="out of range"):
            publisher.update(deletes={"item": [10]})
    assert not message or "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "does not exist"),
        ({"subjects": ["updates.>"]}, "needs the subject 'updates'"),
        ({"subjects": ["updates"], "retention": "interest"}, "retention policy 'limits'"),
    ],
)
def test_a_stream_that_is_missing_or_would_lose_updates_is_named_with_the_fix(
    tmp_path, nats, monkeypatch, settings, message
):
    monkeypatch.setattr(jetstream, "APPEND_SECONDS", 0)
    assert not settings or nats.try_to(lambda js: js.add_stream(name="updates", **settings))
    model = export_items(tmp_path, random_rows(np.random.default_rng(0), 10))
    with (
        pytest.raises(coldrow.ColdrowError, match=f"{message}.*nats stream add updates"),
        coldrow.Publisher(f"nats://{nats.servers}/updates", model) as publisher,
    ):
        publisher.update(deletes={"item": [1]})


@pytest.mark.parametrize("url", [" NATS://a:1,b:2/Log ", "nats://a:1, b:2/Log/", "nats://a:1,nats://b:2/Log/?after=0"])
def test_a_url_as_people_type_it(url):
    assert LogAddress.parse(url) == LogAddress("nats", ["a:1", "b:2"], "Log")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"update_log": "nats://a:1/updates.dlrm", "state_dir": "s"}, "not a subject"),
        ({"update_log": "kafka://user:secret@a:1/t", "state_dir": "s"}, "Credentials go in"),
        ({"update_log": "redis://a:1/t", "state_dir": "s"}, "kafka://HOST:PORT/TOPIC"),
        ({"update_log": "nats://a:1/t?message_bytes=10", "state_dir": "s"}, "from 4KiB"),
        ({"update_log": "nats://a:1,b:1/t?after=5"}, "needs a --state-dir"),
        ({"update_log_config": "file"}, "needs --update-log"),
    ],
)
def test_wrong_settings_are_refused(flags, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=message) as raised:
        gather_settings({"path": "models"} | flags, {}, None)
    assert "secret" not in str(raised.value)
