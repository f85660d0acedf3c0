"""Every model of deepctr-torch. Each takes one float32 matrix, whose columns hold ids, lengths and dense values."""

import torch

from .entry import CITIES, DIM, GENRES, ITEMS, LENGTH, PACKS_AND_BRANCHES, USERS, Entry
from .libraries import imported

models, inputs = imported("deepctr_torch.models"), imported("deepctr_torch.inputs")
HIDDEN = (16, 8)


def _padded(name, rows, table=None, **options):
    return inputs.VarLenSparseFeat(inputs.SparseFeat(name, rows, DIM, embedding_name=table), LENGTH, **options)


SINGLE = [inputs.SparseFeat(name, rows, DIM) for name, rows in {"user": USERS, "item": ITEMS, "genre": GENRES}.items()]
DENSE = [inputs.DenseFeat("price", 1), inputs.DenseFeat("context", 3)]
SPARSE = [
    *SINGLE,
    _padded("seen", ITEMS, combiner="mean", length_name="length"),
    _padded("cities", CITIES, combiner="max"),
]
ALL = SPARSE + DENSE
HISTORIES = [
    *SINGLE,
    *DENSE,
    _padded("hist_item", ITEMS, "item", length_name="length"),
    _padded("hist_genre", GENRES, "genre", length_name="length"),
]


def _entry(name, *args, columns=ALL, fewest_samples=1, untraceable="", **options):
    def matrix(draw):
        values = {"length": draw.lengths[:, None]}
        for column in columns:
            if isinstance(column, inputs.DenseFeat):
                values[column.name] = draw.floats(column.dimension)
            elif isinstance(column, inputs.SparseFeat):
                values[column.name] = draw.ids(column.vocabulary_size, 1)
            else:
                values[column.name] = draw.history(column.vocabulary_size)
        return (torch.cat([values[name].float() for name in inputs.get_feature_names(columns)], dim=1),), {}

    def construct():
        return getattr(models, name)(*args, **options)

    return Entry(f"deepctr.{name}", construct, matrix, fewest_samples=fewest_samples, untraceable=untraceable)


_EXPERTS = {"expert_dnn_hidden_units": HIDDEN, "gate_dnn_hidden_units": (8,), "tower_dnn_hidden_units": (8,)}
_ATTENDED = (HISTORIES, ["item", "genre"])

ENTRIES = [
    _entry("AFM", ALL, SPARSE),
    _entry("AFN", ALL, ALL, ltl_hidden_size=8, afn_dnn_hidden_units=HIDDEN),
    _entry("AutoInt", ALL, ALL, att_layer_num=2, dnn_hidden_units=HIDDEN),
    _entry("CCPM", ALL, SPARSE, conv_kernel_width=(3, 2), conv_filters=(2, 2), dnn_hidden_units=HIDDEN),
    _entry("DCN", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("DCNMix", ALL, ALL, dnn_hidden_units=HIDDEN, low_rank=4, num_experts=2, fewest_samples=2),
    _entry("DeepFM", ALL, ALL, dnn_hidden_units=HIDDEN, dnn_use_bn=True),
    _entry(
        "DIEN",
        *_ATTENDED,
        columns=HISTORIES,
        gru_type="AUGRU",
        dnn_hidden_units=HIDDEN,
        att_hidden_units=HIDDEN,
        untraceable=PACKS_AND_BRANCHES,
    ),
    _entry("DIFM", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("DIN", *_ATTENDED, columns=HISTORIES, dnn_hidden_units=HIDDEN, att_hidden_size=HIDDEN),
    _entry("ESMM", ALL, tower_dnn_hidden_units=HIDDEN),
    _entry("FiBiNET", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("IFM", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("MLR", ALL, region_num=2),
    _entry("MMOE", ALL, **_EXPERTS),
    _entry("NFM", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("ONN", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("PLE", ALL, **_EXPERTS),
    _entry("PNN", ALL, dnn_hidden_units=HIDDEN, use_outter=True),
    _entry("SharedBottom", ALL, bottom_dnn_hidden_units=HIDDEN, tower_dnn_hidden_units=(8,)),
    _entry("WDL", ALL, ALL, dnn_hidden_units=HIDDEN),
    _entry("xDeepFM", ALL, ALL, dnn_hidden_units=HIDDEN, cin_layer_size=(8, 4)),
]
