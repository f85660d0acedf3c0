"""`coldrow sync`."""

import logging
import os
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from ..config.settings import gather_settings
from ..errors import ColdrowError, InvalidArgumentError
from ..sizes import parse_size
from ..system.logs import configure_logging

log = logging.getLogger(__name__)


def sync(
    source: Annotated[str, typer.Argument(help="A model's folder or a folder of models: a path, or a URL as s3://...")],
    destination: Annotated[Path, typer.Argument(help="The folder that becomes its copy.")],
    model: Annotated[list[str] | None, typer.Option(help="Only this model of the folder. May be repeated.")] = None,
    pin: Annotated[list[str] | None, typer.Option(help="Also have this version: MODEL=VERSION, as for serve.")] = None,
    keep: Annotated[int, typer.Option(min=1, help="How many of the newest versions to have.")] = 2,
    shards: Annotated[int, typer.Option(min=0, help="How many shards the model is divided into.")] = 0,
    shard: Annotated[int | None, typer.Option(min=0, help="Only the files of this shard, from 0.")] = None,
    front: Annotated[bool, typer.Option("--front", help="Only the files of a front.")] = False,
    startup: Annotated[
        bool, typer.Option("--startup", help="Fetch only the version to serve. If that fails, a local one will do.")
    ] = False,
    watch: Annotated[float, typer.Option(min=0, max=1e6, help="Go on, and look again after this many seconds.")] = 0,
    streams: Annotated[int, typer.Option(min=1, max=256, help="Reads in flight, of 8 MiB each.")] = 8,
    rate: Annotated[str, typer.Option(help="The most bytes a second, as in 200MiB. 0 is no limit.")] = "0",
) -> None:
    """Copy a model's versions from a volume or object storage to this host, and remove old ones."""
    if (
        (front and shard is not None)
        or (shard is not None and shard >= shards)
        or (shards and shard is None and not front)
    ):
        raise InvalidArgumentError("For part of a model, give either --front, or --shards N and a --shard below N.")
    if (startup and watch) or not watch >= 0:
        raise InvalidArgumentError("--watch takes seconds, and does not go with --startup.")
    if not source:
        raise InvalidArgumentError("The source is empty. Give a folder or a URL.")
    destination = Path(os.path.abspath(os.path.expanduser(destination)))
    pins = gather_settings({"path": destination, "pin": ",".join(pin or [])}, {}, None).pin
    configure_logging("auto", "info")

    def stop(number: int, _: object) -> None:
        log.info("stopped")
        # The process exits at once: the next run resumes any copy, and a read that hangs must not hold up the pod.
        os._exit(0 if watch else 128 + number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)

    from ..sync.copier import Sync, Wanted
    from ..sync.source import Source

    wanted = Wanted(model or (), pins, keep, shards or int(front), shard, startup)
    job = Sync(Source(source, streams, parse_size(rate)), destination, wanted)
    reported: list[str] = []
    while True:
        faults = job.run()
        if faults and not (watch or (startup and job.can_serve())):
            raise ColdrowError("\n".join(faults))
        for fault in faults:
            if fault not in reported:
                log.error("sync failed", extra={"error": fault})
        if reported and not faults:
            log.info("sync recovered")
        if not watch:
            return
        reported = faults
        time.sleep(watch)


def register(app: typer.Typer) -> None:
    app.command()(sync)
