"""Settles whether a model's requests are merged, from the proof and from the `merge=` of its export."""

from typing import NamedTuple

import torch

from ..bundle.manifest import DenseSpec, Manifest, TensorSpec
from .sample_axis.proof import Proof, prove
from .sample_axis.values import Tensor
from .stored import Graph
from .wiring import check_shapes


class Merging(NamedTuple):
    spec: DenseSpec  # The manifest's, with what the proof has found in the place of what was stored.
    obstacle: str | None  # This clause says why requests are not merged, or why they would not be without merge=True.
    proof: Proof | None = None


def merging_of(graph: Graph, weights: dict[str, torch.Tensor], manifest: Manifest) -> Merging:
    stored = manifest.dense
    assert stored
    apart = stored.model_copy(update={"batchable": False, "merge_rules": []})
    if stored.merge is False:
        return Merging(apart, "it was exported with merge=False")
    proof = prove(graph, weights, manifest)
    if proof.misshapen or (proof.obstacle and not stored.merge):
        return Merging(apart, proof.obstacle, proof)
    outputs = stored.outputs
    if not proof.merge_rules:  # A request that breaks a rule may have outputs of other shapes.
        outputs = [_sized(spec, proof.values.get(name)) for spec, name in zip(outputs, graph.outputs, strict=True)]
    found = {
        "batchable": True,
        "outputs": outputs,
        "merge_rules": proof.merge_rules,
        "fewest_merged_samples": proof.fewest_samples,
        "smallest_merged_size": proof.smallest_free_size,
    }
    merged = stored.model_copy(update=found)
    try:
        check_shapes(merged)
    except ValueError as error:
        return Merging(apart, str(error), proof)
    return Merging(merged, proof.obstacle, proof)


def _sized(spec: TensorSpec, value: object) -> TensorSpec:
    """Fills in the sizes that the trace did not know, and the proof does."""
    if not isinstance(value, Tensor) or value.rank != len(spec.shape):
        return spec
    pairs = zip(spec.shape, value.shape, strict=True)
    return spec.model_copy(update={"shape": [dim if n == -1 and isinstance(dim, int) else n for n, dim in pairs]})
