"""The two operators that stand for a lookup whose ids the graph computes.

They have no kernel. `stages.py` cuts the graph at them, and the device groups answer them.
`embedding` names an entry of the manifest's embeddings. With `allows_no_row`, the id -1 gives zeros, as in TorchRec.
"""

import torch

# The result is float32, of the shape of `ids` followed by `dim`.
torch.library.define("coldrow::embedding", "(Tensor ids, str embedding, int dim, bool allows_no_row) -> Tensor")
# The result is float32 `[bags, dim]`. With `lengths` the ids are flat, and without them each row of ids is a bag.
torch.library.define(
    "coldrow::embedding_bag",
    "(Tensor ids, Tensor? lengths, Tensor? weights, str embedding, int dim, bool allows_no_row, int? padding_id)"
    " -> Tensor",
)
EMBEDDING = torch.ops.coldrow.embedding.default
EMBEDDING_BAG = torch.ops.coldrow.embedding_bag.default
LOOKUPS = (EMBEDDING, EMBEDDING_BAG)
