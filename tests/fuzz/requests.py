"""Requests in the three protocols, a front's calls, and updates: from their bytes, through the handlers, to a reply."""

import random
import shutil
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from google.protobuf.message import DecodeError

from coldrow import InvalidArgumentError
from coldrow.bundle.encoding import decode, encode
from coldrow.clients.updates import update_request
from coldrow.devices.batch import LATEST
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from coldrow.models.repository import Repository
from coldrow.protos import coldrow_v1_pb2, links_pb2, predictor_pb2
from coldrow.rpc.calls import Call
from coldrow.rpc.services import inference, predictor, shards
from coldrow.runtime.check import Limits
from coldrow.runtime.pipeline import run_alone
from coldrow.updates.batch import Batch, checked_changes
from coldrow.wire.inputs import gather_inputs
from coldrow.wire.messages import write_inputs, write_ranking
from coldrow.wire.ranking import Ranking, gather_ranking
from tests.formats.stored import RELEASES

from . import corpus, mutate

# Low, so that a request which gets round one stands out.
LIMITS = Limits(max_samples=4096, max_ids=50_000, max_reply_bytes=8 << 20)
SEEDS = 120


class Requests:
    """A protocol gives `seed`, which makes a valid message, its handler and the model's name.

    It gives `corpus_seed` too if it takes the models of format 2.
    """

    PART = None

    def __init__(self, scratch):
        loader = Loader(Host(RowStore(1 << 16), limits=LIMITS), 0, None, lambda: False, None)
        for path in (*(RELEASES[-1] / "models").iterdir(), *corpus.MODELS):
            shutil.copytree(path, scratch / path.name)
        self.repository = Repository(scratch, loader, {}, 3, self.PART)
        self.repository.start()
        models = [served.get() for _, served in sorted(self.repository.models.items())]
        models = [model for model in models if model.manifest.features]
        features = sorted({feature.name for model in models for feature in model.manifest.features})
        inputs = sorted({spec.name for m in models if m.manifest.dense for spec in m.manifest.dense.inputs})
        self.words = [*features, *inputs, *(model.name for model in models), "dense", "default", "pooled", "shared"]
        self.words += ["click", "candidates", "unknown_candidates", "skip"]
        self.seeds, self.large_seeds = self.seeds_for(random.Random(0), models)

    def seeds_for(self, pick, models):
        new = [model for model in models if model.name in (path.name for path in corpus.MODELS)]
        old = [model for model in models if model not in new]
        seeds = [self.seed(pick, pick.choice(old), None) for _ in range(SEEDS)]
        large = [self.seed(pick, m, f.name) for m in old for f in m.manifest.features for _ in range(2)]
        for model in pick.choices(new, k=SEEDS) if hasattr(self, "corpus_seed") else ():
            seeds.append(self.corpus_seed(pick, model, *corpus_inputs(pick, model)))
        return seeds, large

    def pick_seed(self, pick):
        return pick.choice(self.large_seeds if self.large_seeds and pick.random() < 0.005 else self.seeds)

    def __call__(self, pick):
        seed, handle, name = self.pick_seed(pick)
        message = type(seed)()
        message.CopyFrom(seed)
        for _ in mutate.times(pick) if pick.random() < 0.99 else ():
            mutate.message(pick, message, self.words)
        data = message.SerializeToString(deterministic=True)
        try:
            message = type(seed).FromString(mutate.raw(pick, data) if pick.random() < 0.1 else data)
        except DecodeError:
            raise InvalidArgumentError("protobuf refuses it") from None
        context = SimpleNamespace(invocation_metadata=lambda: [(predictor.MODEL_HEADER, name)])
        call = Call(None, context, None, SimpleNamespace(repository=self.repository), time.monotonic())
        handle(
            message,
            SimpleNamespace(
                model=call.model,
                model_with=call.model_with,
                context=context,
                calls=call.calls,
                answer=partial(_answer, call),
            ),
        )


def _answer(call, kind, inputs, encode, sequence=LATEST):
    request = call.held.pipeline.answer(kind, inputs, lambda request: request, None, sequence)
    assert_well_formed(inputs, request.samples)
    encode(run_alone(request)).SerializeToString()


