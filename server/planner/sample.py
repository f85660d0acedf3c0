"""A sample of traffic, as the rows that each table is asked for: from a trace, or drawn from a Zipf law."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import _native
from ..bundle.folder import Bundle
from ..bundle.manifest import EmbeddingSpec, Manifest, TableSpec
from ..bundle.remap import make_remap
from ..bundle.virtual import buckets_of
from ..errors import InvalidArgumentError, listed
from ..workload.feature_flags import check_names
from ..workload.ids import Bags, Block, IdSampler, fold_ids
from ..workload.traces.summary import TraceSummary
from ..workload.traffic import Traffic, bag_length, trace_notes
from .computed import ComputedTraffic, computing_recipe
from .ranked import USUAL_POPULARITY, Popularity, ids_a_request, items_share

if TYPE_CHECKING:
    from ..workload.traces.reader import Trace

MOST_TRACE_IDS = 1 << 25
_MINIATURE_ROWS = 1 << 17
_MINIATURE_IDS = 1 << 21
_EXACT_RANKS = 1 << 16

TableKey = tuple[str, str]  # A model and one of its tables.


class Uses(NamedTuple):
    """The lookups of one table."""

    rows: np.ndarray
    samples: np.ndarray  # The number of the sample that asks for each row, in rising order.


@dataclass(frozen=True)
class Sample:
    uses: Mapping[TableKey, Uses]
    ids_a_sample: Mapping[TableKey, float]
    samples: int
    batch: int
    # A drawn sample has only this share of each table's rows, so it goes with that share of a cache.
    share: float = 1.0
    zipf: Mapping[TableKey, float] | None = None  # The exponents that a sample was drawn with, or None for a trace.
    notes: list[str] = field(default_factory=list)
    bag_lengths: Mapping[str, float] = field(default_factory=dict)  # The mean bag length of each feature in a trace.
    # The ids of virtual tables, whose rows are not their ids.
    ids: Mapping[TableKey, np.ndarray] = field(default_factory=dict)
    trace: TraceSummary | None = None

    @property
    def is_drawn(self) -> bool:
        return self.zipf is not None

    def before(self, end: int) -> "Sample":
        uses = {
            key: Uses(*(a[: table_uses.samples.searchsorted(end)] for a in table_uses))
            for key, table_uses in self.uses.items()
        }
        return Sample(uses, self.ids_a_sample, end, self.batch)


def rates_of(manifests: Mapping[str, Manifest], traffic: Traffic) -> dict[TableKey, float]:
    """The mean number of lookups that one sample makes in each table. With a catalog, a sample is a candidate."""
    rates = predict_rates(manifests, traffic)
    for name, manifest in manifests.items():
        if manifest.catalog:
            rates |= {(name, table.name): 0 for table in manifest.tables}
            lengths = _lengths(manifest, traffic)
            for embedding in manifest.embeddings:
                counts = ids_a_request(manifest, embedding, lengths.get(embedding.feature, 0), traffic.batch)
                rates[name, embedding.table] += sum(counts) / traffic.batch
    return rates


def predict_rates(manifests: Mapping[str, Manifest], traffic: Traffic) -> dict[TableKey, float]:
    """The mean number of ids that one sample of a prediction has for each table."""
    rates = {(name, table.name): 0.0 for name, manifest in manifests.items() for table in manifest.tables}
    for name, manifest in manifests.items():
        lengths = _lengths(manifest, traffic)
        for embedding in manifest.embeddings:
            rates[name, embedding.table] += lengths.get(embedding.feature, 0)
    return rates


def _lengths(manifest: Manifest, traffic: Traffic) -> dict[str, float]:
    features = manifest.model_features
    lengths = {f.name: bag_length(f.name, f.example_length, 0, traffic.bag_lengths) for f in features}
    names = list(lengths)
    if recipe := computing_recipe(manifest):  # `with_computed_lengths` has applied the traffic to these features.
        lengths |= {f.name: f.example_length for f in features if f.computed}
        names = [f.name for f in features if not f.computed] + [field.name for field in recipe.fields]
    check_names("--bag-length", traffic.bag_lengths.keys() - {""}, names)
    return lengths


def drawn_sample(manifests: Mapping[str, Manifest], traffic: Traffic, items: Popularity = USUAL_POPULARITY) -> Sample:
    """Draws Zipf traffic for a miniature of the tables, which keeps evenly spaced popularity ranks.

    As the draws are independent, the miniature misses a scaled-down cache as often as the whole would miss a full one.
    """
    IdSampler([1], traffic.zipf)  # Checks the exponent.
    rates = rates_of(manifests, traffic)
    tables = {(name, table.name): table for name, manifest in manifests.items() for table in manifest.tables}
    rows = {key: table.rows if rates[key] else 0 for key, table in tables.items()}
    zipf = {key: items.zipf if table.holds_records else traffic.zipf for key, table in tables.items()}
    share, random = min(1, _MINIATURE_ROWS / max(1, sum(rows.values()))), np.random.default_rng(0)
    chances = {}
    for key, count in rows.items():
        ranks = (np.arange(round(count * share)) + 0.5) / share + 0.5
        chances[key] = rates[key] * ranks ** -zipf[key] / _zipf_total(count, zipf[key])
    samples = int(min(2**62, _MINIATURE_IDS / (sum(row_chances.sum() for row_chances in chances.values()) or 1)))
    uses = {}
    for key, row_chances in chances.items():
        picks = random.permutation(
            np.repeat(random.permutation(len(row_chances)), random.poisson(row_chances * samples))
        )
        picked_rows = ((picks + 0.5) / max(1, len(row_chances)) * rows[key]).astype(np.int64)
        uses[key] = Uses(picked_rows, np.sort(random.integers(max(1, samples), size=len(picks))))
    notes = [f"There is no trace, so ids are taken as {_law(traffic.zipf)}."]
    notes += [_drawn_items_note(items)] * any(manifest.catalog for manifest in manifests.values())
    return Sample(uses, rates, samples, traffic.batch, share, zipf, notes)


def _law(exponent: float) -> str:
    return f"Zipf {exponent:g}" if exponent else "uniform"


def _drawn_items_note(items: Popularity) -> str:
    return f"There is no log of --items, so candidates are taken as {_law(items.zipf)}."


def share_of_hottest(tables: list[tuple[int, float, float]], count: float) -> float:
    """The share of all lookups that goes to the hottest `count` rows. `tables` holds (rows, rate, exponent)."""
    rows, rates, exponents = np.array([table for table in tables if table[0] and table[1]], float).reshape(-1, 3).T
    totals = np.array([_zipf_total(int(n), exponent) for n, exponent in zip(rows, exponents, strict=True)])
    low, high, kept = -1e3, 1e3, 0 * rows
    for _ in range(60):  # This bisects for the logarithm of the probability of the last row that is kept.
        middle = (low + high) / 2
        kept = np.minimum(rows, np.exp(np.minimum(50, (np.log(rates / totals) - middle) / exponents.clip(1e-3))))
        low, high = (middle, high) if kept.sum() > count else (low, middle)
    masses = [_zipf_total(int(n), exponent) if n >= 1 else 0 for n, exponent in zip(kept, exponents, strict=True)]
    return float((rates * masses / totals).sum() / (rates.sum() or 1))


def _zipf_total(rows: int, exponent: float) -> float:
    head = min(rows, _EXACT_RANKS)
    first, last, power = head + 0.5, rows + 0.5, 1 - exponent
    tail = (last**power - first**power) / power if power else np.log(last / first)
    return float((np.arange(1, head + 1.0) ** -exponent).sum() + tail) or 1


def traced_sample(
    name: str,
    manifest: Manifest,
    bundle: Bundle | None,
    traffic: Traffic,
    learns: bool = False,
    draws_others: bool = True,
    items: Popularity = USUAL_POPULARITY,
) -> Sample:
    """Reads a sample from the trace, and draws ids for the features that the trace lacks.

    If the model `learns` from updates, its virtual tables are taken to store every id. With a catalog, a row of the
    trace is the user of one request, and the sample counts whole requests. A log of `items` can stand in for a trace.
    """
    columns, samples, notes, trace = _traced_columns(manifest, bundle, traffic, draws_others)
    means = {f: len(bags.values) / samples for f, bags in columns.items() if trace and f in trace.features}
    usual = _lengths(manifest, traffic)
    drawn = {e.name: 0 if e.feature in columns else usual.get(e.feature, 0) for e in manifest.embeddings}
    if manifest.catalog:
        columns = {feature: bags for feature, bags in columns.items() if items_share(manifest, feature) < 1}
        for e in manifest.embeddings:
            of_user, of_items = ids_a_request(manifest, e, means.get(e.feature, usual.get(e.feature, 0)), traffic.batch)
            drawn[e.name] = of_items + (0 if e.feature in columns else of_user)
        samples = min(samples, max(1, int(MOST_TRACE_IDS / max(1, sum(drawn.values())))))
        if items.log is None:
            notes += [_drawn_items_note(items)] * draws_others
        elif not (samples := min(samples, len(items.log) // traffic.batch)):
            raise InvalidArgumentError(f"--items has {len(items.log)} ids, and one request takes {traffic.batch}.")
        else:
            columns |= dict.fromkeys(manifest.catalog.tables, Bags(items.log, np.full(samples, traffic.batch)))
            drawn |= dict.fromkeys(manifest.catalog.tables, 0)
        columns = {f: Bags(ids[: counts[:samples].sum()], counts[:samples]) for f, (ids, counts) in columns.items()}
    tensors, random = bundle.read_tensors() if bundle else {}, np.random.default_rng(0)
    uses, virtual_ids, trace_ids, folded = {}, {}, 0, 0
    for table in manifest.tables:
        parts = [Uses(np.empty(0, np.int64), np.empty(0, np.int64))]
        for embedding in (spec for spec in manifest.embeddings if spec.table == table.name):
            if embedding.feature in columns:
                ids, counts = columns[embedding.feature]
                rows, beyond = _rows_of(ids, embedding, table, tensors)
                trace_ids, folded = trace_ids + len(ids) * (not table.holds_records), folded + beyond
                parts.append(Uses(rows, np.repeat(np.arange(samples), counts)))
            if draws_others and drawn[embedding.name]:
                counts = (drawn[embedding.name] + random.random(samples)).astype(np.int64)
                zipf = items.zipf if table.holds_records else traffic.zipf
                sampler = IdSampler([max(1, table.rows)], zipf, [zlib.crc32(table.name.encode())])
                rows = sampler.draw(np.zeros(counts.sum(), np.int64), random)
                parts.append(Uses(rows, np.repeat(np.arange(samples), counts)))
        rows, sample_numbers = map(np.concatenate, zip(*parts, strict=True))
        if table.holds_records:
            if bundle and items.log is not None:  # Each record is in one of the tables.
                ids, rows = rows, _stored_rows(bundle, table, rows) if table.rows else np.full(len(rows), -1)
                virtual_ids[name, table.name] = ids[rows >= 0]
        elif table.virtual:
            virtual_ids[name, table.name] = rows
            are_ids = not any(draws_others and drawn[e.name] for e in manifest.embeddings if e.table == table.name)
            stored = bundle and table.rows and are_ids and not (learns or table.deltas or table.runs)
            rows = _stored_rows(bundle, table, rows) if bundle and stored else _numbered(rows, random)
        order = np.argsort(sample_numbers, kind="stable")
        order = order[rows[order] >= 0]
        uses[name, table.name] = Uses(rows[order], sample_numbers[order])
    rates = {key: len(table_uses.rows) / samples for key, table_uses in uses.items()}
    notes += trace_notes(trace_ids, folded, 0)
    batch, summary = 1 if manifest.catalog else traffic.batch, trace.summarize() if trace else None
    return Sample(uses, rates, samples, batch, notes=notes, bag_lengths=means, ids=virtual_ids, trace=summary)


def _traced_columns(
    manifest: Manifest, bundle: Bundle | None, traffic: Traffic, draws_others: bool
) -> tuple[dict[str, Bags], int, list[str], "Trace | None"]:
    """The bags by feature, the number of samples, and notes."""
    if not traffic.trace:
        return {}, MOST_TRACE_IDS, [f"There is no trace, so the users' ids are taken as {_law(traffic.zipf)}."], None
    if bundle and computing_recipe(manifest):
        with ComputedTraffic(bundle, traffic) as computed:
            assert computed.requests.trace
            columns, samples, notes = _read(computed.requests.trace, computed.blocks(draws_others), 0)
            notes += computed.requests.notes(names_drawn=draws_others and not manifest.catalog)
            return columns, samples, notes, computed.requests.trace
    features = [feature for feature in manifest.model_features if items_share(manifest, feature.name) < 1]
    trace = traffic.open_trace([feature.name for feature in features])
    others = [feature for feature in features if draws_others and feature.name not in trace.features]
    lengths = {f.name: bag_length(f.name, f.example_length, 0, traffic.bag_lengths) for f in others}
    columns, samples, notes = _read(trace, trace.blocks(), sum(lengths.values()))
    notes += [f"The trace has no column for {listed(lengths, 5)}, whose ids were drawn at random."] * bool(others)
    return columns, samples, notes, trace


def _read(trace: "Trace", source: Iterable[Block], drawn_a_sample: float) -> tuple[dict[str, Bags], int, list[str]]:
    blocks, samples, ids, notes = [], 0, 0, []
    for block in source:
        if ids + samples * max(1, drawn_a_sample) >= MOST_TRACE_IDS:
            notes.append(f"Only the trace's first {samples:,} samples are used.")
            break
        blocks.append(block)
        samples += len(next(iter(block.values())).lengths)
        ids += sum(len(bags.values) for bags in block.values())
    if not ids:
        raise InvalidArgumentError(f"{trace.path} has no id in its columns for {listed(trace.features, 5)}.")
    columns = {f: Bags(*map(np.concatenate, zip(*(b[f] for b in blocks), strict=True))) for f in blocks[0]}
    return columns, samples, notes


def _rows_of(
    ids: np.ndarray, embedding: EmbeddingSpec, table: TableSpec, tensors: dict[str, np.ndarray]
) -> tuple[np.ndarray, int]:
    """Maps ids to rows as for `coldrow loadtest`'s requests, and counts the ids that were folded into range."""
    remap = make_remap(embedding.remap, tensors) if embedding.remap else None
    limit = remap.id_limit if remap else None if table.virtual else table.rows
    ids, beyond = fold_ids(ids, limit) if limit else (ids, 0)
    return remap.rows_of(ids) if remap else ids, beyond


def _numbered(ids: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Gives each distinct id a row, so far from the others that no two share a page."""
    distinct, numbers = np.unique(ids, return_inverse=True)
    return random.permutation(len(distinct))[numbers] << 12


def _stored_rows(bundle: Bundle, table: TableSpec, ids: np.ndarray) -> np.ndarray:
    """Finds a virtual table's row for each id. An unknown id gets -1, as it costs no read and no cache space."""
    rows = np.full(len(ids), -1)
    shard_numbers = np.searchsorted([shard.first_bucket for shard in table.shards], buckets_of(ids), side="right") - 1
    for number, shard in enumerate(table.shards):
        spec, in_shard = shard.index, shard_numbers == number
        assert spec
        data = np.frombuffer(bundle.read(spec.data), np.uint8)
        found = _native.IdIndex(data, spec.first_hash, spec.shift, spec.groups, spec.twins, shard.rows).rows_of(
            ids[in_shard]
        )
        rows[in_shard] = np.where(found < 0, -1, shard.first_row + found)
    return rows
