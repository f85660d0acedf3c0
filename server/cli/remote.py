"""The flags of every command that talks to a server."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..clients.admin import AdminClient
from ..config.settings import read_tokens
from ..errors import InvalidArgumentError
from ..wire.channels import Tls

_PANEL = "Connection"


def _option(description: str, **more: Any) -> Any:
    return typer.Option(help=description, rich_help_panel=_PANEL, **more)


@dataclass(frozen=True)
class Remote:
    target: Annotated[str, _option("The server's HOST:PORT.", envvar="COLDROW_TARGET")] = "127.0.0.1:50051"
    token_file: Annotated[Path | None, _option("A file with the token. Or set COLDROW_TOKEN.")] = None
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS.", rich_help_panel=_PANEL)] = False
    tls_ca: Annotated[Path | None, _option("The authority of the server's certificate. Implies --tls.")] = None
    tls_cert: Annotated[Path | None, _option("This client's certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, _option("Its private key.")] = None

    def keywords(self) -> dict[str, Any]:
        """Returns the connection keywords of `Client` and its subclasses."""
        if not self.target.strip():
            raise InvalidArgumentError("--target is empty. Give the server's HOST:PORT.")
        token = read_tokens(self.token_file)[0] if self.token_file else os.environ.get("COLDROW_TOKEN")
        secure = self.tls or self.tls_ca or self.tls_cert or self.tls_key
        tls = Tls(self.tls_ca, self.tls_cert, self.tls_key) if secure else False
        return {"target": self.target, "token": token, "tls": tls}

    def admin(self, timeout: float | None = 30) -> AdminClient:
        return AdminClient(**self.keywords(), timeout=timeout, retries=0)


def remote_command(function: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a `Remote`, by that class's flags."""
    declared = list(inspect.signature(function).parameters.values())[1:]
    added = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(Remote).parameters.values()]

    @functools.wraps(function)
    def command(**values: Any) -> None:
        function(Remote(**{parameter.name: values.pop(parameter.name) for parameter in added}), **values)

    command.__signature__ = inspect.Signature([*declared, *added])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*declared, *added)}
    return command
