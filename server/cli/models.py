"""`coldrow models`: list, load, unload, pin and roll back the models of a running server."""

from collections.abc import Callable
from typing import Annotated

import typer

from ..clients.admin import AdminClient
from ..protos import coldrow_v1_pb2 as pb
from ..reports.terminal import show, show_table
from .remote import Remote, remote_command

commands = typer.Typer(no_args_is_help=True, help="List and change the models of a running server.")
ModelName = Annotated[str, typer.Argument(help="The model. It may be left out when the server has one.")]


@commands.command("list")
@remote_command
def list_models(remote: Remote) -> None:
    """Show each model's versions."""
    with remote.admin() as client:
        show_models(client.models())


@commands.command()
@remote_command
def load(remote: Remote, model: ModelName = "") -> None:
    """Look for a new model or version now, try failed ones again, or undo an unload."""
    _change(remote, lambda client: client.load(model))


@commands.command()
@remote_command
def unload(remote: Remote, model: ModelName = "") -> None:
    """Stop serving a model, and free its memory."""
    _change(remote, lambda client: client.unload(model))


@commands.command()
@remote_command
def pin(
    remote: Remote,
    model: str,
    version: Annotated[int, typer.Argument(min=1, max=2**62)],
    keep: Annotated[bool, typer.Option("--keep", help="Keep the pin in the state folder, for restarts.")] = False,
) -> None:
    """Serve one version, whatever newer ones appear."""
    _change(remote, lambda client: client.pin(model, version, keep))


@commands.command()
@remote_command
def unpin(remote: Remote, model: ModelName = "") -> None:
    """Follow the newest version again."""
    _change(remote, lambda client: client.pin(model, None))


@commands.command()
@remote_command
def rollback(
    remote: Remote,
    model: ModelName = "",
    discard_after: Annotated[
        int | None,
        typer.Option(min=0, max=2**62, help="Then undo the live updates after this one. They stay otherwise."),
    ] = None,
) -> None:
    """Pin the version before the one that is serving."""
    _change(remote, lambda client: client.roll_back(model))
    if discard_after is not None:
        discard_updates(remote, model, discard_after)


def discard_updates(remote: Remote, model: str, after: int) -> None:
    with remote.admin(timeout=None) as client:
        count = client.discard_updates(model, after)
    if count is None:
        show(f"No update after {after} is left.")
    elif count:
        show(f"Discarded {count:,} {'update' if count == 1 else 'updates'} after {after}.")
    else:
        show(f"There was no update after {after}, so nothing was discarded.")


def _change(remote: Remote, change: Callable[[AdminClient], pb.ModelStatus]) -> None:
    # Checking and warming a large version takes minutes, so there is no deadline.
    with remote.admin(timeout=None) as client:
        show_models([status := change(client)])
    if status.pinned_version and not status.pin_is_kept:
        name, version = status.name, status.pinned_version
        show(
            f"A restart forgets this pin. To keep it, serve with --pin {name}={version}, or with a state folder run "
            f"`coldrow models pin {name} {version} --keep`."
        )


def show_models(models: list[pb.ModelStatus]) -> None:
    rows = []
    for model in models:
        follows = f"pinned to {model.pinned_version}" if model.pinned_version else "follows the newest"
        follows += ", kept" if model.pin_is_kept else ""
        versions = (", ".join(map(str, found)) or "-" for found in (model.loaded_versions, model.versions_on_disk))
        rows.append(
            (
                model.name,
                str(model.serving_version or "-"),
                "unloaded" if model.unloaded else follows,
                *versions,
            )
        )
    show_table(["Model", ">Serving", "State", "Loaded", "On disk"], rows)
    for model in models:
        for version in model.rolled_back_versions:
            show(f"{model.name} version {version} was rolled back, and a restart does not bring it back.")
        for version, reason in sorted(model.failed_versions.items()):
            show(f"{model.name} version {version} failed: {reason}")


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="models")
