"""Finds the dense inputs from which a plain model makes the bags of its nn.EmbeddingBag modules."""

from collections.abc import Iterator
from typing import NamedTuple

from ..system.torch_internals import named_arguments
from .lookups import EMBEDDING_BAG
from .operators import find_operator
from .stored import Graph


class BagInputs(NamedTuple):
    """Each has names of dense inputs. The empty name stands for anything that comes from a feature."""

    ids: set[str]
    cuts: set[str]  # Offsets or lengths.
    weights: set[str]


def bag_inputs(graph: Graph) -> Iterator[BagInputs]:
    sources = {item.name: {item.source} if item.kind == "dense" else {""} for item in graph.inputs}

    def inputs_of(argument: object) -> set[str]:
        if isinstance(argument, list):
            return set().union(*map(inputs_of, argument))
        return sources.get(argument.get("value", ""), set()) if isinstance(argument, dict) else set()

    for node in graph.nodes:
        is_size = node.op.startswith("aten.sym_")
        sources[node.name] = set() if is_size else inputs_of([node.args, list(node.kwargs.values())])
        operator = find_operator(node.op)
        if operator is EMBEDDING_BAG:
            names = ("ids", "lengths", "weights")
        elif "embedding_bag" in node.op:  # Its table has stayed in the dense part.
            names = ("indices", "offsets", "per_sample_weights")
        else:
            continue
        given = named_arguments(operator, node.args, node.kwargs)
        ids, cuts, weights = (inputs_of(given.get(name)) for name in names)
        yield BagInputs(ids, cuts - ids, weights - ids - cuts)
