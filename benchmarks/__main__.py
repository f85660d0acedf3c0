"""Runs benchmarks, prints their figures, and keeps them in a JSON file. Nothing else should run meanwhile."""

import argparse
import contextlib
import functools
import inspect
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import (
    cache,
    catalog,
    curves,
    export,
    hosts,
    layout,
    lookup,
    operations,
    planner,
    plots,
    sequence,
    serving,
    sustained,
    updates,
    virtual,
    visible,
)
from .measure import MedianRange, hardware
from .workloads import Paced

BENCHMARKS: dict[str, Callable[..., dict[str, Any]]] = {
    **{
        name: functools.partial(serving.against_baseline, name)
        for name in ("single", "rank", "dcn", "dcn-int8", "multihot")
    },
    "rank-real": serving.on_real_ids,
    "catalog": catalog.against_peers,
    "catalog-updates": catalog.under_updates,
    "catalog-compaction": catalog.under_a_compaction,
    "sequence": sequence.against_eager,
    "sustained-full": sustained.full,
    "full": serving.full,
    "http": serving.http,
    "curves": curves.curves,
    "workers": operations.workers,
    "overload": operations.overload,
    "swap": operations.swap,
    "restart": operations.restart,
    "hop": hosts.hop,
    "hot": lookup.hot,
    "cold": lookup.cold,
    "kernels": lookup.cpu_kernels,
    "hit-rates": cache.hit_rates,
    "footprint": cache.footprint,
    "export": export.run,
    "virtual": virtual.lookups,
    "sustained": sustained.one_table,
    "sustained-rank": sustained.beside_rank,
    "sustained-rank-uniform": functools.partial(sustained.beside_rank, zipf=0),
    "updates": updates.live,
    "streamer": updates.streamer,
    "visible": visible.visible,
    "kv-zch": virtual.mixed,
    "plan-memory": planner.memory,
    "plan-budget": planner.budget,
    "plan-hit-rates": planner.hit_rates,
    "plan-speed": planner.speed,
    "layout": layout.run,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(BENCHMARKS)}")
    parser.add_argument("--dir", type=Path, default=Path("build"), help="a folder on the SSD to measure")
    parser.add_argument("--keep", action="store_true", help="keep the models in --dir, and use those found there")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="a folder for results.json and plots")
    parser.add_argument("--scale", type=float, default=1.0, help="below 1 for a miniature, whose speeds mean nothing")
    parser.add_argument(
        "--trace", action="append", default=[], metavar="PATH:TYPE", help="an xz file of keys to replay"
    )
    parser.add_argument("--movielens", type=Path, help="MovieLens-100K, as a folder or a zip file, for `layout`")
    parser.add_argument("--rounds", type=int, help="how often each system is measured, in turns with the others")
    parser.add_argument("--step-seconds", type=float, default=Paced.usual_seconds, help="of each step of load (4)")
    parser.add_argument(
        "--candidates", action="append", choices=catalog.CANDIDATE_KINDS, help="for `catalog`: all by default"
    )
    parser.add_argument("--lag-seconds", type=float, help="the server's --catalog-lag-seconds under updates (600)")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(BENCHMARKS)}")
    for trace in options.trace:
        if not Path(trace.rpartition(":")[0]).is_file():
            parser.error(f"--trace takes a file and its keys' numpy type, as in keys.xz:>i8, not {trace!r}")

    Paced.usual_seconds = options.step_seconds
    for folder in (options.dir, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    file = options.out / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    if any(result["scale"] != options.scale for result in results.values()):
        parser.error(f"{file} has results of another --scale. Give another --out")
    if not shutil.which("fio"):
        print("fio is not installed, so nothing is compared with the disk's limit.")
    if not options.trace:
        print("No --trace is given, so only made-up ids are used.")
    scratch = contextlib.nullcontext(options.dir) if options.keep else tempfile.TemporaryDirectory(dir=options.dir)
    with scratch as models:
        for name in options.names or BENCHMARKS:
            taken = inspect.signature(BENCHMARKS[name]).parameters
            given = {"traces": options.trace, "movielens": options.movielens}
            settings = ("rounds", "candidates", "lag_seconds")
            given |= {key: getattr(options, key) for key in settings if getattr(options, key)}
            started, extra = time.monotonic(), {key: value for key, value in given.items() if key in taken}
            results[name] = BENCHMARKS[name](Path(models).resolve(), options.scale, **extra)
            print(f"\n{name} ({time.monotonic() - started:.0f} s)", *_lines(results[name], 1), sep="\n", flush=True)
            results[name] |= {"hardware": hardware(), "scale": options.scale}
            file.write_text(json.dumps(results, indent=1))
    plots.draw(json.loads(file.read_text()), options.out)


def _lines(figures: dict[str, Any], depth: int) -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield f"{'  ' * depth}{name}"
            yield from _lines(value, depth + 1)
        elif value is not None:
            yield f"{'  ' * depth}{name}: {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, MedianRange):
        return "{} ({} to {})".format(*map(_text, value))
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return format(value, ",.0f" if abs(value) >= 1000 else ".3g") if isinstance(value, float) else str(value)


if __name__ == "__main__":
    main()
