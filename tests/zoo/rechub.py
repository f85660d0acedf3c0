"""Every model of torch-rechub. All but the generative ones take a dict of tensors, by feature name."""

import importlib

import torch

from .entry import CITIES, DIM, GENRES, ITEMS, LENGTH, LONGEST, PACKS_AND_BRANCHES, USERS, Entry
from .libraries import imported

features = imported("torch_rechub.basic.features")
ranking, matching, multi_task, generative = (
    imported(f"torch_rechub.models.{family}") for family in ("ranking", "matching", "multi_task", "generative")
)
senet = imported("torch_rechub.models.matching.dssm_senet")

SINGLE = {"user": USERS, "city": CITIES, "item": ITEMS, "genre": GENRES}
OTHERS = {"other_item": ITEMS, "other_genre": GENRES}
PADDED = {"seen_item": ITEMS, "seen_genre": GENRES, "skipped_item": ITEMS, "seq": ITEMS, "pos": ITEMS, "neg": ITEMS}
NEGATIVES = 3
TASKS = ["classification", "regression"]
TOKENS = 40


# A feature keeps the table that it has made, so each model needs new features.
def single(*names, dim=DIM, rows_per_id=1):
    return [features.SparseFeature(name, SINGLE[name] * rows_per_id, dim) for name in names or SINGLE]


def others():
    return [features.SparseFeature(name, rows, DIM, name.removeprefix("other_")) for name, rows in OTHERS.items()]


def padded(name, table, pooling="concat"):
    return [features.SequenceFeature(name, PADDED[name], DIM, pooling, shared_with=table, padding_idx=0)]


def seen(pooling="concat"):
    return padded("seen_item", "item", pooling)


def histories():
    return seen() + padded("seen_genre", "genre")


def negatives():
    return [features.SequenceFeature("negatives", ITEMS, DIM, "concat", shared_with="item")]


def dense():
    return [features.DenseFeature("price")]


def mixed():
    return single() + seen("mean") + dense()


def user():
    return single("user", "city")


def item():
    return single("item", "genre")


def mlp():
    return {"dims": [16, DIM]}


def towers():
    return [{"dims": [8]}, {"dims": [8]}]


def _column(name, draw):
    if name in PADDED:
        return draw.history(PADDED[name])
    if name == "negatives":
        return draw.ids(ITEMS, NEGATIVES)
    return draw.floats() if name == "price" else draw.ids((SINGLE | OTHERS)[name])


def _entry(name, columns, construct, **options):
    names = columns.split()
    options.setdefault("has_free_length", any(name in PADDED for name in names))
    return Entry(f"rechub.{name}", construct, lambda draw: (({n: _column(n, draw) for n in names},), {}), **options)


def _shared_tables(make):
    """Some models take two lists of features, in which the same feature must be the same object."""
    sparse = single()
    return make(sparse + seen("mean") + dense(), sparse)


def _field_aware():
    return single(dim=1), single(rows_per_id=len(SINGLE)), DIM


def _interests(model, **options):
    return lambda: model(user(), seen(), single("item"), negatives(), **options)


def _session():
    return padded("seen_item", None)[0]


def _tiger():
    # Only this model needs transformers, which takes seconds to import.
    config = importlib.import_module("transformers").T5Config(
        vocab_size=TOKENS, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, use_cache=False
    )
    return generative.TIGERModel(config)


def _semantic_ids(draw):
    encoded = {"input_ids": draw.history(TOKENS), "attention_mask": draw.mask.long()}
    return (), encoded | {"decoder_input_ids": draw.ids(TOKENS, 3)}


def _timed_history(draw):
    return (draw.history(ITEMS),), {"time_diffs": draw.history(50_000)}


_IDS = "user city item genre"
_MIXED = f"{_IDS} seen_item price"
_HISTORIES = f"{_IDS} seen_item seen_genre"
_SAMPLED = "user city item seen_item negatives"
_BLOCKS = {"d_model": 16, "n_heads": 2, "n_layers": 2, "max_seq_len": LONGEST, "num_time_buckets": 32}

