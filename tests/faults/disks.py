"""Disks that fail under a running server. Each fault must give a clear error or a right answer, and then pass."""

import contextlib
import errno
import itertools
import os
import shutil

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import versions_in
from coldrow.process import ServerProcess
from tests.support.servers import events, eventually

from .caller import patiently
from .mounts import Disk
from .processes import kill
from .rig import MODEL, Rig
from .shim import CHANGE, FAIL, GROWTH, HOLD, LINK, READ, REMOVE, SHORTEN, SYNC, WRITE

PAGE = 4096
# The calls that tell that the work is under way, where they go, and about how many of them it makes.
WORK = {
    "update": (CHANGE, "/state/updates/", 12),
    "compact": (CHANGE | READ, "/bases/", 90),
    "evict": (CHANGE | READ, "/bases/", 90),
    "merge": (CHANGE | READ, "/merge-", 60),
    "snapshot": (CHANGE, "/state/snapshots", 90),
    "export": (CHANGE, "/models/", 70),
    "publish": (CHANGE, "/models/", 40),
    "swap": (READ, "/models/", 40),
}


def assert_clear(rig, errors):
    """No error is one that the server did not expect."""
    assert not [error for error in errors if error.status in ("INTERNAL", "UNKNOWN")]
    assert not [event for event in rig.server.events if "Traceback" in str(event)]


def bad_reads(rig):
    """Of a version's files, and of an overlay's."""
    rig.compact()  # So that no other empties the overlay.
    for part in ("/still.", "/overlays/"):
        for action, words in ((FAIL, "Input/output error"), (SHORTEN, "cut short")):
            for _ in range(20):
                rig.update()
            with (
                rig.shim.doing(action, READ, part, errno.EIO, after=int(rig.random.integers(3))),
                pytest.raises(coldrow.StorageError, match=f"{part}.*{words}"),
            ):
                rig.look_at_all()
            rig.look_at_all()


def stalled_read(rig, timeout=0.2, error=coldrow.DeadlineExceededError, words=None):
    with rig.shim.doing(HOLD, READ, "/still."):
        with pytest.raises(error, match=words):
            rig.look(np.arange(rig.history.rows), timeout=timeout)
        rig.update()
    rig.look_at_all()


def unwritable(rig, fault, words):
    """Lookups go on while all that writes fails."""
    with rig.busy(rig.look, allowed=()), fault:
        errors = []
        for action in (rig.compact, rig.snapshot, lambda: [rig.update() for _ in range(500)]):
            with pytest.raises(coldrow.ColdrowError, match=words) as raised:
                action()
            errors.append(raised.value)
    rig.check_all()
    assert_clear(rig, errors)


def full_disk(rig):
    unwritable(rig, rig.shim.doing(FAIL, GROWTH, rig.state, errno.ENOSPC), "No space left")


def read_only_folder(rig):
    unwritable(rig, rig.shim.doing(FAIL, CHANGE, rig.state, errno.EROFS), "Read-only file system")


def passing_fault(rig, work):
    """One to three calls go wrong, somewhere in the work."""
    _, part, most = WORK[work]
    faults = [(FAIL, READ, errno.EIO), (SHORTEN, READ, 0)]
    if work == "swap":
        patiently(rig.export)
        part = ("/models/", "/overlays/")[rig.random.integers(2)]
    if work != "swap" or part == "/overlays/":
        faults = [*faults * (work not in ("update", "snapshot")), (SHORTEN, WRITE, 0), (FAIL, GROWTH, errno.ENOSPC)]
        faults += [(FAIL, CHANGE, errno.EIO), *[(FAIL, SYNC, errno.EIO)] * (work != "swap")]
    action, calls, error = faults[rig.random.integers(len(faults))]
    after, times = int(rig.random.integers(most)), int(rig.random.integers(1, 4))
    with (
        rig.busy(*dict.fromkeys([rig.update, rig.look, getattr(rig, work)])) as errors,
        rig.shim.doing(action, calls, part, error, after, times) as is_reached,
    ):
        rig.wait(is_reached)
    rig.check_all()
    assert_clear(rig, errors)
    patiently(rig.prune)


