"""The last step of an export: does the bundle answer as the model does?"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ...bundle.folder import Bundle
from ...bundle.manifest import DenseSpec, Manifest, MergeRule, ShardSpec, TableSpec
from ...bundle.warm_up_batch import MOST_IDS, MOST_SAMPLES, Bag, WarmUpBatch
from ...errors import ColdrowError, ExportError, InvalidArgumentError, quoted
from ...kernels.store import RowStore
from ...models.loaded_model import Host, LoadedModel
from ...runtime.request import Kind
from ...runtime.scoring import Answer
from ..capture.outputs import named_outputs
from ..capture.samples import Samples, Sizes
from ..capture.sizes import SIZE_REFUSAL
from .recipe import RecipeFinder, needs_recipe

Reference = Callable[[Samples], Any]
_MOST_EXAMPLE_SAMPLES = 32
_MIXED_SAMPLES = 7
_WARM_UP_IDS = 2048  # Of a batch of several samples. Attention over unpadded rows takes the square of that in memory.
_LOADED_BYTES = 1 << 20
# Of an output's largest value. Summation order moves float32 results far less, and a miswired model far more.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2
_ROWS_LEFT_OUT = "Most likely a row has changed since the base that changed= does not name. Name every such row."
_GUESSED_BAGS = (
    "Export made this batch up, and guessed from the example's sizes which inputs are offsets or lengths of which. "
    "Give an example in which the batch size and each input's number of ids all differ, and no last bag is empty."
)


class BundleCheck:
    def __init__(self, bundle: Bundle, example: Samples, untraced_sizes: Sequence[Sizes] = ()) -> None:
        self._model = LoadedModel(read_from_disk(bundle), Host(RowStore(cache_bytes=1 << 20)))
        self._call: Kind = "predict" if bundle.manifest.dense else "lookup"
        self._example = example = example.tiled(min(example.size, _MOST_EXAMPLE_SAMPLES))
        self._random = np.random.default_rng(0)
        limits = {name: self._model.engine.streams.id_limit(name) for name in example.sparse}
        self._id_limits = {name: limit for name, limit in limits.items() if limit}
        self._batches = {
            "the example batch": example,
            "a single sample": example.select([0]),
            "empty bags": example.tiled(2).with_lengths({name: np.zeros(2, np.int64) for name in example.sparse}),
            "random ids": self._varied(example.tiled(_MIXED_SAMPLES)),
            "bags of other lengths": self._uneven(_MIXED_SAMPLES, example.sparse),
        }
        self._unusual = _unusual_batches(bundle.manifest, example, self._random)
        self._batches |= self._unusual
        untraced = {"a single sample": example.select([0])}
        for sizes in untraced_sizes:
            counts = "".join(f", {count} ids of {quoted(name)}" for name, count in sizes.ids.items())
            untraced[f"a batch of {sizes.samples} samples{counts}"] = example.resized(sizes)
        self._batches |= untraced
        self._revalued = {title: self._with_other_values(batch) for title, batch in untraced.items() if self._unusual}

    def rehearse(self, reference: Reference) -> None:
        """Makes `reference` ask for the rows that `compare` will need."""
        for samples in itertools.chain(self._batches.values(), *self._revalued.values()):
            with torch.no_grad(), contextlib.suppress(Exception):
                reference(samples)

    def compare(self, reference: Reference, half_precision: bool, is_delta: bool, likely_fault: str) -> None:
        example, cause = self._example, _ROWS_LEFT_OUT if is_delta else likely_fault
        tolerance = _HALF_TOLERANCE if half_precision else _TOLERANCE
        try:
            self._model.check(self._call, example.inputs())
        except InvalidArgumentError as error:
            raise ExportError(f"The example batch is not a valid request. {error}") from None
        for title, samples in self._batches.items():
            try:
                with torch.no_grad():
                    expected = named_outputs(reference(samples))
            except Exception as error:
                if samples is not example:
                    continue  # The model itself does not take such a batch.
                raise ExportError(f"The model fails on example_inputs. {type(error).__name__}: {error}") from error
            if title in self._unusual and any(tensor.isnan().any() for tensor in expected.values()):
                continue
            try:
                answer = self._answer(samples)
            except InvalidArgumentError as error:
                if samples is not example and SIZE_REFUSAL in str(error):
                    continue
                is_guess = samples is not example and any(not cut.flat for cut in example.boundaries.values())
                hint = f" {_GUESSED_BAGS}" if is_guess else ""
                raise ExportError(f"The bundle fails on {title}, and the model does not. {error}{hint}") from None
            for name, tensor in expected.items():
                if not _close(answer[name], tensor.numpy(force=True), tolerance):
                    raise ExportError(
                        f"On {title}, the bundle's output {quoted(name)} differs from the model's. {cause}"
                    )
        for title, batches in self._revalued.items():
            if self._differs(reference, batches, tolerance):
                raise ExportError(f"On {title} with other values, the bundle's answer is not the model's. {cause}")

    def is_exact(self, reference: Reference, batches: Iterable[Samples], half_precision: bool) -> bool:
        """Tells whether the bundle answers as the model does, on the first of the batches that the model takes."""
        for samples in batches:
            try:
                with torch.no_grad():
                    expected = named_outputs(reference(samples))
            except Exception:
                continue
            try:
                answer = self._answer(samples)
            except InvalidArgumentError:
                return False
            tolerance = _HALF_TOLERANCE if half_precision else _TOLERANCE
            is_close = all(_close(answer[name], t.numpy(force=True), tolerance) for name, t in expected.items())
            return is_close and not self._differs(reference, self._with_other_values(samples), tolerance)
        return False

    def confirms_merging(self, dense: DenseSpec, half_precision: bool) -> bool:
        """Checks the proof: some samples that keep to its rules must be answered alike, together and apart."""
        example = dataclasses.replace(self._example, boundaries={}).tiled(2 * _MIXED_SAMPLES)
        uneven = {name: np.resize(np.roll([1, 3, 0, 2], n), example.size) for n, name in enumerate(example.sparse)}
        pools = (
            example.with_lengths(_within(dense.merge_rules, {n: bags.lengths for n, bags in example.sparse.items()})),
            example.with_lengths(_within(dense.merge_rules, uneven)).with_smaller_integers(self._random),
        )
        tolerance = _HALF_TOLERANCE if half_precision else _TOLERANCE
        return all(self._keeps_apart(self._varied(pool), dense.fewest_merged_samples, tolerance) for pool in pools)

    def with_recipe(self, manifest: Manifest) -> Manifest:
        """Adds what made-up requests need: the recipe, and the number of ids that each computed feature has."""
        if not (manifest.dense and needs_recipe(self._model)):
            return manifest
        finder = RecipeFinder(self._model, self._example)
        lengths = {name: {"example_length": length} for name, length in finder.ids_a_sample().items()}
        features = [feature.model_copy(update=lengths.get(feature.name)) for feature in manifest.features]
        dense = manifest.dense.model_copy(update={"recipe": finder.recipe()})
        return manifest.model_copy(update={"features": features, "dense": dense})

    def warm_up_batch(
        self, manifest: Manifest, unpooled: Collection[str], by_id: Collection[str]
    ) -> WarmUpBatch | None:
        """A made-up batch that the bundle takes, if there is one. `by_id` has the features whose ids the model reads.

        Of the example it keeps one sample's lengths, as models take those for granted. Its ids name no row if they can.
        """
        lengths = {name: bags.lengths for name, bags in self._example.sparse.items() if name in unpooled}
        fullest = max(
            range(self._example.size), key=lambda sample: sum(of_feature[sample] > 0 for of_feature in lengths.values())
        )
        ids = sum(int(of_feature[fullest]) for of_feature in lengths.values())
        ids += int(max((f.example_length for f in manifest.features if f.computed), default=0))
        if ids > MOST_IDS:
            return None
        sizes = sorted({1, max(1, min(MOST_SAMPLES, _WARM_UP_IDS // max(1, ids)))})
        for value in (1, 0):
            bags = {
                n: Bag(id=value if n in by_id else -1, length=int(of_feature[fullest]))
                for n, of_feature in lengths.items()
            }
            batch = WarmUpBatch(sizes=sizes, dense_value=value, bags=bags)
            if taken := [size for size in sizes if self._takes(manifest, batch, size)]:
                return batch.model_copy(update={"sizes": taken})
        return None

    def _takes(self, manifest: Manifest, batch: WarmUpBatch, samples: int) -> bool:
        dense = manifest.dense
        assert dense
        try:
            (answer,), _ = self._model.run([self._model.check("predict", batch.inputs(manifest, samples))])
        except ColdrowError:
            return False
        fixed = [spec for spec in dense.outputs if -1 not in spec.shape[1:]]
        # A server holds a batchable model to this, and the draft is not batchable yet.
        return not dense.batchable or all(
            answer[spec.name].size == samples * math.prod(spec.shape[1:]) for spec in fixed
        )

    def _keeps_apart(self, pool: Samples, cut: int, tolerance: float) -> bool:
        try:
            merged = self._answer(pool.select(range(_MIXED_SAMPLES)))
            first, rest = (self._answer(pool.select(part)) for part in (range(cut), range(cut, _MIXED_SAMPLES)))
        except InvalidArgumentError:
            return True  # Samples that the model does not take show nothing.
        return all(
            _close(np.concatenate([first[name].ravel(), rest[name].ravel()]), array.ravel(), tolerance)
            for name, array in merged.items()
        )

    def _with_other_values(self, samples: Samples) -> list[Samples]:
        """Two branches on a size may agree on the example's values alone, as when it has no padding."""
        return [samples.with_smaller_integers(self._random), samples.with_padding()]

    def _differs(self, reference: Reference, batches: list[Samples], tolerance: float) -> bool:
        """A batch shows nothing if the model or the bundle refuses it, or if the model gives NaN."""
        for samples in batches:
            try:
                with torch.no_grad():
                    expected = named_outputs(reference(samples))
                answer = self._answer(samples)
            except Exception:
                continue
            is_close = all(_close(answer[name], t.numpy(force=True), tolerance) for name, t in expected.items())
            if not is_close and not any(tensor.isnan().any() for tensor in expected.values()):
                return True
        return False

    def _varied(self, samples: Samples) -> Samples:
        return samples.with_random_ids(self._id_limits, self._random).with_noise(self._random)

    def _uneven(self, size: int, features: Iterable[str]) -> Samples:
        lengths = dict.fromkeys(features, np.resize([1, 2, 3], size))
        return self._varied(self._example.tiled(size).with_lengths(lengths))

    def _answer(self, samples: Samples) -> Answer:
        (answer,), _ = self._model.run([self._model.check(self._call, samples.inputs())])
        return answer