def assert_well_formed(inputs, samples):
    assert samples <= LIMITS.max_samples
    if isinstance(inputs, Ranking):  # The user's inputs are checked with the records.
        assert len(inputs.candidates) == samples
        return
    for names, values, lengths, weights, _ in inputs.groups:
        assert values.dtype.kind == lengths.dtype.kind == "i" and lengths.min(initial=0) >= 0
        assert sum(lengths.tolist()) == len(values) and (weights is None or len(weights) == len(values))
        assert len(lengths) == sum(1 if name in inputs.shared else samples for name in names)


def valid_inputs(pick, model, large, may_share=True):
    """`large` names a feature that is shared, and so stands for far more ids than it has."""
    random, features = np.random.default_rng(pick.getrandbits(32)), model.manifest.features
    samples = 4000 if large else pick.choice([0, 1, 1, 2, 3, 5])
    shared = [large] if large else [f.name for f in features if may_share and pick.random() < 0.1]
    sparse = {}
    for feature in features:
        lengths = random.integers(0, 1 if large else 4, samples)
        if feature.name in shared:
            lengths = np.array([15_000 if large else 2])
        ids = random.integers(-1, model.engine.streams.id_limit(feature.name) or 2**31, lengths.sum())
        weights = [random.random(len(ids), np.float32)] if feature.weighted else []
        sparse[feature.name] = (ids.astype(pick.choice(["i4", "i8"])), lengths.astype("i4"), *weights)
    specs = model.manifest.dense.inputs if model.manifest.dense else []
    return {s.name: random.random((samples, *s.shape[1:]), np.float32) for s in specs}, sparse, shared


def corpus_inputs(pick, model):
    """Returns `dense`, `sparse`, and the candidates if it is a request to rank."""
    random, manifest = np.random.default_rng(pick.getrandbits(32)), model.manifest
    if manifest.catalog and pick.random() < 0.8:
        candidates = pick.choices(corpus.item_ids(model.name), k=pick.choice([1, 2, 5]))
        return *corpus.user(manifest, random), np.array(candidates)
    return *corpus.prediction(manifest, random, pick.choice([1, 2, 3])), None


def kserve_arrays(dense, sparse):
    parts = ("values", "lengths", "weights")
    return dense | {f"{name}.{p}": a for name, bags in sparse.items() for p, a in zip(parts, bags, strict=False)}


class Coldrow(Requests):
    def corpus_seed(self, pick, model, dense, sparse, candidates):
        name, inputs = "Predict" if candidates is None else "Rank", gather_inputs(dense, sparse, None)
        message = getattr(coldrow_v1_pb2, f"{name}Request")(model=model.name)
        if candidates is None:
            write_inputs(message, inputs)
        else:
            by, unknown = model.manifest.dense.outputs[0].name, pick.choice(["error", "skip"])
            write_ranking(message, gather_ranking(inputs, candidates, pick.choice([None, 2]), by, unknown))
        return message, inference.METHODS[name].handle, model.name

    def seed(self, pick, model, large):
        name = pick.choice(["Predict", "Lookup"]) if model.manifest.dense else "Lookup"
        if pick.random() < 0.02:
            return coldrow_v1_pb2.GetModelRequest(model=model.name), inference.METHODS["GetModel"].handle, model.name
        message = getattr(coldrow_v1_pb2, f"{name}Request")(model=model.name)
        dense, sparse, shared = valid_inputs(pick, model, large)
        write_inputs(message, gather_inputs(dense if name == "Predict" else None, sparse, shared))
        return message, inference.METHODS[name].handle, model.name


