"""The order of write, fsync and rename, from a log of the real calls.

It assumes only what POSIX promises: a file's bytes last once the file is synced, and a name once its folder is.
"""

import re
from pathlib import Path

from tests.support.servers import events, eventually

from .exporter import export, restore
from .shim import CHANGE, TRACE

# Nothing reads these after a restart, or needs them to be whole.
_PASSING = re.compile(r"/overlays|/\.piles|\(deleted\)|/(LOCK|LOG[^/]*|rocksdict-config\.json|acknowledged|reserve)$")


def assert_durable(rig, action):
    """All that it writes is synced before it is published by a rename or in the log, and by the time it returns."""
    rig.shim.trace.write_text("")
    with rig.shim.doing(TRACE, CHANGE, rig.folder):
        action()
    unsynced, syncs = set(), 0  # Pairs of what to sync, and for whose sake.
    for line in rig.shim.trace.read_text().splitlines():
        verb, path, other = line.split("\t")
        file = Path(path)
        if _PASSING.search(path):
            continue
        if verb == "WRITE":
            if file.parent == rig.live / "log" and file.suffix == ".log":
                _assert_none(_of_bases(unsynced), rig.live / "bases", "the log was written")
            unsynced.add((file, file))
        elif verb == "NAME":
            unsynced.add((file.parent, file))
            if file.parent.name == "merge-results":
                assert not [what for what, why in unsynced if what == why and why.name == file.name], "linked too soon"
        elif verb == "SYNC":
            unsynced, syncs = {pair for pair in unsynced if pair[0] != file}, syncs + 1
        elif verb == "REMOVE":
            unsynced = {pair for pair in unsynced if not pair[1].is_relative_to(file)}
        elif verb == "RENAME":
            unsynced.discard((file.parent, file))
            if "/." not in other.removeprefix(str(rig.folder)):  # Hidden folders are drafts.
                _assert_none(unsynced, file, f"it was renamed to {other}")
            unsynced = {tuple(Path(str(each).replace(path, other)) for each in pair) for pair in unsynced}
            if Path(other).parent == rig.model:
                _assert_none(unsynced, rig.folder / "disk", "its version was published")
            unsynced.add((Path(other).parent, Path(other)))
    assert syncs
    _assert_none(_of_bases(unsynced), rig.folder, "the call returned")


def _of_bases(unsynced):
    """Leaves out the folders of merges, which go on meanwhile. Their files matter once a base links to them."""
    return {(what, why) for what, why in unsynced if "/bases/merge-" not in str(why)}


def _assert_none(unsynced, under, when):
    found = [f"{what} (for {why.name})" for what, why in unsynced if why.is_relative_to(under)]
    assert not found, f"not synced when {when}: {found}"


def check_order(rig):
    def export_afar():
        rig.exporter.run(export, rig.folder / "a/new/place/items", 10, 1, 0, [rig.folder / "a/new/disk"])

    def merge():
        known = len(events(rig.server, "merged"))
        eventually(lambda: rig.update() or rig.merge() or len(events(rig.server, "merged")) > known)
        eventually(lambda: not any(rig.live.glob("bases/merge-*")))
        rig.compact()

    def restore_afar():
        rig.exporter.run(
            restore, rig.snapshot(), rig.folder / "restored/models/items", rig.folder / "restored/nested/state"
        )

    for action in (rig.update, rig.compact, rig.update, rig.evict, merge, rig.snapshot, rig.snapshot, restore_afar):
        assert_durable(rig, action)
    for action in (rig.export, rig.export, rig.publish, export_afar):
        assert_durable(rig, action)