_RANKING = [
    _entry("AFM", _IDS, lambda: ranking.AFM(single(), DIM, t=8)),
    _entry("AutoInt", f"{_IDS} price", lambda: ranking.AutoInt(single(), dense(), num_layers=2, mlp_params=mlp())),
    _entry("BST", _HISTORIES, lambda: ranking.BST(user(), histories(), item(), mlp(), 2, max_seq_len=LONGEST + 1)),
    _entry("DCN", _MIXED, lambda: ranking.DCN(mixed(), 2, mlp())),
    _entry("DCNv2", _MIXED, lambda: ranking.DCNv2(mixed(), 2, mlp(), low_rank=4, num_experts=2), fewest_samples=2),
    _entry("DeepFFM", _IDS, lambda: ranking.DeepFFM(*_field_aware(), mlp())),
    _entry("DeepFM", _MIXED, lambda: _shared_tables(lambda deep, fm: ranking.DeepFM(deep, fm, mlp()))),
    _entry(
        "DIEN",
        "user city item seen_item skipped_item",
        lambda: ranking.DIEN(user(), seen(), padded("skipped_item", "item"), single("item"), mlp()),
        untraceable=PACKS_AND_BRANCHES,
    ),
    _entry("DIN", _HISTORIES, lambda: ranking.DIN(user(), histories(), item(), mlp(), {"dims": [8]})),
    _entry("EDCN", _MIXED, lambda: ranking.EDCN(mixed(), 2, mlp())),
    _entry("FatDeepFFM", _IDS, lambda: ranking.FatDeepFFM(*_field_aware(), 2, mlp())),
    _entry("FiBiNet", _IDS, lambda: ranking.FiBiNet(single(), mlp(), reduction_ratio=2)),
    _entry("WideDeep", _MIXED, lambda: ranking.WideDeep(dense(), single() + seen("sum"), mlp())),
]
_MULTI_TASK = [
    _entry("AITM", _MIXED, lambda: multi_task.AITM(mixed(), 2, mlp(), towers())),
    _entry("ESMM", _IDS, lambda: multi_task.ESMM(user(), item(), mlp(), mlp())),
    _entry("MMOE", _MIXED, lambda: multi_task.MMOE(mixed(), TASKS, 3, mlp(), towers())),
    _entry("PLE", _MIXED, lambda: multi_task.PLE(mixed(), TASKS, 2, 1, 1, mlp(), towers())),
    _entry("SharedBottom", _MIXED, lambda: multi_task.SharedBottom(mixed(), TASKS, mlp(), towers())),
]
_MATCHING = [
    _entry("ComirecDR", _SAMPLED, _interests(matching.ComirecDR, max_length=LENGTH), has_free_length=False),
    _entry("ComirecSA", _SAMPLED, _interests(matching.ComirecSA)),
    _entry("DSSM", f"{_IDS} seen_item", lambda: matching.DSSM(user() + seen("mean"), item(), mlp(), mlp())),
    _entry("DSSM-SENet", _IDS, lambda: senet.DSSM(user(), item(), mlp(), mlp())),
    _entry(
        "FaceBookDSSM",
        f"{_IDS} seen_item other_item other_genre",
        lambda: matching.FaceBookDSSM(user() + seen("mean"), item(), others(), mlp(), mlp()),
    ),
    _entry("GRU4Rec", _SAMPLED, _interests(matching.GRU4Rec, user_params=mlp())),
    _entry(
        "MIND",
        _SAMPLED,
        _interests(matching.MIND, max_length=LENGTH),
        has_free_length=False,
        is_repeatable=False,
        untraceable="It draws random numbers in eval mode.",
    ),
    _entry(
        "NARM",
        "seen_item item",
        lambda: matching.NARM(_session(), 8, 0.1, 0.1, *single("item")),
        untraceable="It packs its histories for a GRU.",
    ),
    _entry(
        "SASRec",
        "seq pos neg",
        lambda: matching.SASRec(padded("seq", None) + padded("pos", "seq") + padded("neg", "seq"), LONGEST),
        fewest_samples=2,
    ),
    _entry(
        "SINE",
        "seen_item item negatives",
        lambda: matching.SINE(["seen_item"], ["item"], ["negatives"], ITEMS, DIM, 16, 10, 2, LENGTH),
        has_free_length=False,
    ),
    _entry("STAMP", "seen_item", lambda: matching.STAMP(_session(), 0.1, 0.1)),
    _entry(
        "YoutubeDNN", _SAMPLED, lambda: matching.YoutubeDNN(user() + seen("mean"), single("item"), negatives(), mlp())
    ),
    _entry(
        "YoutubeSBC",
        f"{_IDS} price",
        lambda: matching.YoutubeSBC(user(), item(), dense(), mlp(), mlp(), batch_size=64, n_neg=1),
        is_repeatable=False,
        untraceable="It changes its own NumPy arrays on each call, by the batch size.",
    ),
]
_GENERATIVE = [
    Entry(
        "rechub.HLLM",
        lambda: generative.HLLMModel(torch.randn(ITEMS, 16), ITEMS, **_BLOCKS),
        _timed_history,
        has_free_length=True,
    ),
    Entry("rechub.HSTU", lambda: generative.HSTUModel(ITEMS, dqk=8, dv=8, **_BLOCKS), _timed_history, True),
    Entry(
        "rechub.RQVAE",
        lambda: generative.RQVAEModel(12, [16, 16], DIM, [16], sk_epsilons=[0.0, 0.0]),
        lambda draw: ((draw.floats(12) * 4 - 2,), {"use_sk": False}),
    ),
    Entry("rechub.TIGER", _tiger, _semantic_ids, has_free_length=True),
]
ENTRIES = _RANKING + _MULTI_TASK + _MATCHING + _GENERATIVE