class KServe(Requests):
    FIELDS = {"INT32": "int_contents", "INT64": "int64_contents", "FP32": "fp32_contents"}
    FIELDS |= {"FP64": "fp64_contents", "BOOL": "bool_contents"}

    def __init__(self, scratch):
        super().__init__(scratch)
        self.words += ["user.values", "item.lengths", "item.weights", "user,item", "BYTES", "INT8", "UINT32"]
        self.words += ["UINT64", "FP16", "top_k", "by", "unknown", *self.FIELDS]

    def seed(self, pick, model, large):
        # Only here: tritonclient, which other tests import, defines the same messages.
        from coldrow.protos import kserve_pb2
        from coldrow.rpc.services import kserve

        methods = kserve.methods(self.repository, lambda: True)
        if pick.random() < 0.04:
            name = pick.choice(["ModelReady", "ModelMetadata"])
            return getattr(kserve_pb2, f"{name}Request")(name=model.name), methods[name].handle, model.name
        dense, sparse, shared = valid_inputs(pick, model, large)
        return self.infer(model, kserve_arrays(dense, sparse), shared, large or pick.random() < 0.5)

    def corpus_seed(self, pick, model, dense, sparse, candidates):
        dense |= {} if candidates is None else {"candidates": candidates}
        message, *rest = self.infer(model, kserve_arrays(dense, sparse), [], pick.random() < 0.5)
        if candidates is not None:
            message.parameters["top_k"].int64_param = 2
            message.parameters["by"].string_param = model.manifest.dense.outputs[0].name
        return message, *rest

    def infer(self, model, arrays, shared, is_raw):
        from coldrow.protos import kserve_pb2
        from coldrow.rpc.services import kserve

        message = kserve_pb2.ModelInferRequest(model_name=model.name)
        for name, array in arrays.items():
            datatype = array.dtype.name.upper().replace("FLOAT", "FP")
            tensor = message.inputs.add(name=name, datatype=datatype, shape=array.shape)
            if is_raw:
                message.raw_input_contents.append(array.tobytes())
            else:
                getattr(tensor.contents, self.FIELDS[datatype]).extend(array.ravel().tolist())
        message.parameters["shared"].string_param = ",".join(shared)
        return message, kserve.methods(self.repository, bool)["ModelInfer"].handle, model.name


class Predictor(Requests):
    def seed(self, pick, model, large):
        dense, sparse, _ = valid_inputs(pick, model, None, may_share=False)
        message = predictor_pb2.PredictionRequest()
        message.float_features.values = b"".join(array.tobytes() for array in dense.values())
        for field, parts in ((message.id_list_features, 2), (message.id_score_list_features, 3)):
            chosen, width = [bags for bags in sparse.values() if len(bags) == parts], pick.choice(["i4", "i8"])
            field.num_features = len(chosen)
            field.values = b"".join(bags[0].astype(width).tobytes() for bags in chosen)
            field.lengths, field.weights = (b"".join(a.tobytes() for b in chosen for a in b[n : n + 1]) for n in (1, 2))
        return message, predictor.METHODS["Predict"].handle, model.name


class Pool(Requests):
    """What a front asks of a shard server. Any reader may send it."""

    PART = (0, 2)

    def seed(self, pick, model, large):
        _, sparse, _ = valid_inputs(pick, model, None, may_share=False)
        message = links_pb2.PoolRequest(model=model.name, digest=model.manifest.part.whole, shard=0, shards=2)
        message.ids = b"".join(bags[0].astype("i8").tobytes() for bags in sparse.values())
        message.lengths = b"".join(bags[1].tobytes() for bags in sparse.values())
        if any(feature.weighted for feature in model.manifest.features):
            message.weights = np.ones(len(message.ids) // 8, np.float32).tobytes()
        return message, shards.METHODS["Pool"].handle, model.name


class Updates(Requests):
    """As far as the log's record, which must read back as it was written."""

    def seed(self, pick, model, large):
        random, rows, deletes = np.random.default_rng(pick.getrandbits(32)), {}, {}
        for table in pick.choices(model.manifest.tables, k=2):
            ids = random.permutation(table.rows)[: pick.randrange(6)]
            values = random.normal(size=(len(ids[1:]), table.dim))
            values = encode(values, table.dtype) if len(values) and pick.random() < 0.4 else values
            rows[table.name], deletes[table.name] = (
                (ids[1:], values, np.ones(len(values)))[: pick.choice([2, 3])],
                ids[:1],
            )

        def handle(request, call):
            manifest = call.model(request.model).manifest
            batch, tables = Batch(1, 0, checked_changes(request, manifest)), {t.name: t for t in manifest.tables}
            data = batch.to_bytes()
            assert Batch.from_bytes(1, data).to_bytes() == data
            for change in batch.changes:
                table, ids = tables[change.table], [*change.ids.tolist(), *change.deleted_ids.tolist()]
                assert table.virtual or all(0 <= row < table.rows for row in ids)
                values = decode(change.rows, change.dtype)
                assert values.shape == (len(change.ids), table.dim) and np.isfinite(values).all()

        return update_request(model.name, rows, deletes, None, None), handle, model.name
