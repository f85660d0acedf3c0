"""Puts all of a model's tables on SSD, and compares its answers with those of the untouched model."""

import contextlib
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import coldrow
from coldrow.process import ServerProcess
from tests.support.servers import Gate, eventually, export_rows, metrics, singles

from .entry import LENGTH, LONGEST, table_paths

# These are (samples, padded length), and the example is (4, LENGTH). Requests of one length can merge.
SIZES = [(1, LENGTH), (2, LENGTH), (7, LENGTH), (33, LENGTH), (6, 2), (3, 2), (5, LONGEST), (1, LONGEST)]
_PLUG = "plug"


def export(entry, folder):
    model = entry.build()
    args, kwargs = entry.batch()
    on_ssd = {"__register_ssd_table_list": table_paths(model)}
    example = inspect.signature(model.forward).bind(*args, **kwargs).arguments if kwargs else args
    return coldrow.export(model, folder / entry.name, example, dtype="fp32", fused_params=on_ssd)


class SharedServer:
    """Serves every model in a folder."""

    def __init__(self, folder, scratch):
        export_rows(folder / _PLUG, rows=10, item=0)
        self._gate = Gate(scratch)
        self._process = ServerProcess(folder, cache_size="64MiB", max_queue_ms=60_000, **self._gate.settings)

    def check(self, entry):
        """Sends each batch alone, and then all from threads at once. Returns whether the server merged any."""
        model, batches = entry.build(), _batches(entry)
        expected = [_outputs(model, batch) for batch in batches]
        with coldrow.Client(self._process.target, entry.name, retries=0, timeout=120) as served:
            _compare([served(*args, **kwargs) for args, kwargs in batches], expected)
            with ThreadPoolExecutor(len(batches)) as pool, self._queueing(len(batches)) as futures:
                futures += [pool.submit(served, *args, **kwargs) for args, kwargs in batches]
            _compare([future.result() for future in futures], expected)
        counted = metrics(self._process)
        assert counted.total("ssd_reads_total", model=entry.name) > 0, "No row was read from SSD."
        return counted.mean("batch_requests", model=entry.name) > 1

    def stop(self):
        self._process.stop()

    @contextlib.contextmanager
    def _queueing(self, count):
        """Holds the server until all calls wait in its queue, so that merging does not depend on timing."""
        futures = []
        with self._gate.shut(self._process, _PLUG, {"item": singles([0])}):
            yield futures
            eventually(lambda: any(f.done() for f in futures) or metrics(self._process).total("queue_depth") == count)


def check_offloaded(entry, folder):
    model, batches = entry.build(), _batches(entry)
    offloaded = coldrow.offload(model, folder / entry.name, table_paths(model), dtype="fp32", cache_size="1MiB")
    expected = [_outputs(model, batch) for batch in batches]
    with ThreadPoolExecutor(4 if entry.is_repeatable else 1) as pool:
        _compare(list(pool.map(lambda batch: _outputs(offloaded, batch), batches)), expected)


def _batches(entry):
    return [entry.batch(samples, length, seed) for seed, (samples, length) in enumerate(SIZES, 1)]


@torch.no_grad()
def _outputs(model, batch):
    torch.manual_seed(0)
    return [tensor.numpy() for tensor in tree_leaves(model(*batch[0], **batch[1])) if tensor is not None]


def _compare(answers, expected):
    for size, answer, wanted in zip(SIZES, answers, expected, strict=True):
        arrays = list(answer.values()) if isinstance(answer, coldrow.Result) else answer
        assert len(arrays) == len(wanted), f"{len(arrays)} outputs in the place of {len(wanted)}"
        for array, reference in zip(arrays, wanted, strict=True):
            # A model's `squeeze()` drops the batch axis of one sample, and a served output keeps it.
            reference = reference[None] if size[0] == 1 and array.ndim == reference.ndim + 1 else reference
            message = f"(samples, length) = {size}"
            np.testing.assert_allclose(array, reference, 1e-4, 1e-5, equal_nan=False, err_msg=message, strict=True)
