"""Lookups, updates, eviction, snapshots and swaps at once, on a cache of a few dozen rows."""

import time
from collections import Counter

import coldrow

from .rig import Rig, kill


def mix(rig, swaps, seconds=0):
    """No call may fail."""

    def evict():
        rig.client.compact("items", evict=True)

    def look_again():
        rig.look()

    def change_versions():
        rig.snapshot()
        rig.renew()
        rig.swap()

    end, goal = time.monotonic() + seconds, rig.counts["change_versions"] + swaps
    with rig.busy(rig.update, rig.look, look_again, evict, change_versions, allowed=()):
        while time.monotonic() < end:
            rig.wait(lambda: time.sleep(0.1) or True)
        rig.wait(lambda: rig.counts["change_versions"] >= goal and rig.counts["evict"])
    rig.check_all()


def kill_a_worker(rig, index):
    """The other one goes on with lookups and updates while its replacement is held back."""
    _, workers = rig.spawned()
    supervisor = rig.family()[0]
    with rig.busy(rig.update, rig.look) as errors:
        supervisor.suspend()
        try:
            kill([workers[index]])
            goal = rig.counts + Counter(update=20, look=20)
            rig.wait(lambda: all(rig.counts[name] >= goal[name] for name in ("update", "look")))
        finally:
            supervisor.resume()
    assert all(isinstance(error, coldrow.UnavailableError) for error in errors)
    rig.wait_for_workers()
    rig.check_all()


def run(folder, seed):
    counts = Counter()
    for workers in (1, 2):
        with Rig(folder / str(workers), seed, workers=workers, cache_size="8KiB") as rig:
            mix(rig, 10, seconds=60)
            for index in (0, 1, 0, 0) * (workers - 1):
                kill_a_worker(rig, index)
                mix(rig, 2)
                counts["workers killed"] += 1
            counts += rig.counts
    return dict(counts)
