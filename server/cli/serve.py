"""`coldrow serve`. Its flags are made from the settings, so the two cannot drift apart."""

import errno
import inspect
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..config.settings import Settings, gather_settings, unknown_variables
from ..errors import InvalidArgumentError
from ..system.imports import lasting_objects
from ..system.limits import raise_file_limit
from ..system.logs import configure_logging
from ..system.signals import exit_at_once_on_sigterm

log = logging.getLogger(__name__)

_REPEATABLE = {"pin": ",", "admin_clients": ",", "replicas": ",", "shard_servers": ";"}


def command(config: Path | None, **flags: Any) -> None:
    """Serve a model, or a folder of models, over gRPC, and with --http-port over HTTP too.

    Each flag is also a COLDROW_* variable and a key of the config file: --cache-size, COLDROW_CACHE_SIZE, cache_size.
    """
    flags |= {name: mark.join(flags[name]) if flags[name] else None for name, mark in _REPEATABLE.items()}
    doubts: list[str] = []
    settings = gather_settings(flags, os.environ, config, doubts.append)
    configure_logging(settings.log_format, settings.log_level)
    exit_at_once_on_sigterm()
    raise_file_limit()
    for doubt in doubts:
        log.warning("a size has no unit", extra={"error": doubt})
    for warning in unknown_variables(os.environ):
        log.warning("unknown variable", extra={"error": warning})

    if settings.state_dir and settings.is_front:
        settings = settings.model_copy(update={"state_dir": _fronts_folder(settings.state_dir)})
    elif settings.state_dir:
        _check_state_dir(settings.state_dir)
    from ..serve.probes import health_port

    with health_port(settings) as report_ready:
        _serve(settings, report_ready)


def _serve(settings: Settings, report_ready: Callable[[bool], None]) -> None:
    with lasting_objects():
        from ..planner.serving import provide
        from ..updates.writer.client import running_writer

    settings, provision = provide(settings)
    with running_writer(settings) as writer:
        if settings.workers > 1:
            from ..serve.supervisor import supervise

            supervise(settings, writer, provision, report_ready)
        else:
            with lasting_objects():
                from ..serve.server import Server

            Server(settings, writer, provision).run(report_ready)


def _fronts_folder(state_dir: Path) -> Path | None:
    """A front may be given the shard servers' settings, and so a folder that one of them uses, or that it lacks."""
    try:
        _check_state_dir(folder := state_dir / "front")
    except InvalidArgumentError as error:
        log.warning("the front keeps no pins or splits", extra={"error": str(error)})
        return None
    return folder


def _check_state_dir(folder: Path) -> None:
    """Checks the state folder before any model is loaded."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and folder.is_dir():
            return  # The writer has a reserve for this.
        raise InvalidArgumentError(
            f"The state folder {folder} cannot be written: {error.strerror}. Give --state-dir a writable folder."
        ) from None


def _parameters() -> list[inspect.Parameter]:
    config = typer.Option(envvar="COLDROW_CONFIG", help="A YAML, JSON or TOML file of settings.")
    annotations: dict[str, Any] = {"config": Annotated[Path | None, config]}
    for name, field in Settings.model_fields.items():
        if name == "path":
            kind = typer.Argument(help=field.description, show_default=False)
        else:
            default = False if field.default in (None, "") else str(field.default)
            kind = typer.Option(f"--{name.replace('_', '-')}", help=field.description, show_default=default, metavar="")
        annotations[name] = Annotated[list[str] | None if name in _REPEATABLE else str | None, kind]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return [inspect.Parameter(name, keyword, default=None, annotation=a) for name, a in annotations.items()]


command.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
command.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters()}


def register(app: typer.Typer) -> None:
    app.command("serve")(command)
