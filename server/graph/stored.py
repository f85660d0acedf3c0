"""The dense part as data: a list of ATen operators and lookups. Loading it runs no code from the bundle.

An argument is a JSON scalar, a list of arguments, or an object with one key: `value` (an input,
weight or earlier node, by name), `dtype`, `layout`, `memory_format`, `device` (always the host's
dense device) or `float` ("inf", "-inf" or "nan").
"""

from typing import Any, ClassVar, Literal

from ..bundle.documents import Document, Record

InputKind = Literal["dense", "pooled", "rows", "values", "lengths", "weights"]
EMBEDDED_KINDS = ("pooled", "rows")  # These inputs are embeddings of the request's features.


class GraphInput(Record):
    """`source` is a dense input's name, an unpooled embedding's for `rows`, or else a feature's."""

    name: str
    kind: InputKind
    source: str = ""


class GraphNode(Record):
    name: str
    op: str  # "aten.linear.default", "fbgemm.offsets_range.default", or "python.getitem" and the like.
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    source: str = ""  # The line of the model that made it, as "model.py:12".


class Graph(Document):
    FORMAT_VERSION: ClassVar[int] = 2

    inputs: list[GraphInput]
    nodes: list[GraphNode]
    outputs: list[str]  # In the order of the manifest's outputs.
