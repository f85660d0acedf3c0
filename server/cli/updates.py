"""`coldrow updates` and `coldrow snapshot`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..protos import coldrow_v1_pb2 as pb
from ..reports.terminal import show, show_table
from ..system.imports import lasting_objects
from .models import ModelName, discard_updates
from .remote import Remote, remote_command

updates = typer.Typer(no_args_is_help=True, help="Compact, evict from or discard a running server's live updates.")
snapshot = typer.Typer(no_args_is_help=True, help="Take, publish, restore and clear snapshots of live models.")
SnapshotPath = Annotated[Path, typer.Argument(metavar="SNAPSHOT", help="A snapshot's folder.")]
ModelPath = Annotated[Path, typer.Argument(help="The model's folder, which gets a new version.")]


@updates.command()
@remote_command
def compact(remote: Remote, model: ModelName = "") -> None:
    """Fold the updates into the tables' files now."""
    with remote.admin(timeout=None) as client:
        client.compact(model)
    show("Compacted.")


@updates.command()
@remote_command
def evict(remote: Remote, model: ModelName = "") -> None:
    """Run one pass of each virtual table's eviction policy now."""
    with remote.admin(timeout=None) as client:
        show_table(["Table", ">Rows evicted"], sorted(client.compact(model, evict=True).items()))


@updates.command()
@remote_command
def discard(
    remote: Remote,
    after: Annotated[int, typer.Option(min=0, max=2**62, help="The sequence of the last update to keep.")],
    model: ModelName = "",
) -> None:
    """Undo the updates after a given one, for good."""
    discard_updates(remote, model, after)


@snapshot.command()
@remote_command
def create(
    remote: Remote, model: ModelName = "", name: Annotated[str, typer.Option(help="The time, by default.")] = ""
) -> None:
    """Take a snapshot in the server's state folder, and print its path."""
    with remote.admin(timeout=None) as client:
        print(client.create_snapshot(model, name).path)


@snapshot.command("list")
@remote_command
def list_snapshots(remote: Remote) -> None:
    """Show a running server's snapshots."""
    with remote.admin() as client:
        _show(client.snapshots())


@snapshot.command()
@remote_command
def clear(
    remote: Remote,
    name: Annotated[str, typer.Argument(help="The snapshot's name.")],
    table: Annotated[list[str] | None, typer.Option(help="Let go of this table only. It may be repeated.")] = None,
) -> None:
    """Let go of a snapshot's tables. Its folder goes with the last one."""
    with remote.admin(timeout=None) as client:
        _show(client.clear_snapshot(name, table or []))


@snapshot.command()
def stage(path: SnapshotPath) -> None:
    """Print a snapshot's metadata as JSON, without reading a row."""
    from ..updates.snapshots.snapshot import open_snapshot

    print(json.dumps(open_snapshot(path).metadata(), indent=1))


@snapshot.command()
def publish(path: SnapshotPath, model: ModelPath) -> None:
    """Write a snapshot as a version that contains its updates."""
    with lasting_objects():
        from ..export import from_snapshot
        from ..updates.snapshots.snapshot import open_snapshot

    print(from_snapshot.publish(open_snapshot(path), model))


@snapshot.command()
def restore(
    path: SnapshotPath,
    model: ModelPath,
    state_dir: Annotated[Path, typer.Option(help="The new server's state folder.")],
) -> None:
    """Set a server up to go on from a snapshot, with its update log and its publishers."""
    with lasting_objects():
        from ..export import from_snapshot
        from ..updates.snapshots.snapshot import open_snapshot

    print(from_snapshot.restore(open_snapshot(path), model, state_dir.expanduser()))


def _show(snapshots: list[pb.SnapshotInfo]) -> None:
    rows = [(s.name, s.model, s.version, s.update_sequence, s.created, len(s.tables), s.path) for s in snapshots]
    show_table(["Snapshot", "Model", ">Version", ">Sequence", "Taken", ">Tables held", "Path"], rows)


def register(app: typer.Typer) -> None:
    app.add_typer(updates, name="updates")
    app.add_typer(snapshot, name="snapshot")
