"""Real TorchRec models and batches, and their quantized twins, which are the reference."""

import copy

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.embedding_configs import QuantConfig
from torchrec.modules.embedding_modules import EmbeddingCollection
from torchrec.quant import embedding_modules as quant

TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "int8": torch.qint8,
    "int4": torch.quint4x2,
    "int2": torch.quint2x4,
}


def on_ssd(*tables):
    return {"__register_ssd_table_list": list(tables)}


def table(name, rows, dim, features=None, **options):
    return EmbeddingBagConfig(
        name=name, num_embeddings=rows, embedding_dim=dim, feature_names=features or [name], **options
    )


def randomized(module, seed=0):
    """Fills the tables with values large enough to move the predictions."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        if "embedding_bags." in name or "embeddings." in name:
            parameter.data.normal_(generator=generator)
    return module


def bag_collection(*tables, weighted=False, seed=0):
    return randomized(EmbeddingBagCollection(list(tables), is_weighted=weighted), seed)


def quantized(model, dtype="int8"):
    """A copy with TorchRec's own quantized collections. `dtype` is one for all tables, or a dict."""
    by_table = dtype if isinstance(dtype, dict) else {}
    observer = torch.ao.quantization.PlaceholderObserver.with_args
    config = QuantConfig(
        activation=observer(dtype=torch.float32),
        weight=observer(dtype=TORCH_TYPES["int8" if by_table else dtype]),
        per_table_weight_dtype={name: TORCH_TYPES[dtype] for name, dtype in by_table.items()},
    )
    twins = {
        EmbeddingBagCollection: quant.EmbeddingBagCollection,
        EmbeddingCollection: quant.EmbeddingCollection,
    }

    def swap(module):
        if type(module) in twins:
            module.qconfig = config
            return twins[type(module)].from_float(module)
        for name, child in module.named_children():
            setattr(module, name, swap(child))
        return module

    return swap(copy.deepcopy(model)).eval()


def random_bags(random, limits, samples, longest=4, weighted=(), lowest=0):
    """`{feature: (values, lengths[, weights])}`, with some bags empty. `limits` maps features to rows."""
    sparse = {}
    for name, limit in limits.items():
        lengths = random.integers(0, longest + 1, samples)
        values = random.integers(lowest, limit, lengths.sum())
        weights = (random.normal(size=len(values)).astype(np.float32),) if name in weighted else ()
        sparse[name] = (values, lengths, *weights)
    return sparse


def kjt(sparse):
    parts = [torch.from_numpy(np.concatenate(part)) for part in zip(*sparse.values(), strict=False)]
    weights = parts[2] if len(parts) > 2 else None
    return KeyedJaggedTensor(keys=list(sparse), values=parts[0], lengths=parts[1].int(), weights=weights)


def run(model, *inputs):
    with torch.no_grad():
        return model(*inputs)


def assert_close(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
