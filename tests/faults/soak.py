"""Traffic, updates and swaps for a long time, in which memory, descriptors and disk use must stay flat."""

import contextlib
import time

import numpy as np
import psutil
import torch
from torchrec.models.dlrm import DLRM

import coldrow
from benchmarks.measure import family_memory
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from tests.support import reference
from tests.support.servers import events, eventually

from .rig import Rig

MINUTES = 20
SWAPS = 400
MEMORY_BYTES = 1 << 30
# How far the median of the last quarter may lie above that of the second. The first fills the cache and the log.
_SLACK = {"memory MiB": 16, "descriptors": 8, "threads": 8, "mappings": 40, "disk MiB": 16}


def usage(rig):
    totals, ours = dict.fromkeys(_SLACK, 0), (str(rig.folder), "/memfd:")
    totals["memory MiB"] = family_memory(rig.server.process.pid) / 2**20
    for process in rig.family():
        totals["descriptors"] += process.num_fds()
        totals["threads"] += process.num_threads()
        totals["mappings"] += sum(mapping.path.startswith(ours) for mapping in process.memory_maps(grouped=False))
    blocks = {}
    with contextlib.suppress(FileNotFoundError):
        for file in rig.state.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                blocks[file.lstat().st_ino] = file.lstat().st_blocks
    totals["disk MiB"] = sum(blocks.values()) / 2048
    return totals


def repeat_swaps(rig, times):
    """Too short to show memory, but it shows a file that a swap leaves open or mapped."""

    def swap(rounds):
        for _ in range(rounds):
            rig.renew()
            rig.update()
            rig.compact()
            rig.snapshot()
        rig.check_all()

    def held():
        used = usage(rig)
        return np.array([used["descriptors"], used["mappings"]])

    swap(1)
    before = held()
    swap(times)
    eventually(lambda: (held() < before + times).all())


def run_swaps(folder, seed):
    """A model with a dense part and tables in DRAM, whose memory must stay at what the server has planned."""
    limits = {f"t{n}": 5000 for n in range(8)}
    tables = [reference.table(name, rows, 64) for name, rows in limits.items()]
    random = np.random.default_rng(seed)
    dense, sparse = torch.rand(64, 13), reference.kjt(reference.random_bags(random, limits, 64))
    for _ in range(3):
        model = DLRM(reference.bag_collection(*tables), 13, [512, 256, 64], [512, 512, 256, 1]).eval()
        coldrow.export(model, folder / "m", (dense, sparse), fused_params=reference.on_ssd(*list(limits)[:4]))
    with ServerProcess(folder / "m", memory="768MiB", poll_seconds=0) as server, AdminClient(server.target) as client:
        sizes = []
        for swap in range(SWAPS):
            client.pin("m", 1 + swap % 3)
            assert client.predict(dense, sparse).version == 1 + swap % 3
            sizes.append(family_memory(server.process.pid) >> 20)
        expected = events(server, "planned")[0]["expected_peak"] >> 20
    figures = {"swaps": SWAPS, "expected peak MiB": expected, "most MiB after a swap": max(sizes)}
    assert max(sizes) <= 1.1 * expected, figures
    return figures


def run(folder, seed):
    settings = {"memory": MEMORY_BYTES, "cache_size": "2MiB", "update_index_size": "2MiB", "update_log_size": "8MiB"}
    with Rig(folder, seed, rows=20_000, **settings) as rig:

        def change_versions():
            rig.client.compact("items", evict=True)
            rig.snapshot()
            rig.renew()

        samples, end = [], time.monotonic() + 60 * MINUTES
        pauses = {rig.look: 0.005, rig.update: 0.03, change_versions: 10}
        with rig.busy(*pauses, pause=pauses, allowed=()):
            while time.monotonic() < end:
                rig.wait(lambda: time.sleep(1) or True)
                with contextlib.suppress(psutil.NoSuchProcess):
                    samples.append(usage(rig))
        rig.check_all()
        figures = dict(rig.counts) | {"compactions": rig.client.metrics().total("update_compactions_total")}

    quarters = {name: np.array_split([sample[name] for sample in samples], 4) for name in _SLACK}
    medians = {name: [round(float(np.median(part))) for part in parts] for name, parts in quarters.items()}
    peaks = {name: round(max(sample[name] for sample in samples)) for name in _SLACK}
    figures |= {name: f"medians by quarter {medians[name]}, peak {peaks[name]}" for name in _SLACK}
    assert peaks["memory MiB"] <= MEMORY_BYTES / 2**20, figures
    assert all(medians[name][3] <= medians[name][1] + slack for name, slack in _SLACK.items()), figures
    return figures
