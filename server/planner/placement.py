"""Chooses each table's storage and the cache's size, within the budgets."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

from ..bundle.manifest import Manifest, Storage, TableSpec
from ..errors import ResourceExhaustedError, listed
from ..kernels.slot import WIDEST_ON_GPU
from ..sizes import format_size
from .memory import Costs
from .replay import Replay
from .sample import Sample, TableKey

LEAST_CACHE_BYTES = 8 << 20
# The cache gets up to this much where there is room, for tables that later versions and models may bring.
_ROOMY_CACHE_BYTES = 1 << 30
# The shares of the spare memory that are tried for whole tables in DRAM. The cache gets the rest.
_RESIDENT_SHARES = (0, 1 / 256, 1 / 32, 1 / 8, 1 / 3, 2 / 3, 1)
_READS_TOLERANCE = 1.02  # A table in DRAM is looked up faster than a cached one, so it wins a tie.
_CUDA_CONTEXT_BYTES = 1 << 30
_HALVINGS_OF_THE_RUNS = 7

Manifests = Mapping[str, Manifest]


def place(
    manifests: Manifests,
    free: Collection[TableKey],
    costs: Costs,
    rates: Mapping[TableKey, float],
    sample: Callable[[], Sample],
    hbm_bytes: int,
    cache_bytes: int | None,
) -> tuple[Manifests, int]:
    """Returns the manifests with a storage chosen for each of the `free` tables, and the cache's size.

    If `cache_bytes` is given, the cache has that size.
    """
    tables = {(name, table.name): table for name, manifest in manifests.items() for table in manifest.tables}
    sizes = {key: sum(map(tables[key].shard_bytes, tables[key].held_shards())) for key in free}
    hottest = sorted(free, key=lambda key: (-rates[key] / max(1, sizes[key]), sizes[key]))
    placed = _moved(manifests, hottest, "ssd")

    def spare_bytes(option: Manifests) -> int:
        """The bytes that are left beside the smallest cache that will do."""
        least = min(LEAST_CACHE_BYTES, costs.useful_cache_bytes(option)) if cache_bytes is None else cache_bytes
        return costs.budget_bytes - costs.total(option, least)

    if (room := spare_bytes(placed)) < 0:
        raise _does_not_fit_error(placed, costs, -room, cache_bytes)
    if hbm_bytes:
        gpu_room = _room_on_gpu(placed, costs, hbm_bytes)
        suited = [key for key in hottest if _suits_gpu(tables[key])]
        # GPU tables pass through DRAM, where half of the room stays for the cache.
        on_gpu = _first_within(suited, sizes, min(gpu_room, room // 2) if sum(sizes.values()) > room else gpu_room)
        placed, hottest = _moved(placed, on_gpu, "cuda"), [key for key in hottest if key not in on_gpu]
        room = spare_bytes(placed)

    def cache_size_for(option: Manifests) -> int:
        if cache_bytes is not None:
            return cache_bytes
        most = max(0, costs.room_for_cache(option))
        return min(most, max(costs.useful_cache_bytes(option), min(_ROOMY_CACHE_BYTES, most // 2)))

    everything = _moved(placed, hottest, "cpu")
    if spare_bytes(everything) >= 0 and not any(manifest.stored_bytes("ssd") for manifest in everything.values()):
        return everything, cache_size_for(everything)
    # A table in DRAM needs its size twice, for a swap.
    choices = dict.fromkeys(tuple(_first_within(hottest, sizes, int(room * share / 2))) for share in _RESIDENT_SHARES)
    options = [option for option in (_moved(placed, keys, "cpu") for keys in choices) if spare_bytes(option) >= 0] or [
        placed
    ]
    if len(options) > 1:
        reads = [Replay(option, sample()).run(cache_size_for(option)).reads_a_request for option in options]
        options = [
            option for option, count in zip(options, reads, strict=True) if count <= _READS_TOLERANCE * min(reads)
        ]
    return options[-1], cache_size_for(options[-1])


def with_runs_that_fit(
    manifests: Manifests, free: Collection[TableKey], costs: Costs, cache_bytes: int | None
) -> Costs:
    """Lowers `compaction_share` until the runs fit. Unless the cache's size is given, they leave it half the room."""
    placed, share = _moved(manifests, free, "ssd"), costs.settings.compaction_share
    options = [
        dataclasses.replace(costs, settings=costs.settings.model_copy(update={"compaction_share": share / 2**halvings}))
        for halvings in range(1 + _HALVINGS_OF_THE_RUNS * costs.updates)
    ]
    cache = min(LEAST_CACHE_BYTES, costs.useful_cache_bytes(placed)) if cache_bytes is None else cache_bytes
    spare = [costs.budget_bytes - option.total(placed, cache) for option in options]
    kept = min(spare[-1], spare[-1] // 2 if cache_bytes is None else 0)
    return next(option for option, left in zip(options, spare, strict=True) if left >= kept)


def hbm_needed(manifests: Manifests, costs: Costs) -> int:
    """The GPU memory that all workers need, with room for a second version during a swap."""
    dense = sum(manifest.dense.weights.size_bytes for manifest in manifests.values() if manifest.dense)
    rows = sum(manifest.stored_bytes("cuda") for manifest in manifests.values())
    return costs.settings.workers * (_CUDA_CONTEXT_BYTES + 2 * (dense + rows))


def _room_on_gpu(manifests: Manifests, costs: Costs, hbm_bytes: int) -> int:
    if (needed := hbm_needed(manifests, costs)) > hbm_bytes:
        raise ResourceExhaustedError(
            f"The model needs {format_size(needed)} of GPU memory, for CUDA itself and two versions of the dense part "
            f"and its `cuda` tables, and has {format_size(hbm_bytes)}. Give more, or move tables with --storage."
        )
    return (hbm_bytes - needed) // (2 * costs.settings.workers)


def _suits_gpu(table: TableSpec) -> bool:
    return not table.virtual and table.rows < 2**31 and table.dim <= WIDEST_ON_GPU[table.dtype]


def _first_within(keys: list[TableKey], sizes: Mapping[TableKey, int], room_bytes: int) -> list[TableKey]:
    taken = []
    for key in keys:
        if sizes[key] <= room_bytes:
            taken.append(key)
            room_bytes -= sizes[key]
    return taken


def _moved(manifests: Manifests, keys: Collection[TableKey], storage: Storage) -> Manifests:
    return {
        name: manifest.with_storage({table: storage for model, table in keys if model == name})
        for name, manifest in manifests.items()
    }


def _does_not_fit_error(
    manifests: Manifests, costs: Costs, lacking: int, cache_bytes: int | None
) -> ResourceExhaustedError:
    settings, cache = costs.settings, LEAST_CACHE_BYTES if cache_bytes is None else cache_bytes
    needed = costs.budget_for(costs.budget_bytes + lacking)
    largest = sorted(costs.items(manifests, cache), key=lambda item: -item.bytes)[:4]
    saved = functools.partial(_saved, costs, manifests, cache)
    resident = [(name, t.name) for name, manifest in manifests.items() for t in manifest.tables if t.storage != "ssd"]
    index_mib = max(1, settings.update_index_size // 4 >> 20)
    remedies = {
        f"--storage TABLE=ssd in a plan, for {listed((table for _, table in resident), 5)},": (
            costs.total(manifests, cache) - costs.total(_moved(manifests, resident, "ssd"), cache)
        ),
        "leaving out --cache-size": costs.total(manifests, cache)
        - costs.total(manifests, min(cache, LEAST_CACHE_BYTES)),
        "--workers 1": saved(workers=1),
        f"--update-index-size {index_mib}MiB": saved(update_index_size=index_mib << 20),
        f"--max-queue {max(1, settings.max_queue // 4)}": saved(max_queue=max(1, settings.max_queue // 4)),
    }
    ways = "".join(f"; {way} saves {format_size(size)}" for way, size in remedies.items() if size >= 16 << 20)
    return ResourceExhaustedError(
        f"The model needs {format_size(needed)} of memory, and has {format_size(costs.budget_bytes)}. "
        f"The largest items: {'; '.join(f'{item.name}, {format_size(item.bytes)}' for item in largest)}. "
        f"To make it fit: give --memory {-(-needed >> 20) + 8}MiB{ways}."
    )


def _saved(costs: Costs, manifests: Manifests, cache_bytes: int, **settings: int) -> int:
    other = dataclasses.replace(costs, settings=costs.settings.model_copy(update=settings))
    return costs.total(manifests, cache_bytes) - other.total(manifests, cache_bytes)
