"""TLS, tokens, and who may change things."""

import datetime
import ipaddress
import json
import ssl

import grpc
import pytest
import tritonclient.grpc as triton
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.config.settings import Settings
from coldrow.process import ServerProcess
from coldrow.protos import predictor_pb2, predictor_pb2_grpc
from coldrow.rpc.access import Access, server_credentials
from tests.support import http
from tests.support.servers import command, eventually, export_rows, singles

SPARSE = {"item": singles([1])}


def issue(folder, name, issuer=None):
    """Writes NAME.pem and NAME.key. Without an issuer, it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signing_key = issuer or (subject, key)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        signer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    builder = builder.add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
    if name == "server":
        addresses = [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        builder = builder.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
    pem = serialization.Encoding.PEM
    (folder / f"{name}.pem").write_bytes(builder.sign(signing_key, hashes.SHA256()).public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return subject, key


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    authority = issue(folder, "ca")
    for name in ("server", "reader", "deployer"):
        issue(folder, name, authority)
    issue(folder, "stranger", issue(folder, "other-ca"))
    (folder / "admin").write_text("admin-secret\n")
    (folder / "read").write_text("read-secret\nsecond-secret\n")
    for seed in (1, 2):
        export_rows(folder / "items", item=seed)
    return folder


def serve(files, **settings):
    tls = {"tls_cert": files / "server.pem", "tls_key": files / "server.key"}
    return ServerProcess(files / "items", cache_size="1MiB", http_port=0, **tls, **settings)


@pytest.fixture(scope="module")
def with_tokens(files):
    with serve(files, admin_token_file=files / "admin", read_token_file=files / "read") as server:
        yield server


@pytest.fixture(scope="module")
def with_certificates(files):
    with serve(files, tls_client_ca=files / "ca.pem", admin_clients="deployer") as server:
        yield server


def connect(server, files, token=None, name=None, ca="ca"):
    identity = (files / f"{name}.pem", files / f"{name}.key") if name else ()
    tls = coldrow.Tls(files / f"{ca}.pem", *identity) if ca else False
    return AdminClient(server.target, token=token, tls=tls, retries=0)


def outcomes(client):
    """The statuses of the calls that read, and of those that change things."""

    def status(call, *arguments):
        try:
            call(*arguments)
        except coldrow.ColdrowError as error:
            return error.status
        return "OK"

    with client:
        reads = [(client.lookup, SPARSE), (client.metadata,), (client.models,), (client.metrics,)]
        changes = [(client.roll_back, ""), (client.unload, ""), (client.load, ""), (client.pin, "", None)]
        return tuple(" ".join({status(*call) for call in calls}) for calls in (reads, changes))


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        (None, ("UNAUTHENTICATED", "UNAUTHENTICATED")),
        ("admin-secre", ("UNAUTHENTICATED", "UNAUTHENTICATED")),
        ("second-secret", ("OK", "PERMISSION_DENIED")),
        ("admin-secret", ("OK", "OK")),
    ],
)
def test_tokens(with_tokens, files, token, expected):
    assert outcomes(connect(with_tokens, files, token)) == expected
    assert "secre" not in str(with_tokens.events)


@pytest.mark.parametrize("ca", [None, "other-ca"])
def test_tls_refuses_plain_text_and_is_checked_by_the_client(with_tokens, files, ca):
    assert outcomes(connect(with_tokens, files, "admin-secret", ca=ca)) == ("UNAVAILABLE", "UNAVAILABLE")


def test_the_other_protocols_need_the_token_too_but_probes_do_not(with_tokens, files):
    with triton.InferenceServerClient(with_tokens.target, ssl=True, root_certificates=str(files / "ca.pem")) as client:
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            client.unload_model("items", headers={"authorization": "Bearer read-secret"})
        for call in (lambda: client.infer("items", []), lambda: client.get_model_metadata("items")):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        assert client.get_model_metadata("items", headers={"authorization": "Bearer read-secret"}).name == "items"
    credentials = grpc.ssl_channel_credentials((files / "ca.pem").read_bytes())
    with grpc.secure_channel(with_tokens.target, credentials) as channel:
        # Other tests unload the model for a moment, and health follows a little later.
        check, serving = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckResponse.SERVING
        assert eventually(lambda: check(health_pb2.HealthCheckRequest()).status == serving)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            predictor_pb2_grpc.PredictorStub(channel).Predict(predictor_pb2.PredictionRequest())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, ("UNAVAILABLE", "UNAVAILABLE")),
        ("stranger", ("UNAVAILABLE", "UNAVAILABLE")),
        ("reader", ("OK", "PERMISSION_DENIED")),
        ("deployer", ("OK", "OK")),
    ],
)
def test_mutual_tls(with_certificates, files, name, expected):
    assert outcomes(connect(with_certificates, files, name=name)) == expected


def http_statuses(server, files, token=None, name=None):
    """Of a probe, a lookup, the statistics and a load."""
    context = ssl.create_default_context(cafile=files / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if name:
        context.load_cert_chain(files / f"{name}.pem", files / f"{name}.key")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    calls = {
        "/v2/health/live": None,
        "/models/items/lookup": {"sparse": {"item": [1] * 20_000}},
        "/v2/models/stats": None,
        "/v2/repository/models/items/load": {},
    }
    return [http.call(server, path, body, headers, context)[0] for path, body in calls.items()]


def test_the_http_port_has_the_same_rules(with_tokens, with_certificates, files):
    assert http_statuses(with_tokens, files, "admin-secr\xe9t") == [200, 401, 401, 401]
    assert http_statuses(with_tokens, files, "read-secret") == [200, 200, 200, 403]
    assert http_statuses(with_tokens, files, "admin-secret") == [200] * 4
    assert http_statuses(with_certificates, files, name="reader") == [200, 200, 200, 403]
    assert http_statuses(with_certificates, files, name="deployer") == [200] * 4
    for name in (None, "stranger"):
        with pytest.raises(OSError):
            http_statuses(with_certificates, files, name=name)
    with pytest.raises(OSError):
        http.call(with_tokens, "/v2/health/live")


def test_the_command_line_sends_credentials(with_tokens, with_certificates, files):
    load = ["models", "load", "--tls-ca", files / "ca.pem", "--target"]
    assert "valid admin token" in command(*load, with_tokens.target).stderr
    assert command(*load, with_tokens.target, "--token-file", files / "admin").returncode == 0
    assert command(*load, with_tokens.target, COLDROW_TOKEN="admin-secret").returncode == 0
    identity = ["--tls-cert", files / "deployer.pem", "--tls-key", files / "deployer.key"]
    assert command(*load, with_certificates.target, *identity).returncode == 0


@pytest.mark.parametrize("over_http", [False, True])
def test_a_load_test_sends_credentials(with_tokens, files, over_http):
    load = ["--concurrency=1", "--duration=0.3", "--warm-up=0", "--json", files / "load.json"]
    load += ["--http-port", with_tokens.http_port] if over_http else []
    access = ["--target", with_tokens.target, "--tls-ca", files / "ca.pem", "--token-file", files / "read"]
    assert command("loadtest", *load, *access).returncode == 0
    text = (files / "load.json").read_text()
    (step,) = json.loads(text)["steps"]
    assert step["succeeded"] and not step["errors"] and step["server"]["hit_rate"] is not None
    assert "secret" not in text


class Caller:
    """The parts of a call's context that `Access` reads."""

    def __init__(self, token=""):
        self._token = token

    def invocation_metadata(self):
        return [("authorization", f"bearer {self._token}")]

    def auth_context(self):
        return {"x509_common_name": [b"reader"]}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "[::1]"])
