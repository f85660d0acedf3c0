"""Checks that a stored graph and its manifest describe the same model."""

import math
import operator
from typing import Any

from ..bundle.fields import MOST_VALUES_A_SAMPLE
from ..bundle.manifest import DenseSpec, Manifest, TensorSpec
from ..errors import quoted
from ..system.torch_internals import is_operator, named_arguments, schema_of
from .lookups import EMBEDDING, LOOKUPS
from .operators import find_operator
from .stored import Graph

_MOST_AXES = 16


def check_wiring(graph: Graph, manifest: Manifest, spec: DenseSpec) -> None:
    """Raises a ValueError that says what does not fit."""
    features = {feature.name for feature in manifest.features if feature.required}
    sources = {
        "dense": {tensor.name for tensor in spec.inputs},
        "rows": {e.name for e in manifest.embeddings if e.pooling == "none" and e.feature in features},
        "values": features,
        "lengths": features,
        "weights": {feature.name for feature in manifest.features if feature.required and feature.weighted},
    }
    for item in graph.inputs:
        if item.kind != "pooled" and item.source not in sources[item.kind]:
            raise ValueError(f"it reads the {item.kind} of {quoted(item.source)}, which the manifest lacks")
    for rule in spec.merge_rules:
        if not {rule.feature, rule.as_long_as or rule.feature} <= features:
            raise ValueError(f"the rule for merging {quoted(rule.feature)} names a feature that the manifest lacks")
    if len(graph.outputs) != len(spec.outputs):
        raise ValueError(f"it has {len(graph.outputs)} outputs, and the manifest has {len(spec.outputs)}")
    check_shapes(spec)
    _check_lookups(graph, manifest)


def check_shapes(spec: DenseSpec) -> None:
    by_sample: list[TensorSpec] = spec.inputs + spec.outputs if spec.batchable else []
    for tensor in by_sample:
        if tensor.shape[:1] != [-1]:
            raise ValueError(f"the shape of {quoted(tensor.name)} must have the batch size first")
    for tensor in spec.inputs:
        if -1 in tensor.shape[1:]:
            raise ValueError(f"the shape of {quoted(tensor.name)} may have the batch size in its first place alone")
    for tensor in spec.inputs + by_sample:
        if len(tensor.shape) > _MOST_AXES or math.prod(n for n in tensor.shape if n > 0) > MOST_VALUES_A_SAMPLE:
            raise ValueError(f"{quoted(tensor.name)} has more than {_MOST_AXES} axes or {MOST_VALUES_A_SAMPLE} values")


def _check_lookups(graph: Graph, manifest: Manifest) -> None:
    """Each lookup needs a computed feature to itself, as a batch holds one set of bags for a feature."""
    unused = {feature.name: feature for feature in manifest.features if feature.computed and not feature.required}
    embeddings = {embedding.name: embedding for embedding in manifest.embeddings}
    dims = {table.name: table.dim for table in manifest.tables}
    operators = {node.name: find_operator(node.op) for node in graph.nodes}

    def may_be_tensor(argument: Any) -> bool:
        if not (isinstance(argument, dict) and "value" in argument):
            return False
        source = operators.get(argument["value"], operator.getitem)
        if not is_operator(source):
            return source is operator.getitem
        return [str(result.type) for result in schema_of(source).returns] in (["Tensor"], ["Optional[Tensor]"])

    for node in graph.nodes:
        if (lookup := operators[node.name]) not in LOOKUPS:
            continue
        given = named_arguments(lookup, node.args, node.kwargs)
        embedding = embeddings.get(given["embedding"])
        feature = unused.pop(embedding.feature, None) if embedding else None
        if not (
            embedding
            and feature
            and may_be_tensor(given["ids"])
            and all(given.get(name) is None or may_be_tensor(given[name]) for name in ("lengths", "weights"))
            and (type(given["dim"]), type(given["allows_no_row"])) == (int, bool)
            and isinstance(given.get("padding_id"), int | None)
            and given["dim"] == dims[embedding.table]
            and (embedding.pooling == "none") == (lookup is EMBEDDING)
            and (given.get("weights") is not None or not feature.weighted)
        ):
            raise ValueError(f"its lookup of {quoted(given['embedding'])} does not fit the manifest's embeddings")
