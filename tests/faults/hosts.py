"""Kills among two shards of two replicas, with updates, compactions and a front's lookups going on."""

import contextlib
import sys
import time

import psutil

from coldrow.bundle.folder import ModelFolder
from tests.support.hosts import Sharded, reserved_ports
from tests.support.updates import connect, writer_of

from .caller import Caller, patiently
from .exporter import export
from .processes import kill
from .rig import MODEL, SMALL

LOSSES = ("writer", "server", "disk")


def crash(caller, deployment, place, loss):
    """The shard's other replica stands in, so no lookup may fail."""
    server = deployment.servers[place]
    with connect(server, retries=0) as client, caller.busy(caller.look, allowed=()):

        def compact():
            client.compact(MODEL)

        writer, goal = writer_of(server), caller.counts["update"] + 5
        with caller.busy(caller.update, compact, pause={caller.update: 0.005, compact: 0.5}):
            caller.wait(lambda: caller.counts["update"] >= goal)
            time.sleep(caller.random.uniform(0, 0.5))
            kill([writer] if loss == "writer" else [psutil.Process(server.process.pid), writer])
            if loss != "writer":
                deployment.kill(place, with_disk=loss == "disk")
                deployment.start(place, **SMALL).wait()
        patiently(caller.update)
    # The front alternates between the replicas, so each of them answers for all of its rows.
    for _ in range(4):
        caller.look_at_all()


def run(folder, seed, rounds=2):
    caller = Caller(seed, 1500)
    export(folder / MODEL, caller.history.rows, 1, 0, [])
    caller.history.sources[1] = (1, 0)
    with reserved_ports(4) as ports, contextlib.ExitStack() as stack:
        deployment = Sharded(folder, ports)
        deployment.deliver(ModelFolder.at(folder / MODEL).path_of(1), None, 0, 1)
        stack.callback(deployment.stop)
        for server in [deployment.start(place, **SMALL) for place in (*Sharded.PLACES, "front")]:
            server.wait()
        caller.client = stack.enter_context(connect(deployment.front, retries=0))
        plan = rounds * [(place, loss) for place in Sharded.PLACES for loss in LOSSES]
        for index in caller.random.permutation(len(plan)):
            place, loss = plan[index]
            print("shard {}, replica {}".format(*place), f"loses its {loss}", file=sys.stderr)
            crash(caller, deployment, place, loss)
    return {"kills": len(plan), "updates": caller.history.acknowledged, "rows checked": caller.counts["rows checked"]}