def test_on_loopback_anyone_may_change_things_until_there_are_tokens(files, host):
    Access(Settings(path=files, host=host)).check_change(Caller())
    with pytest.raises(coldrow.UnauthenticatedError):
        Access(Settings(path=files, host=host, admin_token_file=files / "admin")).check_change(Caller())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_beyond_loopback_changes_need_credentials(files, host):
    unguarded = Access(Settings(path=files, host=host))
    unguarded.check_read(Caller())
    with pytest.raises(coldrow.PermissionDeniedError, match="--admin-token-file"):
        unguarded.check_change(Caller("admin-secret"))
    Access(Settings(path=files, host=host, admin_token_file=files / "admin")).check_change(Caller("admin-secret"))


def test_any_client_certificate_may_change_things_only_where_there_are_no_tokens(files):
    tls = {"tls_cert": files / "server.pem", "tls_key": files / "server.key", "tls_client_ca": files / "ca.pem"}
    Access(Settings(path=files, **tls)).check_change(Caller())
    for tokens in ({"admin_token_file": files / "admin"}, {"read_token_file": files / "read"}):
        with pytest.raises(coldrow.PermissionDeniedError):
            Access(Settings(path=files, **tls, **tokens)).check_change(Caller())


@pytest.mark.parametrize(("key", "message"), [("reader.key", "unencrypted key of"), ("none.key", "cannot be read")])
def test_unusable_tls_files_are_named(files, key, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=f"{key}.*{message}"):
        server_credentials(Settings(path=files, tls_cert=files / "server.pem", tls_key=files / key))