@contextlib.contextmanager
def damaged(file, kind, random):
    """In place, so that those who have the file open see it."""
    sound = file.read_bytes()
    data, at = bytearray(sound), int(random.integers(len(sound)))
    if kind == "flipped bit":
        data[at] ^= 1 << random.integers(8)
    elif kind == "truncated":
        del data[at:]
    elif kind == "misplaced page":
        data[at // PAGE * PAGE :] = sound[max(0, at // PAGE - 1) * PAGE :][: len(sound) - at // PAGE * PAGE]
    with file.open("r+b", buffering=0) as opened:
        opened.write(data)
        opened.truncate()
        if kind == "missing":
            file.rename(file.with_name("elsewhere"))
        try:
            yield
        finally:
            os.pwrite(opened.fileno(), sound, 0)
            with contextlib.suppress(FileNotFoundError):
                file.with_name("elsewhere").rename(file)


DAMAGES = ("flipped bit", "truncated", "misplaced page", "missing")


def damage_while_serving(rig, kind, pattern="*.rows"):
    """To a file of rows. Compaction must not give bad rows a good checksum."""
    rig.compact()
    rig.check_all()
    for _ in range(10):
        rig.update()
    # Older ones are about to go, or are kept for a rollback.
    eventually(lambda: len(list(rig.live.glob("overlays/*"))) == 1)
    folders = [max(rig.live.glob("bases/*"), key=_made_at), *rig.live.glob("overlays/*")]
    files = [file for folder in folders for file in sorted(folder.glob(pattern)) if file.stat().st_size > PAGE]
    file, errors = files[rig.random.integers(len(files))].resolve(), []
    with damaged(file, kind, rig.random):
        for action in (rig.look_at_all, rig.compact, rig.look_at_all):
            try:
                action()
            except coldrow.StorageError as error:
                assert file.name in str(error)
                errors.append(error)
    rig.check_all()
    assert_clear(rig, errors)
    return len(errors)


def _made_at(base):
    with contextlib.suppress(FileNotFoundError):
        return (base / "manifest.json").stat().st_mtime_ns
    return 0


def damage_at_rest(rig):
    """To each kind of file in a killed server's state. The next server has every update, or says what is at fault."""
    # A snapshot makes RocksDB flush, so updates that are not folded in lie both in a table file and after it.
    for action in (rig.update, rig.compact, *[rig.update] * 5, rig.snapshot, *[rig.update] * 10):
        action()
    rig.check_all()
    kill(rig.family())
    rig.stop()
    sound, refusals = rig.state.rename(rig.folder / "sound"), []
    patterns = ("log/*.log", "log/*.sst", "log/MANIFEST-*", "log/CURRENT", "bases/*/ssd*.rows", "bases/*/manifest.json")
    for pattern, kind in itertools.product(patterns, DAMAGES):
        shutil.copytree(sound, rig.state)
        with damaged(max(rig.live.glob(pattern)), kind, rig.random):
            try:
                rig.start()
                rig.look_at_all()
            except coldrow.ColdrowError as error:
                assert str(rig.live) in str(error) and "Traceback" not in str(error), error
                refusals.append(error)
            finally:
                rig.stop()
        shutil.rmtree(rig.state)
    sound.rename(rig.state)
    rig.start()
    rig.check_all()
    return {"damaged at rest": len(patterns) * len(DAMAGES), "of those refused": len(refusals)}


def deleted_version(rig):
    """Until a compaction, the server needs the version's folder for the next one."""
    rig.renew()
    rig.update()
    version = rig.model / str(rig.serving())
    hidden = version.rename(rig.folder / "hidden")
    for action in (rig.compact, rig.snapshot):
        with pytest.raises(coldrow.BundleError, match=f"{version} has gone.*Put it back"):
            action()
    rig.update()
    rig.look_at_all()
    hidden.rename(version)
    rig.compact()
    rig.check_all()


def deleted_overlay(rig):
    """As someone might, to make room. Whoever still reads it must not miss an update."""
    rig.update()
    for folder in rig.live.glob("overlays/*"):
        shutil.rmtree(folder)
    with rig.busy(rig.look, allowed=()):
        for _ in range(5):
            patiently(rig.update)
    rig.check_all()


def no_hard_links(rig):
    """As on some network file systems. Nothing may point into a base that the next compaction removes."""
    with rig.shim.doing(FAIL, LINK, rig.state, errno.ENOTSUP):
        rig.update()
        for action in (rig.compact, rig.snapshot, rig.compact):
            action()
        rig.check_all()
        rig.compact()


def failing_restarts(rig, victim, fault):
    """A process that cannot start is tried again at growing intervals, until it can."""

    def pauses():
        return [event["pause_seconds"] for event in rig.server.events[known:] if "pause_seconds" in event]

    known = len(rig.server.events)
    with fault:
        kill([victim])
        eventually(lambda: len(pauses()) >= 2)
    assert 0 < pauses()[0] < pauses()[1]
    rig.wait_for_workers()
    rig.check_all()


def writer_that_cannot_start(rig):
    failing_restarts(rig, rig.spawned()[0], rig.shim.doing(FAIL, REMOVE, "writer.sock", errno.EIO))


def worker_that_cannot_start(rig):
    failing_restarts(rig, rig.spawned()[1][-1], rig.shim.doing(FAIL, READ, rig.model, errno.EIO))


def split_without_a_writer(rig):
    """Both versions answer while no writer can open the log, and both take updates as soon as one can."""

    def look():
        assert {rig.look(split_key=key).version for key in range(12)} == set(shares)

    def refusals():
        return len(events(rig.server, "cannot reopen updates"))

    rig.renew()
    rig.renew()
    shares, known = dict.fromkeys(versions_in(rig.model)[-2:], 50), refusals()
    rig.client.split(MODEL, shares)
    with rig.shim.doing(FAIL, GROWTH, rig.state, errno.ENOSPC):
        kill([rig.spawned()[0]])
        eventually(lambda: look() or refusals() > known, pause=0.1)
        look()
    patiently(rig.update)
    look()
    rig.client.pin(MODEL, max(shares))
    rig.check_all()


def second_server(rig):
    with rig.busy(rig.update, rig.look, allowed=()), pytest.raises(coldrow.UnavailableError, match="Another server"):
        ServerProcess(rig.model, **rig.settings)
    rig.check_all()


def run(folder, seed):
    figures = {"passing faults": 0, "damaged while serving": 0, "errors from those": 0}
    for io in ("pread", "auto"):
        with Rig(folder / io, seed, io=io) as rig:
            for scenario in (bad_reads, stalled_read, full_disk, read_only_folder, deleted_version, no_hard_links):
                scenario(rig)
            deleted_overlay(rig)
            stalled_read(rig, 120, coldrow.StorageError, "the disk has not answered")
            for work in 5 * list(WORK):
                passing_fault(rig, work)
                figures["passing faults"] += 1
            for kind in 3 * DAMAGES:
                figures["errors from those"] += bool(damage_while_serving(rig, kind))
                figures["damaged while serving"] += 1
    with Rig(folder / "workers", seed, workers=2) as rig:
        for scenario in (second_server, writer_that_cannot_start, worker_that_cannot_start, full_disk, deleted_overlay):
            scenario(rig)
        for work in 2 * list(WORK):
            passing_fault(rig, work)
            figures["passing faults"] += 1
    return figures


def run_at_rest(folder, seed):
    with Rig(folder, seed) as rig:
        return damage_at_rest(rig)


def really_full(rig, disk, restart):
    """Something else takes whatever space the server frees."""
    with disk.full() as fill:
        with rig.busy(rig.look, allowed=()), rig.busy(rig.update, rig.compact, rig.snapshot) as errors:
            rig.wait(lambda: fill() or len(errors) > 200)
        assert any("No space left" in str(error) for error in errors)
        assert_clear(rig, errors)
        if restart:
            kill(rig.family())
            rig.stop()
            fill()
            rig.start()
            rig.look_at_all()
    rig.check_all()


def run_on_a_real_disk(folder, seed):
    """The state folder has a disk of its own."""
    with Disk(folder / "state-disk", 256 << 20) as disk, Rig(folder, seed, state=disk.path / "state") as rig:
        rounds = (0, 30, 300, 10, 100, 1000)
        for index, updates in enumerate(rounds):
            for _ in range(updates):
                rig.update()
            really_full(rig, disk, restart=index != 3)

        rig.compact()  # Its base points to files of the version.
        version = rig.serving()
        rig.stop()
        with disk.read_only(), pytest.raises(coldrow.UnavailableError, match="Read-only file system"):
            rig.start()
        shutil.rmtree(rig.state / "snapshots", ignore_errors=True)
        moved = versions_in(rig.model)[-1] + 1
        (rig.model / str(version)).rename(rig.model / str(moved))
        rig.history.sources[moved] = rig.history.sources[version]
        rig.start()
        assert rig.look_at_all().version == moved and not events(rig.server, "version failed to load")
    return {"starts on a full disk": len(rounds) - 1}