def _unusual_batches(manifest: Manifest, example: Samples, random: np.random.Generator) -> dict[str, Samples]:
    """Varies the ids and the free sizes of dense inputs. The model may not be meant for such batches."""
    if not manifest.dense or (example.sparse and not any(feature.computed for feature in manifest.features)):
        return {}
    mixed = example.tiled(_MIXED_SAMPLES)
    batches = {"smaller integers": mixed.with_smaller_integers(random), "rows that end in zeros": mixed.with_padding()}
    free = [spec for spec in manifest.dense.inputs if min(spec.shape, default=0) < -1]
    for title, more in (("longer inputs", 3), ("shorter inputs", -1)) if free else ():
        shapes = {
            spec.name: [
                max(1, size + more) if stated < -1 else size
                for size, stated in zip(mixed.dense[spec.name].shape, spec.shape, strict=True)
            ]
            for spec in free
        }
        batches[title] = mixed.reshaped(shapes)
    return batches


def _within(rules: list[MergeRule], lengths: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    lengths = lengths | {rule.feature: lengths[rule.feature].clip(rule.shortest, rule.longest) for rule in rules}
    return lengths | {rule.feature: lengths[rule.as_long_as] for rule in rules if rule.as_long_as}


def read_from_disk(bundle: Bundle) -> Bundle:
    """The bundle with every large shard on SSD, so that checking it loads none of those into memory."""

    def placed(table: TableSpec, shard: ShardSpec) -> ShardSpec:
        return shard.model_copy(update={"storage": "ssd"}) if table.shard_bytes(shard) > _LOADED_BYTES else shard

    tables = [t.model_copy(update={"shards": [placed(t, s) for s in t.shards]}) for t in bundle.manifest.tables]
    return dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update={"tables": tables}))


def _close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if actual.squeeze().shape != expected.squeeze().shape:
        return False
    actual, expected = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * max(largest, 1e-2), equal_nan=True)
