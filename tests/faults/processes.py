"""The processes of a server that a check has started."""

import contextlib

import psutil

from tests.support.servers import eventually

from .caller import patiently


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return True

    eventually(lambda: all(map(has_ended, processes)))


def family_of(server):
    if server.process.poll() is not None:
        return []
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


def spawned_by(server):
    """The writer, and the workers if there are several."""
    commands = {child: " ".join(child.cmdline()) for child in family_of(server)[1:]}
    writer = next(child for child, command in commands.items() if "coldrow.updates.writer" in command)
    return writer, [child for child, command in commands.items() if "spawn_main" in command]


def wait_for_workers(client, count):
    eventually(lambda: len(patiently(client.metrics).by("worker", "queue_depth")) == count, pause=0.2)
