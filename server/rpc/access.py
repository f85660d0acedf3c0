"""Who may read, and who may change things."""

import hmac
import ssl
from pathlib import Path

import grpc

from ..config.settings import Settings, is_loopback, read_text, read_tokens
from ..errors import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin_tokens = _read_tokens(settings.admin_token_file)
        self._read_tokens = _read_tokens(settings.read_token_file)
        self._admin_clients = {name.encode() for name in settings.admin_clients}
        self._has_client_certificates = settings.tls_client_ca is not None
        guarded = self._admin_tokens or self._read_tokens or self._has_client_certificates
        self._anyone_may_change = is_loopback(settings.host) and not guarded

    def check_read(self, context: grpc.ServicerContext) -> None:
        # A client certificate is checked in the handshake, before any call.
        if self._read_tokens and not _matches(_token_of(context), self._read_tokens + self._admin_tokens):
            raise UnauthenticatedError("This server needs a valid token: send `authorization: Bearer TOKEN`.")

    def check_change(self, context: grpc.ServicerContext) -> None:
        token = _token_of(context)
        if self._anyone_may_change or _matches(token, self._admin_tokens):
            return
        if self._has_client_certificates:
            identity = context.auth_context()
            names = {
                *identity.get("x509_common_name", ()),
                *identity.get("x509_subject_alternative_name", ()),
            }
            # Once there are tokens or a list of clients, other certificates only open the connection.
            if names & self._admin_clients or not (self._admin_clients or self._admin_tokens or self._read_tokens):
                return
        if not (self._admin_tokens or self._has_client_certificates):
            raise PermissionDeniedError(
                "This server takes no changes, because it cannot tell who asks. "
                "Start it with --admin-token-file or --tls-client-ca."
            )
        if self._has_client_certificates or _matches(token, self._read_tokens):
            raise PermissionDeniedError("These credentials may read, but not change anything. Use an admin's.")
        raise UnauthenticatedError("This call needs a valid admin token: send `authorization: Bearer TOKEN`.")


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    key, cert = (
        read_text(settings.tls_key, "The TLS key"),
        read_text(settings.tls_cert, "The TLS certificate"),
    )
    authority = read_text(settings.tls_client_ca, "The client authority") if settings.tls_client_ca else None
    tls_context(settings)  # Of unusable files, gRPC would only say that it cannot bind the port.
    return grpc.ssl_server_credentials(
        [(key.encode(), cert.encode())], authority.encode() if authority else None, authority is not None
    )


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """The same certificates, for the HTTP port."""
    if not (settings.tls_cert and settings.tls_key):
        return None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise InvalidArgumentError(
            f"The TLS files are not usable ({error.reason or error}). Each must be PEM, and "
            f"{settings.tls_key} must be the unencrypted key of {settings.tls_cert}."
        ) from None
    return context


def _read_tokens(path: Path | None) -> list[bytes]:
    return [token.encode() for token in read_tokens(path)] if path else []


def header(context: grpc.ServicerContext, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() if key == name), "")


def _token_of(context: grpc.ServicerContext) -> bytes:
    scheme, _, token = header(context, "authorization").partition(" ")
    return token.strip().encode() if scheme.lower() == "bearer" else b""


def _matches(token: bytes, known: list[bytes]) -> bool:
    return any(hmac.compare_digest(token, other) for other in known)
